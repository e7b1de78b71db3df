"""One unbroken run of steps on their way to the devices, made ahead of need."""

import contextlib
import logging
import queue
import threading
import time
from dataclasses import dataclass
from typing import Any

import jax

from jaxstream import rules
from jaxstream.loader.placement import Placement
from jaxstream.loader.workers import Workers
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.reader import Reader
from jaxstream.storage import job

_IDLE = 1.0  # A thread with nothing to do for this long ends, so a loop that breaks out leaves none behind.
_POLL = 0.002  # The thread looks for room by itself: waking it would cost the training loop time at every step.
_PATIENCE = 2.0  # How many seconds `close` waits for the thread.
_READING = "its rows to be read"

log = logging.getLogger("jaxstream")


@dataclass
class Stats:
    """What a loader has done so far on this host, as `loader.stats` gives it.

    Attributes:
        batches: How many batches the loop has taken.
        wait_seconds: How long the loop has waited for them. If this keeps growing after the first few batches, the
            loader is what limits the training.
        read_seconds: The time spent reading rows and running `map` functions, or waiting for workers to do so. It
            includes prefetched batches.
        transfer_seconds: The time spent putting batches on the devices. It includes prefetched batches.
        bytes_read: The bytes of tokens and records that were asked for, prefetched batches included. It is not the
            traffic to a store, where neighbouring reads are merged or come from a cache.
        failed_rows: How many of this host's rows `on_error="mask"` has turned into filler, in the batches that the
            loop has taken.
    """

    batches: int = 0
    wait_seconds: float = 0.0
    read_seconds: float = 0.0
    transfer_seconds: float = 0.0
    bytes_read: int = 0
    failed_rows: int = 0


@dataclass(frozen=True)
class FeedOptions:
    """How a loader does its work. None of it changes a batch."""

    prefetch: int
    workers: int
    threads: int
    warn_after: float
    allowed: frozenset[str]


class Feed:
    """Gives some steps in turn. After an error it is of no more use, and the loader makes another.

    The threads talk through `SimpleQueue`s, which Ctrl-C cannot leave half changed, as it can a `Condition`.
    """

    def __init__(
        self, batches: Node, placement: Placement, steps: range, options: FeedOptions, stats: Stats, warned: set[str]
    ) -> None:
        self.end = steps.stop
        self._placement = placement
        self._options = options
        self._stats = stats
        self._reader = Reader(batches, placement.rows.__getitem__, ahead=options.prefetch > 0)
        self._workers = None
        if options.workers:
            self._workers = Workers(batches, placement.rows, steps, options.workers, warned)
        self._job = job.Job(threads=options.threads)
        self._doing = _READING
        self._bytes_counted = 0
        self._next = steps.start  # The step that the thread makes next.
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()  # What `_make` has returned or raised.
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting_or_ending = threading.Lock()

    def _make(self, step: int) -> tuple[dict[str, Any], int]:
        """Returns the batch, and how many of its rows failed."""
        began = time.perf_counter()
        self._job.failed_rows = 0
        self._doing = _READING
        with jax.profiler.TraceAnnotation("jaxstream read", step=step):
            size, rows = (self._workers or self._reader).read(step)
        read = time.perf_counter()
        self._doing = "its transfer to the devices"
        try:
            with jax.profiler.TraceAnnotation("jaxstream transfer", step=step):
                batch = self._placement.put(size, rows)
                for array in batch.values():
                    if isinstance(array, jax.Array):
                        array.block_until_ready()
        except Exception as error:
            error.add_note(f"jaxstream was placing step {step}")
            raise
        self._stats.read_seconds += read - began
        self._stats.transfer_seconds += time.perf_counter() - read
        # Other feeds add to the same stats, and reads that run ahead add to the job at any time.
        bytes_read = self._job.bytes_read
        self._stats.bytes_read += bytes_read - self._bytes_counted
        self._bytes_counted = bytes_read
        return batch, self._job.failed_rows

    def _run(self) -> None:
        job.current.set(self._job)
        with rules.allow(*self._options.allowed):
            while self._wait_for_room():
                try:
                    self._ready.put(self._make(self._next))
                    self._next += 1
                except BaseException as error:
                    self._next = self.end
                    self._ready.put(error)

    def _is_full(self) -> bool:
        return self._ready.qsize() >= self._options.prefetch

    def _wait_for_room(self) -> bool:
        """Returns whether the thread is to make another batch. If not, the next `start` makes a new thread."""
        idle = time.monotonic() + _IDLE
        while self._is_full() and not self._job.cancelled.is_set() and time.monotonic() < idle:
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=_POLL)
        with self._starting_or_ending:
            if self._is_full() or self._job.cancelled.is_set() or self._next >= self.end:
                self._thread = None
                return False
        return True

    def start(self) -> None:
        """Sees that the thread is at work, if there is to be one."""
        if not self._options.prefetch:
            return
        if self._ready.empty() and self._wakeups.empty():
            self._wakeups.put(None)
        with self._starting_or_ending:
            if self._thread is None and self._next < self.end:
                self._thread = threading.Thread(target=self._run, name="jaxstream-prefetch", daemon=True)
                _start_thread(self._thread)

    def take(self, step: int) -> tuple[dict[str, Any], int]:
        """Returns the batch of the step whose turn it is, and how many of its rows failed."""
        if not self._options.prefetch:
            return self._make_here(step)
        self._job.check()
        if self._ready.empty():
            self.start()
        try:
            made = self._ready.get(timeout=self._options.warn_after)
        except queue.Empty:
            _warn_of_wait(step, self._options.warn_after, self._job.waiting_for or self._doing)
            made = self._ready.get()
        self._job.check()
        self.start()
        if isinstance(made, BaseException):
            raise made
        return made

    def _make_here(self, step: int) -> tuple[dict[str, Any], int]:
        began = time.perf_counter()
        outer = job.current.set(self._job)
        try:
            with rules.allow(*self._options.allowed) if self._options.allowed else contextlib.nullcontext():
                made = self._make(step)
        finally:
            job.current.reset(outer)
        waited = time.perf_counter() - began
        if waited > self._options.warn_after:
            _warn_of_wait(step, waited, f"{_READING}, with no prefetch")
        return made

    def close(self) -> None:
        self._job.cancelled.set()
        self._wakeups.put(None)
        with contextlib.suppress(queue.Empty):
            while True:
                self._ready.get_nowait()
        self._ready.put(None)  # This wakes a `take` that is waiting.
        if self._workers is not None:
            self._workers.close()  # Before the join, because the thread may be waiting for one.
        thread = self._thread
        # Ctrl-C may have come before the thread could start.
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            thread.join(_PATIENCE)  # A call into a user's code cannot be interrupted; it ends the thread on return.


def _start_thread(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # It came while `start` had let go of a lock.
            raise error.__context__ from None
        raise


def _warn_of_wait(step: int, seconds: float, cause: str) -> None:
    log.warning("the training loop has waited %.1f s for step %d, which waits for %s", seconds, step, cause)
