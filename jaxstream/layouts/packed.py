"""`packed`: rows of whole documents."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.corpus.corpus import Corpus
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import Pieces
from jaxstream.layouts.base import MeasuredRows, TokenLayout
from jaxstream.layouts.packed_blocks import PackedBlocks
from jaxstream.layouts.packed_pairs import PackedPairs
from jaxstream.layouts.parts.overlong import for_census, warn_of_lost_answers, warn_of_lost_targets
from jaxstream.layouts.parts.sentences import sides_of
from jaxstream.order.arrays import spread
from jaxstream.order.packing import Packing, row_patterns
from jaxstream.pipeline.node import Census, Hits, Places, Query
from jaxstream.storage.indexcache import SortedIndex
from jaxstream.tokenizing.vocabulary import Vocabulary

log = logging.getLogger("jaxstream")


def packed(
    corpus: Corpus,
    seq_len: int,
    *,
    seed: int = 0,
    overlong: str = "split",
    pad_id: int | None = 0,
    subwords: Vocabulary | None = None,
    block: int | None = None,
    max_segments: int | None = None,
    target: Corpus | None = None,
    target_len: int | None = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
) -> MeasuredRows:
    """Puts whole documents side by side in rows, with as little padding as it can.

    A document of n tokens takes n - 1 slots, one for each input and its target, so no target crosses from one document
    to the next. The rows come in a shuffled order that is new in each epoch. There are three ways to pack:

    - By default, a row draws on the whole corpus, and a document has new companions in each epoch. The first call
      passes over the documents' lengths, and caches an index of 8 bytes for each document or part of one.
    - With `block`, neighbouring rows are packed from one stretch of the corpus. That needs no index and few requests,
      so it suits very large and remote corpora. A few documents are cut to fit. Follow it with `shuffle_blocks`.
    - With `target`, rows hold sentence pairs for an encoder and a decoder. The first call caches 8 bytes a pair.

    Args:
        corpus: The documents. With `target`, these are the source sentences.
        seq_len: The length of each row. With `target`, it is the length of the encoder's side.
        seed: Decides the order of the rows, and which documents share one.
        overlong: What happens to a document that needs more than a row. `"split"` cuts it into several rows,
            `"truncate"` keeps its start, `"drop"` leaves it out, and `"error"` refuses it. `block` always splits. A
            sentence pair is never split, so for pairs `"split"` acts as `"error"`.
        pad_id: The id that fills the unused slots. `None` takes the corpus's own.
        subwords: The corpus's `Vocabulary`, to add the field `subword_weights` as in `windows`. It is not for pairs.
        block: How many rows are packed from each stretch of the corpus, such as 256. It may be from 2 to 65,536, and
            is not for pairs.
        max_segments: The most documents, or pairs, that a row may hold. It cannot go with `block`.
        target: A parallel corpus, whose document i goes with document i of `corpus`.
        target_len: The length of the decoder's side, by default `seq_len`.
        bos_id: For pairs, the id that starts the decoder's input. By default it is the target corpus's own.
        eos_id: For pairs, the id that ends each sentence. By default it is each corpus's own.

    Returns:
        Rows with the fields of `windows`, whose `fill` and `lost` say how the packing came out. Rows of pairs have
            `encoder_inputs`, `encoder_segment_ids` and `encoder_positions` for the sources, and `decoder_inputs`,
            `targets`, `weights`, `segment_ids` and `positions` for the targets. A pair has one segment id on both
            sides.

    Examples:
        >>> corpus = js.write_tokens(folder / "two", [[1, 2, 3], [4, 5]])
        >>> rows = js.packed(corpus, 4)
        >>> rows[0]["targets"].tolist(), rows[0]["segment_ids"].tolist()
        ([5, 2, 3, 0], [1, 2, 2, 0])
        >>> rows.fill
        0.75
    """
    checks.choice("overlong", overlong, ("split", "truncate", "drop", "error"))
    seed = checks.random_seed(seed)
    max_segments = None if max_segments is None else checks.integer("max_segments", max_segments, 1)
    if target is not None:
        if block is not None or subwords is not None:
            raise ValueError("block and subwords are for one corpus; leave them out to pack pairs")
        sides = sides_of(corpus, target, bos_id, eos_id, pad_id)
        return MeasuredRows(PackedPairs(sides, seq_len, target_len, seed, overlong, max_segments))
    if (target_len, bos_id, eos_id) != (None, None, None):
        raise ValueError("target_len, bos_id and eos_id are for sentence pairs; give target= too")
    if block is None:
        return MeasuredRows(Packed(corpus, seq_len, pad_id, subwords, seed, overlong, max_segments))
    if overlong != "split" or max_segments is not None:
        option = "max_segments" if overlong == "split" else f"overlong={overlong!r}"
        raise ValueError(f"{option} needs a pass over the documents' lengths, and block= makes none; leave out one")
    return MeasuredRows(PackedBlocks(corpus, seq_len, pad_id, subwords, seed, block))


@dataclass(frozen=True)
class _Cutter:
    """Cuts documents into the pieces that are packed."""

    source: Tokens
    width: int
    overlong: str

    def pieces(self, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
        """Each piece's document (as an index into `starts`), first token and number of pairs."""
        pairs = np.maximum(stops - starts - 1, 0)
        if self.overlong != "split":
            pairs = np.where(pairs > self.width, self.width * (self.overlong == "truncate"), pairs)
        which, part = spread(np.zeros_like(pairs), -(-pairs // self.width))
        part *= self.width
        return which, starts[which] + part, np.minimum(pairs[which] - part, self.width)

    def __call__(self) -> Iterator[tuple[Array, Array, list[int]]]:
        """For the index: each piece's pairs and first token. Then the numbers of overlong documents, of lost targets
        and of documents that have no target."""
        for _, offsets in self.source.offset_chunks():
            _, starts, pairs = self.pieces(offsets[:-1], offsets[1:])
            needed = np.maximum(np.diff(offsets) - 1, 0)
            tallies = (needed > self.width).sum(), needed.sum() - pairs.sum(), (needed == 0).sum()
            yield pairs, starts, list(map(int, tallies))


class Packed(TokenLayout):
    """Packs the pieces of the whole corpus, which a cached index lists by length."""

    cuts_documents = True

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        pad_id: int | None,
        subwords: Vocabulary | None,
        seed: int,
        overlong: str,
        max_segments: int | None,
    ) -> None:
        super().__init__(corpus, seq_len, pad_id, subwords)
        self.seed, self.overlong, self.max_segments = seed, overlong, max_segments
        self._cutter = _Cutter(self.source, self.seq_len, overlong)
        key = f"packed {self.source.cache_key()} {self.seq_len} {overlong}"
        self._index = SortedIndex(key, self._cutter, self.source.store)
        documents, targets, self._targetless = self._index.tallies
        if documents and overlong == "error":
            raise ValueError(
                f"{documents} documents have more than the {self.seq_len + 1} tokens that fit a row; "
                "raise seq_len, or pass overlong='split', 'truncate' or 'drop'"
            )
        self.lost = {"documents": documents if targets else 0, "targets": targets}
        warn_of_lost_targets(self.lost, overlong)
        if self._targetless:
            log.warning(
                "%d documents of %r have no target, as they have under two tokens, and are in no row; "
                "to train on them, prepare the corpus with add_bos=True",
                *(self._targetless, self.source),
            )
        warn_of_lost_answers(self.source, self.seq_len + 1, overlong, documents)
        patterns, self._pace = row_patterns(self._index.keys, self._index.counts, self.seq_len, self.max_segments)
        self._packing = Packing(self._index.keys, self._index.counts, patterns, self.seed)
        self.size = self._packing.rows
        self._pairs = int(self._index.keys @ self._index.counts)

    def plan(self, places: Places) -> Pieces:
        place, piece, pairs = self._packing.pieces(places.position, places.order_epoch)
        return self.side_by_side(places, place, self._index.values[piece], pairs)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        which, starts, pairs = self._cutter.pieces(*self.source.documents.bounds(query.documents))
        hits = Hits.in_every_epoch(epochs, self._index.rank(pairs, starts), query.documents[which])
        return hits._replace(position=self._packing.rows_of(hits.position, epochs[hits.turn]))

    def history(self, count: int) -> dict[str, Any]:
        overlong = self.overlong if self.lost["targets"] else None
        bound = {"max_segments": self.max_segments, "pace": self._pace or None}
        return self.described("packed", seed=self.seed, overlong=overlong, **bound)

    def census(self) -> Census:
        lost = for_census(self.lost, self.overlong)
        lost |= {"documents with no target": self._targetless} if self._targetless else {}
        slots, lengths = self.end * self.seq_len, (self._index.keys, self._index.counts)
        return Census("packed", self.end, self._pairs, slots, lost, lengths, [self.seq_len], counted="pieces")

    def __repr__(self) -> str:
        lost = f", {self.lost['targets']:,} targets lost" if self.lost["targets"] else ""
        options = f"seed={self.seed}, overlong={self.overlong!r}"
        options += f", max_segments={self.max_segments}" if self.max_segments else ""
        return f"packed({self.source!r}, {self.seq_len}, {options}; fill {self.fill:.2%}{lost})"
