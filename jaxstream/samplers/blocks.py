"""Shuffles that keep neighbouring records together, for storage that charges by the request."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import groups, offsets_of
from jaxstream.order.hashing import below, keyed
from jaxstream.order.memo import Memo
from jaxstream.order.permutation import permute, shuffled
from jaxstream.samplers.sampler import Sampler
from jaxstream.saved import samplers as saved

_AT_ONCE = 8192  # Keeps the working arrays in the processor's cache.
_LONG_RUN = 4096  # So many consecutive rows of a group are worth a call of their own.


def deal(values: Array, size: int, streams: int, inverse: bool = False) -> Array:
    """Returns the index at each position, when [0, size) is cut into `streams` runs that give an index in turn.

    With `inverse`, it returns the position of each index.

    >>> deal(np.arange(7), 7, 3).tolist()
    [0, 3, 5, 1, 4, 6, 2]
    """
    short, longer = divmod(size, streams)
    if not inverse:
        turn = values // streams  # NumPy's `divmod` is several times slower.
        stream = values - turn * streams
        return stream * short + np.minimum(stream, longer) + turn
    stream = np.where(values < longer * (short + 1), values // (short + 1), (values - longer) // max(short, 1))
    return (values - stream * short - np.minimum(stream, longer)) * streams + stream


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _DealtBlocks(Sampler):
    """A shuffle that lines up the blocks in a new order each epoch, and deals that line out to the streams."""

    streams: int
    seed: int

    def _prepare(self) -> int:
        self._set(streams=checks.integer("streams", self.streams, 1, 2**31))
        return self._source_size

    @abstractmethod
    def _lined(self, values: Array, epochs: Array, inverse: bool) -> Array:
        """Returns the record at each of these places in the line, or with `inverse`, the place of each record."""

    def _dealt(self, values: Array, inverse: bool) -> Array:
        return deal(values, len(self), self.streams, inverse)

    def _draw(self, positions: Array, epochs: Array) -> Array:
        return self._lined(self._dealt(positions, False), epochs, False)

    def _undraw(self, drawn: Array, epochs: Array) -> tuple[Array, Array]:
        return np.arange(len(drawn)), self._dealt(self._lined(drawn, epochs, True), True)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BlockShuffle(_DealtBlocks, kind=saved.BLOCK_SHUFFLE):
    """A shuffle of blocks of equal size, which are read front to back. Their edges move each epoch."""

    block: int

    def _lined(self, values: Array, epochs: Array, inverse: bool) -> Array:
        shift = below(keyed(self.seed, "block edges", epochs), len(self))
        block, within = np.divmod((values - shift) % len(self) if inverse else values, self.block)
        count = len(self) // self.block
        whole = block < count
        block[whole] = shuffled(block[whole], count, self.seed, "blocks", epochs[whole], inverse)
        moved = block * self.block + within
        return moved if inverse else (moved + shift) % len(self)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WholeBlockShuffle(_DealtBlocks, kind=saved.WHOLE_BLOCK_SHUFFLE):
    """A shuffle of blocks of equal size from row `first` on, which are fetched whole.

    So each stream reads whole blocks, and the streams move on together. The rows that make no full round of blocks
    are dealt out last.
    """

    block: int
    first: int

    def _lined(self, values: Array, epochs: Array, inverse: bool) -> Array:
        size = len(self)
        count = (size - self.first) // self.block
        block, within = np.divmod((values - self.first) % size if inverse else values, self.block)
        whole = block < count
        block[whole] = shuffled(block[whole], count, self.seed, "whole blocks", epochs[whole], inverse)
        moved = block * self.block + within
        return (moved if inverse else moved + self.first) % size

    def _dealt(self, values: Array, inverse: bool) -> Array:
        each = min(self.streams * self.block, len(self))  # The rows of one round, in which each stream reads a block.
        first = values // each * each
        rest = len(self) % each
        last = deal(values - first, rest, self.streams, inverse)
        return first + np.where(first + each > len(self), last, deal(values - first, each, self.streams, inverse))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupShuffle(_DealtBlocks, kind=saved.GROUP_SHUFFLE):
    """A shuffle of blocks that the file fixes, such as row groups. They are decoded whole, so are shuffled inside."""

    edges: Any
    _lines: Memo = field(init=False, default_factory=Memo)

    def _line(self, epoch: int) -> tuple[Array, Array, Array, Array]:
        """Returns the groups in this epoch's order, each one's place in it, where each place starts, and the keys."""
        count = len(self.edges) - 1
        order = permute(np.arange(count), count, keyed(self.seed, "groups", epoch))
        keys = keyed(self.seed, "within groups", epoch, np.arange(count))
        return order, np.argsort(order), offsets_of(np.diff(self.edges)[order]), keys

    def _draw(self, positions: Array, epochs: Array) -> Array:
        out = np.empty(len(positions), np.int64)
        is_long = min(len(positions) // self.streams, len(self) // len(self.edges)) >= _LONG_RUN
        if is_long and (positions[1:] - positions[:-1] == 1).all() and (epochs == epochs[0]).all():
            for stream, place in enumerate(self._dealt(positions[: self.streams], False).tolist()):
                self._fill(out[stream :: self.streams], place, int(epochs[0]))
            return out
        for first in range(0, len(positions), _AT_ONCE):
            some = slice(first, first + _AT_ONCE)
            out[some] = super()._draw(positions[some], epochs[some])
        return out

    def _fill(self, out: Array, place: int, epoch: int) -> None:
        """Writes the records of the line from this place on. It is quicker than `_lined`, as a call has one key."""
        order, _, starts, keys = self._lines.get(epoch, self._line)
        while len(out):
            here = starts.searchsorted(place, "right") - 1
            group = order[here]
            count = min(starts[here + 1] - place, len(out))
            first = place - starts[here]
            within = permute(np.arange(first, first + count), starts[here + 1] - starts[here], keys[group, None])
            np.add(within, self.edges[group], out=out[:count])
            out = out[count:]
            place += count

    def _lined(self, values: Array, epochs: Array, inverse: bool) -> Array:
        out = np.empty(len(values), np.int64)
        for epoch, members in groups(epochs):
            order, places, starts, keys = self._lines.get(epoch, self._line)
            before, after = (self.edges, starts) if inverse else (starts, self.edges)
            chosen = slice(None) if len(members) == len(values) else members
            here = np.searchsorted(before, values[chosen], "right") - 1
            there = places[here] if inverse else order[here]
            key = keys[here if inverse else there]
            first = before[here]
            size = before[1:][here] - first
            if size.min() == size.max():  # Most row groups have one size, and one is quicker to work with.
                size = size[:1]
            out[chosen] = after[there] + permute(values[chosen] - first, size, key, inverse=inverse)
        return out
