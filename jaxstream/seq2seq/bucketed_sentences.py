"""Buckets of one corpus's sentences, or of two parallel ones'."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import BatchForm, Pieces, SourceUse, TokenFields
from jaxstream.order.regrouping import Regrouping
from jaxstream.order.shapes import first_fit
from jaxstream.pipeline.batch import batch_spec
from jaxstream.pipeline.buckets import BucketOptions, Buckets, Lengths, whole_batches
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.layout import Census, Leaf, joint_filler, joint_spec, scan, token_traits, without_none
from jaxstream.pipeline.node import Places, Specs
from jaxstream.pipeline.traits import Padding, Traits
from jaxstream.seq2seq.alignments import Alignments
from jaxstream.seq2seq.sentences import SentenceLoss, Sentences, record_of
from jaxstream.sources.fields import Spec
from jaxstream.tokenizing.vocabulary import Morphemes

_ENCODER = ("inputs", "encoder_inputs"), ("length", "encoder_lengths"), ("record", "index")
_DECODER = ("inputs", "decoder_inputs"), ("targets", "targets"), ("weights", "weights")


def bucketed_sentences(
    sentences: Sentences, options: BucketOptions, alignments: Any, morphemes: Morphemes | None
) -> "BucketedSentences":
    if not isinstance(morphemes, Morphemes | None):
        raise TypeError(f"morphemes must come from Vocabulary.morphemes(), not be {morphemes!r}")
    if alignments is not None and len(sentences.sides) < 2:
        raise ValueError("alignments need a target")
    count = len(sentences.lengths)
    lengths = Lengths(("source", "target")[:count], sentences.lengths, sentences.counts, np.ones(count, np.int64))
    buckets = Buckets(options, lengths, budgeted=count, candidates=LIMIT)
    truncates = "records truncated" in buckets.lost
    loss = sentences.cut(buckets.over, _side_widths(buckets)[:, -1].tolist() if truncates else [0, 0])
    buckets.warn_of_loss(loss)
    parts = None if morphemes is None else _MorphemeFields(morphemes, sentences.sides[0].pad_id)
    links = None if alignments is None else _aligned(sentences, buckets, alignments)
    return BucketedSentences(sentences, buckets, loss, parts, links)


def _side_widths(buckets: Buckets) -> Array:
    """Returns the source's width in each bucket, and then the target's. They may be the same."""
    return buckets.widths.T[[0, -1]]


def _aligned(sentences: Sentences, buckets: Buckets, alignments: Any) -> "_AlignmentField":
    if any(manifest.get("starts_with_bos") for manifest in sentences.sides[0].source.manifests):
        rules.refuse(
            "unpaired",
            "the source's documents start with BOS, so each link would point one word early; prepare it with "
            "add_bos=False",
        )
    sources, targets = (side.lengths(np.arange(len(sentences))) for side in sentences.sides)
    links = Alignments(alignments, sources, targets, sentences.sides[1].source)
    if "records truncated" in buckets.lost:
        shapes = _side_widths(buckets).T
        over = first_fit(np.stack([sources, targets]) + 1, shapes) == len(shapes)
        sources = np.where(over, np.minimum(sources, shapes[-1, 0] - 1), sources)
    return _AlignmentField(links, sources)


@dataclass(frozen=True, eq=False, repr=False)
class BucketedSentences(Leaf):
    """Its positions are steps, not rows."""

    sentences: Sentences
    buckets: Buckets
    loss: SentenceLoss
    morphemes: "_MorphemeFields | None"
    alignments: "_AlignmentField | None"

    @cached_property
    def _ranking(self) -> Regrouping:
        return Regrouping(self.sentences.counts, self.buckets.bucket)

    @cached_property
    def _widths(self) -> Array:
        return _side_widths(self.buckets)

    @cached_property
    def _token_fields(self) -> list[TokenFields]:
        sides = zip(self.sentences.sides, (_ENCODER, _DECODER), (self.morphemes, self.alignments), strict=False)
        return [side.token_fields(None, names, (extra,) if extra else ()) for side, names, extra in sides]

    @cached_property
    def _filler(self) -> dict[str, int]:
        return {**joint_filler(self._token_fields), "morphemes": self._token_fields[0].pad_id, "alignments": -1}

    @cached_property
    def _forms(self) -> list[BatchForm]:
        specs = (joint_spec(self._token_fields, widths) for widths in self._widths.T.tolist())
        return whole_batches(self.buckets, specs, self._filler)

    def _records(self, ranks: Array, bucket: Array) -> tuple[Array, Array, Array, Array]:
        entries = self.sentences.entries(self._ranking.places(ranks))
        starts, counts = self.sentences.tokens(0, entries, self._widths[0][bucket])
        return counts, starts, entries, bucket

    @cached_property
    def size(self) -> int | None:
        return self.buckets.size

    def specs(self, within: range | None = None) -> Specs:
        return [batch_spec(form.size, form.spec) for form in self._forms]

    def plan(self, places: Places) -> Pieces:
        rows, (count, start, entries, bucket) = self.buckets.rows(places, self._forms, self._records)
        shared = {
            "place": rows.step,
            "row": rows.chosen,
            "epoch": places.epoch[rows.step],
            "record": record_of(entries),
        }
        tables = []
        for number, (side, token_fields) in enumerate(zip(self.sentences.sides, self._token_fields, strict=True)):
            if number:
                start, count = self.sentences.tokens(1, entries, self._widths[1][bucket])
            tables.append(
                Pieces.of(SourceUse(side.source, token_fields), **shared, start=start, count=count, slots=count + 1)
            )
        return replace(Pieces.join(tables), forms=rows.forms)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if self.size is None:
            return super().find(query, source, epochs, start, stop)
        ranks = self._ranking.ranks(self.sentences.places(query.documents))
        return scan(self, query.documents, epochs, *self.buckets.steps_with(ranks, epochs, start, stop))

    def history(self, count: int) -> dict[str, Any]:
        history = {
            "batches": "bucketed",
            **self.sentences.history(),
            **self.buckets.history(),
            "alignments": self.alignments and self.alignments.alignments,
            "morphemes": self.morphemes and self.morphemes.morphemes,
        }
        return without_none(history)

    @property
    def traits(self) -> Traits:
        corpora = [side.source for side in self.sentences.sides]
        rows = token_traits(self, corpora, self._token_fields, filler=self._filler, padding=Padding.ANY)
        return self.buckets.batch_traits(rows)

    def census(self) -> Census:
        sentences = self.sentences
        tokens = sentences.slots - sum(self.loss.tokens)
        slots = int(self.buckets.slots[[0, -1][: len(sentences.sides)]].sum())
        lengths = (sentences.lengths[0], sentences.counts)
        return Census("bucketed", self.buckets.order.steps, tokens, slots, lengths, self._widths[0].tolist())

    def __repr__(self) -> str:
        return f"bucketed({self.sentences!r}, {self.buckets!r})"


@dataclass(frozen=True, eq=False)
class _MorphemeFields:
    """Makes the fields `morphemes` and `morpheme_weights` from the source's tokens."""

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
    """Makes the field `alignments` for the target's pieces. `source_lengths` are those that are left after any cut."""

    alignments: Alignments
    source_lengths: Array

    def spec(self, width: int) -> dict[str, Spec]:
        return {"alignments": Spec((width,), np.dtype(np.int32))}

    def __call__(self, pieces: Pieces, arrays: dict[str, Array]) -> dict[str, Array]:
        sources = self.source_lengths[pieces.record]
        width = arrays["inputs"].shape[1]
        return {"alignments": self.alignments.rows(pieces.record, sources, pieces.count, width)}
