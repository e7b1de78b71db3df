"""The node that makes a row of each record of a source."""

from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces, Track
from jaxstream.layouts.base import Layout
from jaxstream.pipeline.node import Census, Hits, Places, Query
from jaxstream.sources.fields import Spec
from jaxstream.sources.source import Source


class Records(Layout):
    """A record in each row."""

    def __init__(self, source: Source) -> None:
        self.source, self.leaf_sources, self.size = source, [source], len(source)

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [self.source.spec]

    @property
    def group_edges(self) -> Array | None:
        return self.source.group_edges

    def plan(self, places: Places) -> Pieces:
        return Pieces.of(Track(self.source), place=np.arange(len(places)), epoch=places.epoch, record=places.position)

    def history(self, count: int) -> dict[str, Any]:
        return {"records": self.size, "data": self.source.fingerprint}

    def census(self) -> Census:
        return Census("records", self.end)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        return Hits.in_every_epoch(epochs, query.documents, query.documents)

    def __repr__(self) -> str:
        return f"records(<{self.size:,} records>)"
