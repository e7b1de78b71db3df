"""Parts of some rows, which hold the same rows in every epoch. A split makes contiguous ones."""

from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.node import Node, ParentSpan, Places
from jaxstream.pipeline.traits import Traits
from jaxstream.samplers.blocks import WholeBlockShuffle
from jaxstream.samplers.sampler import Sampler, drawn_at, positions_of

_FEWEST_STRETCHES = 16  # A later epoch's order is made of at least this many stretches of the first epoch's.


@dataclass(frozen=True, eq=False, repr=False)
class Part(Node):
    """Some of the rows below, as their first epoch has them, so that no row changes parts."""

    _: KW_ONLY
    reorders: bool = True
    """Whether later epochs have an order of their own, where the rows below would have had one."""

    @abstractmethod
    def below(self, positions: Array) -> Array:
        """Returns where these rows of the first epoch are among the rows below. The order is kept."""

    @abstractmethod
    def own(self, hits: Hits) -> Hits:
        """Returns the hits among the rows below that are in this part, at their positions here."""

    @cached_property
    def _later_order(self) -> Sampler | None:
        below = self.parent.traits
        if not self.reorders or below.reshuffle is None or below.timings or not self.size:
            return None
        seed, unit, stretch = below.reshuffle
        block = max(min(stretch, self.end // _FEWEST_STRETCHES) // unit, 1) * unit
        first = min(-int(self.below(np.arange(1))[0]) % block, self.end)
        return WholeBlockShuffle(self.end, seed=seed, streams=1, block=block, first=first)

    def plan(self, places: Places) -> Pieces:
        positions = places.position
        if not places.sampled and places.order_epoch.any() and self._later_order is not None:
            moved = drawn_at(self._later_order, positions, places.order_epoch)
            positions = np.where(places.order_epoch > 0, moved, positions)
        pinned = np.zeros_like(places.epoch)
        return self.parent.plan(replace(places, position=self.below(positions), order_epoch=pinned))

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        order = None if query.sampled or not epochs.any() else self._later_order
        rows = range(self.end)[start:stop] if order is None else range(self.end)
        if not rows:
            return Hits.join([])
        first, last = self.below(np.array([rows[0], rows[-1]])).tolist()
        hits = self.own(self.parent.look_up(query, source, np.zeros(1, np.int64), first, last + 1))
        hits = Hits.in_every_epoch(epochs, hits.position, hits.document)
        if order is None or not len(hits.position):
            return hits
        _, moved = positions_of(order, hits.position, epochs[hits.epoch_index])
        return hits.at(np.where(epochs[hits.epoch_index] > 0, moved, hits.position))


@dataclass(frozen=True, eq=False, repr=False)
class Split(Part):
    """The positions `span` of the `whole` rows below."""

    span: range
    whole: int

    def __post_init__(self) -> None:
        if self.parent.size != self.whole:
            raise ValueError(f"a part of {self.whole} rows cannot be taken from {self.parent.size}")

    @cached_property
    def size(self) -> int:
        return len(self.span)

    def below(self, positions: Array) -> Array:
        return positions + self.span.start

    def own(self, hits: Hits) -> Hits:
        return hits.at(hits.position - self.span.start)

    def history(self, count: int) -> dict[str, Any]:
        return {
            "part": f"rows {self.span.start} to {self.span.stop}",
            **self.wrapped(count, whole=self.whole),
            "of": self.parent.history(self.span.stop),
        }

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        return [ParentSpan(self.parent, self.span.start + start, self.span.start + stop)]

    @cached_property
    def traits(self) -> Traits:
        below = self.parent.traits
        starts = below.block_starts
        if starts is not None:
            first = (starts.start - self.span.start) % starts.step
            starts = range(min(first, self.size), self.size, starts.step)
        edges = below.block_edges
        if edges is not None:
            edges = np.unique(np.clip(edges - self.span.start, 0, self.size))
        return replace(below.shifted(self.span.start), block_starts=starts, block_edges=edges)

    def __repr__(self) -> str:
        return f"{self.parent!r}[{self.span.start}:{self.span.stop}]"
