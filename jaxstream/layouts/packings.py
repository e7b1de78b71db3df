"""The packing of each block of a corpus, which is worked out when its rows are first needed, and then cached."""

from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.stretches import Stretch, indexed_starts, is_scanned, starts_in
from jaxstream.corpus.tokens import Tokens
from jaxstream.order.blockpacking import LOOK_BACK, PackedBlock, pack_block, spread_out
from jaxstream.storage.blocks import Blocks, Cache
from jaxstream.storage.pool import each

_MARGIN = 8  # Rows of tokens that are read before a block. Nearly always, its first document starts among them.

# Each serves all the layouts of a process.
_WITHOUT_TOKENS = Cache(64 << 20)
_WITH_TOKENS = Cache(512 << 20)


class PackedStretch(NamedTuple):
    """One block's packing, and perhaps a copy of its tokens."""

    packed: PackedBlock
    stretch: Stretch | None


class Packings(Blocks[PackedStretch]):
    """Block b has `rows` rows, with the pieces that start in the tokens [b, b + 1) x `span`. The `last` may have fewer.

    `shift` and `most` are as for `pack_block`.
    `with_tokens` suits a remote corpus: a block's rows are read over hundreds of steps, and it is fetched once.
    """

    def __init__(
        self, source: Tokens, seq_len: int, rows: int, shift: int, most: int | None, with_tokens: bool
    ) -> None:
        self.span = (rows - 1) * seq_len
        self.last = max(source.count - 1 - shift, 0) // self.span
        self._source = source
        self._seq_len = seq_len
        self._rows = rows
        self._shift = shift
        self._most = most
        self._with_tokens = with_tokens

    @property
    def cache(self) -> Cache:  # type: ignore[override]
        return _WITH_TOKENS if self._with_tokens else _WITHOUT_TOKENS

    def has_room_for(self, count: int) -> bool:
        """Returns whether so many blocks, with their tokens and loss masks, fit in the cache together."""
        bytes_each = (self._rows + _MARGIN) * self._seq_len * (self._source.tape.dtype.itemsize + 1)
        return count * bytes_each <= self.cache.budget

    def load(self, number: int) -> PackedStretch:
        return self.load_many([number])[number]

    def load_many(self, numbers: list[int]) -> dict[int, PackedStretch]:
        starts: list[Any] = [None] * len(numbers)
        if not is_scanned(self._source):
            starts = indexed_starts(self._source, *self._extent(np.array(numbers), 0))
        jobs = zip(numbers, starts, strict=True)
        packings = each(lambda job: self._packed(*job), jobs, concurrent=self._source.tape.remote)
        return dict(zip(numbers, packings, strict=True))

    def _extent(self, number: Any, margin: int) -> tuple[Any, Any]:
        """Returns the tokens that a block's pieces may hold, and `margin` rows before them."""
        first = number * self.span - margin * self._seq_len
        stop = (number + 1) * self.span + self._seq_len + 1
        return np.maximum(first, 0), np.minimum(stop, self._source.count)

    def _packed(self, number: int, starts: Array | None) -> PackedStretch:
        """Packs a block. Unless an index gave its documents' `starts`, they are found among its tokens."""
        source = self._source
        first = number * self.span
        stretch = None
        if starts is None:
            stretch = Stretch.of(source, *self._extent(number, _MARGIN))
            starts = starts_in(source, stretch.first, stretch.tokens)
            if not (starts[:1] <= first).any():
                low = max(first - LOOK_BACK * self._seq_len - 1, 0)
                earlier = starts_in(source, low, source.read(np.array([low]), np.array([stretch.first - low])))
                starts = np.concatenate([earlier, starts])
        elif self._with_tokens:
            stretch = Stretch.of(source, *self._extent(number, 0))
        stop = min(first + self.span, source.count)
        packed = pack_block(starts, first, stop, self._seq_len, self._rows, self._shift, self._most)
        if number != self.last:
            packed = spread_out(packed, self._rows)
        return PackedStretch(packed, stretch if self._with_tokens else None)
