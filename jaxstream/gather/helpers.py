"""Threads that fill rows of tokens beside the thread that reads them.

A fill takes a fraction of a millisecond. So, unlike a `Pool`, these hand a call over in a few microseconds, and a
thread that wants a result makes calls itself instead of sleeping.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from functools import partial

_LINGER = 0.1  # A helper ends after this many idle seconds, so nothing needs to shut it down.


class _Fill:
    """A call, and then what it returned or raised. `unfinished` is locked until then."""

    def __init__(self, call: Callable[[], bool]) -> None:
        self._call = call
        self.fits = False
        self.error: BaseException | None = None
        self.unfinished = threading.Lock()
        self.unfinished.acquire()

    def run(self) -> None:
        try:
            self.fits = self._call()
        except BaseException as error:
            self.error = error
        self.unfinished.release()


class Helpers:
    """Up to `count` threads, which serve one reading thread."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._waiting: queue.SimpleQueue[_Fill] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()

    def submit(self, call: Callable[[], bool]) -> Callable[[], bool]:
        """Starts on a call, and returns a function that gives its result."""
        fill = _Fill(call)
        self._waiting.put(fill)
        if len(self._threads) < self.count:
            thread = threading.Thread(target=self._work, name="jaxstream-fill", daemon=True)
            self._threads.add(thread)
            thread.start()
        return partial(self._result, fill)

    def _work(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._waiting.get(timeout=_LINGER).run()
        self._threads.discard(threading.current_thread())

    def _result(self, fill: _Fill) -> bool:
        with contextlib.suppress(queue.Empty):
            while fill.unfinished.locked():
                self._waiting.get_nowait().run()
        with fill.unfinished:
            if fill.error is not None:
                raise fill.error
            return fill.fits
