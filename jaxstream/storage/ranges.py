"""Ranges of files, merged so that few requests fetch them all."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.storage.blocks import Blocks
from jaxstream.storage.files import File
from jaxstream.storage.pool import Pending

_LARGEST = 8 << 20  # A request takes in no range that starts this many bytes after it does.


class Range(NamedTuple):
    """The bytes of a file from `start` on."""

    start: int
    data: bytes


class Ranges(Blocks[Range]):
    """Block i is the bytes [starts[i], stops[i]) of `files[numbers[i]]`. `merge` makes these."""

    def __init__(self, files: Sequence[File], numbers: Array, starts: Array, stops: Array) -> None:
        self.sizes = stops - starts
        self._files = [files[number] for number in numbers.tolist()]
        self._bounds: list[list[int]] = np.column_stack([starts, stops]).tolist()
        self.concurrent = any(file.remote for file in self._files)

    def load(self, number: int) -> Range:
        start, stop = self._bounds[number]
        return Range(start, self._files[number].read(start, stop))

    def start(self, number: int) -> Pending[Range] | None:
        start, stop = self._bounds[number]
        return self._files[number].prefetch(start, stop, partial(self.load, number))


def merge(
    files: Sequence[File], numbers: Array, starts: Array, stops: Array, *, gap: int = 0, window: int | None = None
) -> tuple[Ranges, Array]:
    """Returns blocks that hold these ranges, numbered in the order of need, and the number of each range's block.

    Range i is the bytes [starts[i], stops[i]) of `files[numbers[i]]`, and the ranges are needed in that order. Two
    share a block if at most `gap` bytes lie between them. With a `window`, they must also be needed within one such
    stretch of all the ranges' bytes, which bounds how long a block is held, and so the memory.
    """
    if not len(numbers):
        return Ranges(files, numbers, starts, stops), numbers
    sets = numbers  # Only ranges of one set can merge.
    if window is not None:
        sizes = stops - starts
        sets = numbers + (np.cumsum(sizes) - sizes) // window * len(files)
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
    block_of = np.empty(len(order), np.int64)
    block_of[order] = np.argsort(by_need)[np.cumsum(opens) - 1]
    firsts = order[leaders][by_need]
    ends = np.maximum.reduceat(stops[order], leaders)[by_need]
    return Ranges(files, numbers[firsts], starts[firsts], ends), block_of
