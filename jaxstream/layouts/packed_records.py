"""`packed_records`: rows of whole records, which keep to a budget in each of several ragged fields."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.definitions.definition import node_of
from jaxstream.definitions.rows import Rows
from jaxstream.gather.pieces import Pieces, SourceUse
from jaxstream.layouts.base import MeasuredRows
from jaxstream.layouts.joined import JoinedFields, JoinedRecords, segment_ids_of
from jaxstream.layouts.listedlengths import spec_of_full_row, stated_lengths
from jaxstream.layouts.records import records
from jaxstream.order.arrays import digest, offsets_of, stable_order
from jaxstream.order.budgets import budget_patterns
from jaxstream.order.packing import Packing
from jaxstream.order.pairs import kinds_of
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import MAX_SEQ_LEN, Census, Derived, finite
from jaxstream.pipeline.map import Mapped, unchanged
from jaxstream.pipeline.node import Node, ParentSpan, Places, Specs
from jaxstream.pipeline.traits import Reshuffle, Traits
from jaxstream.sources.fields import Spec


def packed_records(
    rows: Any, *, lengths: Mapping[str, Any], size: Mapping[str, int], max_segments: int, seed: int = 0
) -> MeasuredRows:
    """Packs whole records into rows of one shape, such as graphs to a budget of nodes and another of edges.

    The rows are planned from `lengths` alone, so any of them can be read at once, and every host plans the same. Each
    record is in one row of each epoch. The rows are shuffled already, and anew in each epoch of a later `repeat`.

    A row is a cross-section of the records' sizes, and records of nearly equal lengths change places from epoch to
    epoch. If a function fails on a record under `on_error="mask"`, the row goes on without it. `mask_documents` masks a
    record's whole row.

    Args:
        rows: Finite rows, or anything that `records` takes.
        lengths: For each field in `size`, the length of its first axis in every row, as an array. A record may turn out
            shorter, but not longer. In place of an array, give the name of a column that holds the lengths, or that of
            a ragged field, to measure it. It is read in one cached pass.
        size: For each ragged field, the slots that a packed row has for it. Every record must fit.
        max_segments: The most records in a row.
        seed: Decides the order of the rows, and which records of equal lengths share one.

    Returns:
        Rows in which each field in `size` is joined on its first axis, and padded with zeros. `FIELD_segment_ids` has
            1 in the slots of the first record, 2 in those of the second, and so on, and 0 in the padding. Every other
            field has a new first axis of `max_segments`. So has `index`, which is each record's number in `rows`, or
            -1 where there is none. The rows' `fill` is that of the budget which is fullest.

    Examples:
        >>> graphs = [{"nodes": np.full(n, n), "label": 10 * n} for n in (3, 1, 4)]
        >>> row = js.packed_records(graphs, lengths={"nodes": [3, 1, 4]}, size={"nodes": 9}, max_segments=4)[0]
        >>> row["nodes"].tolist(), row["nodes_segment_ids"].tolist()
        ([1, 3, 3, 3, 4, 4, 4, 4, 0], [1, 2, 2, 2, 3, 3, 3, 3, 0])
        >>> row["label"].tolist(), row["index"].tolist()
        ([10, 30, 40, 0], [1, 0, 2, -1])
    """
    size = _checked_size(size, lengths)
    most = checks.integer("max_segments", max_segments, 1, MAX_SEQ_LEN)
    seed = checks.random_seed(seed)
    with rules.inherited(rows):
        below = finite(node_of(rows if isinstance(rows, Rows) else records(rows)), "packed_records")
        checks.integer("the number of rows", below.end, 1, checks.MAX_ID)
        for timing in below.traits.scattered().timings:
            timing.check_unmoved()
        stated = {name: _checked_lengths(below, name, lengths[name], size[name]) for name in size}
        reading = unchanged(below, "packed_records")
        fields = JoinedFields(_record_spec(reading, stated), size, stated, most, reading.watch)
        return MeasuredRows(PackedRecords((below,), fields, seed, *_planned(fields, seed)), {})


def _checked_size(size: Any, lengths: Any) -> dict[str, int]:
    """Returns the budgets in the order of their names, so that the order in which they were given decides nothing."""
    if not isinstance(size, Mapping) or not size:
        raise TypeError(f'size must give each ragged field\'s slots, as in size={{"nodes": 512}}, not be {size!r:.60}')
    if not isinstance(lengths, Mapping):
        raise TypeError('lengths must give each ragged field\'s lengths, as in lengths={"nodes": node_counts}')
    if lengths.keys() != size.keys():
        raise ValueError(f"lengths has the fields {list(lengths)}, but size has {list(size)}; give both for each field")
    return {name: checks.integer(f"the size of {name!r}", size[name], 1, MAX_SEQ_LEN) for name in sorted(size, key=str)}


def _checked_lengths(rows: Node, name: str, given: Any, budget: int) -> Array:
    lengths = stated_lengths(rows, name, given)
    if lengths.max() > budget:
        raise ValueError(
            f"{np.count_nonzero(lengths > budget)} records do not fit the {budget} slots of {name!r}, and a record is "
            f"never cut: row {lengths.argmax()} needs {lengths.max()}; raise its size, or leave such records out"
        )
    return lengths.astype(np.int32)


def _record_spec(reading: Mapped, lengths: dict[str, Array]) -> dict[str, Spec]:
    spec = spec_of_full_row(reading, list(lengths.values()))
    for name in lengths:
        if name not in spec:
            raise ValueError(f"there is a size for {name!r}, but the rows have the fields {list(spec)}")
        if not spec[name].shape:
            raise TypeError(f"field {name!r} has no axis to be joined on; decode it with map, or leave it out of size")
    for name in ("index", *map(segment_ids_of, lengths)):
        if name in spec:
            raise ValueError(f"the rows have a field {name!r}, the name that packed_records gives its own; rename it")
    return spec


def _planned(fields: JoinedFields, seed: int) -> tuple[Packing, Array]:
    """Returns the packing, and the rows below in the order in which it numbers its pieces."""
    sides: list[Array] = []
    budgets: list[int] = []
    for name, lengths in fields.lengths.items():
        # Fields of equal lengths, such as edges and their senders, are one budget.
        same = next((side for side, other in enumerate(sides) if np.array_equal(lengths, other)), None)
        if same is None:
            sides.append(lengths)
            budgets.append(fields.size[name])
        else:
            budgets[same] = min(budgets[same], fields.size[name])
    rooms, kind = kinds_of(np.array(sides, np.int64))
    counts = np.bincount(kind)
    patterns = budget_patterns(rooms, counts, budgets, fields.most)
    return Packing(np.arange(len(counts)), counts, patterns, seed), stable_order(kind).astype(np.int32)


@dataclass(frozen=True, eq=False, repr=False)
class PackedRecords(Derived):
    fields: JoinedFields
    seed: int
    packing: Packing
    ranked: Array
    """The rows below, by the room that they need."""

    @cached_property
    def _digests(self) -> list[list[str]]:
        return [[name, digest(lengths)] for name, lengths in self.fields.lengths.items()]

    @cached_property
    def _fills(self) -> dict[str, float]:
        """The share of each field's slots that the stated lengths fill."""
        size = self.fields.size
        return {name: int(each.sum()) / (self.size * size[name]) for name, each in self.fields.lengths.items()}

    @cached_property
    def size(self) -> int:
        return self.packing.rows

    def specs(self, within: range | None = None) -> Specs:
        return [self.fields.spec]

    def plan(self, places: Places) -> Pieces:
        place, ranks, _ = self.packing.pieces(places.position, places.order_epoch)
        positions = self.ranked[ranks].astype(np.int64)
        below = self.rows_at(positions, places.epoch[place])
        source = JoinedRecords(self.fields, below, positions, offsets_of(np.bincount(place, minlength=len(places))))
        numbers = np.arange(len(places))
        return Pieces.of(
            SourceUse(source, inner=replace(below, place=place[below.place])), place=numbers, record=numbers
        )

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        hits = self.rows_with(query, source)
        ranks = np.flatnonzero(np.isin(self.ranked, hits.position))
        order = np.argsort(self.ranked[ranks])
        ranks = ranks[order[self.ranked[ranks][order].searchsorted(hits.position)]]
        hits = Hits.in_every_epoch(epochs, ranks, hits.document)
        return hits.at(self.packing.rows_of(hits.position, epochs[hits.epoch_index])).distinct()

    def history(self, count: int) -> dict[str, Any]:
        return {
            "rows": "packed records",
            "lengths": self._digests,
            "size": [list(budget) for budget in self.fields.size.items()],
            "max_segments": self.fields.most,
            "seed": self.seed,
            "of": self.history_below(count, self.size),
        }

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        times = (stop - start) / self.size
        return [ParentSpan(self.parent, 0, self.parent.end if times else 0, times, scattered=True)]

    @property
    def traits(self) -> Traits:
        below = self.traits_below({})
        return replace(below, filler={"index": -1}, marks=frozenset(), mismatch="", reshuffle=Reshuffle(self.seed))

    def census(self) -> Census:
        name = max(self._fills, key=self._fills.__getitem__)
        lengths = self.fields.lengths[name]
        budget = self.fields.size[name]
        histogram = np.unique(lengths, return_counts=True)
        return Census("packed records", self.size, int(lengths.sum()), self.size * budget, histogram, [budget])

    def __repr__(self) -> str:
        fills = ", ".join(f"{fill:.2%}" for fill in self._fills.values())
        options = f"size={self.fields.size}, max_segments={self.fields.most}, seed={self.seed}"
        return f"packed_records({self.parent!r}, {options}; fill {fills})"
