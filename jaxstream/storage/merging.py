"""Runs of remote columns, merged into few requests, which are made well before they are needed."""

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of
from jaxstream.storage.column import Column
from jaxstream.storage.pool import Pending

_MERGED_GAP = 256  # Bytes between two runs that are cheaper to fetch than to step over.
_MERGED_MOST = 8 << 20

# With small shards a few steps need few requests, and waiting for those alone would leave the connections idle.
_REQUESTS_AHEAD, _BYTES_AHEAD = 512, 64 << 20


def capped(opens: Array, starts: Array) -> Array:
    """Which ranges open a request: those in `opens`, and enough others to keep requests small. `starts` is in bytes."""
    part = (starts - starts[opens][np.cumsum(opens) - 1]) // _MERGED_MOST
    return opens | np.append(True, part[1:] != part[:-1])


class Request:
    """Values [start, stop) of a remote column, fetched when first wanted, and sliced as the column is."""

    def __init__(self, column: Column, start: int, stop: int) -> None:
        self.column, self.start, self.stop = column, start, stop
        self.bytes = (stop - start) * column.dtype.itemsize
        self._pending: Pending[bytes] | None = None
        self._values: Array | None = None

    def begin(self) -> Pending[bytes]:
        if self._pending is None:
            self._pending = self.column.file.start(self.column.byte(self.start), self.column.byte(self.stop))
        return self._pending

    def values(self) -> Array:
        """Waits for them. They stay at one address for as long as the request lives."""
        if self._values is None:
            self._values = np.frombuffer(self.begin().result(), self.column.dtype)
        return self._values

    def __getitem__(self, part: slice) -> Array:
        return self.values()[part.start - self.start : part.stop - self.start]


class Requests:
    """Of the runs that `Reads` describes, those in remote files. `of[run]` is a place in `merged`, or -1."""

    def __init__(self, columns: list[Column], numbers: Array, starts: Array, counts: Array) -> None:
        self._columns, self._numbers, self._starts, self._counts = columns, numbers, starts, counts
        self._widths = np.array([column.dtype.itemsize for column in columns], np.int64)
        self._waiting = np.array([column.file.remote for column in columns])[numbers]
        self.of = np.full(len(numbers), -1)
        self.merged: list[Request] = []
        # Where value 0 of each request's column would be in memory, once the request is here.
        self._origins, self._here = np.zeros(len(numbers), np.int64), np.zeros(len(numbers), bool)
        self._line: tuple[Array, Array, Array] | None = None
        self._begun = 0

    def _merge(self, first: int, stop: int) -> None:
        """Gives each of these runs a request, which it shares with its neighbours."""
        runs = first + np.flatnonzero(self._waiting[first:stop])
        if not len(runs):
            return
        self._waiting[runs] = False
        # All the columns on one axis of bytes, too far apart to merge.
        bases = offsets_of([column.byte(column.count) + 2 * _MERGED_GAP for column in self._columns])
        widths = self._widths[self._numbers[runs]]
        low = bases[self._numbers[runs]] + self._starts[runs] * widths
        high = low + self._counts[runs] * widths
        order = np.argsort(low, kind="stable")
        runs, low, high = runs[order], low[order], high[order]
        opens = capped(np.append(True, low[1:] - np.maximum.accumulate(high)[:-1] > _MERGED_GAP), low)
        self.of[runs] = len(self.merged) + np.cumsum(opens) - 1
        stops = np.maximum.reduceat(self._starts[runs] + self._counts[runs], np.flatnonzero(opens))
        leaders = runs[opens]
        spans = zip(self._numbers[leaders].tolist(), self._starts[leaders].tolist(), stops.tolist(), strict=True)
        self.merged += [Request(self._columns[number], start, end) for number, start, end in spans]

    def fetch(self, first: int, stop: int) -> None:
        """Begins on runs [first, stop), merged with any later ones that adjoin them, and on some after them."""
        if self._line is None:
            self._merge(first, len(self.of))
            used, needed_at = np.unique(self.of[first:], return_index=True)
            order = np.argsort(needed_at)
            order = order[used[order] >= 0]
            sizes = [self.merged[place].bytes for place in used[order].tolist()]
            self._line = used[order], first + needed_at[order], offsets_of(sizes)
        line, needed_at, bytes_before = self._line
        if self._begun < len(line):
            needed = int(needed_at.searchsorted(stop))
            allowed = int(bytes_before.searchsorted(bytes_before[needed] + _BYTES_AHEAD, "right")) - 1
            until = max(min(needed + _REQUESTS_AHEAD, allowed), self._begun)
            for place in line[self._begun : until].tolist():
                self.merged[place].begin()
            self._begun = until

    def origins(self, first: int, stop: int) -> Array:
        """Waits for these runs. For each, where its column's value 0 would be in memory; anything, if it is local."""
        self._merge(first, stop)
        places = self.of[first:stop]
        if len(absent := places[~self._here[places] & (places >= 0)]):
            wanted = {place: self.merged[place] for place in absent.tolist()}
            for request in wanted.values():
                request.begin()
            for place, request in wanted.items():
                values = request.values()
                self._origins[place], self._here[place] = values.ctypes.data - request.start * values.itemsize, True
        return self._origins[places]
