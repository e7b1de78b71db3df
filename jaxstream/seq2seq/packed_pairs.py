"""Packed sentence pairs: rows with an encoder's side and a decoder's, which the same pairs share."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Extra, Pieces, SourceUse, TokenFields
from jaxstream.order.arrays import offsets_of
from jaxstream.order.packing import Packing
from jaxstream.order.pairs import kinds_of, pair_patterns
from jaxstream.order.regrouping import Regrouping
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import MAX_SEQ_LEN, Census, Leaf, joint_filler, joint_spec, token_traits, without_none
from jaxstream.pipeline.node import Places, Specs
from jaxstream.pipeline.traits import Padding, Reshuffle, Traits
from jaxstream.seq2seq.sentences import SentenceLoss, Sentences, Side, record_of

_ENCODER = tuple((role, f"encoder_{role}") for role in ("inputs", "segment_ids", "positions"))
_DECODER = ("inputs", "decoder_inputs"), *((role, role) for role in ("targets", "weights", "segment_ids", "positions"))

log = logging.getLogger("jaxstream")


def packed_pairs(
    sides: tuple[Side, ...], seq_len: int, target_len: int | None, seed: int, overlong: str, max_segments: int | None
) -> "PackedPairs":
    seq_len = checks.integer("seq_len", seq_len, 1, MAX_SEQ_LEN)
    target_len = seq_len if target_len is None else checks.integer("target_len", target_len, 1, MAX_SEQ_LEN)
    widths = (seq_len, target_len)
    sentences = Sentences(sides, separate=True)
    cut = np.minimum(sentences.lengths, np.array(widths)[:, None])
    over = (cut < sentences.lengths).any(axis=0)
    loss = _loss(sentences, over, widths, overlong)
    kept = ~over | (overlong == "truncate")
    rooms, kind = kinds_of(cut[:, kept])
    counts = np.bincount(kind, sentences.counts[kept]).astype(np.int64)
    labels = np.full(len(kept), len(counts))  # The pairs that are dropped rank last.
    labels[kept] = kind
    patterns = pair_patterns(rooms, counts, widths, max_segments or LIMIT)
    return PackedPairs(
        sentences,
        widths,
        seed,
        overlong,
        max_segments,
        loss,
        ranking=Regrouping(sentences.counts, labels),
        packing=Packing(rooms[0] << 32 | rooms[1], counts, patterns, seed),
        kept=int(counts.sum()),
        tokens=(cut[:, kept] @ sentences.counts[kept]).tolist(),
    )


def _loss(sentences: Sentences, over: Array, widths: tuple[int, int], overlong: str) -> SentenceLoss:
    count = int(sentences.counts[over].sum())
    if count and overlong in ("split", "error"):
        source, target = sentences.lengths.max(axis=1)
        raise ValueError(
            f"{count} pairs do not fit a row of {widths[0]} and {widths[1]} slots (with EOS, the "
            f"longest source needs {source} and the longest target {target}), and a pair is never split; "
            "raise seq_len or target_len, or pass overlong='truncate' or 'drop'"
        )
    loss = sentences.cut(over, widths if overlong == "truncate" else (0, 0))
    if count:
        log.warning("overlong=%r affects %d pairs, and loses %s; raise seq_len or target_len", overlong, count, loss)
    return loss


@dataclass(frozen=True, eq=False, repr=False)
class PackedPairs(Leaf):
    sentences: Sentences
    widths: tuple[int, int]
    seed: int
    overlong: str
    max_segments: int | None
    loss: SentenceLoss
    ranking: Regrouping
    """The pairs, by the room that they need."""
    packing: Packing
    kept: int
    """The number of pairs that are in a row."""
    tokens: list[int]
    """The slots that they fill on each side."""
    documents: Extra | None = None
    """What makes the field `documents` from the encoder's pieces, if it is wanted."""

    @cached_property
    def _token_fields(self) -> list[TokenFields]:
        sides = zip(self.sentences.sides, self.widths, (_ENCODER, _DECODER), strict=True)
        encoder, decoder = (side.token_fields(width, names) for side, width, names in sides)
        return [encoder if self.documents is None else replace(encoder, extras=(self.documents,)), decoder]

    @property
    def _lost(self) -> dict[str, int]:
        if not self.loss.records:
            return {}
        verb = "dropped" if self.overlong == "drop" else "truncated"
        sources, targets = self.loss.tokens
        return {f"pairs {verb}": self.loss.records, "source tokens lost": sources, "targets lost": targets}

    @cached_property
    def size(self) -> int:
        return self.packing.rows

    def specs(self, within: range | None = None) -> Specs:
        return [joint_spec(self._token_fields, self.widths)]

    def plan(self, places: Places) -> Pieces:
        place, ranks, _ = self.packing.pieces(places.position, places.order_epoch)
        entries = self.sentences.entries(self.ranking.places(ranks))
        first_of_row = offsets_of(np.bincount(place))[place]
        shared = {"place": place, "epoch": places.epoch[place], "record": record_of(entries)}
        tables = []
        for number, (side, token_fields) in enumerate(zip(self.sentences.sides, self._token_fields, strict=True)):
            start, count = self.sentences.tokens(number, entries, self.widths[number])
            before = offsets_of(count + 1)
            column = before[:-1] - before[first_of_row]
            use = SourceUse(side.source, token_fields, shares_rows=True)
            tables.append(Pieces.of(use, **shared, start=start, count=count, column=column, slots=count + 1))
        return Pieces.join(tables)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        ranks = self.ranking.ranks(self.sentences.places(query.documents))
        kept = ranks < self.kept
        hits = Hits.in_every_epoch(epochs, ranks[kept], query.documents[kept])
        return hits.at(self.packing.rows_of(hits.position, epochs[hits.epoch_index]))

    def history(self, count: int) -> dict[str, Any]:
        history = {
            "rows": "packed pairs",
            **self.sentences.history(),
            "seq_len": self.widths[0],
            "target_len": self.widths[1],
            "seed": self.seed,
            "overlong": self.overlong if self.loss.records else None,
            "max_segments": self.max_segments,
            "documents field": self.documents is not None or None,
        }
        return without_none(history)

    @property
    def traits(self) -> Traits:
        return token_traits(
            self,
            [side.source for side in self.sentences.sides],
            self._token_fields,
            filler=joint_filler(self._token_fields) | ({} if self.documents is None else {"documents": -1}),
            lost=self._lost,
            segmented=True,
            padding=Padding.ANY if self.tokens[1] < self.size * self.widths[1] else Padding.NONE,
            reshuffle=Reshuffle(self.seed),
        )

    def census(self) -> Census:
        lengths = (self.sentences.lengths[0], self.sentences.counts)
        slots = self.size * sum(self.widths)
        return Census("packed pairs", self.size, sum(self.tokens), slots, lengths, self.widths[:1])

    def __repr__(self) -> str:
        source, target = (side.source for side in self.sentences.sides)
        sides = zip(self.tokens, self.widths, strict=True)
        fills = " and ".join(f"{tokens / max(self.size * width, 1):.2%}" for tokens, width in sides)
        lost = "".join(f", {count:,} {what}" for what, count in self._lost.items())
        options = f"target={target!r}, target_len={self.widths[1]}, seed={self.seed}"
        return f"packed({source!r}, {self.widths[0]}, {options}; fill {fills}{lost})"
