"""Some of the rows, or all of them in another order."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces
from jaxstream.order.arrays import matches
from jaxstream.order.hashing import keyed
from jaxstream.order.permutation import shuffled
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.node import Node, ParentSpan, Places
from jaxstream.pipeline.traits import Reshuffle, Traits
from jaxstream.samplers.sampler import (
    NoInverse,
    Sampler,
    drawn_at,
    is_one_hosts,
    positions_of,
    repeats_indices,
    summary_of,
)

_SCAN = 1 << 16  # Draws that `find` looks through at a time.


@dataclass(frozen=True, eq=False, repr=False)
class Sampled(Node):
    sampler: Sampler
    redraws: bool = False
    """Whether a row that has been through `random_map` may be drawn twice in an epoch."""
    shuffle_seed: int | None = None
    """The sampler's seed, if it is a plain shuffle. That is one permutation, so `plan` need not ask the sampler."""

    def __post_init__(self) -> None:
        if self.sampler.num_records != self.parent.size:
            raise ValueError(
                f"the sampler draws from {self.sampler.num_records} records, but there are {self.parent.size} rows"
            )

    @cached_property
    def size(self) -> int:
        return len(self.sampler)

    @cached_property
    def _scatters(self) -> bool:
        """Whether the sampler parts rows from their neighbours, as all do but a sequence and a shuffle of blocks."""
        return self.shuffle_seed is not None or (_first_in_sequence(self.sampler) is None and not self.traits.streams)

    def plan(self, places: Places) -> Pieces:
        if self.shuffle_seed is not None and len(places):
            positions = shuffled(places.position, self.size, self.shuffle_seed, "shuffle", places.order_epoch)
        else:
            positions = drawn_at(self.sampler, places.position, places.order_epoch)
        draw = places.draw
        if self.redraws:
            draw = keyed(0, "draws", places.position, 0 if draw is None else draw)
        scattered = places.scattered or self._scatters
        return self.parent.plan(replace(places, position=positions, sampled=True, draw=draw, scattered=scattered))

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        hits = self.parent.look_up(replace(query, sampled=True), source, epochs, 0, self.parent.end)
        if not len(hits.position) or not self.size:
            return Hits.join([])
        try:
            which, positions = positions_of(self.sampler, hits.position, epochs[hits.epoch_index])
        except NoInverse:
            query.will_scan()
            return _scanned(self.sampler, hits, epochs, start, stop)
        return hits.where(which).at(positions)

    def history(self, count: int) -> dict[str, Any]:
        epochs = -(-count // max(self.end, 1))
        return {"sampler": summary_of(self.sampler), "of": self.parent.history(min(epochs * self.parent.end, LIMIT))}

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        first = _first_in_sequence(self.sampler)
        if first is not None:
            return [ParentSpan(self.parent, first + start, first + stop)]
        times = (stop - start) / max(self.parent.end, 1)
        return [ParentSpan(self.parent, 0, self.parent.end if times else 0, times, scattered=True)]

    @cached_property
    def traits(self) -> Traits:
        below = self.parent.traits
        first = _first_in_sequence(self.sampler)
        return replace(
            below.scattered() if first is None else below.shifted(first),
            one_hosts=below.one_hosts or is_one_hosts(self.sampler),
            streams=summary_of(self.sampler).get("streams") if first is None else below.streams,
            reshuffle=_reshuffle_of(self.sampler, self.parent) or below.reshuffle,
            repeat_tests=(*below.repeat_tests, partial(repeats_indices, self.sampler)),
        )

    def __repr__(self) -> str:
        return f"{self.parent!r}.sample({self.sampler!r})"


def _first_in_sequence(sampler: Sampler) -> int | None:
    """Returns the first index of a sampler that gives consecutive ones, and None for any other."""
    options = summary_of(sampler)
    return options.get("start_index") if isinstance(options["source"], int) else None


def _reshuffle_of(sampler: Sampler, rows: Node) -> Reshuffle | None:
    """Returns how the sampler, or one inside it, draws a new order in each epoch, if one does."""
    options = summary_of(sampler)
    while isinstance(options, dict):
        if "seed" in options and options.get("shuffle", True) and options.get("reshuffle_each_epoch", True):
            unit = options.get("num_per_class", 1)
            if "streams" not in options:
                return Reshuffle(options["seed"], unit, unit)
            edges = rows.traits.block_edges
            block = options.get("block") or rows.end // max(0 if edges is None else len(edges) - 1, 1)
            return Reshuffle(options["seed"], stretch=options["streams"] * block)
        options = options["source"]
    return None


def _scanned(sampler: Sampler, hits: Hits, epochs: Array, start: int, stop: int) -> Hits:
    """Returns the positions in [start, stop) at which the sampler draws the rows of `hits`, by going through them."""
    sought, numbers = np.unique(hits.position, return_inverse=True)
    keys = hits.epoch_index * len(sought) + numbers
    order = np.argsort(keys)
    keys = keys[order]
    total = len(epochs) * (stop - start)
    found = []
    for first in range(0, total, _SCAN):
        epoch_index, position = np.divmod(np.arange(first, min(first + _SCAN, total)), stop - start)
        drawn = drawn_at(sampler, position + start, epochs[epoch_index])
        near = np.flatnonzero(np.isin(drawn, sought))
        which, hit = matches(keys, epoch_index[near] * len(sought) + np.searchsorted(sought, drawn[near]))
        found.append(hits.where(order[hit]).at(position[near[which]] + start))
    return Hits.join(found)
