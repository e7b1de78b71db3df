"""Buckets of one corpus's sentences, or of two parallel ones'."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces, Track
from jaxstream.layouts.base import Layout, joint_filler, joint_spec, without_none
from jaxstream.layouts.parts.buckets import BucketOptions, Buckets, Lengths
from jaxstream.layouts.parts.sentences import Sentences
from jaxstream.order.regrouping import Regrouping
from jaxstream.order.shapes import first_fit
from jaxstream.pipeline.batch import batch_spec
from jaxstream.pipeline.node import Census, Hits, Places, Query
from jaxstream.sources.fields import Spec
from jaxstream.tokenizing.alignments import Alignments, warn_of_other_spaces
from jaxstream.tokenizing.vocabulary import Morphemes

_ENCODER = ("inputs", "encoder_inputs"), ("length", "encoder_lengths"), ("record", "index")
_DECODER = ("inputs", "decoder_inputs"), ("targets", "targets"), ("weights", "weights")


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
        self._sentences, self.leaf_sources = sentences, [side.source for side in sides]
        self.buckets = buckets = Buckets(options, lengths, budgeted=len(values), candidates=LIMIT)
        self._ranking = Regrouping(sentences.counts, buckets.bucket)
        self._widths = buckets.widths.T[[0, -1]]  # The source's and the target's, which may be the same.
        self.size = buckets.size
        kept = self._widths[:, -1].tolist() if "records truncated" in buckets.lost else [0, 0]
        self._cut = sentences.cut(buckets.over, kept)
        buckets.warn_of_loss(self._cut)
        parts = None if morphemes is None else _MorphemeFields(morphemes, sides[0].pad_id)
        links = None if alignments is None else self._aligned(alignments)
        self._morphemes, self._alignments = morphemes, None if links is None else links.alignments
        self._canvases = [
            side.canvas(None, names, (extra,) if extra else ())
            for side, names, extra in zip(sides, (_ENCODER, _DECODER), (parts, links), strict=False)
        ]
        self._shapes = [
            (size, joint_spec(self._canvases, widths))
            for size, widths in zip(buckets.order.sizes.tolist(), self._widths.T.tolist(), strict=True)
        ]

    def _aligned(self, alignments: Any) -> "_AlignmentField":
        for side in self._sentences.sides:
            for _, manifest in side.source.notes["manifests"]:
                warn_of_other_spaces(side.source.name, manifest)
        sources, targets = (side.lengths(np.arange(len(self._sentences))) for side in self._sentences.sides)
        links = Alignments(alignments, sources, targets, self._sentences.sides[1].source)
        if "records truncated" in self.buckets.lost:
            over = first_fit(np.stack([sources, targets]) + 1, self._widths.T) == len(self._widths.T)
            sources = np.where(over, np.minimum(sources, self._widths[0, -1] - 1), sources)
        return _AlignmentField(links, sources)

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [batch_spec(size, spec) for size, spec in self._shapes]

    @property
    def filler(self) -> Mapping[str, Any]:
        return {**joint_filler(self._canvases), "morphemes": self._canvases[0].pad_id, "alignments": -1}

    def _records(self, ranks: Array, bucket: Array) -> tuple[Array, Array, Array, Array]:
        entries = self._sentences.entries(self._ranking.places(ranks))
        starts, counts = self._sentences.tokens(0, entries, self._widths[0][bucket])
        return counts, starts, entries, bucket

    def plan(self, places: Places) -> Pieces:
        frames, step, chosen, found = self.buckets.rows(places, self._shapes, self.filler, self._records)
        count, start, entries, bucket = found
        shared, tables = {"place": step, "row": chosen, "epoch": places.epoch[step], "record": entries >> 2}, []
        for number, (side, canvas) in enumerate(zip(self._sentences.sides, self._canvases, strict=True)):
            if number:
                start, count = self._sentences.tokens(1, entries, self._widths[1][bucket])
            tables.append(Pieces.of(Track(side.source, canvas), **shared, start=start, count=count, slots=count + 1))
        return replace(Pieces.join(tables), frames=frames)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if self.size is None:
            return super().find(query, source, epochs, start, stop)
        ranks = self._ranking.ranks(self._sentences.places(query.documents))
        return self.scan(query.documents, epochs, *self.buckets.steps_with(ranks, epochs, start, stop))

    def history(self, count: int) -> dict[str, Any]:
        history = {
            "batches": "bucketed",
            **self._sentences.history(),
            **self.buckets.history(),
            "alignments": None if self._alignments is None else self._alignments.fingerprint,
            "morphemes": None if self._morphemes is None else self._morphemes.fingerprint,
        }
        return without_none(history)

    def census(self) -> Census:
        buckets, sentences = self.buckets, self._sentences
        slots = int(buckets.slots[[0, -1][: len(sentences.sides)]].sum())
        tokens, lengths = sentences.slots - sum(self._cut.tokens), (sentences.lengths[0], sentences.counts)
        return Census("bucketed", buckets.order.steps, tokens, slots, buckets.lost, lengths, self._widths[0].tolist())

    def __repr__(self) -> str:
        return f"bucketed({self._sentences!r}, {self.buckets!r})"


@dataclass(frozen=True, eq=False)
class _MorphemeFields:
    """They are computed from the source's tokens."""

    morphemes: Morphemes
    pad_id: int

    def spec(self, width: int) -> dict[str, Spec]:
        shape = width, self.morphemes.width
        return {"morphemes": Spec(shape, np.dtype(np.int32)), "morpheme_weights": Spec(shape, np.dtype(np.float32))}

    def __call__(self, pieces: Pieces, arrays: dict[str, Array]) -> dict[str, Array]:
        ids, weights = self.morphemes.of(arrays["inputs"], arrays["segment_ids"] > 0, self.pad_id)
        return {"morphemes": ids, "morpheme_weights": weights}


@dataclass(frozen=True, eq=False)
class _AlignmentField:
    """It is computed from the target's pieces. `source_lengths` are those that are left after any cut."""

    alignments: Alignments
    source_lengths: Array

    def spec(self, width: int) -> dict[str, Spec]:
        return {"alignments": Spec((width,), np.dtype(np.int32))}

    def __call__(self, pieces: Pieces, arrays: dict[str, Array]) -> dict[str, Array]:
        sources, width = self.source_lengths[pieces.record], arrays["inputs"].shape[1]
        return {"alignments": self.alignments.rows(pieces.record, sources, pieces.count, width)}
