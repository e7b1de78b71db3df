"""Spans of tokens, and where they fall in their rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, spread
from jaxstream.storage.tape import Ranges, Tape


@dataclass(frozen=True)
class Spans:
    """Runs of (input, target) pairs, in row order: `pairs` of them from token `start`, so pairs + 1 tokens.

    The first `unscored` targets weigh 0. If `ends`, the corpus's last token follows as an input with no target.
    """

    row: Array
    start: Array
    pairs: Array
    unscored: Array
    ends: Array


class Layout:
    """Where a plan's spans, padding and known segment edges fall when its rows lie end to end."""

    def __init__(self, spans: Spans, cuts: tuple[Array, Array], width: int, tape: Tape, loss_mask: Tape | None) -> None:
        count = int(spans.row[-1]) + 1
        self._ends, self._width = spans.ends, width
        self.any_end, self.any_unscored = bool(spans.ends.any()), bool(spans.unscored.any())
        first_span = np.searchsorted(spans.row, np.arange(count + 1))
        self.first_span: list[int] = first_span.tolist()
        before = offsets_of(spans.pairs + spans.ends)
        self.slot = spans.row * width + before[:-1] - before[first_span[spans.row]]
        self.last_slot = self.slot + spans.pairs + spans.ends - 1
        self._spare = width - np.diff(before[first_span])
        self._spare_before: list[int] = offsets_of(self._spare).tolist()
        self._gaps = np.zeros(len(spans.row), np.int64)
        self._gaps[first_span[1:] - 1] = self._spare
        self.edges = np.concatenate([self.slot, cuts[0] * width + cuts[1]])
        self.edges.sort(kind="stable")
        self.first_edge: list[int] = np.searchsorted(self.edges, np.arange(count + 1) * width).tolist()
        self.ramp = np.arange(width, dtype=np.int32)
        self.tokens = Ranges(tape, spans.start, spans.pairs + 1)
        self.loss_mask = None if loss_mask is None else Ranges(loss_mask, spans.start, spans.pairs + 1)

    def padding(self, first: int, stop: int) -> Array:
        if self._spare_before[first] == self._spare_before[stop]:
            return self._spare[:0]
        spare = self._spare[first:stop]
        return spread(np.arange(1, stop - first + 1) * self._width - spare, spare)[1]

    def lay(self, ranges: Ranges, spans: slice) -> tuple[Array, Array]:
        """The value at each slot's input, with zeros for padding, and each span's last value."""
        views = ranges.views(spans.start, spans.stop)
        dtype = ranges.tape.dtype
        lasts = np.array([view[-1] for view in views], dtype)
        parts: list[Any] = [view[:-1] for view in views]
        for span in np.flatnonzero(self._ends[spans]).tolist() if self.any_end else ():
            parts[span] = views[span]
        gaps = self._gaps[spans]
        short = np.flatnonzero(gaps)[::-1]
        if len(short):
            zeros = np.zeros(self._width, dtype).data
            for span, gap in zip(short.tolist(), gaps[short].tolist(), strict=True):
                parts.insert(span + 1, zeros[:gap])
        return ranges.tape.join(parts), lasts
