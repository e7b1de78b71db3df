"""Ranges of files, merged so that few requests fetch them all."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.storage.blocks import Blocks
from jaxstream.storage.files import File
from jaxstream.storage.pool import Pending

_LARGEST = 8 << 20  # A merged range takes in no range that starts this many bytes after it does.


class Merged(NamedTuple):
    """Merged range j is the bytes [starts[j], stops[j]) of file `files[j]`. Range i lies in merged range `of[i]`."""

    files: Array
    starts: Array
    stops: Array
    of: Array


def merge(files: Array, starts: Array, stops: Array, *, gap: int = 0, window: int | None = None) -> Merged:
    """Returns few ranges that hold all of these, numbered in the order in which they are first needed.

    Range i is the bytes [starts[i], stops[i]) of the file with the number `files[i]`, and the ranges are needed in
    that order. Two merge if at most `gap` bytes lie between them. With a `window`, they must also be needed within
    one such stretch of all the ranges' bytes, which bounds how long a merged range is held, and so the memory.

    Examples:
        >>> merged = merge(np.array([0, 0, 0]), np.array([50, 0, 12]), np.array([60, 10, 20]), gap=2)
        >>> merged.starts, merged.stops, merged.of
        (array([50,  0]), array([60, 20]), array([0, 1, 1]))
    """
    if len(files) < 2:
        return Merged(files, starts, stops, np.arange(len(files)))
    sets = files  # Only ranges of one set can merge.
    if window is not None:
        sizes = stops - starts
        sets = files + (np.cumsum(sizes) - sizes) // window * (files.max() + 1)
    order = np.lexsort((starts, sets))
    # The sets are laid on one axis of bytes, too far apart to merge.
    bases = np.cumsum(np.diff(sets[order], prepend=-1) != 0) * (stops.max() + gap + 1)
    low = bases + starts[order]
    high = np.maximum.accumulate(bases + stops[order])
    opens = np.append(True, low[1:] - high[:-1] > gap)
    part = (low - low[opens][np.cumsum(opens) - 1]) // _LARGEST
    opens[1:] |= part[1:] != part[:-1]

    leaders = np.flatnonzero(opens)
    by_need = np.argsort(np.minimum.reduceat(order, leaders))
    of = np.empty(len(order), np.int64)
    of[order] = np.argsort(by_need)[np.cumsum(opens) - 1]
    firsts = order[leaders][by_need]
    return Merged(files[firsts], starts[firsts], np.maximum.reduceat(stops[order], leaders)[by_need], of)


class Range(NamedTuple):
    """Some bytes of a file, from `start` on."""

    start: int
    data: bytes


class Ranges(Blocks[Range]):
    """A block for each merged range. `files` has the files that its numbers stand for."""

    def __init__(self, files: Sequence[File], merged: Merged) -> None:
        self.sizes = merged.stops - merged.starts
        self._files = [files[number] for number in merged.files.tolist()]
        self._starts: list[int] = merged.starts.tolist()
        self._stops: list[int] = merged.stops.tolist()
        self.concurrent = any(file.remote for file in self._files)

    def load(self, number: int) -> Range:
        start = self._starts[number]
        return Range(start, self._files[number].read(start, self._stops[number]))

    def start(self, number: int) -> Pending[Range] | None:
        return self._files[number].prefetch(self._starts[number], self._stops[number], partial(self.load, number))

    def load_many(self, numbers: list[int]) -> dict[int, Range]:
        """Makes the requests on the store's own threads, so that they count towards its `concurrency`."""
        started = {number: self.start(number) for number in numbers}
        return {number: pending.result() if pending else self.load(number) for number, pending in started.items()}
