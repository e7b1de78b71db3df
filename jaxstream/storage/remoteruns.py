"""Runs of values in remote columns, fetched by merged requests."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.storage.ranges import Ranges, merge
from jaxstream.storage.readahead import ReadAhead

_MERGED_GAP = 256  # Bytes between two runs that are cheaper to fetch than to step over.
_REQUESTS_FURTHER = 512


class RemoteRuns:
    """Of some runs, those that are remote. Run i is counts[i] values of columns[numbers[i]], from starts[i].

    The methods take a range [first, stop) of all the runs. What is fetched stays at one address while this lives.
    """

    def __init__(self, columns: Sequence[Any], numbers: Array, starts: Array, counts: Array) -> None:
        used, numbers = np.unique(numbers, return_inverse=True)
        columns = [columns[number] for number in used.tolist()]
        remote = np.array([column.remote for column in columns], bool)
        self._runs = np.flatnonzero(remote[numbers])
        self._columns = [column for column in columns if column.remote]
        self._numbers = (np.cumsum(remote) - 1)[numbers[self._runs]]
        self._counts = counts[self._runs]
        offsets = np.array([column.offset for column in self._columns], np.int64)[self._numbers]
        widths = np.array([column.dtype.itemsize for column in self._columns], np.int64)[self._numbers]
        low = offsets + starts[self._runs] * widths
        merged = merge(self._numbers, low, low + self._counts * widths, gap=_MERGED_GAP)
        ranges = Ranges([column.file for column in self._columns], merged)
        self._ahead = ReadAhead(ranges, merged.of, _REQUESTS_FURTHER)
        self._within = low - merged.starts[merged.of]  # Where each run starts in its block.
        self._addresses = np.zeros(len(merged.starts), np.int64)  # Of each block, once it is here.

    def _own(self, first: int, stop: int) -> slice:
        return slice(*self._runs.searchsorted([first, stop]).tolist())

    def fetch(self, first: int, stop: int) -> None:
        """Starts on these runs, and on some after them, without waiting."""
        own = self._own(first, stop)
        self._ahead.fetch(own.start, own.stop)

    def arrays(self, first: int, stop: int) -> dict[int, Array]:
        """Waits for the remote ones of these runs. Returns their values, read-only, by their places in the range."""
        own = self._own(first, stop)
        blocks = self._ahead.blocks(self._ahead.numbers[own].tolist())
        runs = np.column_stack([self._runs[own] - first, self._numbers[own], self._counts[own], self._within[own]])
        return {
            place: np.frombuffer(block.data, self._columns[number].dtype, count, within)
            for block, (place, number, count, within) in zip(blocks, runs.tolist(), strict=True)
        }

    def addresses(self, first: int, stop: int) -> tuple[Array, Array]:
        """Waits for the remote ones of these runs. Returns their places in the range, and where each is in memory."""
        own = self._own(first, stop)
        numbers = self._ahead.numbers[own]
        absent = list(dict.fromkeys(numbers[self._addresses[numbers] == 0].tolist()))
        for number, block in zip(absent, self._ahead.blocks(absent), strict=True):
            self._addresses[number] = np.frombuffer(block.data, np.uint8).ctypes.data
        return self._runs[own] - first, self._addresses[numbers] + self._within[own]
