"""The context of a read: lets a loader cancel it, and see what it costs and what it waits for."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field


class Cancelled(BaseException):
    """The loader has closed. Not an Exception, so that no `except Exception` in user code swallows it."""


@dataclass
class Job:
    """What the threads of one reader share. Whatever takes long calls `check` now and then."""

    cancelled: threading.Event = field(default_factory=threading.Event)
    bytes_read: int = 0
    waiting_for: str | None = None
    failed_rows: int = 0
    in_worker: bool = False
    threads: int = 0
    """How many run users' functions; 0 if the reading thread does."""

    def check(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled


_UNWATCHED = Job()
current: ContextVar[Job] = ContextVar("jaxstream job", default=_UNWATCHED)


@contextlib.contextmanager
def holding(lock: threading.Lock) -> Iterator[None]:
    """Holds a lock that others may keep through a long request. Cancelling the current job ends the wait for it."""
    while not lock.acquire(timeout=0.05):
        current.get().check()
    try:
        yield
    finally:
        lock.release()
