"""The reading of many runs of columns, ahead of need."""

import resource
import time
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of
from jaxstream.storage import job
from jaxstream.storage.column import Column
from jaxstream.storage.merging import Requests

_HINTED_GAP = 8192  # Runs this many bytes apart share one hint, as the documents of a view's row do.


class _DiskActivity:
    """Tells whether this process has been reading from disk lately.

    A read-ahead hint costs a system call a run, which is wasted on data that is already in memory.
    """

    def __init__(self) -> None:
        self._seen, self._patience, self._looked = 0, 0, 0.0

    def cold(self) -> bool:
        if (now := time.monotonic()) > self._looked + 0.002:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            seen, self._seen, self._looked = self._seen, usage.ru_inblock + usage.ru_majflt, now
            self._patience = 8 if self._seen != seen else self._patience - 1
        return self._patience > 0


_disk = _DiskActivity()


class Reads:
    """Run i is counts[i] values of columns[numbers[i]], from starts[i]. Runs will be read in about this order.

    Nothing is read until it is asked for. The methods take a range [first, stop) of the runs.
    """

    def __init__(self, columns: list[Column], numbers: Array, starts: Array, counts: Array) -> None:
        self._columns, self._numbers, self._starts, self._counts = columns, numbers, starts, counts
        self._kinds = np.array([column.kind for column in columns], np.int64)
        self._widths = np.abs(self._kinds)
        self._bytes_before = offsets_of(counts * self._widths[numbers])
        remote = any([column.file.remote for column in columns])
        self._requests = Requests(columns, numbers, starts, counts) if remote else None

    def url(self, run: int) -> str:
        return self._columns[self._numbers[run]].file.url

    @cached_property
    def _holders(self) -> Array:
        """For each run, what to slice: its column's mapped values, the column, or a request."""
        holders = (column if column.values is None else column.values for column in self._columns)
        return np.fromiter(holders, object, len(self._columns))[self._numbers]

    def _listed(self, first: int, stop: int, leading: Array) -> Any:
        starts = self._starts[first:stop]
        stops = starts + self._counts[first:stop]
        return zip(leading[first:stop].tolist(), starts.tolist(), stops.tolist(), strict=True)

    def fetch(self, first: int, stop: int) -> None:
        """Starts on these runs in the background, merged with any later ones that adjoin them."""
        if self._requests:
            self._requests.fetch(first, stop)
        elif first < stop and _disk.cold():
            numbers, starts = self._numbers[first:stop], self._starts[first:stop]
            stops = starts + self._counts[first:stop]
            gaps = (starts[1:] - stops[:-1]) * self._widths[numbers[1:]]
            apart = (numbers[1:] != numbers[:-1]) | (gaps < 0) | (gaps > _HINTED_GAP)
            opens, closes = np.append(True, apart), np.append(apart, True)
            for number, start, end in np.column_stack([numbers[opens], starts[opens], stops[closes]]).tolist():
                column = self._columns[number]
                column.file.advise(column.byte(start), column.byte(end))

    def _count(self, first: int, stop: int) -> None:
        job.current.get().bytes_read += self._bytes_before.item(stop) - self._bytes_before.item(first)

    def arrays(self, first: int, stop: int) -> list[Array]:
        """Each run's values, read-only."""
        self._count(first, stop)
        if requests := self._requests:
            requests.origins(first, stop)
            for run, place in enumerate(requests.of[first:stop].tolist(), first):
                if place >= 0:
                    self._holders[run] = requests.merged[place]
        return [holder[start:end] for holder, start, end in self._listed(first, stop, self._holders)]

    @cached_property
    def _table(self) -> tuple[Array, bool]:
        """The answers of `addresses`, with 0 for a column that is not mapped, and whether all are mapped."""
        bases = np.array([column.address for column in self._columns], np.int64)
        addresses = bases[self._numbers] + self._starts * (self._widths * (bases > 0))[self._numbers]
        return np.column_stack([addresses, self._counts, self._kinds[self._numbers]]), bool(bases.all())

    def addresses(self, first: int, stop: int) -> tuple[Array, list[Array]]:
        """[runs, 3] of address, count and bytes a value (negative if signed), and arrays to hold while using it."""
        self._count(first, stop)
        table, complete = self._table
        table = table[first:stop]
        held: list[Array] = []
        if not complete:
            table = table.copy()
            if requests := self._requests:  # It holds the bytes for as long as this object lives.
                far = requests.origins(first, stop) + self._starts[first:stop] * np.abs(table[:, 2])
                table[:, 0] = np.where(requests.of[first:stop] >= 0, far, table[:, 0])
                if table[:, 0].all():
                    return table, held
            for run, (holder, start, end) in enumerate(self._listed(first, stop, self._holders)):
                if not table[run, 0]:
                    held.append(holder[start:end])
                    table[run, 0] = held[-1].ctypes.data
        return table, held
