"""A length schedule. Each step takes whole long rows and cuts them into equal parts, so the tokens keep one order."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.origins import origins_of
from jaxstream.gather.pieces import Frame, Pieces
from jaxstream.order.arrays import groups, matches, spread
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.batch import Batched, batch_spec, row_spec_of
from jaxstream.pipeline.map import Mapped
from jaxstream.pipeline.node import Hits, Node, Places, Query, distinct
from jaxstream.sources.fields import Spec

_AT_ONCE = 1024  # Long rows that `find` plans together.


def _longest(rows: Node) -> int:
    """The length of these rows, if they are ones that can be cut."""
    spec = rows.specs[0]
    if any(isinstance(node, Mapped) for node in rows.walk()):
        raise ValueError("seq_len cannot cut the rows that a function gives; map the batches instead")
    shapes = {each.shape for name, each in spec.items() if name != "source_id"}
    if "inputs" not in spec or list(map(len, shapes)) != [1] or not all(leaf.corpora for leaf in rows.leaves()):
        raise ValueError(f"seq_len is for windows, packed documents and their mixtures, not for {rows!r}")
    return spec["inputs"].shape[0]


def _check_stage(step: int, size: int, length: int, longest: int) -> None:
    if length > longest:
        raise ValueError(f"seq_len is {length} from step {step}, but the rows have {longest}; define them at {length}")
    if longest % length:
        fit = {n for low in range(1, math.isqrt(longest) + 1) if not longest % low for n in (low, longest // low)}
        raise ValueError(
            f"seq_len {length}, from step {step}, does not divide the rows' length, {longest}; "
            f"use {max(n for n in fit if n < length)} or {min(n for n in fit if n > length)}"
        )
    if size % (parts := longest // length):
        nearest = " or ".join(str(n) for n in (size - size % parts, size - size % parts + parts) if n)
        raise ValueError(
            f"from step {step}, {size} rows of {length} do not make whole rows of {longest}, which take {parts} each; "
            f"use a batch size of {nearest}"
        )


def _cut(pieces: Pieces, lengths: Array) -> tuple[Pieces, Array]:
    """Cuts each piece where its row is cut, at the multiples of its entry in `lengths`. Also gives each one's part."""
    first = pieces.column // lengths
    which, part = spread(first, np.maximum((pieces.column + pieces.slots - 1) // lengths - first, 0) + 1)
    pieces, lengths = pieces[which], lengths[which]
    skip = np.maximum(part * lengths - pieces.column, 0)
    column = pieces.column + skip - part * lengths
    slots = np.minimum(pieces.slots - skip, lengths - column)
    count, unscored = np.minimum(pieces.count - skip, slots + 1), np.maximum(pieces.unscored - skip, 0)
    return replace(pieces, start=pieces.start + skip, count=count, column=column, slots=slots, unscored=unscored), part


class Shortened(Node):
    """Its parent batches the long rows. Row r of a step is part r % parts of the long row r // parts."""

    def __init__(self, rows: Node, sizes: Ramp, lengths: Ramp, drop_remainder: bool) -> None:
        self._asked, self._longest = (sizes, lengths), _longest(rows)
        self._steps = np.union1d(sizes.first_steps, lengths.first_steps)
        self._sizes, self._lengths = (ramp.sizes[ramp.stage(self._steps)] for ramp in self._asked)
        stages = list(zip(self._steps.tolist(), self._sizes.tolist(), self._lengths.tolist(), strict=True))
        for stage in stages:
            _check_stage(*stage, self._longest)
        taken = Ramp({step: size * length // self._longest for step, size, length in stages})
        self._long = Batched(rows.retimed(sizes, taken), taken, drop_remainder)
        self.parents, self.size = [self._long], self._long.size
        self._specs = [
            batch_spec(size, {name: Spec(each.shape and (length,), each.dtype) for name, each in rows.specs[0].items()})
            for _, size, length in stages
        ]

    @property
    def stages(self) -> list[tuple[int, dict[str, Spec]]]:
        """Each stage's first step, and the shape of its batches."""
        return list(zip(self._steps.tolist(), self._specs, strict=True))

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return distinct(spec for step, spec in self.stages if step < max(self.end, 1))

    def _stage(self, steps: Array) -> Array:
        return self._steps.searchsorted(steps, "right") - 1

    def plan(self, places: Places) -> Pieces:
        stages = groups(self._stage(places.position))
        return Pieces.interleave([(members, self._plan(stage, places[members])) for stage, members in stages])

    def _plan(self, stage: int, places: Places) -> Pieces:
        size, length = int(self._sizes[stage]), int(self._lengths[stage])
        rows, parts = places.choice(size), self._longest // length
        needed = np.unique(rows // parts)
        long = self._long.plan(replace(places, choice=lambda _: needed))
        pieces, part = _cut(long, np.full(len(long), length))
        order = np.argsort(rows, kind="stable")
        which, chosen = matches(rows[order], needed[pieces.row] * parts + part)
        tracks = tuple(replace(t, canvas=t.canvas and replace(t.canvas, width=length)) for t in pieces.tracks)
        frames = [Frame(size, len(rows), row_spec_of(self._specs[stage]), self.filler)] * len(places)
        return replace(pieces[which], tracks=tracks, frames=frames, row=order[chosen])

    def history(self, count: int) -> dict[str, Any]:
        epochs, last = self.in_epochs(count - 1)
        sizes, lengths = (
            {f"from step {step}": value for step, value in ramp.stages if epochs or step <= last}
            for ramp in self._asked
        )
        cut: Mapping[str, Any] = {} if list(lengths.values()) == [self._longest] else {"seq_len": lengths}
        return {**self._long.history(count), "batch size": sizes, **cut}

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        long = self._long.look_up(query, source, epochs, start, stop)
        long_rows, found = np.unique(np.stack([long.turn, long.position, long.row]), axis=1), []
        for first in range(0, long_rows.shape[1], _AT_ONCE):
            turn, step, row = long_rows[:, first : first + _AT_ONCE]
            lengths = self._lengths[self._stage(step)]
            pieces = self._long.parent.plan(Places(self._long.sizes.positions(step) + row, epochs[turn], epochs[turn]))
            pieces, part = _cut(pieces, lengths[pieces.place])
            for origins in origins_of(pieces, {source}):
                hit = np.isin(numbers := origins.number, query.documents)
                place, within = pieces.place[origins.piece[hit]], part[origins.piece[hit]]
                short = row[place] * (self._longest // lengths[place]) + within
                found.append(Hits(turn[place], step[place], numbers[hit], short))
        return Hits(*np.unique(np.stack(Hits.join(found)), axis=1))

    def __repr__(self) -> str:
        dropped = ", drop_remainder=True" * self._long.drop_remainder
        return f"{self._long.parent!r}.batch({self._asked[0]}, seq_len={self._asked[1]}{dropped})"
