"""`sequences`: rows of consecutive records, or of the records at some offsets."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.definitions.definition import node_of
from jaxstream.definitions.rows import Rows
from jaxstream.layouts.atoffsets import OffsetFields, mask_of
from jaxstream.layouts.fieldvalues import key_values
from jaxstream.layouts.records import records
from jaxstream.layouts.sequencerows import OffsetSequences, Sequences
from jaxstream.layouts.timeline import breaks, gap_of
from jaxstream.order.offsetrows import OffsetRows
from jaxstream.order.runs import Runs
from jaxstream.pipeline.layout import MAX_SEQ_LEN, finite
from jaxstream.pipeline.node import Node
from jaxstream.sources.arraystores import chunked_array
from jaxstream.storage.blocks import Cache

_FARTHEST = 2**40

log = logging.getLogger("jaxstream")


def sequences(
    source: Any,
    length: int | None = None,
    *,
    offsets: Mapping[str, Any] | None = None,
    pad: str | None = None,
    stride: int = 1,
    time: Any = None,
    max_gap: Any = None,
    group: Any = None,
) -> "SequenceRows":
    """Makes rows of neighbouring records, for sensor logs, video frames and episodes.

    The records fall into unbroken runs, which end at a new group or at a gap in time, and a row never leaves its run.
    The times and groups are read once, by this call. After that, memory follows the number of runs, not of rows.

    A row may cross from one file into the next. If a record is masked, so is every row that holds it. Tar, TFRecord and
    JSON Lines files in an object store get no read-ahead here beyond the loader's `prefetch`, so copy them to a disk if
    the loop waits.

    Args:
        source: Finite rows, or anything that `records` takes.
        length: The number of records in a row. Give either this or `offsets`.
        offsets: For each field that is wanted, the offsets at which to take it, such as `{"image": [-1, 0], "action":
            range(16)}`. There is then a row for each record, from which they count. Other fields are left out, and a
            lone integer gives a field with no new axis. To decode only what a field needs, `map` the result.
        pad: What becomes of a record whose `offsets` leave its run. With None it has no row. With `"edge"`, the run's
            first or last record stands in, and the boolean field `FIELD_mask` is false there.
        stride: How many records apart the rows of a run start. Rows overlap unless it is `length` or more.
        time: Each record's time, as the name of a field or as an array. Times are integers, floats or datetimes, and
            must not fall within a group. A name means reading every record, so give an array where that is slow.
        max_gap: The most that `time` may rise from one record to the next within a run. It is a number, or for
            datetimes a timedelta. By default no gap ends a run.
        group: Each record's group, as the name of a field or as an array. A run ends wherever the value changes, so
            keep each group's records together.

    Returns:
        Rows with the records' fields, each with a new first axis of `length`, or of its offsets. Their `lost` counts
            the records that are in no row.

    Examples:
        >>> log = {"t": np.array([10, 11, 12, 13, 50, 51, 52, 90])}
        >>> rows = js.sequences(log, 3, time="t", max_gap=1)
        >>> [row["t"].tolist() for row in rows]
        [[10, 11, 12], [11, 12, 13], [50, 51, 52]]
        >>> rows.lost
        {'records unused': 1}
        >>> row = js.sequences(log, offsets={"t": [-1, 0, 2]}, pad="edge", time="t", max_gap=1)[4]
        >>> row["t"].tolist(), row["t_mask"].tolist()
        ([50, 50, 52], [False, True, True])
    """
    if (length is None) == (offsets is None):
        raise TypeError('give either length, or offsets such as {"image": [-1, 0], "action": range(16)}, and not both')
    padded = pad is not None and bool(checks.choice("pad", pad, ["edge"]))
    if padded and offsets is None:
        raise ValueError(f'pad is for offsets; in place of length, give offsets={{"FIELD": range({length})}}')
    length = None if length is None else checks.integer("length", length, 1, MAX_SEQ_LEN)
    stride = checks.integer("stride", stride, 1)
    if max_gap is not None and time is None:
        raise ValueError("max_gap needs the records' times; give a field's name or an array as time=")
    gap = None if max_gap is None else gap_of(max_gap)
    with rules.inherited(source):
        rows = finite(node_of(source if isinstance(source, Rows) else records(source)), "sequences")
        if rows.traits.mismatch:
            raise ValueError(rows.traits.mismatch)
        keys = [_checked_key(rows, "time", time), _checked_key(rows, "group", group)]
        by_field = {} if offsets is None else _checked_offsets(rows, offsets, padded)
        found = () if time is None and group is None else breaks(key_values(rows, keys), gap)
        if length is None:
            chosen = OffsetRows(found, rows.end, np.hstack(list(by_field.values())), stride, padded)
            layout: Sequences = OffsetSequences((rows,), chosen.runs, OffsetFields(rows, chosen, by_field))
            _report_unused(layout, "lower stride" if padded else 'give pad="edge", lower stride')
        else:
            layout = Sequences((rows,), Runs(found, rows.end, length, stride))
            _report_unused(layout, "lower length or stride")
        return SequenceRows(layout)


def _checked_offsets(rows: Node, offsets: Any, padded: bool) -> dict[str, Array]:
    if not isinstance(offsets, Mapping) or not offsets:
        raise TypeError(f'offsets must name one or more fields, as in {{"image": [-1, 0]}}, not be {offsets!r:.60}')
    spec = rows.specs()[0]
    checked = {}
    for name, given in offsets.items():
        if rows.end or spec:
            checks.choice("a field in offsets", name, spec)
        if padded and mask_of(name) in offsets:
            raise ValueError(f"the field {mask_of(name)!r} has the name that marks the padding of {name!r}; rename it")
        lone = np.ndim(given[:1] if isinstance(given, range) else given) == 0
        values = [given] if lone else given
        checks.integer(f"the number of offsets of {name!r}", len(values), 1, MAX_SEQ_LEN)
        numbers = [checks.integer(f"an offset of {name!r}", value, -_FARTHEST, _FARTHEST) for value in values]
        checked[name] = np.array(numbers[0] if lone else numbers, np.int64)
    return checked


def _report_unused(layout: Sequences, first_remedy: str) -> None:
    runs = layout.runs
    count = layout.parent.end
    remedy = f"{first_remedy}, raise max_gap, or keep each group's records together"
    if count and not runs.rows:
        reason = f"no row of {runs.length} fits, as the longest unbroken run of the {count} records has {runs.longest}"
        rules.refuse("empty", f"{reason}; {remedy}")
    elif layout.unused:
        log.warning(
            "%d of %d records are in no row of %d, at a stride of %d; the longest unbroken run has %d. To use more, %s",
            *(layout.unused, count, runs.length, runs.stride, runs.longest, remedy),
        )


def _checked_key(rows: Node, name: str, given: Any) -> Any:
    """Returns the argument `time` or `group`, as a field's name or an array, which may be a lazy one."""
    if given is None or (isinstance(given, str) and not rows.end):
        return None
    if isinstance(given, str):
        spec = rows.specs()[0]
        shape = (rows.end, *spec[checks.choice(name, given, spec)].shape)
    else:
        lazy = chunked_array(given, name, Cache(0))  # With no room for a chunk, it is read by slices.
        given = np.asarray(given) if lazy is None else lazy
        shape = given.shape
    if shape != (rows.end,):
        raise ValueError(f"{name} has the shape {shape}; it needs one value for each of {rows.end} records")
    return given


class SequenceRows(Rows):
    """The `Rows` that `sequences` returns.

    Attributes:
        lost: `{"records unused": n}`, where n counts the records that are in no row, because their run is too short or
            the stride passes them by.
    """

    def __init__(self, layout: Sequences) -> None:
        super().__init__(layout)
        self.lost = {"records unused": layout.unused}
