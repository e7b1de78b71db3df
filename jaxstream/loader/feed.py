"""One unbroken run of steps on their way to the devices, made ahead of need."""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import jax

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
class Effort:
    """How a loader does its work. None of it changes a batch."""

    prefetch: int
    workers: int
    threads: int


class Feed:
    """After an error it is of no more use: the loader makes another, from the step that failed."""

    def __init__(
        self, batches: Node, placement: Placement, steps: range, effort: Effort, stats: Stats, warned: set[str]
    ) -> None:
        self._placement, self._depth, self._stats = placement, effort.prefetch, stats
        self._next, self.end = steps.start, steps.stop
        self._reader = Reader(batches, placement.rows.__getitem__, ahead=self._depth > 0)
        self._workers = Workers(batches, placement.rows, steps, effort.workers, warned) if effort.workers else None
        self._job, self._doing, self._bytes_counted = job.Job(threads=effort.threads), _READING, 0
        self._ready: deque[Any] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def _make(self, step: int) -> tuple[dict[str, Any], int]:
        """The batch, and how many of its rows failed."""
        began, self._job.failed_rows = time.perf_counter(), 0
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
        before, self._bytes_counted = self._bytes_counted, self._job.bytes_read
        self._stats.bytes_read += self._bytes_counted - before
        return batch, self._job.failed_rows

    def _has_work(self) -> bool:
        return self._job.cancelled.is_set() or len(self._ready) < self._depth

    def _run(self) -> None:
        job.current.set(self._job)
        while True:
            with self._changed:
                idle = time.monotonic() + _IDLE
                while not self._has_work() and time.monotonic() < idle:
                    self._changed.wait(_POLL)
                if self._job.cancelled.is_set() or len(self._ready) >= self._depth or self._next >= self.end:
                    self._thread = None
                    return
            try:
                made: Any = self._make(self._next)
                self._next += 1
            except BaseException as error:
                made, self._next = error, self.end
            with self._changed:
                self._ready.append(made)
                self._changed.notify_all()
            del made

    def _wake(self) -> None:
        if not self._ready:
            self._changed.notify_all()
        if self._thread is None and self._next < self.end:
            self._thread = threading.Thread(target=self._run, name="jaxstream-prefetch", daemon=True)
            self._thread.start()

    def _warn(self, step: int, seconds: float, cause: str) -> None:
        log.warning("the training loop has waited %.1f s for step %d, which waits for %s", seconds, step, cause)

    def start(self) -> None:
        if self._depth:
            with self._changed:
                self._wake()

    def take(self, step: int, warn_after: float) -> tuple[dict[str, Any], int]:
        if not self._depth:
            began, outer = time.perf_counter(), job.current.set(self._job)
            try:
                made = self._make(step)
            finally:
                job.current.reset(outer)
            if (waited := time.perf_counter() - began) > warn_after:
                self._warn(step, waited, f"{_READING}, with no prefetch")
            return made
        with self._changed:
            if not self._ready:
                self._wake()
                if not self._changed.wait_for(self._has_news, min(warn_after, threading.TIMEOUT_MAX)):
                    self._warn(step, warn_after, self._job.waiting_for or self._doing)
                    self._changed.wait_for(self._has_news)
            self._job.check()
            made = self._ready.popleft()
            self._wake()
        if isinstance(made, BaseException):
            raise made
        return made

    def _has_news(self) -> bool:
        return bool(self._ready) or self._job.cancelled.is_set()

    def close(self) -> None:
        with self._changed:
            self._job.cancelled.set()
            self._changed.notify_all()
            thread = self._thread
        if self._workers is not None:
            self._workers.close()  # First, because the thread may be waiting for one.
        if thread is not None and thread is not threading.current_thread():
            thread.join(_PATIENCE)  # A call into a user's code cannot be interrupted; it ends the thread on return.
        with self._changed:
            self._ready.clear()
