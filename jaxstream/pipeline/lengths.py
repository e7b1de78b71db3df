"""A length schedule. Each step takes whole long rows and cuts them into equal parts, so the tokens keep one order."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.origins import origins_of
from jaxstream.gather.pieces import BatchForm, Pieces
from jaxstream.order.arrays import groups, matches, spread
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.batch import Batched, batch_spec, options_of, specs_of_periods, with_mask
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.node import Node, Places, Specs
from jaxstream.sources.fields import Spec

_AT_ONCE = 1024  # Long rows that `find` plans together.
_UNCUT = "source_id", "documents"  # The fields that do not have a value for each slot.


class _LengthPeriod(NamedTuple):
    step: int
    size: int
    length: int


def shortened(rows: Node, sizes: Ramp, lengths: Ramp, drop_remainder: bool, mask_field: str) -> "Shortened":
    """Returns batches of `sizes` rows of `lengths` tokens, which are cut from these longer rows."""
    longest = _longest(rows)
    periods = _periods(sizes, lengths)
    for period in periods:
        _check_period(*period, longest)
    taken = Ramp({period.step: period.size * period.length // longest for period in periods})
    long = Batched((_retimed(rows, sizes, taken),), taken, drop_remainder, mask_field)
    return Shortened((long,), sizes, lengths, longest)


def _periods(sizes: Ramp, lengths: Ramp) -> list[_LengthPeriod]:
    steps = np.union1d(sizes.first_steps, lengths.first_steps)
    columns = [steps, sizes.sizes[sizes.period(steps)], lengths.sizes[lengths.period(steps)]]
    return [_LengthPeriod(*period) for period in np.column_stack(columns).tolist()]


def _longest(rows: Node) -> int:
    """Returns the length of these rows, if they are ones that can be cut."""
    spec = rows.specs()[0]
    if rows.traits.functions:
        raise ValueError("seq_len cannot cut the rows that a function gives; map the batches instead")
    shapes = {each.shape for name, each in spec.items() if name not in _UNCUT}
    if spec.keys().isdisjoint(("inputs", "tokens")) or list(map(len, shapes)) != [1] or not rows.traits.all_tokens:
        raise ValueError(f"seq_len is for windows, packed documents and their mixtures, not for {rows!r}")
    return spec["positions"].shape[0]


def _check_period(step: int, size: int, length: int, longest: int) -> None:
    if length > longest:
        raise ValueError(f"seq_len is {length} from step {step}, but the rows have {longest}; define them at {length}")
    if longest % length:
        fit = {n for low in range(1, math.isqrt(longest) + 1) if not longest % low for n in (low, longest // low)}
        raise ValueError(
            f"seq_len {length}, from step {step}, does not divide the rows' length, {longest}; "
            f"use {max(n for n in fit if n < length)} or {min(n for n in fit if n > length)}"
        )
    parts = longest // length
    if size % parts:
        nearest = " or ".join(str(n) for n in (size - size % parts, size - size % parts + parts) if n)
        raise ValueError(
            f"from step {step}, {size} rows of {length} do not make whole rows of {longest}, which take {parts} each; "
            f"use a batch size of {nearest}"
        )


def _retimed(rows: Node, sizes: Ramp, taken: Ramp) -> Node:
    """Returns these rows for batches of `sizes` that each use up only `taken` of them. Schedules keep their steps."""
    if not rows.traits.timings:
        return rows
    parents = tuple(_retimed(parent, sizes, taken) for parent in rows.parents)
    changes: dict[str, Any] = {"parents": parents} if parents else {}
    for timing in rows.traits.timings:
        if timing.owner is rows:
            changes |= timing.under_seq_len(sizes, taken)
    try:
        return replace(rows, **changes)
    except ValueError as error:  # A split or a sampler was made for another number of rows.
        raise ValueError(
            "under this seq_len, the mixture's schedule changes the number of rows that were split or shuffled; "
            f"give mix() batch_size={taken}, which counts the long rows of each step"
        ) from error


def cut(pieces: Pieces, lengths: Array) -> tuple[Pieces, Array]:
    """Cuts each piece where its row is cut, at the multiples of its entry in `lengths`. It also returns their parts."""
    first = pieces.column // lengths
    last = (pieces.column + pieces.slots - 1) // lengths
    which, part = spread(first, np.maximum(last - first, 0) + 1)
    pieces = pieces[which]
    lengths = lengths[which]
    skip = np.maximum(part * lengths - pieces.column, 0)
    column = pieces.column + skip - part * lengths
    slots = np.minimum(pieces.slots - skip, lengths - column)
    shifts = np.array([1 if use.token_fields is None else use.token_fields.shift for use in pieces.uses], np.int64)
    count = np.minimum(pieces.count - skip, slots + shifts[pieces.use])
    unscored = np.maximum(pieces.unscored - skip, 0)
    return replace(pieces, start=pieces.start + skip, count=count, column=column, slots=slots, unscored=unscored), part


@dataclass(frozen=True, eq=False, repr=False)
class Shortened(Node):
    """Its parent, `long`, batches the long rows. Row r of a step is part r % parts of the long row r // parts."""

    sizes: Ramp
    lengths: Ramp
    longest: int

    @property
    def long(self) -> Batched:
        return cast(Batched, self.parent)

    @cached_property
    def _periods(self) -> list[_LengthPeriod]:
        return _periods(self.sizes, self.lengths)

    @cached_property
    def _first_steps(self) -> Array:
        return np.array([period.step for period in self._periods])

    @cached_property
    def _forms(self) -> list[BatchForm]:
        """A whole batch of each period."""
        long_spec = self.long.parent.specs()[0]
        mask_field = self.long.mask_field
        forms = []
        for _, size, length in self._periods:
            spec = {name: each if name in _UNCUT else Spec((length,), each.dtype) for name, each in long_spec.items()}
            forms.append(BatchForm(size, size, with_mask(spec, mask_field), self.traits.filler, mask_field))
        return forms

    def specs(self, within: range | None = None) -> Specs:
        shapes = [batch_spec(form.size, form.spec) for form in self._forms]
        periods = list(zip(self._first_steps.tolist(), shapes, strict=True))
        return specs_of_periods(periods, range(max(self.end, 1)) if within is None else within)

    def plan(self, places: Places) -> Pieces:
        periods = groups(self._first_steps.searchsorted(places.position, "right") - 1)
        return Pieces.interleave([(members, self._plan(period, places[members])) for period, members in periods])

    def _plan(self, period: int, places: Places) -> Pieces:
        _, size, length = self._periods[period]
        rows = places.choice(size)
        parts = self.longest // length
        needed = np.unique(rows // parts)
        long = self.long.plan(replace(places, choice=lambda _: needed))
        pieces, part = cut(long, np.full(len(long), length))
        order = np.argsort(rows, kind="stable")
        which, chosen = matches(rows[order], needed[pieces.row] * parts + part)
        uses = tuple(
            replace(t, token_fields=t.token_fields and replace(t.token_fields, width=length)) for t in pieces.uses
        )
        forms = [replace(self._forms[period], count=len(rows))] * len(places)
        return replace(pieces[which], uses=uses, forms=forms, row=order[chosen])

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        long = self.long.look_up(query, source, epochs, start, stop)
        long_rows = np.unique(np.stack([long.epoch_index, long.position, long.row]), axis=1)
        found = []
        for first in range(0, long_rows.shape[1], _AT_ONCE):
            epoch_index, step, row = long_rows[:, first : first + _AT_ONCE]
            lengths = self.lengths.sizes[self.lengths.period(step)]
            places = Places(self.long.sizes.positions(step) + row, epochs[epoch_index], epochs[epoch_index])
            pieces = self.long.parent.plan(places)
            pieces, part = cut(pieces, lengths[pieces.place])
            for origins in origins_of(pieces, {source}):
                numbers = origins.number
                hit = np.isin(numbers, query.documents)
                place = pieces.place[origins.piece[hit]]
                short_row = row[place] * (self.longest // lengths[place]) + part[origins.piece[hit]]
                found.append(Hits(epoch_index[place], step[place], numbers[hit], short_row))
        return Hits.join(found).distinct()

    def history(self, count: int) -> dict[str, Any]:
        epochs, last = self.in_epochs(count - 1)

        def begun(ramp: Ramp) -> dict[str, int]:
            return {f"from step {step}": value for step, value in ramp.periods if epochs or step <= last}

        history = {**self.long.history(count), "batch size": begun(self.sizes)}
        if list(begun(self.lengths).values()) != [self.longest]:
            history["seq_len"] = begun(self.lengths)
        return history

    def __repr__(self) -> str:
        return f"{self.long.parent!r}.batch({self.sizes}, seq_len={self.lengths}{options_of(self.long)})"
