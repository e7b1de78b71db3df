"""Packed sentence pairs: rows with an encoder's side and a decoder's, which the same pairs share."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces, Track
from jaxstream.layouts.base import MAX_SEQ_LEN, Layout, joint_filler, joint_spec, without_none
from jaxstream.layouts.parts.sentences import Sentences, Side
from jaxstream.order.arrays import offsets_of
from jaxstream.order.packing import Packing
from jaxstream.order.pairs import kinds_of, pair_patterns
from jaxstream.order.regrouping import Regrouping
from jaxstream.pipeline.node import Census, Hits, Places, Query
from jaxstream.sources.fields import Spec

_ENCODER = tuple((role, f"encoder_{role}") for role in ("inputs", "segment_ids", "positions"))
_DECODER = ("inputs", "decoder_inputs"), *((role, role) for role in ("targets", "weights", "segment_ids", "positions"))

log = logging.getLogger("jaxstream")


class PackedPairs(Layout):
    """`fill` is the share of both sides' slots that hold a token. `lost` counts pairs, and their tokens."""

    def __init__(
        self,
        sides: tuple[Side, ...],
        seq_len: int,
        target_len: int | None,
        seed: int,
        overlong: str,
        max_segments: int | None,
    ) -> None:
        seq_len = checks.integer("seq_len", seq_len, 1, MAX_SEQ_LEN)
        target_len = seq_len if target_len is None else checks.integer("target_len", target_len, 1, MAX_SEQ_LEN)
        self._widths, self._seed, self._overlong, self._most = (seq_len, target_len), seed, overlong, max_segments
        self.leaf_sources = [side.source for side in sides]
        self._sentences = sentences = Sentences(sides, separate=True)
        self._canvases = [
            side.canvas(width, names)
            for side, width, names in zip(sides, self._widths, (_ENCODER, _DECODER), strict=True)
        ]
        cut = np.minimum(sentences.lengths, np.array(self._widths)[:, None])
        over = (cut < sentences.lengths).any(axis=0)
        self.lost = self._count_lost(over)
        kept = ~over | (overlong == "truncate")
        rooms, kind = kinds_of(cut[:, kept])
        counts = np.bincount(kind, sentences.counts[kept]).astype(np.int64)
        labels = np.full(len(kept), len(counts))
        labels[kept] = kind
        self._ranking, self._kept = Regrouping(sentences.counts, labels), int(counts.sum())
        patterns = pair_patterns(rooms, counts, self._widths, self._most or LIMIT)
        self._packing = Packing(rooms[0] << 32 | rooms[1], counts, patterns, self._seed)
        self.size, self._tokens = self._packing.rows, (cut[:, kept] @ sentences.counts[kept]).tolist()

    def _count_lost(self, over: Array) -> dict[str, int]:
        sentences, overlong = self._sentences, self._overlong
        count = int(sentences.counts[over].sum())
        if count and overlong in ("split", "error"):
            source, target = sentences.lengths.max(axis=1)
            raise ValueError(
                f"{count} pairs do not fit a row of {self._widths[0]} and {self._widths[1]} slots (with EOS, the "
                f"longest source needs {source} and the longest target {target}), and a pair is never split; "
                "raise seq_len or target_len, or pass overlong='truncate' or 'drop'"
            )
        cut = sentences.cut(over, self._widths if overlong == "truncate" else (0, 0))
        if count:
            log.warning("overlong=%r affects %d pairs, and loses %s; raise seq_len or target_len", overlong, count, cut)
        return {"documents": count, "source tokens": cut.tokens[0], "targets": cut.tokens[1]}

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [joint_spec(self._canvases, self._widths)]

    @property
    def filler(self) -> Mapping[str, Any]:
        return joint_filler(self._canvases)

    def plan(self, places: Places) -> Pieces:
        place, ranks, _ = self._packing.pieces(places.position, places.order_epoch)
        entries, first = self._sentences.entries(self._ranking.places(ranks)), offsets_of(np.bincount(place))[place]
        shared, tables = {"place": place, "epoch": places.epoch[place], "record": entries >> 2}, []
        for number, (side, canvas) in enumerate(zip(self._sentences.sides, self._canvases, strict=True)):
            start, count = self._sentences.tokens(number, entries, self._widths[number])
            before, track = offsets_of(count + 1), Track(side.source, canvas, shares_rows=True)
            column = before[:-1] - before[first]
            tables.append(Pieces.of(track, **shared, start=start, count=count, column=column, slots=count + 1))
        return Pieces.join(tables)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        ranks = self._ranking.ranks(self._sentences.places(query.documents))
        hits = Hits.in_every_epoch(epochs, ranks[ranks < self._kept], query.documents[ranks < self._kept])
        return hits._replace(position=self._packing.rows_of(hits.position, epochs[hits.turn]))

    def history(self, count: int) -> dict[str, Any]:
        history = {
            "rows": "packed pairs",
            **self._sentences.history(),
            "seq_len": self._widths[0],
            "target_len": self._widths[1],
            "seed": self._seed,
            "overlong": self._overlong if self.lost["documents"] else None,
            "max_segments": self._most,
        }
        return without_none(history)

    def census(self) -> Census:
        count, *tokens = self.lost.values()
        verb = "dropped" if self._overlong == "drop" else "truncated"
        lost = {f"pairs {verb}": count, "source tokens lost": tokens[0], "targets lost": tokens[1]} if count else {}
        slots, lengths = self.end * sum(self._widths), (self._sentences.lengths[0], self._sentences.counts)
        return Census("packed pairs", self.end, sum(self._tokens), slots, lost, lengths, self._widths[:1])

    def __repr__(self) -> str:
        source, target = (side.source for side in self._sentences.sides)
        fills = (
            f"{tokens / max(self.end * width, 1):.2%}" for tokens, width in zip(self._tokens, self._widths, strict=True)
        )
        lost = "".join(f", {count:,} {what}" for what, count in self.census().lost.items())
        options = f"target={target!r}, target_len={self._widths[1]}, seed={self._seed}"
        return f"packed({source!r}, {self._widths[0]}, {options}; fill {' and '.join(fills)}{lost})"
