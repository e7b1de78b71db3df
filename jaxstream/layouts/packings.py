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
_BYTES_TOGETHER = 256 << 20  # Blocks that are being loaded are outside the budget, so they are bounded too.
_FEWEST_TOGETHER = 4
_WASTED = 32  # A plan that needs fewer blocks than this may be no more than a look at a few rows.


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
        self.cache: Cache = Cache()
        self._bytes_each = (rows + _MARGIN) * seq_len * (source.tape.dtype.itemsize + (source.loss_mask is not None))

    @property
    def together(self) -> int:  # type: ignore[override]
        return max(min(_BYTES_TOGETHER, self.cache.budget // 16) // self._bytes_each, _FEWEST_TOGETHER)

    @property
    def all_fit(self) -> bool:
        """Whether all the blocks, with their tokens, leave half of the budget free."""
        return (self.last + 1) * self._bytes_each <= self.cache.budget // 2

    def note_shuffle(self, count: int) -> None:
        """Says, if it is so, that a shuffle of rows fetches each of so many blocks whole, only to pack it."""
        if count >= _WASTED and is_scanned(self._source):
            self.cache.advise(
                "a shuffle of packed(block=) fetches a whole block from the store for almost every row; "
                "use shuffle_blocks(seed, streams=the batch size) in its place"
            )

    def rows(self, number: int) -> int:
        return self._rows

    def load(self, number: int) -> PackedStretch:
        return self.load_many([number])[number]

    def load_many(self, numbers: list[int]) -> dict[int, PackedStretch]:
        """Only the fetching is done on threads. Packing on them too would have them contend for the interpreter."""
        source = self._source
        starts: list[Any] = [None] * len(numbers)
        stretches: list[Any] = [None] * len(numbers)
        scanned = is_scanned(source)
        if not scanned:
            starts = indexed_starts(source, *self._extent(np.array(numbers), 0))
        if scanned or self._with_tokens:
            extents = (self._extent(number, _MARGIN * scanned) for number in numbers)
            stretches = each(lambda extent: Stretch.of(source, *extent), extents, concurrent=source.tape.remote)
        return dict(zip(numbers, map(self._packed, numbers, starts, stretches), strict=True))

    def _extent(self, number: Any, margin: int) -> tuple[Any, Any]:
        """Returns the tokens that a block's pieces may hold, and `margin` rows before them."""
        first = number * self.span - margin * self._seq_len
        stop = (number + 1) * self.span + self._seq_len + 1
        return np.maximum(first, 0), np.minimum(stop, self._source.count)

    def _packed(self, number: int, starts: Array | None, stretch: Stretch) -> PackedStretch:
        """Packs a block. Unless an index gave its documents' `starts`, they are found among its tokens."""
        source = self._source
        first = number * self.span
        if starts is None:
            starts = starts_in(source, stretch.first, stretch.tokens)
            if not (starts[:1] <= first).any():
                low = max(first - LOOK_BACK * self._seq_len - 1, 0)
                earlier = starts_in(source, low, source.read(np.array([low]), np.array([stretch.first - low])))
                starts = np.concatenate([earlier, starts])
        stop = min(first + self.span, source.count)
        packed = pack_block(starts, first, stop, self._seq_len, self._rows, self._shift, self._most)
        if number != self.last:
            packed = spread_out(packed, self._rows)
        return PackedStretch(packed, stretch if self._with_tokens else None)
