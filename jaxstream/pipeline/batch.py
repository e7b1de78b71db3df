"""Consecutive rows, a batch at a time."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Frame, Pieces
from jaxstream.order.arrays import offsets_of
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.node import Hits, Node, Places, Query, RowChoice, Usage, scaled
from jaxstream.sources.fields import Spec

_MASK = {"mask": Spec((), np.dtype(bool))}


def batch_spec(size: int, row_spec: dict[str, Spec]) -> dict[str, Spec]:
    return {name: Spec((size, *spec.shape), spec.dtype) for name, spec in (row_spec | _MASK).items()}


def row_spec_of(batch: Mapping[str, Any]) -> dict[str, Spec]:
    """From a batch's arrays, or from their specs."""
    return {name: Spec(each.shape[1:], each.dtype) for name, each in batch.items()}


def chosen_rows(
    shapes: list[tuple[int, dict[str, Spec]]], shape: Array, filler: Mapping[str, Any], choice: RowChoice
) -> tuple[list[Frame], Array, Array, Array]:
    """For steps whose size and row spec are shapes[shape[i]]: their frames, and then for every chosen row, its step,
    its number among the step's chosen rows and its number in the whole batch."""
    rows = {each: choice(shapes[each][0]) for each in set(shape.tolist())}
    frames = {each: Frame(shapes[each][0], len(rows[each]), shapes[each][1] | _MASK, filler) for each in rows}
    counts = [frames[each].count for each in shape.tolist()]
    step = np.arange(len(shape)).repeat(counts)
    chosen = np.arange(len(step)) - offsets_of(counts)[step]
    return [frames[each] for each in shape.tolist()], step, chosen, np.concatenate([rows[e] for e in shape.tolist()])


class Batched(Node):
    def __init__(self, rows: Node, sizes: Ramp, drop_remainder: bool) -> None:
        rows.check_batch(sizes)
        if len(rows.specs) > 1:
            rows.check_shapes()
        rows.warn_if_moved()
        self.parents, self.sizes, self.drop_remainder = [rows], sizes, drop_remainder
        self._row_spec, self._filler = rows.specs[0], rows.filler
        self._rows = rows.end
        self._steps = sizes.steps_for(self._rows, whole=drop_remainder or rows.size is None)
        self._used = min(self._rows, sizes.position(self._steps))
        self.size = None if rows.size is None else self._steps
        self.left_out = 0 if rows.size is None else self._rows - self._used

    @property
    def specs(self) -> list[dict[str, Spec]]:
        sizes = dict.fromkeys(size for step, size in self.sizes.stages if step < max(self._steps, 1))
        return [batch_spec(size, self._row_spec) for size in sizes]

    def plan(self, places: Places) -> Pieces:
        if places.position.max() >= self._steps:
            raise IndexError(f"step {places.position.max()} lies past row 2**62, the last that can be addressed")
        shapes = [(size, self._row_spec) for _, size in self.sizes.stages]
        frames, step, chosen, row = chosen_rows(shapes, self.sizes.stage(places.position), self._filler, places.choice)
        positions = self.sizes.positions(places.position)[step] + row
        if not (real := positions < self._rows).all():
            step, chosen, positions = step[real], chosen[real], positions[real]
        pieces = self.parent.plan(places[step].moved(positions)) if len(step) else Pieces.join([])
        return replace(pieces, frames=frames, place=step[pieces.place], row=chosen[pieces.place])

    def _rows_before(self, step: int) -> int:
        return min(self.sizes.position(step), self._used)

    def history(self, count: int) -> dict[str, Any]:
        epochs, last = divmod(count - 1, max(self._steps, 1))
        stages = [stage for stage in self.sizes.stages if epochs or stage[0] <= last]
        history: dict[str, Any] = {"batch size": {f"from step {step}": size for step, size in stages}}
        filled = count >= self._steps and self.sizes.position(self._steps) > self._rows
        if filled or (epochs and (self._used < self._rows or len(stages) > 1)):
            history["last batch"] = f"ends at row {self._used} of {self._rows}"
        reached = min(epochs * self._rows + self._rows_before(last + 1), LIMIT)
        return {**history, "of": self.parent.history(max(reached, 1))}

    def usage(self, count: int) -> Usage:
        epochs, rest = divmod(count, max(self._steps, 1))
        whole = scaled(self.parent.usage(self._used), epochs) if epochs else Counter()
        return whole + self.parent.usage(self._rows_before(rest))

    def drawn(self, start: int, stop: int) -> list[tuple[Node, int, int]]:
        return [(self.parent, self._rows_before(start), self._rows_before(stop))]

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        span = self.drawn(start, stop)[0][1:]
        hits = self.parent.look_up(query, source, epochs, *span)
        steps, rows = self.sizes.locate(hits.position)
        return hits._replace(position=steps, row=rows)

    def __repr__(self) -> str:
        return f"{self.parent!r}.batch({self.sizes}{', drop_remainder=True' if self.drop_remainder else ''})"
