"""Finds the block of one stream that holds a row: the one at hand, the next, or one that is counted to."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces
from jaxstream.storage import job
from jaxstream.storage.files import DataError
from jaxstream.storage.pool import Pending
from jaxstream.streams.background import check_not_ending, in_background
from jaxstream.streams.blocks import BLOCK_ROWS, BlockMaker, StreamBlock
from jaxstream.streams.bookmarks import Bookmark, Bookmarks

_FAR = 4 * BLOCK_ROWS  # To count more rows than this in one stream is worth a word.
_MOST_EMPTY = 256  # Blocks in a row that give no row.


class Counting:
    """A progress bar for streams that must be counted a long way. It calls `warn` first, and with None stays hidden."""

    def __init__(self, warn: Callable[[], None] | None) -> None:
        self._warn = warn
        self._lock = threading.Lock()
        self._bar: Any = None
        self._closed = False

    def begin(self, rows: int) -> Callable[[int], None]:
        """Returns what to tell of each block's rows, as one stream counts so many."""
        if rows < _FAR or self._warn is None:
            return lambda _: self._advance(0)
        with self._lock:
            if self._bar is None:
                from tqdm import tqdm

                self._warn()
                self._bar = tqdm(desc="counting", total=0, unit=" rows", unit_scale=True, delay=1, mininterval=0.5)
            self._bar.total += rows
        return self._advance

    def _advance(self, rows: int) -> None:
        check_not_ending()
        if self._closed:  # Whoever asked has gone, as after Ctrl-C or another stream's error.
            raise job.Cancelled
        if rows:
            with self._lock:
                self._bar.update(rows)

    def close(self) -> None:
        self._closed = True
        if self._bar is not None:
            self._bar.close()


class StreamReader:
    """Holds the block of one stream that was last read, and perhaps the next. Threads that race only repeat work."""

    def __init__(
        self, stream: int, maker: BlockMaker, bookmarks: Bookmarks, report: Callable[[StreamBlock], None]
    ) -> None:
        self.block: StreamBlock | None = None
        self._stream = stream
        self._maker = maker
        self._bookmarks = bookmarks
        self._report = report
        self._coming: dict[Bookmark, Pending[StreamBlock]] = {}

    def pieces(self, rows: Array, places: Array, counting: Counting) -> list[Pieces]:
        parts = []
        while len(rows):
            block = self.reach(int(rows.min()), counting)
            held = rows < block.end.rows
            parts.append(block.rows(rows[held], places[held]))
            rows = rows[~held]
            places = places[~held]
        return parts

    def reach(self, row: int, counting: Counting) -> StreamBlock:
        """Returns the block that holds this row."""
        block = self.block
        if block is not None and block.holds(row):
            return block
        start = self._bookmarks.before(self._stream, row)
        advance = counting.begin(row - start.rows)
        empty = 0
        while True:
            coming = self._coming.pop(start, None)
            block = coming.result() if coming and coming.is_own else _made(self._maker, self._bookmarks, start)
            self._report(block)
            if block.holds(row):
                self.block = block
                return block
            advance(block.end.rows - start.rows)
            empty = empty + 1 if block.end.rows == start.rows else 0
            if empty > _MOST_EMPTY:
                raise DataError(f"{_MOST_EMPTY:,} blocks in a row give no row: no document is kept and has a target")
            start = block.end

    def look_ahead(self, row: int) -> None:
        """Starts on the next block, if this row is in the second half of the one that is held."""
        block = self.block
        if block is not None and 2 * row >= block.start.rows + block.end.rows and block.end not in self._coming:
            call = partial(_made, self._maker, self._bookmarks, block.end)
            self._coming = {block.end: in_background(call, "a stream's next block")}


def _made(maker: BlockMaker, bookmarks: Bookmarks, start: Bookmark) -> StreamBlock:
    block = maker.make(start)
    bookmarks.add([block.end])
    return block
