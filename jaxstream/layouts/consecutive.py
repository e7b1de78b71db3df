"""The source behind `sequences`, each of whose records is some consecutive rows of another definition."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.calls import made
from jaxstream.gather.gather import Gather
from jaxstream.gather.masking import Computed
from jaxstream.gather.pieces import DATA, FILLER, BatchForm, Pieces
from jaxstream.order.arrays import spread
from jaxstream.pipeline.layout import pinned
from jaxstream.pipeline.node import Node
from jaxstream.sources.fields import Spec, stack
from jaxstream.sources.loaded import Call, Columns, Loaded, Namer, Stacked
from jaxstream.sources.source import Source

AT_ONCE = 1 << 18
"""How many records are listed, or read as columns, at a time."""

_FETCHED_STEPS = 16  # More than a reader fetches ahead.


def plain_source(rows: Node) -> Source | None:
    """Returns the source of rows that are its records as they are, and otherwise None."""
    return None if rows.parents or rows.traits.corpora else rows.traits.sources[0]


class _Distinct(NamedTuple):
    """The distinct records of some rows, which may overlap, as one batch. `which[row, time]` is a row of that."""

    gather: Gather
    which: Array


@dataclass(frozen=True, eq=False)
class Consecutive(Computed):
    """Record i is the `length` rows of `below` from firsts[i] on, in epochs[i]. They are listed only when it is read.

    With `fetches_ahead`, what one plan fetches of those rows is of use to another, so it is worth fetching.
    """

    below: Node
    length: int
    firsts: Array
    epochs: Array
    fetches_ahead: bool
    _fetched: dict[bytes, _Distinct] = field(default_factory=dict)

    runs_code = True

    def __len__(self) -> int:
        return len(self.firsts)

    @cached_property
    def spec(self) -> dict[str, Spec]:
        return {name: Spec((self.length, *shape), dtype) for name, (shape, dtype) in self._record_spec.items()}

    @cached_property
    def _record_spec(self) -> dict[str, Spec]:
        return self.below.specs()[0]

    @cached_property
    def _views(self) -> Source | None:
        source = plain_source(self.below)
        return None if source is None else source.stretches(self.length)

    def _listed(self, indices: Array) -> Pieces:
        """Returns a table with a place for each record of each of these rows."""
        positions = self.firsts[indices, None] + np.arange(self.length)
        return self.below.plan(pinned(positions.ravel(), self.epochs[indices].repeat(self.length)))

    def pieces(self, indices: Array) -> Iterator[Pieces]:
        """Yields what these records are made from, a bounded part at a time."""
        step = max(AT_ONCE // self.length, 1)
        for first in range(0, len(indices), step):
            some = indices[first : first + step]
            pieces = self._listed(some)
            yield replace(pieces, place=some[pieces.place // self.length])

    def _distinct(self, indices: Array) -> _Distinct:
        order = np.lexsort((self.firsts[indices], self.epochs[indices]))
        firsts = self.firsts[indices[order]]
        epochs = self.epochs[indices[order]]
        new = np.full(len(order), self.length)  # How many of each row's records the row before it lacks.
        new[1:] = np.where(np.diff(epochs) == 0, np.minimum(np.diff(firsts), self.length), self.length)
        row_of, positions = spread(firsts + self.length - new, new)
        which = np.empty((len(order), self.length), np.int64)
        which[order] = np.cumsum(new)[:, None] - self.length + np.arange(self.length)
        pieces = self.below.plan(pinned(positions, epochs[row_of]))
        form = BatchForm(len(positions), len(positions), self._record_spec, self.below.traits.filler)
        batch = replace(pieces, forms=[form], place=np.zeros_like(pieces.place), row=pieces.place)
        return _Distinct(Gather(batch, 1), which)

    def prefetch(self, indices: Array) -> None:
        if self._views is not None:
            self._views.prefetch(self.firsts[indices])
        elif self.fetches_ahead:
            distinct = self._fetched[indices.tobytes()] = self._distinct(indices)  # Its loads last as long as it does.
            if len(self._fetched) > _FETCHED_STEPS:
                del self._fetched[next(iter(self._fetched))]
            distinct.gather.fetch(0, 1)

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        wanted = self.spec if fields is None else fields
        if self._views is not None:
            views = self._views.records(self.firsts[indices], fields)
            return Columns(views.stacked(self.spec, wanted, str).arrays)
        if plain_source(self.below) is not None:
            return Columns(self._stacked(indices, wanted).arrays)
        return _Either(partial(self._stacked, indices), partial(self._calls, indices))

    def _stacked(self, indices: Array, fields: Collection[str]) -> Stacked:
        """Reads the records as one batch, so that each is decoded once, on threads if there are any."""
        fetched = self._fetched.pop(indices.tobytes(), None)
        gather, which = self._distinct(indices) if fetched is None else fetched
        batch, real = gather.rows(0, {name: spec for name, spec in self._record_spec.items() if name in fields})
        arrays = {name: array[which] for name, array in batch.items()}
        real[gather.pieces.row[gather.pieces.status == FILLER]] = True  # A record with no document is only padding.
        if real.all():
            return Stacked(arrays)
        return Stacked(arrays, np.where(real[which].all(axis=1), DATA, FILLER))  # One that fails takes its rows along.

    def _calls(self, indices: Array) -> list[Call]:
        count = len(indices) * self.length
        gather = Gather(self._listed(indices), count)
        calls = gather.calls(np.arange(count))

        def row(first: int) -> dict[str, Array]:
            items = [call() for call in calls[first : first + self.length]]
            return stack(items, self._record_spec, self._record_spec, lambda at: gather.describe(first + at))

        return [partial(row, first) for first in range(0, count, self.length)]


class _Either(Loaded):
    """Rows that are read in one way for a batch, and in another for a function, once it is known which."""

    def __init__(self, stacked: Callable[[Collection[str]], Stacked], calls: Callable[[], list[Call]]) -> None:
        self._stacked = stacked
        self._calls = calls

    def items(self) -> list[Any]:
        return [made(call) for call in self._calls()]

    def calls(self) -> list[Call]:
        return self._calls()

    def stacked(self, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        return self._stacked(fields)
