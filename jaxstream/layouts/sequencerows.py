"""The nodes that `sequences` makes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces, SourceUse
from jaxstream.layouts.atoffsets import AtOffsets, OffsetFields
from jaxstream.layouts.consecutive import Consecutive
from jaxstream.order.arrays import digest
from jaxstream.order.runs import Runs
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import Census, Derived
from jaxstream.pipeline.node import ParentSpan, Places, Specs, leaves
from jaxstream.pipeline.traits import Sharing, Traits
from jaxstream.sources.fields import Spec

_LISTED_OFFSETS = 32  # A state holds a hash in place of more.


@dataclass(frozen=True, eq=False, repr=False)
class Sequences(Derived):
    """Each row is some consecutive records."""

    runs: Runs

    @property
    def unused(self) -> int:
        """How many records are in no row."""
        return self.runs.unused

    @cached_property
    def fetches_ahead(self) -> bool:
        """A row's records are planned anew when it is read, so what another plan fetched would be fetched again."""
        traits = [leaf.traits for leaf in leaves(self)]
        return not any(each.corpora or any(source.fetches_by_plan for source in each.sources) for each in traits)

    @cached_property
    def size(self) -> int:
        return self.runs.rows

    def specs(self, within: range | None = None) -> Specs:
        record = self.parent.specs()[0]
        return [{name: Spec((self.runs.length, *shape), dtype) for name, (shape, dtype) in record.items()}]

    def plan(self, places: Places) -> Pieces:
        firsts = self.runs.firsts(places.position)
        source = Consecutive(self.parent, self.runs.length, firsts, places.epoch, self.fetches_ahead)
        numbers = np.arange(len(places))
        return Pieces.of(SourceUse(source, inner=source.pieces), place=numbers, record=numbers)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        hits = self.rows_with(query, source)
        which, rows = self.runs.rows_of(hits.position)
        return Hits.in_every_epoch(epochs, rows, hits.document[which])

    def history(self, count: int) -> dict[str, Any]:
        shape = {"length": self.runs.length, "stride": self.runs.stride, "runs": self.runs.fingerprint}
        return {"rows": "sequences", **shape, "of": self.history_below(count, self.size)}

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        if start >= stop:
            return []
        first, last = self.runs.firsts(np.array([start, stop - 1])).tolist()
        return [ParentSpan(self.parent, first, last + self.runs.length)]

    @property
    def traits(self) -> Traits:
        return self._traits(self.runs.rows_before, overlap=self.runs.stride < self.runs.length)

    def _traits(self, rows_before: Callable[[Array], Array], overlap: bool) -> Traits:
        traits = self.traits_below({"records unused": self.unused})
        edges = self.parent.traits.edges(self.parent.end)
        return replace(
            traits,
            block_edges=None if edges is None else np.unique(rows_before(edges)),
            sharing=max(traits.sharing, Sharing.NEIGHBOURS if overlap else Sharing.NONE),
        )

    def census(self) -> Census:
        return Census("sequences", self.size)

    def __repr__(self) -> str:
        return self._described(str(self.runs.length))

    def _described(self, shape: str) -> str:
        unused = f"; {self.unused:,} records unused" * (self.unused > 0)
        return f"sequences({self.parent!r}, {shape}, stride={self.runs.stride}{unused})"


@dataclass(frozen=True, eq=False, repr=False)
class OffsetSequences(Sequences):
    """Each row is the records at some offsets from one record."""

    fields: OffsetFields

    @property
    def unused(self) -> int:
        return self.fields.rows.unused

    def specs(self, within: range | None = None) -> Specs:
        return [self.fields.spec]

    def plan(self, places: Places) -> Pieces:
        source = AtOffsets(self.fields, places.position, places.epoch, self.fetches_ahead)
        numbers = np.arange(len(places))
        return Pieces.of(SourceUse(source, inner=source.pieces), place=numbers, record=numbers)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        hits = self.rows_with(query, source)
        which, rows = self.fields.rows.rows_of(hits.position)
        return Hits.in_every_epoch(epochs, rows, hits.document[which])

    def history(self, count: int) -> dict[str, Any]:
        offsets = [
            [name, each.tolist() if each.size <= _LISTED_OFFSETS else digest(each)]
            for name, each in sorted(self.fields.offsets.items())
        ]
        return {**super().history(count), "offsets": offsets, "pad": "edge" if self.fields.rows.padded else None}

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        if start >= stop:
            return []
        rows = self.fields.rows
        records, _ = rows.records(np.array([start, stop - 1]), rows.offsets[[0, -1]])
        return [ParentSpan(self.parent, records.item(0), records.item(-1) + 1)]

    @property
    def traits(self) -> Traits:
        rows = self.fields.rows
        reach = np.ptp(np.append(rows.offsets, 0) if rows.padded else rows.offsets)
        return self._traits(rows.rows_before, overlap=reach >= self.runs.stride)

    def __repr__(self) -> str:
        offsets = ", ".join(f"{name!r}: {_shown(each)}" for name, each in self.fields.offsets.items())
        pad = ", pad='edge'" * self.fields.rows.padded
        return self._described(f"offsets={{{offsets}}}{pad}")


def _shown(offsets: Array) -> str:
    return str(offsets.tolist()) if offsets.size <= 4 else f"<{offsets.size} from {offsets.min()} to {offsets.max()}>"
