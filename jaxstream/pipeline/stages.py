"""`then`: batches after batches."""

from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces
from jaxstream.pipeline.agreement import check_agree
from jaxstream.pipeline.node import Hits, Node, Places, Query, Usage, distinct
from jaxstream.sources.fields import Spec


class Chained(Node):
    def __init__(self, first: Node, later: Node, at: int | None) -> None:
        if at is None and first.size is None:
            raise ValueError("the first stage is endless; give the step at which the next begins, as at=")
        self.parents = self.first, self.later = first, later
        self.at = first.end if at is None else checks.integer("at", at, 0, first.end)
        self.size = None if later.size is None else self.at + later.size
        if first.specs and later.specs:
            check_agree({"first": first.specs[0], "next": later.specs[0]}, shapes=False, what="stage")

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return distinct([*(self.first.specs if self.at else []), *self.later.specs])

    def drawn(self, start: int, stop: int) -> list[tuple[Node, int, int]]:
        return [(self.first, start, min(stop, self.at)), (self.later, max(start - self.at, 0), stop - self.at)]

    def plan(self, places: Places) -> Pieces:
        parts, early = [], places.position < self.at
        for stage, start, chosen in ((self.first, 0, early), (self.later, self.at, ~early)):
            if len(members := np.flatnonzero(chosen)):
                parts.append((members, stage.plan(places[members].moved(places.position[members] - start))))
        return Pieces.interleave(parts)

    def history(self, count: int) -> dict[str, Any]:
        if count <= self.at:
            return self.first.history(count)
        epochs, last = self.in_epochs(count - 1)
        return {
            "next stage from step": self.at,
            "first stage": self.first.history(max(epochs * (self.first.size or 0) + self.at, 1)),
            "next stage": self.later.history(max(epochs * (self.later.size or 0) + last + 1 - self.at, 1)),
            **self.wrapped(count, first=self.first.size),
        }

    def usage(self, count: int) -> Usage:
        def within(steps: int) -> Usage:
            return self.first.usage(min(steps, self.at)) + self.later.usage(max(steps - self.at, 0))

        return self.over_epochs(within, count)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        parts = []
        for stage, offset, end in ((self.first, 0, self.at), (self.later, self.at, stop)):
            low, high = max(start, offset) - offset, min(stop, end) - offset
            if low < high and source in stage.layouts():
                hits = stage.look_up(query, source, epochs, low, high)
                parts.append(hits._replace(position=hits.position + offset))
        return Hits.join(parts)

    def __repr__(self) -> str:
        return f"{self.first!r}.then({self.later!r}, at={self.at})"
