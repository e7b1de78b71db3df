"""The node that makes a row of each record of a source."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces, SourceUse
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import Census, Leaf
from jaxstream.pipeline.node import Places, Specs
from jaxstream.pipeline.traits import Traits
from jaxstream.sources.source import Source


@dataclass(frozen=True, eq=False, repr=False)
class Records(Leaf):
    """A record in each row."""

    source: Source

    @cached_property
    def size(self) -> int:
        return len(self.source)

    def specs(self, within: range | None = None) -> Specs:
        return [self.source.spec]

    def plan(self, places: Places) -> Pieces:
        return Pieces.of(
            SourceUse(self.source), place=np.arange(len(places)), epoch=places.epoch, record=places.position
        )

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        return Hits.in_every_epoch(epochs, query.documents, query.documents)

    def history(self, count: int) -> dict[str, Any]:
        return {"records": self.size, "data": self.source}

    @property
    def traits(self) -> Traits:
        return Traits({"": [self]}, sources=[self.source], block_edges=self.source.group_edges)

    def census(self) -> Census:
        return Census("records", self.size)

    def __repr__(self) -> str:
        return f"records(<{self.size:,} records>)"
