"""One unbroken run of steps on their way to the devices, made ahead of need."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxstream import rules
from jaxstream.loader.placement import Placement
from jaxstream.loader.schedule import Schedule
from jaxstream.loader.smallsteps import READ_BYTES, ROOM, Held, SmallSteps, placed_together
from jaxstream.loader.stacks import read_stack
from jaxstream.loader.workers import Workers
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.reader import Reader, Steps, one_step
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
        batches: How many batches the loop has taken. With `steps`, each step of a stack counts.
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


class Placed(NamedTuple):
    """What one `next` gives: a batch on the devices, or with `steps` a stack of them."""

    batch: dict[str, Any]
    steps: int
    failed_rows: int
    room: int = 0
    """How much of the feed's room it takes until the loop has it."""


class _Handover(NamedTuple):
    """What the thread hands over: a batch on the devices, or small ones to be placed. The rest is for each batch."""

    batches: list[dict[str, Any]]
    held: Held | None
    steps: int
    failed_rows: int
    room: int


class Feed:
    """Gives some steps in turn. After an error it is of no more use, and the loader makes another.

    The threads talk through `SimpleQueue`s, which Ctrl-C cannot leave half changed, as it can a `Condition`.
    """

    def __init__(
        self,
        batches: Node,
        schedule: Schedule,
        placement: Placement,
        steps: range,
        options: FeedOptions,
        stats: Stats,
        warned: set[str],
    ) -> None:
        self.end = steps.stop
        self._schedule = schedule
        self._placement = placement
        self._options = options
        self._stats = stats
        self._reader = Reader(batches, placement.rows.__getitem__, ahead=options.prefetch > 0, threads=options.threads)
        self._workers = None
        if options.workers:
            self._workers = Workers(batches, placement.rows, steps, options.workers, warned)
        self._job = job.Job(threads=options.threads)
        self._doing = _READING
        self._bytes_counted = 0
        self._next = steps.start  # The step that the thread makes next.
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()  # What `_make` has given or raised.
        self._collected: deque[Any] = deque()  # The next few of those, each `Placed` or an error.
        self._small_steps = SmallSteps(placement) if options.prefetch else None
        self._at_once = 1  # How many steps may be read together, which is more than one while batches are held.
        # The room has `prefetch` times `ROOM` units. Only one thread writes each of these counts.
        self._room_filled = 0
        self._room_freed = 0
        self._taken = 0
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting_or_ending = threading.Lock()

    def _read(self, step: int, most: int) -> Steps:
        if most == 1 or self._workers is not None:
            return one_step(*(self._workers or self._reader).read(step))
        return self._reader.read_several(step, most, READ_BYTES)

    def _read_next(self, step: int) -> tuple[Steps, int]:
        """Returns what one `next` gives from this step on, or several do, and how many steps each of them has."""
        if not self._placement.stacked:
            return self._read(step, min(self._at_once, self.end - step)), 1
        count = self._schedule.steps_at_once(step, self.end)
        stack = read_stack(self._read, range(step, step + count))
        return one_step(stack.size, stack.arrays), count

    def _make(self, step: int) -> Iterable[_Handover]:
        """Reads one or more batches, from this step on. Those that are not held are placed as they are asked for."""
        began = time.perf_counter()
        self._job.failed_rows = 0
        self._doing = _READING
        with jax.profiler.TraceAnnotation("jaxstream read", step=step):
            read, steps = self._read_next(step)
        self._stats.read_seconds += time.perf_counter() - began
        # Other feeds add to the same stats, and reads that run ahead add to the job at any time.
        bytes_read = self._job.bytes_read
        self._stats.bytes_read += bytes_read - self._bytes_counted
        self._bytes_counted = bytes_read
        failed_rows = self._job.failed_rows  # Steps in which a row can fail are read alone.
        self._doing = "its transfer to the devices"
        held = None
        if self._small_steps is not None and self._small_steps.is_quick(self._taken):
            held = self._small_steps.held(read, (self.end - step) // steps)
        self._at_once = 1 if held is None else held.readable_at_once
        if held is not None:
            return [_Handover([], held, steps, failed_rows, min(held.nbytes * self._options.prefetch, ROOM))]
        batches = (self._put(step + number, read, number) for number in range(read.length))
        return (_Handover([batch], None, steps, failed_rows, ROOM) for batch in batches)

    def _put(self, step: int, read: Steps, number: int) -> dict[str, Any]:
        with self._transferring(step):
            batch = self._placement.put(read.size, {name: stack[number] for name, stack in read.arrays.items()})
            for array in batch.values():
                if isinstance(array, jax.Array):
                    array.block_until_ready()
        return batch

    @contextlib.contextmanager
    def _transferring(self, step: int) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with jax.profiler.TraceAnnotation("jaxstream transfer", step=step):
                yield
        except Exception as error:
            error.add_note(f"jaxstream was placing step {step}")
            raise
        self._stats.transfer_seconds += time.perf_counter() - began

    def _run(self) -> None:
        job.current.set(self._job)
        with rules.allow(*self._options.allowed):
            while self._wait_for_room():
                try:
                    for made in self._make(self._next):
                        count = 1 if made.held is None else made.held.length
                        self._room_filled += count * made.room
                        self._next += count * made.steps
                        self._ready.put(made)
                    del made  # Or its memory would be kept after the loop has let go of it.
                except BaseException as error:
                    self._next = self.end
                    self._ready.put(error)

    def _is_full(self) -> bool:
        return self._room_filled - self._room_freed >= self._options.prefetch * ROOM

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

    def take(self, step: int) -> Placed:
        """Returns the batch of the step whose turn it is."""
        if not self._options.prefetch:
            return self._make_here(step)
        if not self._collected:
            self._collect(step)
        self._job.check()
        placed = self._collected.popleft()
        if isinstance(placed, BaseException):
            raise placed
        self._taken += 1
        self._room_freed += placed.room
        if self._thread is None or not self._collected:
            self.start()
        return placed

    def _collect(self, step: int) -> None:
        """Waits for this step. If it is held, it is placed with those after it that are ready, and no others."""
        self._job.check()
        if self._ready.empty():
            self.start()
        try:
            entries = [self._ready.get(timeout=self._options.warn_after)]
        except queue.Empty:
            _warn_of_wait(step, self._options.warn_after, self._job.waiting_for or self._doing)
            entries = [self._ready.get()]
        held: list[Held] = []
        count = 0
        with contextlib.suppress(queue.Empty):
            while isinstance(entries[-1], _Handover) and entries[-1].held is not None:
                held.append(entries[-1].held)
                count += held[-1].length
                if held[-1].are_enough(count):
                    break
                entries.append(self._ready.get_nowait())
        self._job.check()
        if held:
            with self._transferring(step):
                for made, batches in zip(entries, placed_together(held, self._placement), strict=False):
                    made.batches.extend(batches)
        for made in entries:
            if isinstance(made, BaseException):
                self._collected.append(made)
            else:
                self._collected += [Placed(batch, made.steps, made.failed_rows, made.room) for batch in made.batches]

    def _make_here(self, step: int) -> Placed:
        began = time.perf_counter()
        outer = job.current.set(self._job)
        try:
            with rules.allow(*self._options.allowed) if self._options.allowed else contextlib.nullcontext():
                [made] = self._make(step)
        finally:
            job.current.reset(outer)
        waited = time.perf_counter() - began
        if waited > self._options.warn_after:
            _warn_of_wait(step, waited, f"{_READING}, with no prefetch")
        return Placed(made.batches[0], made.steps, made.failed_rows)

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
