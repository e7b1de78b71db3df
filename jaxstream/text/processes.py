"""Worker processes for `prepare`.

ProcessPoolExecutor would import the caller's script again in each worker, and leave its workers running after
a kill. These import jaxstream alone, and exit when their parent's pipe closes.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxstream.portable import portable_error

_SERVE = "from jaxstream.text.processes import serve; serve()"


class Processes(ThreadPoolExecutor):
    """Each thread hands its calls to a process of its own."""

    def __init__(self, count: int) -> None:
        super().__init__(count, "jaxstream-prepare")
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "JAX_PLATFORMS": "cpu"}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._all = [subprocess.Popen([sys.executable, "-c", _SERVE], env=environment, **pipes) for _ in range(count)]
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for process in self._all:
            self._idle.put(process)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        return super().submit(self._call, (fn, args, kwargs))

    def _call(self, call: Any) -> Any:
        process = self._idle.get()
        try:
            pickle.dump(call, process.stdin)
            process.stdin.flush()
            error, result = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise RuntimeError(f"a worker died with exit code {process.wait()}; run again to resume") from None
        finally:
            self._idle.put(process)
        if error is not None:
            raise pickle.loads(error)
        return result

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        for process in self._all:
            process.kill()
        super().shutdown(wait, cancel_futures=True)
        for process in self._all:
            with contextlib.suppress(BrokenPipeError), process:  # Closes the pipes and reaps it.
                pass


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A tokenizer's prints must not land among the replies.
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        fn, args, kwargs = calls.get()
        try:
            reply: tuple[bytes | None, Any] = None, fn(*args, **kwargs)
        except Exception as error:
            reply = portable_error(error), None
        pickle.dump(reply, replies)
        replies.flush()
