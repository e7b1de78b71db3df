"""Gets the kernel ready in the background, while NumPy gives the same bits.

A thread loads it from Numba's cache. If it is not there, a worker process compiles it into the cache first, since
that would hold the GIL for seconds. `JAXSTREAM_KERNEL=1` waits for the kernel instead, and `0` never uses it.
"""

import contextlib
import importlib.util
import logging
import signal
import tempfile
import threading
from collections.abc import Callable

from jaxstream.gather.unbroken import UnbrokenWork
from jaxstream.perprocess import PerProcess
from jaxstream.processes import Worker
from jaxstream.storage import job

Kernel = Callable[..., bool]

log = logging.getLogger("jaxstream")

kernel: Kernel | None = None
"""The compiled twin of `plain.fill`, once it is ready. A forked child keeps it."""

_is_settled = False  # Whether `kernel` will stay as it is.
_thread: PerProcess[threading.Thread] = PerProcess()
_settling: PerProcess[threading.Lock] = PerProcess()
_loading = UnbrokenWork()


def start() -> None:
    """Starts to get the kernel ready, unless this process has done so already."""
    if _is_settled or _thread.value is not None:
        return
    thread = threading.Thread(target=_settle_in_background, name="numba-for-jaxstream", daemon=True)
    if _thread.get(lambda: thread) is thread:
        with contextlib.suppress(RuntimeError):  # No thread can start while the process exits.
            thread.start()


def _settle_in_background() -> None:
    # The worker inherits this, so that Ctrl-C cannot make it print a traceback before it has begun to ignore it.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    with contextlib.suppress(job.Cancelled):
        settle()


def settle() -> None:
    """Returns once `kernel` is ready, or is known not to be available."""
    global kernel, _is_settled
    if _is_settled:
        return
    with _settling.get(threading.Lock):
        if _is_settled:
            return
        try:
            kernel = _obtained()
        except Exception as error:
            if threading.main_thread().is_alive():  # An exit may be what has caused the error.
                log.warning("rows of tokens are built by NumPy, which is slower, because Numba failed: %r", error)
        _is_settled = True


def _obtained() -> Kernel | None:
    """Returns the kernel, or None if Numba is not installed or is turned off."""
    if importlib.util.find_spec("numba") is None:
        return None
    with _loading:
        from numba.core import config

    if config.DISABLE_JIT:  # type: ignore[attr-defined]
        return None
    with contextlib.suppress(Exception):  # Numba's own cache may be damaged, or have no folder that can be written.
        return _by_way_of(None)
    with tempfile.TemporaryDirectory(prefix="jaxstream-kernel-", ignore_cleanup_errors=True) as folder:
        return _by_way_of(folder)


def _by_way_of(folder: str | None) -> Kernel:
    """Returns the kernel from a cache in that folder, or with None from Numba's own, which is filled if need be."""
    with _loading:
        from jaxstream.gather import kernelcache

        with contextlib.suppress(kernelcache.NotCached):
            return kernelcache.load(folder)
    # If this process ends meanwhile, so does the worker.
    with contextlib.closing(Worker(OPENBLAS_NUM_THREADS="1")) as worker:
        worker.send(kernelcache.compile_into, folder)
        worker.receive()
    with _loading:
        return kernelcache.load(folder)
