"""One layout of a stream, a block at a time. A block's size and its shuffles are part of the data order."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces
from jaxstream.order.arrays import offsets_of, spread, stable_order
from jaxstream.order.hashing import keyed
from jaxstream.order.permutation import permute
from jaxstream.pipeline.node import Node, Places
from jaxstream.streams.bookmarks import Bookmark
from jaxstream.streams.data import StreamData
from jaxstream.streams.walk import Walk

BLOCK_ROWS = 256
"""About how many rows a block has, after the first few."""

RECORD_BYTES = 1 << 16
"""Records have no width, so their blocks are as large as if each row took this many bytes."""

_FIRST_ROWS = (4, 16, 64)  # For a quick start.
_FEWEST_ROWS = 64
_MOST_WEIGHT = 1 << 24  # Blocks of very long rows have fewer of them.
_MOST_OPEN = 512  # A walk may hold a file open, and many systems allow a process 1,024.

_open: "weakref.WeakSet[Walk]" = weakref.WeakSet()

LayOut = Callable[[Any], Node]
"""Makes an ordinary layout of a source that holds one block's documents or records."""


@dataclass(frozen=True, eq=False)
class StreamBlock:
    """The rows from one bookmark to the next. Row r has the pieces [firsts[r], firsts[r + 1])."""

    start: Bookmark
    end: Bookmark
    pieces: Pieces
    firsts: Array
    lost: Mapping[str, int]

    def holds(self, row: int) -> bool:
        return self.start.rows <= row < self.end.rows

    def rows(self, rows: Array, places: Array) -> Pieces:
        """Returns the pieces of these rows of the stream, at these places."""
        rows = rows - self.start.rows
        which, members = spread(self.firsts[rows], self.firsts[rows + 1] - self.firsts[rows])
        return replace(self.pieces[members], place=places[which])


class BlockMaker:
    """Makes the blocks of one stream. It keeps its walk, so a block that follows the last reads nothing twice."""

    def __init__(self, data: StreamData, lay_out: LayOut, width: int, allowed: frozenset[str]) -> None:
        self._data = data
        self._lay_out = lay_out
        self._width = width
        self._allowed = allowed
        self._walks: dict[Bookmark, Walk] = {}

    def _weight(self, block: int) -> int:
        """Returns how many tokens or bytes the block may hold. The one more is a last target."""
        rows = min(max(_MOST_WEIGHT // self._width, _FEWEST_ROWS), BLOCK_ROWS)
        return (_FIRST_ROWS[block] if block < len(_FIRST_ROWS) else rows) * self._width + 1

    @rules.remembering
    def make(self, start: Bookmark) -> StreamBlock:
        data = self._data
        # Taking the walk out keeps threads apart, and drops it if it fails.
        walk = self._walks.pop(start, None)
        if walk is None:
            walk = data.walk(start.place, start.offset, BLOCK_ROWS * self._width // 2)
        documents = walk.take(self._weight(start.block))
        order = self._shuffled(len(documents), "stream documents", start)
        layout = self._lay_out(data.source([documents[number] for number in order.tolist()]))
        end = Bookmark(start.stream, start.rows + layout.end, start.block + 1, walk.next.place, walk.next.offset)
        if walk in _open or len(_open) < _MOST_OPEN:
            _open.add(walk)
            self._walks = {end: walk}

        pieces = Pieces.join([])
        if layout.end:
            pieces = layout.plan(Places.first_epoch(self._shuffled(layout.end, "stream rows", start)))
        pieces = pieces[stable_order(pieces.place)]
        pieces = replace(pieces, epoch=np.full(len(pieces), documents[0].place // data.units.count))
        firsts = offsets_of(np.bincount(pieces.place, minlength=layout.end))
        return StreamBlock(start, end, pieces, firsts, layout.traits.lost)

    def _shuffled(self, count: int, purpose: str, start: Bookmark) -> Array:
        return permute(np.arange(count), count, keyed(self._data.seed, purpose, start.stream, start.block))
