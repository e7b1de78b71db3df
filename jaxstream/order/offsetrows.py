"""Rows that each hold the records at some offsets from one record, within its run."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import spread
from jaxstream.order.runs import Runs


class OffsetRows:
    """A row for every `stride`-th record of each run, which is called its anchor. `breaks` is as `Runs` takes it.

    If `padded`, an offset that leaves the run gives the run's first or last record. Otherwise its anchor has no row.

    >>> rows = OffsetRows([np.array([3])], 5, np.array([-1, 1]), 1, padded=True)
    >>> rows.records(np.arange(rows.count), rows.offsets)[0].tolist()
    [[0, 1], [0, 2], [1, 2], [3, 4], [3, 4]]
    """

    def __init__(self, breaks: Iterable[Array], records: int, offsets: Array, stride: int, padded: bool) -> None:
        self.offsets = np.unique(offsets)
        self.padded = padded
        self._total = records
        self._before = 0 if padded else max(-int(self.offsets[0]), 0)  # The records that an anchor needs before it.
        after = 0 if padded else max(int(self.offsets[-1]), 0)
        self.runs = Runs(breaks, records, self._before + 1 + after, stride)
        self.count = self.runs.rows

    def records(self, rows: Array, offsets: Array) -> tuple[Array, Array]:
        """Returns the record at each of these offsets in each row, and whether the offset lies within the run."""
        anchors = self.runs.firsts(rows) + self._before
        wanted = anchors[:, None] + offsets
        if not self.padded:
            return wanted, np.ones(wanted.shape, bool)
        start, stop = self.runs.bounds(anchors)
        found = np.minimum(np.maximum(wanted, start[:, None]), stop[:, None] - 1)
        return found, found == wanted

    def rows_before(self, records: Array) -> Array:
        """Returns how many rows have their anchor before each of these records."""
        return self.runs.rows_before(records - self._before)

    def rows_of(self, records: Array) -> tuple[Array, Array]:
        """Returns (index into `records`, row) for every row that holds one of them, each pair once."""
        if not self.count:
            return records[:0], records[:0]
        start, stop = (edge[:, None] for edge in self.runs.bounds(records))
        records = records[:, None]
        low = records - self.offsets  # The anchors from `low` up to `high` have the record at that offset.
        high = low + 1
        if self.padded:  # The farthest offsets give a run's first or last record to every anchor that is near it.
            low[:, :1] = np.where(records == start, start, low[:, :1])
            high[:, -1:] = np.where(records == stop - 1, stop, high[:, -1:])
        first = self.rows_before(np.clip(low, start, stop))
        counts = (self.rows_before(np.clip(high, start, stop)) - first) * ((start <= records) & (records < stop))
        which, rows = spread(first.ravel(), counts.ravel())
        which, rows = np.unique(np.stack([which // len(self.offsets), rows]), axis=1)
        return which, rows

    @cached_property
    def unused(self) -> int:
        """How many records are in no row."""
        stride = self.runs.stride
        sizes, copies = np.unique(self.runs.sizes, return_counts=True)
        rows = (sizes - self.runs.length) // stride + 1
        places = (self.offsets + self._before).tolist()  # Where a run's first row reads, before any padding.
        used = np.zeros_like(sizes)
        reached: dict[int, Array | int] = {}
        # Offsets with one remainder read the same records in turn. A run's first and last records are counted after.
        for place in places:
            turn, remainder = divmod(place, stride)
            low = np.maximum(reached.get(remainder, int(remainder == 0)), turn)
            high = np.minimum(turn + rows, (sizes - 2 - remainder) // stride + 1)
            used += np.maximum(high - low, 0)
            reached[remainder] = np.maximum(low, high)
        has_first = (places[0] <= 0) | (sizes == 1)
        has_last = (places[-1] + (rows - 1) * stride >= sizes - 1) & (sizes > 1)
        return self._total - int((used + has_first + has_last) @ copies)
