"""Starts to load the blocks of a plan before they are needed, and holds them until they have been read."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Generic

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import distinct_labels, groups, offsets_of
from jaxstream.storage.blocks import Block, Blocks, Loading
from jaxstream.storage.pool import Pending

_BYTES_AHEAD = 64 << 20


class ReadAhead(Generic[Block]):
    """Need i is for the block `numbers[i]`, and the needs come in about that order.

    Only this object keeps its loads alive, so dropping a plan drops those that have not begun. Blocks with a cache
    go there. Others are held here, until `release` has been told of all their needs.

    A few steps may need only a few merged requests, and waiting for those alone would leave the connections idle.
    So where the blocks' sizes are known, `fetch` also starts the next `further` blocks, up to 64 MiB of them.
    """

    def __init__(self, blocks: Blocks[Block], numbers: Array, further: int = 0) -> None:
        self.numbers = numbers
        self._blocks = blocks
        self._further = further
        self._loading: dict[int, Loading] = {}
        self._started: dict[int, Pending[Block] | None] = {}
        self._held: dict[int, Block] = {}
        self._reached = 0  # The blocks before this one have been started, if the sizes are known.

    def fetch(self, first: int, stop: int) -> None:
        """Starts on the blocks of the needs [first, stop), without waiting for them."""
        blocks = self._blocks
        if first >= stop:
            return
        if blocks.cache is not None:
            self._loading.update(blocks.cache.start(blocks, distinct_labels(self.numbers[first:stop]).tolist()))
        elif blocks.sizes is None:
            self._start(self.numbers[first:stop].tolist())
        elif self._reached < len(blocks.sizes):
            needed = int(self.numbers[first:stop].max()) + 1
            affordable = self._bytes_before.searchsorted(self._bytes_before[needed] + _BYTES_AHEAD, "right") - 1
            reach = max(min(needed + self._further, int(affordable)), self._reached)
            self._start(number for number in range(self._reached, reach) if self._unread[number] > 0)
            self._reached = reach

    def blocks(self, numbers: list[int]) -> Iterator[Block]:
        """Yields these blocks, which have no cache, waiting for each in turn."""
        if self._blocks.concurrent:
            self._start(numbers)
        for number in numbers:
            if number not in self._held:
                pending = self._started.pop(number, None)
                self._held[number] = self._blocks.load(number) if pending is None else pending.result()
            yield self._held[number]

    def parts(self, needs: Array | slice) -> Iterator[tuple[Block, Array]]:
        """Yields each block that these needs are for, with the places in `needs` of those that it serves."""
        served = dict(groups(self.numbers[needs]))
        cache = self._blocks.cache
        if cache is None:
            yield from zip(self.blocks(list(served)), served.values(), strict=True)
            return
        for number, block in cache.read(self._blocks, {number: len(places) for number, places in served.items()}):
            yield block, served[number]

    def release(self, needs: Array | slice) -> None:
        """Says that these needs have been met, so that a block which has no others left is let go."""
        if self._blocks.cache is not None:
            return
        unread = self._unread
        for number in self.numbers[needs].tolist():
            unread[number] -= 1
            if unread[number] <= 0:
                self._held.pop(number, None)
                self._started.pop(number, None)

    def _start(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number not in self._started and number not in self._held:
                self._started[number] = self._blocks.start(number)

    @cached_property
    def _unread(self) -> list[int]:
        """How many needs each block has left."""
        return np.bincount(self.numbers).tolist()

    @cached_property
    def _bytes_before(self) -> Array:
        assert self._blocks.sizes is not None
        return offsets_of(self._blocks.sizes)
