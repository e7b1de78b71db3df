"""Where a loader is. To move it is to replace its cursor, which is one assignment, so any thread may do that."""

import threading
import weakref
from collections.abc import Callable

from jaxstream import perprocess
from jaxstream.loader.feed import Feed
from jaxstream.storage import job


class Cursor:
    """A step, and the feed that runs on from it."""

    def __init__(self, step: int, *, checked: bool = False) -> None:
        self.step = step
        self.checked = checked
        """Whether the step has been compared with the other hosts'."""
        self.asked = 0
        """How many times a batch has been asked for here."""
        self.process = perprocess.current
        self.taking = threading.RLock()
        """The one thread that may advance the cursor holds this."""
        self.first = step
        self._running: tuple[Feed, weakref.finalize] | None = None
        self._ended = False

    def is_spent(self, end: int) -> bool:
        """Returns whether a loop has been through to the end. A look at the only batch that was left is no loop."""
        return self.step >= end > 0 and self.asked > min(1, self.step - self.first)

    def feed(self, start: Callable[[int], Feed]) -> Feed:
        """Returns the feed that gives this step, and calls `start` for a new one if need be."""
        running = self._running
        if running is None or self.step >= running[0].end:
            self.stop()
            feed = start(self.step)
            running = (feed, weakref.finalize(self, _close, feed, perprocess.current))
            self._running = running
        if self._ended:  # By another thread, which may have found no feed to stop.
            raise job.Cancelled
        return running[0]

    def stop(self) -> None:
        """Ends the feed. Another starts when one is asked for."""
        running = self._running
        self._running = None
        if running is not None:
            _, close = running
            close()

    def end(self) -> None:
        """Ends the feed, and lets no other start."""
        self._ended = True
        self.stop()


def _close(feed: Feed, process: object) -> None:
    if process is perprocess.current:  # After a fork, its thread and workers are the parent's.
        feed.close()
