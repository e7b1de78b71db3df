"""Builds language-model rows from spans of tokens. Windows have one span a row, and packed rows many."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, spread, stable_order
from jaxstream.rows.plan import Fields, Origins, Plan, aligned, wanted
from jaxstream.rows.spans import Layout, Spans
from jaxstream.rows.subwords import piece_weights
from jaxstream.rows.tokens import TokenRows
from jaxstream.sources.shard import Delimiter
from jaxstream.storage.tape import Tape


@dataclass(frozen=True, eq=False)
class TokenPlan(Plan):
    """Documents begin at each span, and inside spans at `delimiter` or at `cuts`, which is (row, column)."""

    rows: TokenRows
    tape: Tape
    loss_mask: Tape | None
    epochs: Array
    spans: Spans
    delimiter: Delimiter | None
    cuts: tuple[Array, Array]

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.spans, self.cuts, self.rows.seq_len, self.tape, self.loss_mask)

    def fetch(self, first: int, stop: int) -> None:
        layout = self._layout
        for ranges in filter(None, (layout.tokens, layout.loss_mask)):
            ranges.fetch(layout.first_span[first], layout.first_span[stop])

    def read(self, first: int, stop: int, fields: Fields) -> dict[str, Array]:
        layout, width = self._layout, self.rows.seq_len
        shape, base = (stop - first, width), first * width
        spans = slice(layout.first_span[first], layout.first_span[stop])
        last_slots = layout.last_slot[spans] - base
        padding = layout.padding(first, stop)
        idle = np.concatenate([padding, last_slots[self.spans.ends[spans]]]) if layout.any_end else padding
        segmented = wanted("segment_ids", fields) or wanted("positions", fields)
        out: dict[str, Array] = {}
        ids = None
        if wanted("inputs", fields) or wanted("targets", fields) or (segmented and self.delimiter):
            ids, lasts = layout.lay(layout.tokens, spans)
            for values in (ids, lasts):
                layout.tokens.check_ids(values, spans.start, spans.stop)
            if wanted("inputs", fields):
                out["inputs"] = flat = aligned(ids.shape, np.int32)
                np.copyto(flat, ids, "unsafe")
                flat[padding] = self.rows.pad_id
            if wanted("targets", fields):
                out["targets"] = _shifted(ids, lasts, last_slots, np.int32)
                out["targets"][idle] = self.rows.pad_id
        by_word = self.rows._continues is not None and wanted("subword_weights", fields)
        if wanted("weights", fields) or by_word:
            weights = self._weights(spans, base, last_slots, shape[0] * width)
            weights[idle] = 0
            if wanted("weights", fields):
                out["weights"] = weights
        if segmented:
            out.update(self._segments(first, stop, ids, padding, fields))
        if by_word:
            out["subword_weights"] = self._by_word(weights, spans, base)
        return {name: flat.reshape(shape) for name, flat in out.items()}

    def _weights(self, spans: slice, base: int, last_slots: Array, size: int) -> Array:
        layout = self._layout
        if layout.loss_mask is None:
            weights = aligned((size,), np.float32)
            weights.fill(1)
        else:
            flags, lasts = layout.lay(layout.loss_mask, spans)
            weights = _shifted(flags != 0, lasts != 0, last_slots, np.float32)
        if layout.any_unscored:
            for slot, count in zip(layout.slot[spans].tolist(), self.spans.unscored[spans].tolist(), strict=True):
                weights[slot - base : slot - base + count] = 0
        return weights

    def _by_word(self, weights: Array, spans: slice, base: int) -> Array:
        assert self.rows._continues is not None
        pairs, out = self.spans.pairs[spans], weights.copy()
        shares = piece_weights(self.rows.corpus, self.rows._continues, self.spans.start[spans] + 1, pairs)
        out[spread(self._layout.slot[spans] - base, pairs)[1]] *= shares
        return out

    def _segments(self, first: int, stop: int, ids: Array | None, padding: Array, fields: Fields) -> dict[str, Array]:
        layout, width = self._layout, self.rows.seq_len
        size = (stop - first) * width
        edges = layout.edges[layout.first_edge[first] : layout.first_edge[stop]] - first * width
        if self.delimiter is not None and ids is not None:
            marks = ids == self.delimiter.id
            marks[padding] = False
            found = np.flatnonzero(marks) + (not self.delimiter.leads)
            edges = np.concatenate([edges, found[found % width != 0]])
            edges.sort(kind="stable")
        lengths = np.empty_like(edges)
        lengths[:-1], lengths[-1] = edges[1:], size
        lengths -= edges
        columns, out = (edges % width).astype(np.int32), {}
        if wanted("segment_ids", fields):
            count = np.arange(len(edges), dtype=np.int32)
            numbers = count + 1 - np.maximum.accumulate(count * (columns == 0))
            out["segment_ids"] = numbers.repeat(lengths)
        if wanted("positions", fields):
            out["positions"] = aligned((size,), np.int32)
            grid = out["positions"].reshape(-1, width)
            np.subtract(layout.ramp, columns.repeat(lengths).reshape(-1, width), out=grid)
        for flat in out.values():
            flat[padding] = 0
        return out

    def origins(self, first: int, stop: int) -> list[Origins]:
        layout, corpus = self._layout, self.rows.corpus
        spans = slice(layout.first_span[first], layout.first_span[stop])
        starts, pairs = self.spans.start[spans], self.spans.pairs[spans]
        which, documents = corpus._documents.touching(starts, starts + pairs + 1)
        begin, end = corpus._documents.bounds(documents)
        which, documents, begin, end = (column[end > begin] for column in (which, documents, begin, end))
        start, pairs, row = starts[which], pairs[which], self.spans.row[spans][which]
        low, high = np.maximum(begin, start), np.minimum(end, start + pairs + 1)
        column = layout.slot[spans][which] % self.rows.seq_len
        slots = column + np.maximum(low - start - 1, 0), column + np.minimum(high - start, pairs)
        tokens = low - begin, high - begin
        return [Origins(corpus, row - first, self.epochs[row], documents - corpus._first, tokens, slots)]

    @property
    def kin(self) -> Hashable:
        """Plans with equal values of this can be fused."""
        if self.rows._continues is not None:
            return self
        return self.rows.seq_len, self.rows.pad_id, self.delimiter, self.loss_mask is None, self.tape.dtype


def fuse(plans: list[TokenPlan], places: list[Array]) -> TokenPlan:
    """One plan whose row places[p][i] is row i of plans[p], so a mixture is read as fast as a single source.

    It is for reading only: origins come from the separate plans.
    """
    bases = offsets_of([plan.tape.count for plan in plans])[:-1]
    rows = np.concatenate([place[plan.spans.row] for plan, place in zip(plans, places, strict=True)])
    order = stable_order(rows)
    starts = np.concatenate([plan.spans.start + base for plan, base in zip(plans, bases, strict=True)])
    pairs, unscored, ends = (
        np.concatenate([getattr(plan.spans, name) for plan in plans])[order] for name in ("pairs", "unscored", "ends")
    )
    cut_rows = np.concatenate([place[plan.cuts[0]] for plan, place in zip(plans, places, strict=True)])
    masks = [column for plan in plans if plan.loss_mask is not None for column in plan.loss_mask.columns]
    return TokenPlan(
        plans[0].rows,
        Tape([column for plan in plans for column in plan.tape.columns]),
        Tape(masks) if masks else None,
        np.zeros(sum(map(len, places)), np.int64),
        Spans(rows[order], starts[order], pairs, unscored, ends),
        plans[0].delimiter,
        (cut_rows, np.concatenate([plan.cuts[1] for plan in plans])),
    )


def _shifted(values: Array, lasts: Array, last_slots: Array, dtype: Any) -> Array:
    """Each slot's next value: the next slot's, except at the end of a span."""
    out = aligned(values.shape, dtype)
    np.copyto(out[:-1], values[1:], "unsafe")
    out[last_slots] = lasts
    return out
