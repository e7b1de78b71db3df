"""`Loader`: batches as global `jax.Array`s, prefetched."""

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import jax

from jaxstream import checks
from jaxstream.loader import state
from jaxstream.loader.cursor import Cursor
from jaxstream.loader.feed import Effort, Feed, Stats
from jaxstream.loader.placement import Placement, Shardings
from jaxstream.pipeline.batches import Batches
from jaxstream.pipeline.definition import node_of
from jaxstream.pipeline.sample import Sampled
from jaxstream.pipeline.sizes import all_sizes, sizes_between
from jaxstream.samplers.sampler import is_one_hosts
from jaxstream.storage import job

log = logging.getLogger("jaxstream")


class Loader:
    """An iterator of dicts of `jax.Array`. Each host reads only the rows that its devices hold.

    `sharding` describes [batch, time, ...] and serves fields of every rank, or is a dict with one for each
    field; by default the batch is split over the mesh in context, or all devices. Up to `prefetch` batches wait on
    the devices. `workers` processes run costly `map` functions. `microbatches=M` gives [M, batch / M, ...] arrays,
    and `time_major` gives [time, batch, ...]. None of these options changes which rows a step holds.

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
        microbatches: int | None = None,
        time_major: bool = False,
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
        self._warn_after = float(warn_after)
        micro = None if microbatches is None else checks.integer("microbatches", microbatches, 1)
        self._placement = Placement(batches.specs, sharding, micro, checks.flag("time_major", time_major))
        # At step 0 a state may yet be restored, so only the sizes at the end are certain to come.
        last = self._end // 2 if self._batches.size is None else self._end - 1
        self._check_sizes(min(self.step or last, self._end - 1))
        self._check_shares()
        self._stats, self._closed = Stats(), False
        self._warned: set[str] = set()

    def _check_sizes(self, step: int) -> None:
        self._placement.check(sizes_between(self._batches, step, self._end) if self._end else all_sizes(self._batches))

    def _check_shares(self) -> None:
        sharded = any(isinstance(node, Sampled) and is_one_hosts(node.sampler) for node in self._batches.walk())
        if self._placement.spans_hosts and sharded:
            raise ValueError(
                "these rows are one host's shard already, and the loader would shard them again and lose data; "
                "drop the distributed sampler and use shuffle(seed), the same on every host"
            )
        if self._placement.on_devices and not self._placement.spans_hosts and not sharded and jax.process_count() > 1:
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
        return [dict(spec) for spec in self._placement.specs]

    @property
    def stats(self) -> Stats:
        return replace(self._stats)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        while True:
            cursor = self._cursor
            if cursor.process != os.getpid():
                self._move(cursor.step)
                continue
            with cursor.taking:
                try:
                    batch = self._take(cursor)
                except BaseException as error:
                    cursor.stop()  # The step stays, so the next call tries it again.
                    if cursor is not self._cursor and isinstance(error, Exception | job.Cancelled):
                        continue
                    if isinstance(error, job.Cancelled):
                        raise ValueError("the loader was closed") from None
                    raise
            if cursor is self._cursor:  # Otherwise set_state came meanwhile, and this batch is of the old run.
                self._stats.batches += 1
                return batch

    def _take(self, cursor: Cursor) -> dict[str, Any]:
        if cursor.step >= self._end:
            raise StopIteration
        if self._closed:
            raise ValueError("the loader is closed")
        began = time.perf_counter()
        try:
            batch = cursor.feed(self._start).take(cursor.step, self._warn_after)
        except StopIteration as error:  # From a user's function. It would end the loop as if the data had run out.
            raise RuntimeError(f"reading step {cursor.step} raised StopIteration") from error
        cursor.step += 1
        self._stats.wait_seconds += time.perf_counter() - began
        return batch

    def _start(self, step: int) -> Feed:
        self._check_sizes(step)
        return Feed(self._batches, self._placement, range(step, self._end), self._effort, self._stats, self._warned)

    def _move(self, step: int) -> None:
        if self._cursor.process != os.getpid():
            self._placement.after_fork()
        left, self._cursor = self._cursor, Cursor(step)
        left.end()

    def get_state(self) -> dict[str, Any]:
        """A small, new JSON dict, equal on every host: the step, the definition, and the data's fingerprint."""
        return state.state_at(self._batches, self.step)

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Moves to a saved step. Refuses, saying what differs, if any step before it would not be the same.

        Any thread may call it. A `next` that is waiting then gives the batch of the saved step.
        """
        step = state.step_from(self._batches, saved)
        self._check_sizes(step)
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._batches!r}, step={self.step})"
