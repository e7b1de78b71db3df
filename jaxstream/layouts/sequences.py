"""`sequences`: rows of consecutive records."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.definitions.definition import node_of
from jaxstream.definitions.rows import Rows
from jaxstream.gather.gather import Gather
from jaxstream.gather.pieces import Pieces, SourceUse
from jaxstream.layouts.consecutive import AT_ONCE, Consecutive, plain_source
from jaxstream.layouts.records import records
from jaxstream.layouts.timeline import breaks, gap_of
from jaxstream.order.runs import Runs
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import MAX_SEQ_LEN, Census, Derived, finite
from jaxstream.pipeline.node import Node, ParentSpan, Places, Specs, leaves
from jaxstream.pipeline.traits import Sharing, Traits
from jaxstream.sources.fields import Spec, stack

_ONE_BY_ONE = 64  # Records that are read at a time where each is decoded whole.

log = logging.getLogger("jaxstream")


def sequences(
    source: Any, length: int, *, stride: int = 1, time: Any = None, max_gap: Any = None, group: Any = None
) -> "SequenceRows":
    """Makes rows of consecutive records, for sensor logs, video frames and episodes.

    The records fall into unbroken runs, which end at a new group or at a gap in time, and a row never leaves its run.
    The times and groups are read once, by this call. After that, memory follows the number of runs, not of rows.

    Args:
        source: Finite rows, or anything that `records` takes.
        length: The number of records in a row.
        stride: How many records apart the rows of a run start. Rows overlap unless it is `length` or more.
        time: Each record's time, as the name of a field or as an array. Times are integers, floats or datetimes, and
            must not fall within a group. A name means reading every record, so give an array where that is slow.
        max_gap: The most that `time` may rise from one record to the next within a run. It is a number, or for
            datetimes a timedelta. By default no gap ends a run.
        group: Each record's group, as the name of a field or as an array. A run ends wherever the value changes, so
            keep each group's records together.

    Returns:
        Rows with the records' fields, each with a new first axis of `length`. Their `lost` counts the records that
            are in no row.

    Examples:
        >>> log = {"t": np.array([10, 11, 12, 13, 50, 51, 52, 90])}
        >>> rows = js.sequences(log, 3, time="t", max_gap=1)
        >>> [row["t"].tolist() for row in rows]
        [[10, 11, 12], [11, 12, 13], [50, 51, 52]]
        >>> rows.lost
        {'records unused': 1}
    """
    length = checks.integer("length", length, 1, MAX_SEQ_LEN)
    stride = checks.integer("stride", stride, 1)
    if max_gap is not None and time is None:
        raise ValueError("max_gap needs the records' times; give a field's name or an array as time=")
    gap = None if max_gap is None else gap_of(max_gap)
    with rules.inherited(source):
        rows = finite(node_of(source if isinstance(source, Rows) else records(source)), "sequences")
        if rows.traits.mismatch:
            raise ValueError(rows.traits.mismatch)
        keys = [_checked_key(rows, "time", time), _checked_key(rows, "group", group)]
        found = () if time is None and group is None else breaks(_key_values(rows, keys), gap)
        runs = Runs(found, rows.end, length, stride)
        _report_unused(runs, rows.end)
        return SequenceRows(Sequences((rows,), runs))


def _report_unused(runs: Runs, count: int) -> None:
    remedy = "lower length or stride, raise max_gap, or keep each group's records together"
    if count and not runs.rows:
        reason = f"no row of {runs.length} fits, as the longest unbroken run of the {count} records has {runs.longest}"
        rules.refuse("empty", f"{reason}; {remedy}")
    elif runs.unused:
        log.warning(
            "%d of %d records are in no row of %d, at a stride of %d; the longest unbroken run has %d. To use more, %s",
            *(runs.unused, count, runs.length, runs.stride, runs.longest, remedy),
        )


def _checked_key(rows: Node, name: str, given: Any) -> str | Array | None:
    """Returns the argument `time` or `group`, as a field's name or an array."""
    if given is None or (isinstance(given, str) and not rows.end):
        return None
    if isinstance(given, str):
        spec = rows.specs()[0]
        shape = (rows.end, *spec[checks.choice(name, given, spec)].shape)
    else:
        given = np.asarray(given)
        shape = given.shape
    if shape != (rows.end,):
        raise ValueError(f"{name} has the shape {shape}; it needs one value for each of {rows.end} records")
    return given


def _key_values(rows: Node, keys: list[str | Array | None]) -> Iterator[Any]:
    """Yields the values of the keys for all the records, a part at a time. No part spans two blocks of a file."""
    names = [key for key in keys if isinstance(key, str)]
    direct = plain_source(rows)
    stacked = not names or (direct is not None and direct.records(np.arange(0), names).columnar)
    step = AT_ONCE if stacked else _ONE_BY_ONE
    edges = rows.traits.edges(rows.end) if names else None
    for start, stop in pairwise([0, rows.end] if edges is None else edges):
        for first in range(start, stop, step):
            at = np.arange(first, min(first + step, stop))
            read = _fields(rows, at, names) if names else {}
            yield [key if key is None else read[key] if isinstance(key, str) else key[at] for key in keys]


def _fields(rows: Node, positions: Array, names: list[str]) -> dict[str, Array]:
    direct = plain_source(rows)
    if direct is not None:
        return direct.records(positions, names).stacked(direct.spec, names, lambda at: f"record {positions[at]}").arrays
    gather = Gather(rows.plan(Places.first_epoch(positions)), len(positions))
    return stack(gather.items(np.arange(len(positions))), rows.specs()[0], names, gather.describe)


class SequenceRows(Rows):
    """The `Rows` that `sequences` returns.

    Attributes:
        lost: `{"records unused": n}`, where n counts the records that are in no row, because their run is too short or
            the stride passes them by.
    """

    def __init__(self, layout: "Sequences") -> None:
        super().__init__(layout)
        self.lost = {"records unused": layout.runs.unused}


@dataclass(frozen=True, eq=False, repr=False)
class Sequences(Derived):
    runs: Runs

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
        traits = self.traits_below({"records unused": self.runs.unused})
        edges = self.parent.traits.edges(self.parent.end)
        overlap = Sharing.NEIGHBOURS if self.runs.stride < self.runs.length else Sharing.NONE
        return replace(
            traits,
            block_edges=None if edges is None else np.unique(self.runs.rows_before(edges)),
            sharing=max(traits.sharing, overlap),
        )

    def census(self) -> Census:
        return Census("sequences", self.size)

    def __repr__(self) -> str:
        unused = f"; {self.runs.unused:,} records unused" * (self.runs.unused > 0)
        return f"sequences({self.parent!r}, {self.runs.length}, stride={self.runs.stride}{unused})"
