"""Batches of sentences of like length, in a few static shapes."""

from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.batches.base import Batches
from jaxstream.batches.pairs import PairsPlan, Recipe
from jaxstream.batches.part import Part, RowChoice, batch_spec, chosen_rows, cut_into_parts
from jaxstream.checks import Array
from jaxstream.order.arrays import matches, offsets_of, stable_order
from jaxstream.order.buckets import BucketOrder
from jaxstream.order.sampler import NoInverse
from jaxstream.rows.node import Census, Hits, Places, Query
from jaxstream.rows.plan import Spec
from jaxstream.storage.indexcache import SortedIndex


class Bucketed(Batches):
    """`boundaries` are the widths in use, `fill` the share of slots that hold tokens, `lost` what was cut."""

    def __init__(
        self, recipe: Recipe, index: SortedIndex, widths: Array, order: BucketOrder, lost: dict[str, int]
    ) -> None:
        self._recipe, self._index, self._widths, self._order, self.lost = recipe, index, widths, order, lost
        self.boundaries: list[int] = widths.tolist()
        self._row_specs = [self._row_spec(width) for width in self.boundaries]
        padded = ("encoder_inputs", "decoder_inputs", "targets", "morphemes")
        self._filler = {**dict.fromkeys(padded, recipe.pad_id), "index": -1, "alignments": -1}

    def _row_spec(self, width: int) -> dict[str, Spec]:
        ids, weights, recipe = np.dtype(np.int32), np.dtype(np.float32), self._recipe
        spec = {"encoder_inputs": Spec((width,), ids), "encoder_lengths": Spec((), ids), "index": Spec((), ids)}
        if recipe.morphemes is not None:
            shape = width, recipe.morphemes.width
            spec.update(morphemes=Spec(shape, ids), morpheme_weights=Spec(shape, weights))
        if len(recipe.sides) > 1:
            spec.update(
                decoder_inputs=Spec((width,), ids), targets=Spec((width,), ids), weights=Spec((width,), weights)
            )
        return spec if recipe.alignments is None else {**spec, "alignments": Spec((width,), ids)}

    @property
    def _size(self) -> int | None:
        return None if self._order.replacement else self._order.steps

    @property
    def _documents(self) -> int:
        return len(self._recipe.sides[0].corpus)

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [batch_spec(size, spec) for size, spec in zip(self._order.sizes.tolist(), self._row_specs, strict=True)]

    @property
    def fill(self) -> float:
        census = self._census()
        return (census.tokens or 0) / (census.slots or 1)

    def _side(self, side: int, entries: Array, widths: Array) -> tuple[Array, Array]:
        starts, stops = self._recipe.sides[side].bounds(entries >> 2)
        return starts, np.minimum(stops - starts - (entries >> side & 1), widths - 1)

    def _entries(self, steps: Array, epochs: Array) -> tuple[Array, Array, Array]:
        """Each step's bucket and number of records, and those records' index entries, longest source first."""
        bucket, count, ranks = self._order.ranks(steps, epochs)
        entries, step = self._index.values[ranks], np.repeat(np.arange(len(steps)), count)
        lengths = self._side(0, entries, self._widths[bucket][step])[1]
        return bucket, count, entries[stable_order((step + 1) * (lengths.max() + 1) - 1 - lengths)]

    def _plan(self, steps: Places, choice: RowChoice) -> list[Part]:
        bucket, count, entries = self._entries(steps.position, steps.order_epoch)
        sizes = self._order.sizes[bucket]
        which, rows = chosen_rows(sizes, choice)
        real = rows < count[which]
        step = which[real]
        entries, widths = entries[offsets_of(count)[step] + rows[real]], self._widths[bucket][step]
        starts, lengths = zip(*(self._side(i, entries, widths) for i in range(len(self._recipe.sides))), strict=True)
        index = (entries >> 2).astype(np.int32)
        plan = PairsPlan(self._recipe, index, steps.epoch[step], widths, list(starts), list(lengths))
        return cut_into_parts(plan, sizes, which, real, [self._row_specs[b] for b in bucket.tolist()], self._filler)

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        documents = query.documents[query.documents < self._documents]
        if self._order.replacement:
            if not query.may_scan:
                raise NoInverse
            query.scanned = True
            chunks = (np.arange(first, min(first + 1024, stop)) for first in range(start, stop, 1024))
            hits = Hits.join([self._look(documents, np.zeros_like(steps), steps, epochs) for steps in chunks])
            everywhere = Hits.in_every_epoch(epochs, np.arange(len(hits.turn)), hits.document)
            return hits.where(everywhere.position)._replace(turn=everywhere.turn)
        widths = np.max([side.lengths(documents) for side in self._recipe.sides], axis=0) + 1
        ranks = self._index.rank(widths, documents << 2)
        kept = ranks < self._order.counts.sum()
        hits = Hits.in_every_epoch(epochs, ranks[kept], documents[kept])
        due = hits._replace(position=self._order.step_of(hits.position, epochs[hits.turn])).between(start, stop)
        turns, steps = np.unique(np.stack([due.turn, due.position]), axis=1)
        chunks = (np.arange(first, min(first + 1024, len(steps))) for first in range(0, len(steps), 1024))
        return Hits.join([self._look(documents, turns[part], steps[part], epochs) for part in chunks])

    def _look(self, documents: Array, turns: Array, steps: Array, epochs: Array) -> Hits:
        """The documents' rows in these steps. Rows are sorted by length, so the whole step has to be listed."""
        _, count, entries = self._entries(steps, epochs[turns])
        found, _ = matches(documents, entries >> 2)
        firsts = offsets_of(count)
        step = np.searchsorted(firsts, found, "right") - 1
        return Hits(turns[step], steps[step], entries[found] >> 2, found - firsts[step])

    def _history(self, count: int) -> dict[str, Any]:
        recipe = self._recipe
        history = {
            "batches": "bucketed",
            "data": [side.corpus.fingerprint for side in recipe.sides],
            "records": self._documents,
            "boundaries": self.boundaries,
            "batch sizes": self._order.sizes.tolist(),
            **self._order.history(),
            "eos_id": [side.eos_id for side in recipe.sides],
            "bos_id": recipe.bos_id,
            "pad_id": recipe.pad_id,
            "alignments": recipe.alignments and recipe.alignments.fingerprint,
            "morphemes": recipe.morphemes and recipe.morphemes.fingerprint,
        }
        return {name: value for name, value in history.items() if value is not None}

    def _census(self) -> Census:
        order, index, sides = self._order, self._index, self._recipe.sides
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
        corpora = ", ".join(repr(side.corpus) for side in self._recipe.sides)
        lost = "".join(f"; {count:,} {what}" for what, count in self.lost.items())
        return f"bucketed({corpora}, boundaries={self.boundaries}{lost})"
