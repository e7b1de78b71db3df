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
        self._ends, self._width = spans.ends, width
        self._any_end, self.any_unscored = bool(spans.ends.any()), bool(spans.unscored.any())
        first_span = offsets_of(np.bincount(spans.row))
        self._first_span = first_span.data  # A memoryview gives plain integers, at no cost for the rows not asked for.
        before = offsets_of(spans.pairs + spans.ends)
        self.slot = spans.row * width + before[:-1] - before[first_span[spans.row]]
        self._last_slot = self.slot + spans.pairs + spans.ends - 1
        self._spare = width - np.diff(before[first_span])
        self._spare_before = offsets_of(self._spare).data
        self._gaps = np.zeros(len(spans.row), np.int64)
        self._gaps[first_span[1:] - 1] = self._spare
        self._edges = np.concatenate([self.slot, cuts[0] * width + cuts[1]])
        self._edges.sort(kind="stable")
        self._first_edge = offsets_of(np.bincount(self._edges // width)).data
        self.tokens = Ranges(tape, spans.start, spans.pairs + 1)
        self.loss_mask = None if loss_mask is None else Ranges(loss_mask, spans.start, spans.pairs + 1)

    def padding(self, first: int, stop: int) -> Array:
        """The slots of these rows that hold no input, counted from the start of the first."""
        if self._spare_before[first] == self._spare_before[stop]:
            return self._spare[:0]
        spare = self._spare[first:stop]
        return spread(np.arange(1, stop - first + 1) * self._width - spare, spare)[1]

    def idle(self, first: int, stop: int, padding: Array) -> Array:
        """The slots that hold no target."""
        if not self._any_end:
            return padding
        spans = self.spans_of(first, stop)
        return np.concatenate([padding, self._last_slot[spans][self._ends[spans]] - first * self._width])

    def spans_of(self, first: int, stop: int) -> slice:
        return slice(self._first_span[first], self._first_span[stop])

    def edges_of(self, first: int, stop: int) -> Array:
        return self._edges[self._first_edge[first] : self._first_edge[stop]] - first * self._width

    def lay(self, ranges: Ranges, first: int, stop: int) -> tuple[Array, Array]:
        """[rows, width] of the value at each slot's input, and at its target. Unused slots hold anything.

        The inputs are contiguous, and may have one column too many.
        """
        spans, width = self.spans_of(first, stop), self._width
        whole = self._spare_before[first] == self._spare_before[stop] and spans.stop - spans.start == stop - first
        if whole and not (self._any_end and self._ends[spans].any()):
            grid = ranges.grid(spans.start, spans.stop, width + 1)
            return grid, grid[:, 1:]
        views, dtype = ranges.views(spans.start, spans.stop), ranges.tape.dtype
        parts: list[Any] = [view[:-1] for view in views]
        for span in np.flatnonzero(self._ends[spans]).tolist():
            parts[span] = views[span]
        gaps, zeros = self._gaps[spans], np.zeros(width, dtype).data
        for span in np.flatnonzero(gaps)[::-1].tolist():
            parts.insert(span + 1, zeros[: gaps[span]])
        inputs = ranges.tape.join(parts)
        targets = np.empty_like(inputs)
        targets[:-1], targets[-1] = inputs[1:], 0
        targets[self._last_slot[spans] - first * width] = np.array([view[-1] for view in views], dtype)
        return inputs.reshape(-1, width), targets.reshape(-1, width)
