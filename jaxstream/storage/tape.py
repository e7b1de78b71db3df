"""Columns laid end to end."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import groups, offsets_of, spread
from jaxstream.storage.column import BaseColumn
from jaxstream.storage.pool import each
from jaxstream.storage.remoteruns import RemoteRuns


class Tape:
    """One long array of integers, over many files."""

    def __init__(self, columns: Sequence[BaseColumn]) -> None:
        self.columns = list(columns)
        self.starts = offsets_of([column.count for column in columns])
        self.count = int(self.starts[-1])
        self.remote = any(column.remote for column in columns)
        self.dtype = np.result_type(*({column.dtype for column in columns} or {np.uint8}))

    def column_of(self, places: Array) -> Array:
        """Returns the number of the column that holds each place."""
        if len(self.columns) == 1:
            return np.zeros(len(places), np.int64)
        shift, guesses = self._guesses
        numbers = guesses.take(places >> shift, mode="clip")
        further = np.flatnonzero(places >= self.starts[numbers + 1])
        numbers[further] = self._searched(places[further])
        return numbers

    def _searched(self, places: Array) -> Array:
        return np.minimum(np.searchsorted(self.starts, places, "right"), len(self.columns)) - 1

    @cached_property
    def _guesses(self) -> tuple[int, Array]:
        """The column at every 2**shift values. Among thousands of columns, a look-up is ten times a search's speed."""
        shift = (self.count // (32 * len(self.columns) + 1)).bit_length()
        return shift, self._searched(np.arange(0, self.count + 1, 1 << shift))

    def runs(self, starts: Array, counts: Array) -> tuple[Array, Array, Array, Array]:
        """Cuts ranges into runs where columns end. Returns each run's range, column, start there and count, never 0."""
        which = np.arange(len(starts))
        numbers = self.column_of(starts)
        stops = starts + counts
        crossing = np.flatnonzero(stops > self.starts[numbers + 1])
        if len(crossing):
            spanned = np.ones(len(starts), np.int64)
            spanned[crossing] += self.column_of(stops[crossing] - 1) - numbers[crossing]
            which, numbers = spread(numbers, spanned)
            starts = np.maximum(starts[which], self.starts[numbers])
            counts = np.minimum(stops[which], self.starts[numbers + 1]) - starts
        kept = slice(None) if counts.all() else counts > 0
        return which[kept], numbers[kept], (starts - self.starts[numbers])[kept], counts[kept]

    def read(self, starts: Array, counts: Array) -> Array:
        """Returns a copy of these ranges, end to end."""
        _, numbers, starts, counts = self.runs(starts, counts)
        fetched = RemoteRuns(self.columns, numbers, starts, counts).arrays(0, len(numbers)) if self.remote else {}
        runs = enumerate(zip(numbers.tolist(), starts.tolist(), (starts + counts).tolist(), strict=True))
        parts = [
            fetched[at] if at in fetched else self.columns[number][start:stop] for at, (number, start, stop) in runs
        ]
        return np.concatenate([np.empty(0, self.dtype), *parts])

    def take(self, places: Array) -> Array:
        """Returns the values at scattered places."""
        out = np.empty(len(places), self.dtype)

        def fill(group: tuple[int, Array]) -> None:
            number, members = group
            out[members] = self.columns[number].take(places[members] - self.starts[number])

        each(fill, groups(self.column_of(places)), concurrent=self.remote)
        return out

    def files_between(self, start: int, stop: int) -> list[str]:
        """Returns the names of the files that hold the values [start, stop)."""
        first, last = self.column_of(np.array([start, max(start, stop - 1)])).tolist()
        return [column.url for column in self.columns[max(first, 0) : last + 1] if column.count]
