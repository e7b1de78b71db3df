"""`Loader`: batches as global `jax.Array`s, prefetched."""

import time
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from jaxstream import checks
from jaxstream.loader import state
from jaxstream.loader.feed import Feed, Stats
from jaxstream.loader.placement import Placement, Shardings
from jaxstream.pipeline.batches import Batches
from jaxstream.pipeline.definition import node_of
from jaxstream.pipeline.sample import Sampled
from jaxstream.samplers.sampler import is_one_hosts


class Loader:
    """An iterator of dicts of `jax.Array`. Each host reads only the rows that its devices hold.

    `sharding` describes [batch, time, ...] and serves fields of every rank, or is a dict with one for each
    field; by default the batch is split over all devices. Up to `prefetch` batches wait on the devices.
    `workers` processes run costly `map` functions. `microbatches=M` gives [M, batch / M, ...] arrays, and
    `time_major` gives [time, batch, ...]. None of these options changes which rows a step holds.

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
        microbatches: int | None = None,
        time_major: bool = False,
        warn_after: float = 30.0,
    ) -> None:
        if not isinstance(batches, Batches):
            raise TypeError(f"a Loader takes batches, not {type(batches).__name__}; call batch(size) on rows first")
        self._batches = node_of(batches)
        self._end = self._batches.end
        self._step = checks.integer("start_step", start_step, 0, self._end)
        self._prefetch = checks.integer("prefetch", prefetch, 0, 4096)
        self._workers = checks.integer("workers", workers, 0, 1024)
        self._warn_after = float(warn_after)
        micro = None if microbatches is None else checks.integer("microbatches", microbatches, 1)
        self._placement = Placement(batches.specs, sharding, micro, checks.flag("time_major", time_major))
        samplers = (node.sampler for node in self._batches.walk() if isinstance(node, Sampled))
        if self._placement.spans_hosts and any(map(is_one_hosts, samplers)):
            raise ValueError(
                "these rows are one host's shard already, and the loader would shard them again and lose data; "
                "drop the distributed sampler and use shuffle(seed), the same on every host"
            )
        self._stats, self._closed = Stats(), False
        self._feed: tuple[Feed, weakref.finalize] | None = None

    @property
    def step(self) -> int:
        """The step of the next batch, which is the number consumed. Prefetched batches do not count."""
        return self._step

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
        if self._step >= self._end:
            self._stop()
            raise StopIteration
        if self._closed:
            raise ValueError("the loader is closed")
        began = time.perf_counter()
        try:
            if self._feed is None:
                feed = Feed(self._batches, self._placement, self._step, self._prefetch, self._workers, self._stats)
                self._feed = feed, weakref.finalize(self, feed.close)
            batch = self._feed[0].take(self._step, self._warn_after)
        except StopIteration as error:  # From a user's function. It would end the loop as if the data had run out.
            self._stop()
            raise RuntimeError(f"reading step {self._step} raised StopIteration") from error
        except BaseException:
            self._stop()  # The step stays, so the next call tries it again.
            raise
        self._step += 1
        self._stats.batches += 1
        self._stats.wait_seconds += time.perf_counter() - began
        return batch

    def _stop(self) -> None:
        running, self._feed = self._feed, None
        if running is not None:
            running[1]()

    def get_state(self) -> dict[str, Any]:
        """A small, new JSON dict, equal on every host: the step, the definition, and the data's fingerprint."""
        return state.state_at(self._batches, self._step)

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Moves to a saved step. Refuses, saying what differs, if any step before it would not be the same."""
        step = state.step_from(self._batches, saved)
        self._stop()
        self._step = step

    def check_hosts(self) -> None:
        """Raises on every host, naming the odd one, unless all have the same definition, data and step.

        This is the only time hosts communicate, so all of them must call it, at the same point.
        """
        state.check_hosts(self._batches, self._step)

    def close(self) -> None:
        """Ends the loader's threads and processes. The step and the state can still be read."""
        self._closed = True
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._batches!r}, step={self._step})"
