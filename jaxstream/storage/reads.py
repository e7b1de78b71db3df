"""The reading of many runs of columns, ahead of need."""

import math
import resource
import time
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of
from jaxstream.storage import job
from jaxstream.storage.column import BaseColumn
from jaxstream.storage.ranges import merge
from jaxstream.storage.remoteruns import RemoteRuns

_HINTED_GAP = 8192  # Runs this many bytes apart share one hint, as the documents of a view's row do.


class _DiskActivity:
    """Tells whether this process has been reading from disk lately.

    A read-ahead hint costs a system call a run, which is wasted on data that is already in memory.
    """

    def __init__(self) -> None:
        self._reads = 0
        self._patience = 0
        self._looked = 0.0

    def cold(self) -> bool:
        now = time.monotonic()
        if now > self._looked + 0.002:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            reads = usage.ru_inblock + usage.ru_majflt
            self._patience = 8 if reads != self._reads else self._patience - 1
            self._reads = reads
            self._looked = now
        return self._patience > 0


_disk = _DiskActivity()


class Reads:
    """Run i is counts[i] values of columns[numbers[i]], from starts[i]. Runs will be read in about this order.

    Nothing is read until it is asked for. The methods take a range [first, stop) of the runs. A local run is read
    where its file is mapped, and a remote one from a merged request.
    """

    def __init__(self, columns: list[BaseColumn], numbers: Array, starts: Array, counts: Array) -> None:
        self._columns = columns
        self._numbers = numbers
        self._starts = starts
        self._counts = counts
        self._kinds = np.array([column.kind for column in columns], np.int64)
        self._widths = np.abs(self._kinds)
        self._bytes_before = offsets_of(counts * self._widths[numbers])
        # For each column: where it is in memory, or 0, and when `_look_at` must see it again.
        memories = [column.memory for column in columns]
        self._bases = np.array([memory.address if memory else 0 for memory in memories], np.int64)
        self._due = np.array([memory.trusted_until if memory else 0.0 for memory in memories])
        self._all_mapped = all(memories)
        self._remote = not self._all_mapped and any(column.remote for column in columns)
        if self._remote:
            self._due[[column.remote for column in columns]] = math.inf
        self._soonest = self._due.min(initial=math.inf)
        self._fetched: RemoteRuns | None = None  # The runs from `_fetched_from` on.
        self._fetched_from = 0

    def url(self, run: int) -> str:
        return self._columns[self._numbers[run]].url

    def fetch(self, first: int, stop: int) -> None:
        """Starts on these runs in the background, merged with any later ones that adjoin them."""
        if self._remote:
            if self._fetched is None:
                self._fetched = self._remote_runs(first, len(self._numbers))
                self._fetched_from = first
            self._fetched.fetch(first - self._fetched_from, stop - self._fetched_from)
        elif first < stop and _disk.cold():
            numbers = self._numbers[first:stop]
            widths = self._widths[numbers]
            low = self._starts[first:stop] * widths
            merged = merge(numbers, low, low + self._counts[first:stop] * widths, gap=_HINTED_GAP)
            widths = self._widths[merged.files]
            hints = np.column_stack([merged.files, merged.starts // widths, merged.stops // widths])
            for number, start, end in hints.tolist():
                self._columns[number].advise(start, end)

    def arrays(self, first: int, stop: int) -> list[Any]:
        """Returns each run's values, read-only, as an array or as a memoryview, which is quicker to make and join."""
        self._begin(first, stop)
        runs = self._listed(first, stop)
        if not self._remote:
            return [holder[start:end] for holder, start, end in runs]
        remote, offset = self._remote_for(first, stop)
        fetched = remote.arrays(first - offset, stop - offset)
        return [fetched[at] if at in fetched else holder[start:end] for at, (holder, start, end) in enumerate(runs)]

    def addresses(self, first: int, stop: int) -> tuple[Array, list[Any]]:
        """Returns [runs, 3] of address, count and bytes a value (negative if signed), and what to hold meanwhile."""
        self._begin(first, stop)
        if self._all_mapped:
            return self._mapped_table[first:stop], []
        table = self._table(slice(first, stop))
        held: list[Any] = []
        if self._remote:
            remote, offset = self._remote_for(first, stop)
            places, addresses = remote.addresses(first - offset, stop - offset)
            table[places, 0] = addresses
            held.append(remote)
        for place in np.flatnonzero(table[:, 0] == 0).tolist():
            start = self._starts.item(first + place)
            values = self._columns[self._numbers[first + place]][start : start + self._counts.item(first + place)]
            table[place, 0] = values.ctypes.data
            held.append(values)
        return table, held

    def _begin(self, first: int, stop: int) -> None:
        """Counts these runs' bytes, and sees to those of their columns that are due. Mostly it only reads the clock."""
        job.current.get().bytes_read += self._bytes_before.item(stop) - self._bytes_before.item(first)
        now = time.monotonic()
        if now >= self._soonest:
            numbers = self._numbers[first:stop]
            due = set(numbers[self._due[numbers] <= now].tolist())
            for number in due:
                self._look_at(number)
            if due:
                self._soonest = self._due.min()

    def _look_at(self, number: int) -> None:
        """Maps a column, or raises `DataError` if its file has changed, which a map would pass on as wrong data."""
        column = self._columns[number]
        column.mapped()
        self._due[number] = column.memory.trusted_until if column.memory else math.inf
        if column.memory and not self._bases[number]:
            self._bases[number] = column.memory.address
            self._all_mapped = bool(self._bases.all())

    def _remote_runs(self, first: int, stop: int) -> RemoteRuns:
        return RemoteRuns(self._columns, self._numbers[first:stop], self._starts[first:stop], self._counts[first:stop])

    def _remote_for(self, first: int, stop: int) -> tuple[RemoteRuns, int]:
        """Returns what to read these runs from, and its first run. Unless `fetch` was called, no others are fetched."""
        if self._fetched is not None and first >= self._fetched_from:
            return self._fetched, self._fetched_from
        return self._remote_runs(first, stop), first

    def _table(self, runs: slice) -> Array:
        """Returns the answer of `addresses`, with 0 as the address of each run that is not mapped."""
        numbers = self._numbers[runs]
        bases = self._bases[numbers]
        addresses = bases + self._starts[runs] * self._widths[numbers] * (bases > 0)
        return np.column_stack([addresses, self._counts[runs], self._kinds[numbers]])

    @cached_property
    def _mapped_table(self) -> Array:
        return self._table(slice(None))

    @cached_property
    def _holders(self) -> Array:
        """What to slice for each run: its column's values if they are mapped already, and otherwise the column."""
        holders = (column.memory.values.data if column.memory else column for column in self._columns)
        return np.fromiter(holders, object, len(self._columns))[self._numbers]

    def _listed(self, first: int, stop: int) -> Any:
        starts = self._starts[first:stop]
        stops = starts + self._counts[first:stop]
        return zip(self._holders[first:stop].tolist(), starts.tolist(), stops.tolist(), strict=True)
