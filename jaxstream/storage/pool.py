"""Threads for requests in flight."""

import contextvars
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, TypeVar

from jaxstream import perprocess
from jaxstream.storage import job

T = TypeVar("T")
R = TypeVar("R")


class Pending(Generic[T]):
    """A call that runs on a pool, once. It is skipped if nobody holds it any more when its turn comes.

    It runs in a copy of its maker's context, so with the same job and the same rules lifted.
    """

    _value: T

    def __init__(self, call: Callable[[], T], label: str) -> None:
        self._call = call
        self._label = label
        self._context = contextvars.copy_context()
        self._job = job.current.get()
        self._process = perprocess.current
        self._done = threading.Event()
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._job.check()
            self._value = self._context.run(self._call)
        except BaseException as error:
            self._error = error
        self._done.set()

    @property
    def is_own(self) -> bool:
        """Whether the caller's job made this call, so that no other job's cancelling can end it."""
        return self._job is job.current.get()

    def wait(self, seconds: float) -> bool:
        """Returns whether the call has ended, after waiting at most that long for it."""
        return self._done.wait(seconds)

    def result(self) -> T:
        """Waits for the call, and returns its result or raises its error. Cancelling the waiter's job ends the wait."""
        if not self._done.is_set():
            if self._process is not perprocess.current:  # The thread that had it is in the parent.
                return self._call()
            waiter = job.current.get()
            outer = waiter.waiting_for
            waiter.waiting_for = self._label
            while not self.wait(0.05):
                waiter.check()
            waiter.waiting_for = outer
        if self._error is not None:
            raise self._error
        return self._value


class Pool:
    """Up to `size` threads that exist only while there is work, so nothing needs to shut them down.

    An idle thread waits `linger` seconds for more, since starting one costs about as much as a request does.
    """

    def __init__(self, size: int, linger: float = 0) -> None:
        self._size = size
        self._linger = linger
        self._running = 0
        self._idle = 0
        self._queue: deque[weakref.ref[Pending]] = deque()
        self._lock = threading.Condition(threading.Lock())

    def submit(self, call: Callable[[], T], label: str) -> Pending[T]:
        task = Pending(call, label)
        with self._lock:
            self._queue.append(weakref.ref(task))
            self._lock.notify()
            wanted = self._running < self._size and len(self._queue) > self._idle
            self._running += wanted
        if wanted:
            threading.Thread(target=self._work, name="jaxstream-fetch", daemon=True).start()
        return task

    def _work(self) -> None:
        while True:
            with self._lock:
                self._idle += 1
                self._lock.wait_for(self._queue.__len__, self._linger)
                self._idle -= 1
                if not self._queue:
                    self._running -= 1
                    return
                task = self._queue.popleft()()
            if task is not None:
                task.run()
            del task  # Or its result would be kept while the thread waits.


def each(call: Callable[[T], R], items: Iterable[T], *, concurrent: bool, most: int = 64) -> list[R]:
    """Returns what `call` gives for each item. With `concurrent`, up to `most` run at once, to wait for a store."""
    listed = list(items)
    if not concurrent or len(listed) < 2:
        return [call(item) for item in listed]
    pool = Pool(most)
    tasks = [pool.submit(partial(call, item), "the object store") for item in listed]
    return [task.result() for task in tasks]
