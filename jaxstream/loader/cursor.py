"""Where a loader is. To move it is to replace its cursor, which is one assignment, so any thread may do that."""

import os
import threading
import weakref
from collections.abc import Callable

from jaxstream.loader.feed import Feed
from jaxstream.storage import job


class Cursor:
    """A step, and the feed that runs on from it. `taking` is held by the one thread that may advance it.

    `used` says that a batch has been asked for here, so that a new `for` is not the first.
    """

    def __init__(self, step: int) -> None:
        self.used = False
        self.step, self.process, self.taking = step, os.getpid(), threading.RLock()
        self._running: tuple[Feed, weakref.finalize] | None = None
        self._ended = False

    def feed(self, start: Callable[[int], Feed]) -> Feed:
        running = self._running
        if running is None or self.step >= running[0].end:
            self.stop()
            feed = start(self.step)
            running = self._running = feed, weakref.finalize(self, _close, feed, os.getpid())
        if self._ended:  # By another thread, which may have found no feed to stop.
            raise job.Cancelled
        return running[0]

    def stop(self) -> None:
        """Ends the feed. Another starts when one is asked for."""
        running, self._running = self._running, None
        if running is not None:
            running[1]()

    def end(self) -> None:
        self._ended = True
        self.stop()


def _close(feed: Feed, process: int) -> None:
    if process == os.getpid():  # After a fork, its thread and workers are the parent's, and its lock may be held.
        feed.close()
