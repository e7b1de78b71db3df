"""Threads that make a stream's blocks before they are needed, and that end before Python does."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from jaxstream.perprocess import PerProcess
from jaxstream.storage import job
from jaxstream.storage.pool import Pending, Pool

_THREADS = 8
_PATIENCE = 5.0  # In seconds.

_pool: PerProcess[Pool] = PerProcess()
_under_way: PerProcess["weakref.WeakSet[Pending[Any]]"] = PerProcess()
_ending = threading.Event()


def check_not_ending() -> None:
    if _ending.is_set():
        raise job.Cancelled


def in_background(call: Callable[[], Any], label: str) -> Pending[Any]:
    def run() -> Any:
        check_not_ending()
        return call()

    pending = _pool.get(lambda: Pool(_THREADS)).submit(run, label)
    _under_way.get(weakref.WeakSet).add(pending)
    return pending


@atexit.register
def _stop() -> None:
    """A thread that is inside Arrow or a tokenizer when Python ends may abort the process."""
    _ending.set()
    deadline = time.monotonic() + _PATIENCE
    for pending in list(_under_way.value or ()):
        pending.wait(max(deadline - time.monotonic(), 0))
