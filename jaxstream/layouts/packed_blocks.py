"""`packed(block=)`: rows of whole documents from one neighbourhood of the corpus, with no index and no pass over it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.corpus.stretches import HeldTokens
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import Pieces, TokenFields
from jaxstream.inspecting.answers import check_answers_whole, hides_tokens, is_sampled
from jaxstream.layouts.base import TokenLayout, as_arguments
from jaxstream.layouts.packings import Packings
from jaxstream.layouts.segments import MERGED
from jaxstream.order.arrays import groups, offsets_of, spread
from jaxstream.order.blockpacking import PackedBlock
from jaxstream.order.hashing import keyed
from jaxstream.order.permutation import permute, shuffled
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import Census
from jaxstream.pipeline.node import Places
from jaxstream.pipeline.traits import Reshuffle, Traits

MAX_BLOCK = 2**16
_SAMPLED = 16  # Whole blocks from which `fill` is estimated.


def packed_blocks(source: Tokens, token_fields: TokenFields, seed: int, block: int) -> "PackedBlocks":
    layout = PackedBlocks(source, token_fields, seed, checks.integer("block", block, 2, MAX_BLOCK))
    remedy = "pack it without block="
    check_answers_whole(layout, layout.seq_len, 1, "packing in blocks", remedy)
    # Any block may have to cut a few documents, so a sample that finds none says nothing of the others.
    if is_sampled(layout, layout.seq_len) and hides_tokens(source, first_tokens=False):
        rules.refuse(
            "cut-answers", f"packing in blocks would cut some answers of {source!r} from their prompts; {remedy}"
        )
    return layout


@dataclass(frozen=True, eq=False, repr=False)
class PackedBlocks(TokenLayout):
    """Block b has the pieces that start in tokens [b, b + 1) x (block - 1) x seq_len. Each epoch has a new order
    of the blocks, and of the rows within each. The last block has only the rows that it needs, and stays last."""

    seed: int
    block: int

    @property
    def _span(self) -> int:
        return self._packings.span

    @property
    def _last(self) -> int:
        return self._packings.last

    @cached_property
    def _tail(self) -> int:
        """The rows of the last block."""
        return len(self._packings.many([self._last])[0].packed.firsts) - 1 if self.source.count > self.shift else 0

    @cached_property
    def size(self) -> int:
        return self._last * self.block + self._tail

    @property
    def traits(self) -> Traits:
        traits = super().traits
        return replace(
            traits,
            lost={MERGED: self.merged} if self.merged else {},
            block_starts=range(0, self.size, self.block),
            reshuffle=Reshuffle(self.seed, stretch=self.block),
            repeat_tests=(*traits.repeat_tests, self._may_cut),
        )

    def _may_cut(self) -> bool:
        """Returns whether some document may be in several rows. Only for a few blocks is it known that none is."""
        if self._last > _SAMPLED:
            return True
        blocks = self._packings.many(list(range(self._last + 1))) if self.size else []
        documents = self.source.documents
        starts = (block.packed.start for block in blocks if len(block.packed.start))
        return any((documents.starts(documents.locate(each)) < each).any() for each in starts)

    @cached_property
    def _packings(self) -> Packings:
        return Packings(self.source, self.seq_len, self.block, self.shift, self.merge_after, with_tokens=False)

    @cached_property
    def _packings_with_tokens(self) -> Packings:
        return Packings(self.source, self.seq_len, self.block, self.shift, self.merge_after, with_tokens=True)

    def _moved(self, values: Array, epochs: Array, inverse: bool = False) -> Array:
        """Returns block x `block` + row for each of these positions, or with `inverse`, the position of each."""
        number, row = np.divmod(values, self.block)
        moved = number.copy()
        whole = number < self._last
        moved[whole] = shuffled(number[whole], self._last, self.seed, "packed blocks", epochs[whole], inverse)
        key = keyed(self.seed, "rows of a block", epochs, number if inverse else moved)
        return moved * self.block + permute(row, np.where(whole, self.block, self._tail), key, inverse=inverse)

    def _blocks_for(
        self, number: Array, row: Array, scattered: bool
    ) -> tuple[dict[int, PackedBlock], HeldTokens | None]:
        """Returns the packings that have these rows, by number, and from a store a copy of the rows' tokens too."""
        served = dict(groups(number))
        packings = self._packings
        if self.source.tape.remote:
            if scattered and not self._packings_with_tokens.all_fit:  # A block's tokens would serve one row.
                packings.note_shuffle(len(served))
            else:
                packings = self._packings_with_tokens
        packed = {}
        excerpts = []
        for each, (block, stretch) in packings.cache.read(packings, {each: len(own) for each, own in served.items()}):
            packed[each] = block
            if stretch is not None:
                own = row[served[each]]
                pieces = spread(block.firsts[own], block.firsts[own + 1] - block.firsts[own])[1]
                excerpts.append(stretch.excerpt(block.start[pieces], block.pairs[pieces] + self.shift))
        return packed, HeldTokens(self.source, excerpts) if excerpts else None

    def plan(self, places: Places) -> Pieces:
        number, row = np.divmod(self._moved(places.position, places.order_epoch), self.block)
        packed, held_tokens = self._blocks_for(number, row, places.scattered)
        numbers, which = np.unique(number, return_inverse=True)
        blocks = [packed[each] for each in numbers.tolist()]
        firsts, start, pairs = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
        row += offsets_of([len(block.firsts) for block in blocks])[which]
        counts = firsts[row + 1] - firsts[row]
        first = firsts[row] + offsets_of([len(block.start) for block in blocks])[which]
        # A row with no piece gets an empty one, so that it still belongs to this source.
        place, piece = spread(np.where(counts > 0, first, len(start)), np.maximum(counts, 1))
        return self.side_by_side(places, place, np.append(start, 0)[piece], np.append(pairs, 0)[piece], held_tokens)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        documents = np.unique(query.documents)
        begin, end = self.source.documents.bounds(documents)
        first = begin // self._span
        last = (end - 1 - self.shift) // self._span
        numbers = np.unique(spread(first, (last - first + 1) * (end > begin + self.shift))[1])
        found = [np.empty((2, 0), np.int64)]
        for number, block in zip(numbers.tolist(), self._packings.many(numbers.tolist()), strict=True):
            firsts, starts, _ = block.packed
            nearest = np.maximum(begin.searchsorted(starts, "right") - 1, 0)
            piece = np.flatnonzero((begin[nearest] <= starts) & (starts < end[nearest]))
            rows = number * self.block + firsts.searchsorted(piece, "right") - 1
            found.append(np.unique(np.stack([rows, documents[nearest[piece]]]), axis=1))
        hits = Hits.in_every_epoch(epochs, *np.hstack(found))
        return hits.at(self._moved(hits.position, epochs[hits.epoch_index], inverse=True))

    def _total(self, count: Callable[[PackedBlock], int]) -> int:
        """Returns a sum over the blocks. If they are many, it is estimated from some that are evenly spaced."""
        if not self.size:
            return 0
        numbers = sorted({self._last * sample // _SAMPLED for sample in range(_SAMPLED)} - {self._last})
        *whole, last = (count(block.packed) for block in self._packings.many([*numbers, self._last]))
        return round(sum(whole) * self._last / max(len(whole), 1)) + last

    @cached_property
    def _pairs(self) -> int:
        """The slots that hold a target."""
        return self._total(lambda block: int(block.pairs.sum()))

    @cached_property
    def merged(self) -> int:
        """How many documents of an epoch, or parts of them, share a segment with the one before."""
        most = self.merge_after
        return 0 if most is None else self._total(lambda block: block.surplus(most))

    def history(self, count: int) -> dict[str, Any]:
        return self.described("packed", seed=self.seed, block=self.block)

    def census(self) -> Census:
        kind = "packed" if self._last <= _SAMPLED else "packed (estimated)"
        return Census(kind, self.size, self._pairs, self.size * self.seq_len)

    def __repr__(self) -> str:
        options = as_arguments({"seed": self.seed, "block": self.block} | self.field_options)
        return f"packed({self.source!r}, {self.seq_len}{options})"
