"""Consecutive rows, a batch at a time."""

from collections import Counter
from typing import Any

from jaxstream.batches.base import Batches
from jaxstream.batches.part import Part, RowChoice, batch_spec, chosen_rows, cut_into_parts
from jaxstream.checks import LIMIT, Array
from jaxstream.order.ramp import Ramp
from jaxstream.rows.base import Rows
from jaxstream.rows.node import Hits, Places, Query, Usage, scaled
from jaxstream.rows.plan import Spec


class Batched(Batches):
    def __init__(self, rows: Rows, sizes: Ramp, drop_remainder: bool) -> None:
        rows._check_batch(sizes)
        self.parent, self.sizes, self.drop_remainder = rows, sizes, drop_remainder
        self._row_spec, self._filler = rows._spec, rows._filler
        if "mask" in self._row_spec:
            raise ValueError("the rows have a field 'mask', the name that marks filler rows; rename it")
        self._rows = rows._end
        self._steps = sizes.steps_for(self._rows, whole=drop_remainder or rows._size is None)
        self._used = min(self._rows, sizes.position(self._steps))

    @property
    def _size(self) -> int | None:
        return None if self.parent._size is None else self._steps

    @property
    def specs(self) -> list[dict[str, Spec]]:
        sizes = dict.fromkeys(size for step, size in self.sizes.stages if step < max(self._steps, 1))
        return [batch_spec(size, self._row_spec) for size in sizes]

    def _plan(self, steps: Places, choice: RowChoice) -> list[Part]:
        if steps.position.max() >= self._steps:
            raise IndexError(f"step {steps.position.max()} lies past row 2**62, the last that can be addressed")
        sizes = self.sizes.sizes[self.sizes.stage(steps.position)]
        which, rows = chosen_rows(sizes, choice)
        positions = self.sizes.positions(steps.position)[which] + rows
        real = positions < self._rows
        plan = self.parent._plan(steps[which[real]].moved(positions[real])) if real.any() else None
        return cut_into_parts(plan, sizes, which, real, [self._row_spec] * len(sizes), self._filler)

    def _rows_before(self, step: int) -> int:
        return min(self.sizes.position(step), self._used)

    def _history(self, count: int) -> dict[str, Any]:
        epochs, last = divmod(count - 1, max(self._steps, 1))
        stages = [stage for stage in self.sizes.stages if epochs or stage[0] <= last]
        history: dict[str, Any] = {"batch size": {f"from step {step}": size for step, size in stages}}
        filled = count >= self._steps and self.sizes.position(self._steps) > self._rows
        if filled or (epochs and (self._used < self._rows or len(stages) > 1)):
            history["last batch"] = f"ends at row {self._used} of {self._rows}"
        reached = min(epochs * self._rows + self._rows_before(last + 1), LIMIT)
        return {**history, "of": self.parent._history(max(reached, 1))}

    def _usage(self, count: int) -> Usage:
        epochs, rest = divmod(count, max(self._steps, 1))
        whole = scaled(self.parent._usage(self._used), epochs) if epochs else Counter()
        return whole + self.parent._usage(self._rows_before(rest))

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        span = self._rows_before(start), self._rows_before(stop)
        hits = self.parent._find(query, source, epochs, *span).between(*span)
        steps, rows = self.sizes.locate(hits.position)
        return hits._replace(position=steps, row=rows)

    def __repr__(self) -> str:
        return f"{self.parent!r}.batch({self.sizes}{', drop_remainder=True' if self.drop_remainder else ''})"
