"""`Loader`: batches as global `jax.Array`s, prefetched."""

import contextlib
import copy
import itertools
import logging
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import jax

from jaxstream import checks
from jaxstream.loader import state
from jaxstream.loader.cursor import Cursor
from jaxstream.loader.feed import Effort, Feed, Stats
from jaxstream.loader.libraries import Checkpointable, grain_dataset
from jaxstream.loader.placement import Shardings
from jaxstream.loader.schedule import Schedule
from jaxstream.pipeline.batches import Batches
from jaxstream.pipeline.definition import node_of
from jaxstream.pipeline.sample import Sampled
from jaxstream.samplers.sampler import is_one_hosts
from jaxstream.storage import job

_SPENT = (
    "this loader has given all of its %d steps, so this loop gets none; pass rewind=True to start again at each "
    "`for`, or repeat() the rows"
)

log = logging.getLogger("jaxstream")


class Loader(Checkpointable):
    """An iterator of dicts of `jax.Array`. Each host reads only the rows that its devices hold.

    `sharding` describes [batch, time, ...] and serves fields of every rank, or is a dict with one for each field; by
    default the batch is split over the mesh in context, or all devices. `microbatches=M` gives [M, batch / M, ...]
    arrays, where M may follow a schedule, {first step: M}. `time_major` gives [time, batch, ...]. `into(batch)` then
    gives what the loop gets.

    The first batch is that of `start_step`. With `rewind`, each `for` after the first starts again at step 0.

    Up to `prefetch` batches wait on the devices. `threads` run costly `map` functions, and `workers` processes run
    those that hold the GIL, each with that many threads. A wait of `warn_after` seconds is logged. None of these
    options changes which rows a step holds.

    >>> with Loader(js.records({"x": np.arange(64)}).batch(16), start_step=3) as loader:
    ...     [int(batch["x"].min()) for batch in loader], loader.step
    ([48], 4)
    """

    def __init__(
        self,
        batches: Batches,
        sharding: Shardings = None,
        *,
        start_step: int = 0,
        prefetch: int = 2,
        workers: int = 0,
        threads: int = 0,
        microbatches: int | Mapping[int, int] | None = None,
        time_major: bool = False,
        rewind: bool = False,
        into: Callable[[dict[str, Any]], Any] | None = None,
        warn_after: float = 30.0,
    ) -> None:
        if not isinstance(batches, Batches):
            raise TypeError(f"a Loader takes batches, not {type(batches).__name__}; call batch(size) on rows first")
        self._batches = node_of(batches)
        self._end = self._batches.end
        self._cursor = Cursor(checks.integer("start_step", start_step, 0, self._end))
        self._effort = Effort(
            checks.integer("prefetch", prefetch, 0, 4096),
            checks.integer("workers", workers, 0, 1024),
            checks.integer("threads", threads, 0, 1024),
        )
        if not (into is None or callable(into)):
            raise TypeError(f"into must be a function of a batch, such as lambda b: (b['x'], b['y']), not {into!r}")
        self._rewind, self._into, self._warn_after = checks.flag("rewind", rewind), into, float(warn_after)
        if not isinstance(microbatches, Mapping | None):
            checks.integer("microbatches", microbatches, 1)
        self._schedule = Schedule(self._batches, sharding, microbatches, checks.flag("time_major", time_major))
        # At step 0 a state may yet be restored, so only the shapes at the end are certain to come.
        last = self._end // 2 if self._batches.size is None else self._end - 1
        self._schedule.check(min(self.step or last, self._end - 1))
        self._check_shares()
        self._stats, self._closed = Stats(), False
        self._warned: set[str] = set()
        self._twins: weakref.WeakSet[Loader] = weakref.WeakSet()

    def _check_shares(self) -> None:
        sharded = any(isinstance(node, Sampled) and is_one_hosts(node.sampler) for node in self._batches.walk())
        placements = self._schedule.placements.values()
        spans_hosts = any(placement.spans_hosts for placement in placements)
        if spans_hosts and sharded:
            raise ValueError(
                "these rows are one host's shard already, and the loader would shard them again and lose data; "
                "drop the distributed sampler and use shuffle(seed), the same on every host"
            )
        if any(each.on_devices for each in placements) and not (spans_hosts or sharded) and jax.process_count() > 1:
            log.warning(
                "the job has %d hosts, but this loader's sharding has only this host's devices, so each host that "
                "does the same gets the same rows; build the mesh from jax.devices(), not jax.local_devices()",
                jax.process_count(),
            )

    @property
    def step(self) -> int:
        """The step of the next batch, which is the number consumed. Prefetched batches do not count."""
        return self._cursor.step

    @property
    def specs(self) -> list[dict[str, Any]]:
        """Every shape of batch, as `jax.ShapeDtypeStruct`s with their shardings, to compile ahead for each."""
        return self._schedule.specs

    @property
    def stats(self) -> Stats:
        return replace(self._stats)

    def __len__(self) -> int:
        """The steps of a whole pass, wherever the loader is in it."""
        if self._batches.size is None:
            raise TypeError("these batches repeat without end, so the loader has no length")
        return self._batches.size

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        cursor = self._cursor
        if self._rewind:
            if cursor.used:
                self._move(0)
            return map(next, itertools.repeat(self))  # Not the loader, which `islice` or `enumerate` would rewind.
        if cursor.used and cursor.step >= self._end > 0 and _SPENT not in self._warned:
            self._warned.add(_SPENT)
            log.warning(_SPENT, self._end)
        return self

    def __next__(self) -> Any:
        while True:
            cursor = self._cursor if self._cursor.process == os.getpid() else self._move(self.step)
            cursor.used = True
            with cursor.taking:
                try:
                    batch, failed = self._take(cursor)
                except BaseException as error:
                    cursor.stop()  # The step stays, so the next call tries it again.
                    if cursor is not self._cursor and isinstance(error, Exception | job.Cancelled):
                        continue
                    if isinstance(error, job.Cancelled):
                        raise ValueError("the loader was closed") from None
                    raise
            if cursor is self._cursor:  # Otherwise set_state came meanwhile, and this batch is of the old run.
                self._stats.batches += 1
                self._stats.failed_rows += failed
                return batch

    def _take(self, cursor: Cursor) -> tuple[Any, int]:
        if cursor.step >= self._end:
            raise StopIteration
        if self._closed:
            raise ValueError("the loader is closed")
        began = time.perf_counter()
        try:
            batch, failed = cursor.feed(self._start).take(cursor.step, self._warn_after)
            self._stats.wait_seconds += time.perf_counter() - began
            shaped = batch if self._into is None else self._into(batch)
        except StopIteration as error:  # From a user's function. It would end the loop as if the data had run out.
            raise RuntimeError(f"reading step {cursor.step} raised StopIteration") from error
        cursor.step += 1
        return shaped, failed

    def _start(self, step: int) -> Feed:
        self._schedule.check(step)
        steps, placement = self._schedule.at(step)
        return Feed(self._batches, placement, steps, self._effort, self._stats, self._warned)

    def _move(self, step: int) -> Cursor:
        if self._cursor.process != os.getpid():
            for placement in self._schedule.placements.values():
                placement.after_fork()
        left, cursor = self._cursor, Cursor(step)
        self._cursor = cursor
        left.end()
        return cursor

    def start_prefetch(self) -> None:
        """Starts to read now, and not at the first `next`, as while a model compiles."""
        cursor = self._cursor
        with cursor.taking, contextlib.suppress(job.Cancelled):
            if cursor.step < self._end and not self._closed and cursor.process == os.getpid():
                cursor.feed(self._start).start()

    def to_grain(self) -> Any:
        """A `grain.IterDataset`, which Keras takes. Each of its iterators is a new loader like this one, from this
        one's step, and leaves this one where it is. They add to its `stats`, and close with it."""
        return grain_dataset(self._twin)

    def _twin(self) -> "Loader":
        twin = copy.copy(self)
        twin._cursor, twin._twins = Cursor(self.step), weakref.WeakSet()
        self._twins.add(twin)
        return twin

    def get_state(self) -> dict[str, Any]:
        """A small, new JSON dict, equal on every host: the step, the definition, and the data's fingerprint."""
        return state.state_at(self._batches, self.step)

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Moves to a saved step. Refuses, saying what differs, if any step before it would not be the same.

        Any thread may call it. A `next` that is waiting then gives the batch of the saved step.
        """
        step = state.step_from(self._batches, saved)
        self._schedule.check(step)
        self._move(step)

    def check_hosts(self) -> None:
        """Raises on every host, naming the odd one, unless all have the same definition, data and step.

        This is the only time hosts communicate, so all of them must call it, at the same point.
        """
        state.check_hosts(self._batches, self.step)

    def close(self) -> None:
        """Ends the loader's threads and processes. The step and the state can still be read."""
        self._closed = True
        self._cursor.end()
        for twin in list(self._twins):
            twin.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._batches!r}, step={self.step})"
