"""Consecutive rows, a batch at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import BatchForm, Pieces
from jaxstream.order.arrays import offsets_of
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.node import Node, ParentSpan, Places, RowChoice, Specs, distinct
from jaxstream.pipeline.traits import FILLER_ROWS, Traits
from jaxstream.sources.fields import Spec

REMAINDER = "rows that drop_remainder leaves out"


def with_mask(row_spec: dict[str, Spec], mask_field: str) -> dict[str, Spec]:
    return row_spec | {mask_field: Spec((), np.dtype(bool))}


def batch_spec(size: int, row_spec: dict[str, Spec]) -> dict[str, Spec]:
    return {name: Spec((size, *spec.shape), spec.dtype) for name, spec in row_spec.items()}


def row_spec_of(batch: Mapping[str, Any]) -> dict[str, Spec]:
    """Returns the shapes of one row, from a batch's arrays or from their specs."""
    return {name: Spec(each.shape[1:], each.dtype) for name, each in batch.items()}


def specs_of_periods(periods: Sequence[tuple[int, dict[str, Spec]]], steps: range) -> Specs:
    """Returns the shapes that these steps have, given each period's first step and shape."""
    ends = [first for first, _ in periods[1:]] + [LIMIT]
    listed = zip(periods, ends, strict=True)
    return distinct(spec for (first, spec), end in listed if first < steps.stop and end > steps.start)


class ChosenRows(NamedTuple):
    """The rows that are wanted of some steps. There is a form for each step, and the arrays have an entry a row."""

    forms: list[BatchForm]
    step: Array
    """Which of the steps the row is in."""
    chosen: Array
    """Its number among that step's chosen rows."""
    row: Array
    """Its number in the whole batch."""

    def where(self, members: Array) -> "ChosenRows":
        return ChosenRows(self.forms, self.step[members], self.chosen[members], self.row[members])


def chosen_rows(wholes: Sequence[BatchForm], shape: Array, choice: RowChoice) -> ChosenRows:
    """Returns the rows that `choice` wants, where the form of the whole batch of step i is wholes[shape[i]]."""
    shapes = shape.tolist()
    rows = {each: choice(wholes[each].size) for each in set(shapes)}
    forms = {each: replace(wholes[each], count=len(rows[each])) for each in rows}
    counts = [forms[each].count for each in shapes]
    step = np.arange(len(shapes)).repeat(counts)
    chosen = np.arange(len(step)) - offsets_of(counts)[step]
    return ChosenRows([forms[each] for each in shapes], step, chosen, np.concatenate([rows[each] for each in shapes]))


@dataclass(frozen=True, eq=False, repr=False)
class Batched(Node):
    sizes: Ramp
    drop_remainder: bool
    mask_field: str

    def __post_init__(self) -> None:
        rows = self.parent
        if not isinstance(self.mask_field, str) or not self.mask_field:
            raise TypeError(f"mask_field must be a field's name, not {self.mask_field!r}")
        if self.mask_field in self._row_spec:
            other = "real" if self.mask_field != "real" else "valid"
            raise ValueError(
                f"the rows have a field {self.mask_field!r}, the name that marks filler rows; rename it, or give that "
                f"mark another name, as in batch(size, mask_field={other!r})"
            )
        for timing in rows.traits.timings:
            timing.check_sizes(self.sizes)
            timing.check_unmoved()
        if rows.traits.mismatch:
            raise ValueError(rows.traits.mismatch)

    @cached_property
    def _row_spec(self) -> dict[str, Spec]:
        return self.parent.specs()[0]

    @cached_property
    def _forms(self) -> list[BatchForm]:
        """A whole batch of each period."""
        spec = with_mask(self._row_spec, self.mask_field)
        return [
            BatchForm(size, size, spec, self.parent.traits.filler, self.mask_field) for _, size in self.sizes.periods
        ]

    @cached_property
    def _rows(self) -> int:
        return self.parent.end

    @cached_property
    def _steps(self) -> int:
        return self.sizes.steps_for(self._rows, whole=self.drop_remainder or self.parent.size is None)

    @cached_property
    def _slots(self) -> int:
        """The rows in all the steps, filler rows included."""
        return self.sizes.position(self._steps)

    def _rows_before(self, step: int) -> int:
        return min(self.sizes.position(step), self._slots, self._rows)

    @cached_property
    def size(self) -> int | None:
        return None if self.parent.size is None else self._steps

    def specs(self, within: range | None = None) -> Specs:
        shapes = [batch_spec(form.size, form.spec) for form in self._forms]
        periods = list(zip(self.sizes.first_steps.tolist(), shapes, strict=True))
        return specs_of_periods(periods, range(max(self._steps, 1)) if within is None else within)

    def plan(self, places: Places) -> Pieces:
        if places.position.max() >= self._steps:
            raise IndexError(f"step {places.position.max()} lies past row 2**62, the last that can be addressed")
        steps = places.position
        if len(self._forms) == 1:
            periods = np.zeros_like(steps)
            firsts = steps * self._forms[0].size
        else:
            periods = self.sizes.period(steps)
            firsts = self.sizes.positions(steps)
        rows = chosen_rows(self._forms, periods, places.choice)
        positions = firsts[rows.step] + rows.row
        real = positions < self._rows
        if not real.all():
            rows = rows.where(real)
            positions = positions[real]
        pieces = self.parent.plan(places[rows.step].moved(positions)) if len(positions) else Pieces.join([])
        return replace(pieces, forms=rows.forms, place=rows.step[pieces.place], row=rows.chosen[pieces.place])

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        hits = self.parent.look_up(query, source, epochs, self._rows_before(start), self._rows_before(stop))
        steps, rows = self.sizes.locate(hits.position)
        return hits._replace(position=steps, row=rows)

    def history(self, count: int) -> dict[str, Any]:
        epochs, last = divmod(count - 1, max(self._steps, 1))
        periods = [(step, size) for step, size in self.sizes.periods if epochs or step <= last]
        history: dict[str, Any] = {"batch size": {f"from step {step}": size for step, size in periods}}
        filled = count >= self._steps and self._slots > self._rows
        if filled or (epochs and (self._slots < self._rows or len(periods) > 1)):
            history["last batch"] = f"ends at row {min(self._slots, self._rows)} of {self._rows}"
        reached = min(epochs * self._rows + self._rows_before(last + 1), LIMIT)
        return {**history, "of": self.parent.history(max(reached, 1))}

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        return [ParentSpan(self.parent, self._rows_before(start), self._rows_before(stop))]

    @cached_property
    def traits(self) -> Traits:
        rows = replace(self.parent.traits, batched=True, mask_field=self.mask_field, timings=())
        if rows.raw:
            rows = replace(rows, jumps=tuple(self.sizes.first_steps[1:].tolist()))
        if self._slots > self._rows:
            return replace(rows, hidden=rows.hidden | {FILLER_ROWS})
        if self._slots < self._rows and self.size is not None:
            return replace(rows, lost={**rows.lost, REMAINDER: self._rows - self._slots})
        return rows

    def __repr__(self) -> str:
        return f"{self.parent!r}.batch({self.sizes}{options_of(self)})"


def options_of(batches: Batched) -> str:
    """Returns, for a repr, the options of `batch` that are not the defaults."""
    dropped = ", drop_remainder=True" if batches.drop_remainder else ""
    named = "" if batches.mask_field == "mask" else f", mask_field={batches.mask_field!r}"
    return dropped + named
