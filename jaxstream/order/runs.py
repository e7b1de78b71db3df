"""Rows of consecutive records, which never cross from one run to the next."""

import itertools
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest, offsets_of, spread


class Runs:
    """The first record of each row, for rows of `length` records that start `stride` apart in each run.

    `breaks` yields, ascending, the records that start a new run. Only the runs that hold a row are kept.

    >>> runs = Runs([np.array([4, 7])], 8, 3, 1)
    >>> runs.firsts(np.arange(runs.rows)).tolist(), runs.unused
    ([0, 1, 4], 1)
    """

    def __init__(self, breaks: Iterable[Array], records: int, length: int, stride: int) -> None:
        self.length = length
        self.stride = stride
        self.longest = 0
        start = 0
        kept = []
        for some in itertools.chain(breaks, [np.array([records])]):
            edges = np.append(start, some)
            start = edges[-1]
            sizes = np.diff(edges)
            kept.append(np.stack([edges[:-1], sizes])[:, sizes >= length])
            self.longest = max(self.longest, int(sizes.max(initial=0)))
        self._starts, self.sizes = np.hstack(kept)
        self._counts = (self.sizes - length) // stride + 1
        self._first_row = offsets_of(self._counts)
        self.rows = int(self._first_row[-1])
        # Shuffled rows make a search slow, so a table gives the run at every 2**_coarse rows, which is mostly right.
        self._coarse = (self.rows // max(4 * len(self._counts), 4096)).bit_length()
        self._guesses = self._run_of(np.arange(0, self.rows, 1 << self._coarse))
        self.unused = records - len(self._counts) * length - (self.rows - len(self._counts)) * min(stride, length)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._starts, self._counts)

    def _run_of(self, rows: Array) -> Array:
        return self._first_row.searchsorted(rows, "right") - 1

    def firsts(self, rows: Array) -> Array:
        run = self._guesses[rows >> self._coarse]
        wrong = np.flatnonzero(rows >= self._first_row[1:][run])
        run[wrong] = self._run_of(rows[wrong])
        return self._starts[run] + (rows - self._first_row[run]) * self.stride

    def bounds(self, records: Array) -> tuple[Array, Array]:
        """Returns the start and the stop of each record's run, or of a run beside it if its own holds no row."""
        run = np.maximum(self._starts.searchsorted(records, "right") - 1, 0)
        return self._starts[run], self._starts[run] + self.sizes[run]

    def rows_before(self, records: Array) -> Array:
        """Returns how many rows start before each of these records."""
        if not self.rows:
            return np.zeros_like(records)
        run = np.maximum(self._starts.searchsorted(records, "right") - 1, 0)
        return self._first_row[run] + np.clip(-((self._starts[run] - records) // self.stride), 0, self._counts[run])

    def rows_of(self, records: Array) -> tuple[Array, Array]:
        """Returns (index into `records`, row) for every row that holds one of them."""
        first = self.rows_before(records - self.length + 1)
        return spread(first, self.rows_before(records + 1) - first)
