"""`packed`: rows of whole documents."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.corpus import Corpus, tokens_of
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import Pieces
from jaxstream.layouts.base import MeasuredRows, TokenLayout, as_arguments, token_fields_for
from jaxstream.layouts.overlong import Overlong, check_overlong_answers, lost_to_length, unshifted
from jaxstream.layouts.packed_blocks import packed_blocks
from jaxstream.layouts.segments import SegmentDocuments, merged_by_bound
from jaxstream.layouts.streamed import streamed_tokens
from jaxstream.order.arrays import spread
from jaxstream.order.packing import Packing, row_patterns
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import MAX_SEQ_LEN, Census
from jaxstream.pipeline.node import Places
from jaxstream.pipeline.traits import Padding, Reshuffle, Sharing, Traits
from jaxstream.seq2seq.packed_pairs import packed_pairs
from jaxstream.seq2seq.sentences import sides_of
from jaxstream.storage.indexcache import SortedIndex
from jaxstream.streams.stream import Stream
from jaxstream.tokenizing.vocabulary import Vocabulary


def packed(
    corpus: Corpus | Stream,
    seq_len: int,
    *,
    seed: int = 0,
    overlong: str = "split",
    pad_id: int | None = 0,
    subwords: Vocabulary | None = None,
    block: int | None = None,
    max_segments: int | None = None,
    documents: bool = False,
    shift: bool = True,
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

    A document with no target, as one of a single token has none under `shift`, is in no row. With `max_segments`, the
    rows are planned again at each call, which can take seconds if the bound is tight.

    With `block`, each block has one row's worth of spare slots, and a row that gets no document is a filler row. A
    document keeps its neighbours from epoch to epoch, and one of more than 64 rows is also cut where a block ends. Past
    16 blocks, `fill` is an estimate. Documents that share a segment attend to each other, and their `positions` count
    on.

    Args:
        corpus: The documents, or a `stream` that has a tokenizer. With `target`, these are the source sentences.
        seq_len: The length of each row. With `target`, it is the length of the encoder's side.
        seed: Decides the order of the rows, and which documents share one.
        overlong: What happens to a document that needs more than a row. `"split"` cuts it into several rows,
            `"truncate"` keeps its start, `"drop"` leaves it out, and `"error"` refuses it. `block` always splits. A
            split that would part an answer from its prompt is refused, and so is a sentence pair that does not fit.
        pad_id: The id that fills the unused slots. `None` takes the corpus's own.
        subwords: The corpus's `Vocabulary`, to add the field `subword_weights` as in `windows`. It is not for pairs.
        block: How many rows are packed from each stretch of the corpus, such as 256. It may be from 2 to 65,536, and
            is not for pairs.
        max_segments: The most documents, or pairs, that a row may hold. A block has a fixed number of rows, so if they
            cannot hold its documents apart, a row's shortest share its last segment, and `lost` counts them.
        documents: Whether to add the field `documents`, which has `max_segments` values: each segment's document, as
            `explain` numbers it, or -1. A shared segment has its first. A corpus with no index is scanned for this.
        shift: If false, one field `tokens` takes the place of `inputs` and `targets`, and `weights` lines up with it.
            A document of n tokens then takes n slots. It is not for pairs.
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
    if isinstance(corpus, Stream):
        options: dict[str, Any] = {"seed": seed, "overlong": overlong, "pad_id": pad_id, "max_segments": max_segments}
        options |= {"subwords": subwords, "block": block, "documents": documents, "shift": shift}
        options |= {"target": target, "target_len": target_len, "bos_id": bos_id, "eos_id": eos_id}
        return streamed_tokens(corpus, packed, seq_len, options)
    checks.choice("overlong", overlong, ("split", "truncate", "drop", "error"))
    seed = checks.random_seed(seed)
    max_segments = None if max_segments is None else checks.integer("max_segments", max_segments, 1)
    if checks.flag("documents", documents):
        _check_numbers_fit(corpus, max_segments)
    listed = max_segments if documents else None
    if target is not None and (block is not None or subwords is not None or not shift):
        raise ValueError("block and subwords are for one corpus, as is shift=False; leave them out to pack pairs")
    if target is None and (target_len, bos_id, eos_id) != (None, None, None):
        raise ValueError("target_len, bos_id and eos_id are for sentence pairs; give target= too")
    if block is not None and overlong != "split":
        raise ValueError(
            f"overlong={overlong!r} needs a pass over the documents' lengths, and block= makes none; leave out one"
        )
    with rules.inherited(corpus, target):
        if target is not None:
            sides = sides_of(corpus, target, bos_id, eos_id, pad_id)
            pairs = packed_pairs(sides, seq_len, target_len, seed, overlong, max_segments)
            if listed is not None:
                pairs = replace(pairs, documents=SegmentDocuments(sides[0].source, listed))
            sources, targets = pairs.loss.tokens
            return MeasuredRows(pairs, {"documents": pairs.loss.records, "source tokens": sources, "targets": targets})
        merge_after = None if block is None else max_segments
        token_fields = token_fields_for(
            corpus, seq_len, pad_id, subwords, shift=shift, merge_after=merge_after, documents=listed
        )
        if block is not None:
            blocks = packed_blocks(tokens_of(corpus), token_fields, seed, block)
            return MeasuredRows(
                blocks, {"documents": 0, "targets": 0} | merged_by_bound(blocks.source, blocks.merged, merge_after)
            )
        layout = Packed(tokens_of(corpus), token_fields, seed, overlong, max_segments)
        fits = layout.seq_len + layout.shift
        return MeasuredRows(layout, lost_to_length(layout.loss, [layout.source], fits, layout.shift))


def _check_numbers_fit(corpus: Corpus, max_segments: int | None) -> None:
    """Raises unless the field `documents` has a width, and its int32 values can hold the corpus's numbers."""
    if max_segments is None:
        raise ValueError("documents=True needs max_segments, which is the width of that field")
    checks.integer("max_segments", max_segments, 1, MAX_SEQ_LEN)
    checks.integer("with documents=True, the number of documents", len(tokens_of(corpus).whole), 0, MAX_ID)


class _Tallies(NamedTuple):
    overlong_documents: int
    lost_targets: int
    documents_with_no_target: int


@dataclass(frozen=True)
class _Cutter:
    """Cuts documents into the pieces that are packed."""

    source: Tokens
    width: int
    overlong: str
    shift: int

    def pieces(self, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
        """Returns each piece's document (as an index into `starts`), first token and number of pairs."""
        pairs = np.maximum(stops - starts - self.shift, 0)
        if self.overlong != "split":
            pairs = np.where(pairs > self.width, self.width * (self.overlong == "truncate"), pairs)
        which, part = spread(np.zeros_like(pairs), -(-pairs // self.width))
        part *= self.width
        return which, starts[which] + part, np.minimum(pairs[which] - part, self.width)

    def __call__(self) -> Iterator[tuple[Array, Array, list[int]]]:
        """Yields, for the index, each piece's pairs and first token, and the counts of `_Tallies`."""
        for _, offsets in self.source.offset_chunks():
            _, starts, pairs = self.pieces(offsets[:-1], offsets[1:])
            needed = np.maximum(np.diff(offsets) - self.shift, 0)
            tallies = [(needed > self.width).sum(), needed.sum() - pairs.sum(), (needed == 0).sum()]
            yield pairs, starts, list(map(int, tallies))


@dataclass(frozen=True, eq=False, repr=False)
class Packed(TokenLayout):
    """Packs the pieces of the whole corpus, which a cached index lists by length."""

    seed: int
    overlong: str
    max_segments: int | None

    def __post_init__(self) -> None:
        longer = self._tallies.overlong_documents
        if longer and self.overlong == "error":
            raise ValueError(
                f"{longer} documents have more than the {self.seq_len + self.shift} tokens that fit a row; "
                "raise seq_len, or pass overlong='split', 'truncate' or 'drop'"
            )
        if longer and self.overlong == "split":
            check_overlong_answers(self.source, self.seq_len, self.shift)

    @cached_property
    def _cutter(self) -> _Cutter:
        return _Cutter(self.source, self.seq_len, self.overlong, self.shift)

    @cached_property
    def _index(self) -> SortedIndex:
        key = f"packed {self.source.cache_key()} {self.seq_len} {self.overlong}{unshifted(self.shift)}"
        return SortedIndex(key, self._cutter, self.source.store)

    @property
    def _tallies(self) -> _Tallies:
        return _Tallies(*self._index.tallies)

    @property
    def loss(self) -> Overlong:
        documents, targets, _ = self._tallies
        return Overlong(self.overlong, documents if targets else 0, targets)

    @cached_property
    def _packing_and_pace(self) -> tuple[Packing, int]:
        index = self._index
        patterns, pace = row_patterns(index.keys, index.counts, self.seq_len, self.max_segments)
        return Packing(index.keys, index.counts, patterns, self.seed), pace

    @cached_property
    def _packing(self) -> Packing:
        return self._packing_and_pace[0]

    @cached_property
    def size(self) -> int:
        return self._packing.rows

    def plan(self, places: Places) -> Pieces:
        place, piece, pairs = self._packing.pieces(places.position, places.order_epoch)
        return self.side_by_side(places, place, self._index.values[piece], pairs)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        which, starts, pairs = self._cutter.pieces(*self.source.documents.bounds(query.documents))
        hits = Hits.in_every_epoch(epochs, self._index.rank(pairs, starts), query.documents[which])
        return hits.at(self._packing.rows_of(hits.position, epochs[hits.epoch_index]))

    def history(self, count: int) -> dict[str, Any]:
        overlong = self.overlong if self.loss.targets else None
        pace = self._packing_and_pace[1] or None
        return self.described("packed", seed=self.seed, overlong=overlong, max_segments=self.max_segments, pace=pace)

    @property
    def traits(self) -> Traits:
        longer, _, targetless = self._tallies
        return replace(
            super().traits,
            lost=self.loss.lost | ({"documents with no target": targetless} if targetless else {}),
            padding=Padding.ANY if self.census().fill < 1 else Padding.NONE,
            reshuffle=Reshuffle(self.seed),
            sharing=Sharing.ANY if longer and self.overlong == "split" else Sharing.NONE,
        )

    def census(self) -> Census:
        lengths = self._index.keys
        counts = self._index.counts
        slots = self.size * self.seq_len
        return Census("packed", self.size, int(lengths @ counts), slots, (lengths, counts), [self.seq_len], "pieces")

    def __repr__(self) -> str:
        lost = f", {self.loss.targets:,} targets lost" if self.loss.targets else ""
        options = f"seed={self.seed}, overlong={self.overlong!r}"
        options += as_arguments({"max_segments": self.max_segments} | self.field_options)
        return f"packed({self.source!r}, {self.seq_len}, {options}; fill {self.census().fill:.2%}{lost})"
