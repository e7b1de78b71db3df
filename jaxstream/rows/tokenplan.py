"""Builds language-model rows from spans of tokens. Windows have one span a row, and packed rows many."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, spread, stable_order
from jaxstream.rows.plan import Fields, Origins, Plan, aligned, wanted
from jaxstream.rows.segments import Segments, with_delimiters
from jaxstream.rows.spans import Layout, Spans
from jaxstream.rows.subwords import piece_weights
from jaxstream.rows.tokens import TokenRows
from jaxstream.sources.shard import Delimiter
from jaxstream.storage.tape import Tape

_FILLED = {"inputs", "targets", "weights"}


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
        spans = self._layout.spans_of(first, stop)
        for ranges in filter(None, (self._layout.tokens, self._layout.loss_mask)):
            ranges.fetch(spans.start, spans.stop)

    def read(self, first: int, stop: int, fields: Fields) -> dict[str, Array]:
        # The small steps come first and the large writes last. Each large write empties the processor's
        # cache, after which a small step costs several times as much.
        layout, spans, shape = self._layout, self._layout.spans_of(first, stop), (stop - first, self.rows.seq_len)
        spec = {name: spec for name, spec in self.rows._spec.items() if wanted(name, fields)}
        padding = layout.padding(first, stop)
        idle = layout.idle(first, stop, padding)
        segmented, edges = "segment_ids" in spec or "positions" in spec, layout.edges_of(first, stop)
        out = {name: aligned(shape, spec[name].dtype) for name in spec.keys() & _FILLED}
        if "subword_weights" in spec:
            out["weights"] = aligned(shape, np.float32)
        ids = {}
        if "inputs" in spec or "targets" in spec or (segmented and self.delimiter):
            inputs, targets = layout.lay(layout.tokens, first, stop)
            ids = {"inputs": inputs[:, : shape[1]], "targets": targets}
            if segmented and self.delimiter:
                edges = with_delimiters(edges, inputs, shape[1], self.delimiter)
        segments = Segments(edges, shape) if segmented else None
        for name in ids.keys() & spec.keys():
            layout.tokens.check_ids(ids[name], spans.start, spans.stop)
            out[name][...] = ids[name]
        if "weights" in out:
            self._weigh(out["weights"], first, stop)
        if segments is not None:
            out.update(segments.fields(spec))
        for name, array in out.items() if len(idle) else ():
            array.put(idle if name in ("targets", "weights") else padding, self.rows._filler.get(name, 0))
        if "subword_weights" in spec:
            out["subword_weights"] = self._by_word(out["weights"], first, spans)
        return {name: out[name] for name in spec}

    def _weigh(self, weights: Array, first: int, stop: int) -> None:
        layout = self._layout
        if layout.loss_mask is None:
            weights.fill(1)
        else:
            np.not_equal(layout.lay(layout.loss_mask, first, stop)[1], 0, out=weights)
        if layout.any_unscored:
            spans = layout.spans_of(first, stop)
            for row, count in zip(self.spans.row[spans].tolist(), self.spans.unscored[spans].tolist(), strict=True):
                weights[row - first, :count] = 0

    def _by_word(self, weights: Array, first: int, spans: slice) -> Array:
        assert self.rows._continues is not None
        pairs, out = self.spans.pairs[spans], weights.copy()
        shares = piece_weights(self.rows.corpus, self.rows._continues, self.spans.start[spans] + 1, pairs)
        out.reshape(-1)[spread(self._layout.slot[spans] - first * self.rows.seq_len, pairs)[1]] *= shares
        return out

    def origins(self, first: int, stop: int) -> list[Origins]:
        layout, corpus = self._layout, self.rows.corpus
        spans = layout.spans_of(first, stop)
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
