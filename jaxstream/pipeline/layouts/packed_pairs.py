"""Packed sentence pairs: rows with an encoder's side and a decoder's, which the same pairs share."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces, Track
from jaxstream.order.arrays import offsets_of
from jaxstream.order.packing import Packing
from jaxstream.order.pairs import kinds_of, pair_layouts
from jaxstream.order.regrouping import Regrouping
from jaxstream.pipeline.layouts.base import MAX_SEQ_LEN, Layout
from jaxstream.pipeline.layouts.parts.sentences import Sentences, sides_of
from jaxstream.pipeline.node import Census, Hits, Places, Query
from jaxstream.sources.corpus import Corpus
from jaxstream.sources.fields import Spec

_ENCODER = tuple((role, f"encoder_{role}") for role in ("inputs", "segment_ids", "positions"))
_DECODER = ("inputs", "decoder_inputs"), *((role, role) for role in ("targets", "weights", "segment_ids", "positions"))

log = logging.getLogger("jaxstream")


class PackedPairs(Layout):
    """`fill` is the share of both sides' slots that hold a token. `lost` counts pairs, and their tokens."""

    def __init__(
        self,
        corpora: tuple[Corpus, Corpus],
        lengths: tuple[int, int | None],
        ids: tuple[int | None, int | None, int | None],
        seed: int,
        overlong: str,
        max_segments: int | None,
    ) -> None:
        """`lengths` are `seq_len` and `target_len`, and `ids` are `bos_id`, `eos_id` and `pad_id`."""
        seq_len = checks.integer("seq_len", lengths[0], 1, MAX_SEQ_LEN)
        target_len = seq_len if lengths[1] is None else checks.integer("target_len", lengths[1], 1, MAX_SEQ_LEN)
        self._widths, self._seed = (seq_len, target_len), checks.random_seed(seed)
        self._overlong = overlong
        self._most = None if max_segments is None else checks.integer("max_segments", max_segments, 1)
        self._sentences = sentences = Sentences(sides_of(*corpora, *ids), separate=True)
        self._canvases = [
            side.canvas(width, names)
            for side, width, names in zip(sentences.sides, self._widths, (_ENCODER, _DECODER), strict=True)
        ]
        cut = np.minimum(sentences.lengths, np.array(self._widths)[:, None])
        over = (cut < sentences.lengths).any(axis=0)
        self.lost = self._losses(over)
        kept = ~over | (overlong == "truncate")
        rooms, kind = kinds_of(cut[:, kept])
        counts = np.bincount(kind, sentences.counts[kept]).astype(np.int64)
        labels = np.full(len(kept), len(counts))
        labels[kept] = kind
        self._ranking, self._kept = Regrouping(sentences.counts, labels), int(counts.sum())
        layouts = pair_layouts(rooms, counts, self._widths, self._most or LIMIT)
        self._packing = Packing(rooms[0] << 32 | rooms[1], counts, layouts, self._seed)
        self.size, self._tokens = self._packing.rows, (cut[:, kept] @ sentences.counts[kept]).tolist()
        self.fill = sum(self._tokens) / max(self.end * sum(self._widths), 1)

    def _losses(self, over: Array) -> dict[str, int]:
        sentences, overlong = self._sentences, self._overlong
        count = int(sentences.counts[over].sum())
        if count and overlong in ("split", "error"):
            source, target = sentences.lengths.max(axis=1)
            raise ValueError(
                f"{count} pairs do not fit a row of {self._widths[0]} and {self._widths[1]} slots (with EOS, the "
                f"longest source needs {source} and the longest target {target}), and a pair is never split; "
                "raise seq_len or target_len, or pass overlong='truncate' or 'drop'"
            )
        losses = sentences.losses(over, self._widths if overlong == "truncate" else (0, 0))
        if count:
            log.warning(
                "overlong=%r affects %d pairs, and loses %s; raise seq_len or target_len", overlong, count, losses
            )
        return {"documents": count, "source tokens": losses.tokens[0], "targets": losses.tokens[1]}

    @property
    def documents(self) -> int:
        return len(self._sentences)

    @property
    def specs(self) -> list[dict[str, Spec]]:
        encoder, decoder = (canvas.spec(width) for canvas, width in zip(self._canvases, self._widths, strict=True))
        return [encoder | decoder]

    @property
    def filler(self) -> Mapping[str, Any]:
        return self._canvases[0].filler | self._canvases[1].filler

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
        documents = query.documents[query.documents < self.documents]
        ranks = self._ranking.ranks(self._sentences.places(documents))
        hits = Hits.in_every_epoch(epochs, ranks[ranks < self._kept], documents[ranks < self._kept])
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
        return {name: value for name, value in history.items() if value is not None}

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
