"""`bucketed`: batches of sentences of like length, in a few static shapes."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.gather.pieces import Canvas, Pieces, Track
from jaxstream.order.arrays import offsets_of, spread, stable_order
from jaxstream.order.buckets import BucketOrder, least_padding
from jaxstream.order.ramp import MAX_BATCH
from jaxstream.pipeline.batch import batch_spec, chosen_rows
from jaxstream.pipeline.batches import Batches
from jaxstream.pipeline.layouts.base import MAX_SEQ_LEN, Layout
from jaxstream.pipeline.layouts.sentences import (
    AlignmentField,
    MorphemeFields,
    Side,
    Widths,
    losses,
    sides_of,
    warn_of_unused_masks,
)
from jaxstream.pipeline.node import Census, Hits, Places, Query
from jaxstream.sources.corpus import Corpus
from jaxstream.sources.fields import Spec
from jaxstream.storage.indexcache import SortedIndex
from jaxstream.text.alignments import Alignments
from jaxstream.text.vocabulary import Morphemes

_ENCODER = ("inputs", "encoder_inputs"), ("length", "encoder_lengths"), ("record", "index")
_DECODER = ("inputs", "decoder_inputs"), ("targets", "targets"), ("weights", "weights")

log = logging.getLogger("jaxstream")


def bucketed(
    source: Corpus,
    target: Corpus | None = None,
    *,
    batch_size: int | None = None,
    tokens_per_batch: int | None = None,
    boundaries: Sequence[int] | None = None,
    num_buckets: int = 8,
    multiple_of: int = 1,
    seed: int | None = None,
    bos_id: int | None = None,
    eos_id: int | None = None,
    pad_id: int = 0,
    replacement: bool = False,
    overlong: str = "error",
    alignments: str | os.PathLike[str] | Iterable[Sequence[int]] | None = None,
    morphemes: Morphemes | None = None,
    sort: bool = True,
) -> "BucketedBatches":
    """Batches from one corpus or two parallel ones. A record goes by its longer side, EOS included.

    Give `boundaries` (widths), or get the `num_buckets` with the least padding. With no `seed` the order is short
    to long; with one it is shuffled anew each epoch; with `replacement` too, it is an endless stream of draws.
    A record past the last boundary is `overlong`: "error", "truncate", "drop", or "keep" in one more bucket.
    A batch's rows come by falling source length. With `sort=False` they do not, and a host plans only its own.

    >>> source = js.write_tokens(folder / "source", [[4, 5], [6, 7, 8]], eos_id=2)
    >>> bucketed(source, batch_size=2, boundaries=[4])[0]["encoder_inputs"].tolist()
    [[6, 7, 8, 2], [4, 5, 2, 0]]
    """
    if (batch_size is None) == (tokens_per_batch is None):
        raise ValueError("give either batch_size or tokens_per_batch")
    if checks.flag("replacement", replacement) and seed is None:
        raise ValueError("replacement=True draws at random, so it needs a seed")
    checks.choice("overlong", overlong, ("error", "truncate", "drop", "keep"))
    if boundaries is None and overlong != "error":
        raise ValueError(f"overlong={overlong!r} needs boundaries: without them the last bucket fits every record")
    sides = sides_of(source, target, bos_id, eos_id)
    warn_of_unused_masks(sides)
    canvases = _canvases(sides, checks.pad_id(pad_id), alignments, morphemes)
    key = " ".join(f"{side.source.cache_key()} {side.eos_id} {side.opened}" for side in sides)
    index = SortedIndex(f"widths {key}", Widths(sides))
    if boundaries is None:
        count = checks.integer("num_buckets", num_buckets, 1, 1024)
        widths = least_padding(index.keys.tolist(), index.counts.tolist(), count)
    else:
        widths = [checks.integer("a boundary", width, 1, MAX_SEQ_LEN) for width in boundaries]
        if not widths or widths != sorted(set(widths)):
            raise ValueError(f"boundaries must be one or more widths that rise, not {widths}")
    ends = index.starts[np.searchsorted(index.keys, widths, "right")].tolist()
    over = len(source) - ends[-1] if ends else 0
    if over and overlong == "error":
        raise ValueError(
            f"{over} records are longer than the last boundary, {widths[-1]} (the longest needs {index.keys[-1]}); "
            "raise it, or pass overlong='truncate', 'drop' or 'keep'"
        )
    if over and overlong == "keep":
        widths, ends, over = [*widths, int(index.keys[-1])], [*ends, len(source)], 0
    elif over:
        ends[-1] += over * (overlong == "truncate")
        kept = [widths[-1] * (overlong == "truncate")] * len(sides)
        log.warning(
            "overlong=%r affects %d records longer than %d, and loses %s; raise the last boundary, or pass "
            "overlong='keep'",
            *(overlong, over, widths[-1], losses(sides, index.values[len(source) - over :], kept)),
        )
    counts = np.diff(np.array([0, *ends], np.int64))
    sizes = np.array([_rows(width, batch_size, tokens_per_batch, multiple_of) for width in widths], np.int64)
    if replacement and not counts.any():
        raise ValueError("cannot draw from no records")
    seed = None if seed is None else checks.random_seed(seed)
    order = BucketOrder(counts[counts > 0], sizes[counts > 0], seed, boundaries is None, replacement)
    lost = {{"truncate": "records truncated", "drop": "records dropped"}[overlong]: over} if over else {}
    used = np.array(widths, np.int64)[counts > 0]
    return BucketedBatches(Bucketed(sides, canvases, index, used, order, lost, checks.flag("sort", sort)))


def _rows(width: int, batch_size: int | None, budget: int | None, multiple_of: int) -> int:
    multiple_of = checks.integer("multiple_of", multiple_of, 1)
    if batch_size is not None:
        size = checks.integer("batch_size", batch_size, 1, MAX_BATCH)
        if size % multiple_of:
            raise ValueError(f"batch_size {size} is not a multiple of multiple_of, {multiple_of}")
        return size
    size = checks.integer("tokens_per_batch", budget, 1, 2**31) // width // multiple_of * multiple_of
    if not size:
        raise ValueError(
            f"tokens_per_batch {budget} cannot hold {multiple_of} row(s) of the bucket {width} wide; "
            f"raise it to {width * multiple_of}, or use narrower boundaries"
        )
    return size


def _canvases(sides: tuple[Side, ...], pad_id: int, alignments: Any, morphemes: Morphemes | None) -> list[Canvas]:
    if not isinstance(morphemes, Morphemes | None):
        raise TypeError(f"morphemes must come from Vocabulary.morphemes(), not be {morphemes!r}")
    if alignments is not None and len(sides) < 2:
        raise ValueError("alignments need a target")
    parts = () if morphemes is None else (MorphemeFields(morphemes, pad_id),)
    links: tuple[AlignmentField, ...] = ()
    if alignments is not None:
        sources, targets = (side.lengths(np.arange(len(side.source))) for side in sides)
        links = (AlignmentField(Alignments(alignments, sources, targets), sources),)
    return [
        Canvas(None, pad_id, names, side.bos_id, side.eos_id, extras)
        for side, names, extras in zip(sides, (_ENCODER, _DECODER), (parts, links), strict=False)
    ]


class BucketedBatches(Batches):
    """`boundaries` are the widths in use, `fill` the share of slots that hold tokens, `lost` what was cut."""

    def __init__(self, layout: "Bucketed") -> None:
        super().__init__(layout)
        self._layout, self.boundaries, self.lost = layout, layout.boundaries, layout.lost

    @property
    def fill(self) -> float:
        census = self._layout.census()
        return (census.tokens or 0) / (census.slots or 1)


class Bucketed(Layout):
    """Its places are steps, not rows."""

    def __init__(
        self,
        sides: tuple[Side, ...],
        canvases: list[Canvas],
        index: SortedIndex,
        widths: Array,
        order: BucketOrder,
        lost: dict[str, int],
        sort: bool,
    ) -> None:
        self._sort = sort
        self._sides, self._canvases, self._index, self._widths, self._order = sides, canvases, index, widths, order
        self.size, self.boundaries, self.lost = None if order.replacement else order.steps, widths.tolist(), lost
        self._shapes = [
            (size, {name: spec for canvas in canvases for name, spec in canvas.spec(width).items()})
            for size, width in zip(order.sizes.tolist(), self.boundaries, strict=True)
        ]

    @property
    def documents(self) -> int:
        return len(self._sides[0].source)

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [batch_spec(size, spec) for size, spec in self._shapes]

    @property
    def filler(self) -> Mapping[str, Any]:
        filler = {name: value for canvas in self._canvases for name, value in canvas.filler.items()}
        return {**filler, "morphemes": self._canvases[0].pad_id, "alignments": -1}

    def _side(self, side: int, entries: Array, widths: Array) -> tuple[Array, Array]:
        starts, stops = self._sides[side].bounds(entries >> 2)
        return starts, np.minimum(stops - starts - (entries >> side & 1), widths - 1)

    def plan(self, places: Places) -> Pieces:
        bucket, count, first = self._order.at(places.position, places.order_epoch)
        frames, step, chosen, row = chosen_rows(self._shapes, bucket, self.filler, places.choice)
        real = row < count[step]
        step, chosen, row = step[real], chosen[real], row[real]
        # To sort a step's records, all of them are listed, whichever rows are chosen.
        which, within = spread(np.zeros_like(count), count) if self._sort else (step, row)
        entries = self._index.values[self._order.ranks(bucket[which], first[which], within, places.order_epoch[which])]
        starts, lengths = self._side(0, entries, self._widths[bucket][which])
        if self._sort:
            listed = stable_order((which + 1) * (lengths.max() + 1) - 1 - lengths)[offsets_of(count)[step] + row]
            entries, starts, lengths = entries[listed], starts[listed], lengths[listed]
        shared, tables = {"place": step, "row": chosen, "epoch": places.epoch[step], "record": entries >> 2}, []
        for number, (side, canvas) in enumerate(zip(self._sides, self._canvases, strict=True)):
            start, length = self._side(1, entries, self._widths[bucket][step]) if number else (starts, lengths)
            tables.append(Pieces.of(Track(side.source, canvas), **shared, start=start, count=length, slots=length + 1))
        return replace(Pieces.join(tables), frames=frames)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if self._order.replacement:
            return super().find(query, source, epochs, start, stop)
        documents = query.documents[query.documents < self.documents]
        widths = np.max([side.lengths(documents) for side in self._sides], axis=0) + 1
        ranks = self._index.rank(widths, documents << 2)
        kept = ranks < self._order.counts.sum()
        hits = Hits.in_every_epoch(epochs, ranks[kept], documents[kept])
        due = hits._replace(position=self._order.step_of(hits.position, epochs[hits.turn])).between(start, stop)
        return self.look(documents, epochs, *np.unique(np.stack([due.turn, due.position]), axis=1))

    def history(self, count: int) -> dict[str, Any]:
        parts, links = (canvas.extras and canvas.extras[0] for canvas in (self._canvases[0], self._canvases[-1]))
        history = {
            "batches": "bucketed",
            "data": [side.source.fingerprint for side in self._sides],
            "records": self.documents,
            "boundaries": self.boundaries,
            "batch sizes": self._order.sizes.tolist(),
            **self._order.history(),
            "eos_id": [side.eos_id for side in self._sides],
            "bos_id": self._sides[-1].bos_id,
            "pad_id": self._canvases[0].pad_id,
            "sort": None if self._sort else False,
            "alignments": links.alignments.fingerprint if isinstance(links, AlignmentField) else None,
            "morphemes": parts.morphemes.fingerprint if isinstance(parts, MorphemeFields) else None,
        }
        return {name: value for name, value in history.items() if value is not None}

    def census(self) -> Census:
        order, index, sides = self._order, self._index, self._sides
        tokens = index.tallies[0]
        if self.lost:
            last = self.boundaries[-1] if "records truncated" in self.lost else 0
            over = index.values[len(index.values) - sum(self.lost.values()) :]
            for side in range(len(sides)):
                needed = self._side(side, over, np.array(checks.LIMIT))[1] + 1
                tokens -= int((needed - np.minimum(needed, last)).sum())
        rows = order.counts if order.replacement else order.batches * order.sizes
        slots = int(rows @ self._widths) * len(sides)
        return Census("bucketed", order.steps, tokens, slots, self.lost, (index.keys, index.counts), self.boundaries)

    def __repr__(self) -> str:
        corpora = ", ".join(repr(side.source) for side in self._sides)
        lost = "".join(f"; {count:,} {what}" for what, count in self.lost.items())
        return f"bucketed({corpora}, boundaries={self.boundaries}{lost})"
