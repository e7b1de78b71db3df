"""`then`: batches after batches."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces
from jaxstream.pipeline.agreement import check_agree
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.node import Node, ParentSpan, Places, Specs, distinct
from jaxstream.pipeline.traits import Traits, joined


@dataclass(frozen=True, eq=False, repr=False)
class Chained(Node):
    """The first `at` steps of its first parent, and then all of its second."""

    at: int

    def __post_init__(self) -> None:
        first, later = (stage.specs() for stage in self.parents)
        if first and later:
            check_agree({"first": first[0], "next": later[0]}, shapes=False, what="stage")

    @cached_property
    def _all_specs(self) -> Specs:
        first, later = self.parents
        return distinct([*(first.specs() if self.at else []), *later.specs()])

    @cached_property
    def size(self) -> int | None:
        later = self.parents[1]
        return None if later.size is None else self.at + later.size

    def specs(self, within: range | None = None) -> Specs:
        return [dict(spec) for spec in self._all_specs] if within is None else super().specs(within)

    def plan(self, places: Places) -> Pieces:
        early = places.position < self.at
        parts = []
        for stage, start, chosen in zip(self.parents, (0, self.at), (early, ~early), strict=True):
            members = np.flatnonzero(chosen)
            if len(members):
                parts.append((members, stage.plan(places[members].moved(places.position[members] - start))))
        return Pieces.interleave(parts)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        parts = []
        for offset, span in zip((0, self.at), self.spans(start, stop), strict=True):
            if span.start < span.stop and source in span.parent.traits.layouts:
                hits = span.parent.look_up(query, source, epochs, span.start, span.stop)
                parts.append(hits.at(hits.position + offset))
        return Hits.join(parts)

    def history(self, count: int) -> dict[str, Any]:
        first, later = self.parents
        if count <= self.at:
            return first.history(count)
        epochs, last = self.in_epochs(count - 1)
        return {
            "next stage from step": self.at,
            "first stage": first.history(max(epochs * (first.size or 0) + self.at, 1)),
            "next stage": later.history(max(epochs * (later.size or 0) + last + 1 - self.at, 1)),
            **self.wrapped(count, first=first.size),
        }

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        first, later = self.parents
        return [
            ParentSpan(first, start, min(stop, self.at), interrupts=True),
            ParentSpan(later, max(start - self.at, 0), stop - self.at),
        ]

    @cached_property
    def traits(self) -> Traits:
        parts = [stage.traits for stage in self.parents]
        used = [span.parent.traits for span in self.spans(0, self.end) if span.start < span.stop]
        first, later = parts
        jumps = [*(step for step in first.jumps if step < self.at), *(step + self.at for step in later.jumps)]
        return replace(joined(parts, used, ["", ""]), jumps=tuple(jumps))

    def __repr__(self) -> str:
        first, later = self.parents
        return f"{first!r}.then({later!r}, at={self.at})"
