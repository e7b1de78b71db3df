"""Buckets of one corpus's sentences, or of two parallel ones'."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Canvas, Pieces, Track
from jaxstream.order.regrouping import Regrouping
from jaxstream.order.shapes import first_fit
from jaxstream.pipeline.batch import batch_spec
from jaxstream.pipeline.layouts.base import Layout
from jaxstream.pipeline.layouts.parts.buckets import BucketOptions, Buckets, Lengths
from jaxstream.pipeline.layouts.parts.sentences import AlignmentField, MorphemeFields, Sentences
from jaxstream.pipeline.node import Census, Hits, Places, Query
from jaxstream.sources.fields import Spec
from jaxstream.text.alignments import Alignments, warn_of_other_spaces
from jaxstream.text.vocabulary import Morphemes

_ENCODER = ("inputs", "encoder_inputs"), ("length", "encoder_lengths"), ("record", "index")
_DECODER = ("inputs", "decoder_inputs"), ("targets", "targets"), ("weights", "weights")

log = logging.getLogger("jaxstream")


class BucketedSentences(Layout):
    """Its places are steps, not rows."""

    def __init__(
        self, sentences: Sentences, options: BucketOptions, alignments: Any, morphemes: Morphemes | None
    ) -> None:
        if not isinstance(morphemes, Morphemes | None):
            raise TypeError(f"morphemes must come from Vocabulary.morphemes(), not be {morphemes!r}")
        sides, values = sentences.sides, sentences.lengths
        if alignments is not None and len(sides) < 2:
            raise ValueError("alignments need a target")
        lengths = Lengths(("source", "target")[: len(values)], values, sentences.counts, np.ones(len(values), np.int64))
        self._sentences, self.buckets = sentences, (buckets := Buckets(options, lengths, len(values), LIMIT))
        self._ranking, self._widths = Regrouping(sentences.counts, buckets.bucket), buckets.widths.T[[0, -1]]
        self.size = None if options.replacement else buckets.order.steps
        kept = self._widths[:, -1].tolist() if "records truncated" in buckets.lost else [0, 0]
        self._losses = sentences.losses(buckets.over, kept)
        for count in buckets.lost.values():
            log.warning(
                "overlong=%r affects %d records longer than %s, and loses %s; raise the last boundary, or pass "
                "overlong='keep'",
                *(options.overlong, count, *buckets.last, self._losses),
            )
        self._parts = None if morphemes is None else MorphemeFields(morphemes, sides[0].pad_id)
        self._links = None if alignments is None else self._aligned(alignments)
        self._canvases = [
            side.canvas(None, names, (extra,) if extra else ())
            for side, names, extra in zip(sides, (_ENCODER, _DECODER), (self._parts, self._links), strict=False)
        ]
        self._shapes = [
            (size, _row_spec(self._canvases, widths))
            for size, widths in zip(buckets.order.sizes.tolist(), self._widths.T.tolist(), strict=True)
        ]

    def _aligned(self, alignments: Any) -> AlignmentField:
        for side in self._sentences.sides:
            for _, manifest in side.source.notes["manifests"]:
                warn_of_other_spaces(side.source.name, manifest)
        sources, targets = (side.lengths(np.arange(self.documents)) for side in self._sentences.sides)
        links = Alignments(alignments, sources, targets, self._sentences.sides[1].source)
        if "records truncated" in self.buckets.lost:
            over = first_fit(np.stack([sources, targets]) + 1, self._widths.T) == len(self._widths.T)
            sources = np.where(over, np.minimum(sources, self._widths[0, -1] - 1), sources)
        return AlignmentField(links, sources)

    @property
    def documents(self) -> int:
        return len(self._sentences)

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [batch_spec(size, spec) for size, spec in self._shapes]

    @property
    def filler(self) -> Mapping[str, Any]:
        filler = {name: value for canvas in self._canvases for name, value in canvas.filler.items()}
        return {**filler, "morphemes": self._canvases[0].pad_id, "alignments": -1}

    def _sources(self, ranks: Array, bucket: Array) -> tuple[Array, Array, Array, Array]:
        entries = self._sentences.entries(self._ranking.places(ranks))
        starts, counts = self._sentences.tokens(0, entries, self._widths[0][bucket])
        return counts, starts, entries, bucket

    def plan(self, places: Places) -> Pieces:
        frames, step, chosen, found = self.buckets.rows(places, self._shapes, self.filler, self._sources)
        count, start, entries, bucket = found
        shared, tables = {"place": step, "row": chosen, "epoch": places.epoch[step], "record": entries >> 2}, []
        for number, (side, canvas) in enumerate(zip(self._sentences.sides, self._canvases, strict=True)):
            if number:
                start, count = self._sentences.tokens(1, entries, self._widths[1][bucket])
            tables.append(Pieces.of(Track(side.source, canvas), **shared, start=start, count=count, slots=count + 1))
        return replace(Pieces.join(tables), frames=frames)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        order = self.buckets.order
        if order.replacement:
            return super().find(query, source, epochs, start, stop)
        documents = query.documents[query.documents < self.documents]
        ranks = self._ranking.ranks(self._sentences.places(documents))
        kept = ranks < order.counts.sum()
        hits = Hits.in_every_epoch(epochs, ranks[kept], documents[kept])
        due = hits._replace(position=order.step_of(hits.position, epochs[hits.turn])).between(start, stop)
        return self.look(documents, epochs, *np.unique(np.stack([due.turn, due.position]), axis=1))

    def history(self, count: int) -> dict[str, Any]:
        history = {
            "batches": "bucketed",
            **self._sentences.history(),
            **self.buckets.history(),
            "alignments": self._links and self._links.alignments.fingerprint,
            "morphemes": self._parts and self._parts.morphemes.fingerprint,
        }
        return {name: value for name, value in history.items() if value is not None}

    def census(self) -> Census:
        buckets, sentences = self.buckets, self._sentences
        slots = int(buckets.slots[[0, -1][: len(sentences.sides)]].sum())
        tokens, lengths = sentences.count - sum(self._losses.tokens), (sentences.lengths[0], sentences.counts)
        return Census("bucketed", buckets.order.steps, tokens, slots, buckets.lost, lengths, self._widths[0].tolist())

    def __repr__(self) -> str:
        return f"bucketed({self._sentences!r}, {self.buckets!r})"


def _row_spec(canvases: list[Canvas], widths: list[int]) -> dict[str, Spec]:
    return {
        name: spec for canvas, width in zip(canvases, widths, strict=False) for name, spec in canvas.spec(width).items()
    }
