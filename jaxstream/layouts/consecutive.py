"""The source behind `sequences`, each of whose records is some consecutive rows of another definition."""

from collections.abc import Callable, Collection, Hashable, Iterator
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
from jaxstream.pipeline.node import Node, Places
from jaxstream.sources.fields import Spec, stack
from jaxstream.sources.loaded import Call, Columns, Loaded, Namer, Stacked
from jaxstream.sources.source import Source

AT_ONCE = 1 << 18
"""How many records are listed, or read as columns, at a time."""

_FETCHED_BATCHES = 32  # More than a reader fetches ahead, with a few for each step.


def plain_source(rows: Node) -> Source | None:
    """Returns the source of rows that are its records as they are, and otherwise None."""
    return None if rows.parents or rows.traits.corpora else rows.traits.sources[0]


class Distinct(NamedTuple):
    """The distinct records of some rows, which may overlap, as one batch. `which[row, time]` is a row of that."""

    gather: Gather
    which: Array

    def read(self, spec: dict[str, Spec]) -> tuple[dict[str, Array], Array]:
        """Returns those fields of the records, and which records were made with no failure."""
        batch, real = self.gather.rows(0, spec)
        pieces = self.gather.pieces
        real[pieces.row[pieces.status == FILLER]] = True  # A record with no document is only padding.
        return batch, real


def as_one_batch(rows: Node, places: Places, spec: dict[str, Spec]) -> Gather:
    """Returns what reads these places as one step, so that users' functions run on threads if there are any."""
    pieces = rows.plan(places)
    form = BatchForm(len(places), len(places), spec, rows.traits.filler)
    return Gather(replace(pieces, forms=[form], place=np.zeros_like(pieces.place), row=pieces.place), 1)


class Fetched:
    """The records of the latest steps that were fetched ahead. Their loads last as long as they are held here."""

    def __init__(self) -> None:
        self._held: dict[Hashable, Distinct] = {}

    def start(self, key: Hashable, distinct: Distinct) -> None:
        self._held[key] = distinct
        if len(self._held) > _FETCHED_BATCHES:
            del self._held[next(iter(self._held))]
        distinct.gather.fetch(0, 1)

    def take(self, key: Hashable) -> Distinct | None:
        return self._held.pop(key, None)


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
    _fetched: Fetched = field(default_factory=Fetched)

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

    def _distinct(self, indices: Array) -> Distinct:
        order = np.lexsort((self.firsts[indices], self.epochs[indices]))
        firsts = self.firsts[indices[order]]
        epochs = self.epochs[indices[order]]
        new = np.full(len(order), self.length)  # How many of each row's records the row before it lacks.
        new[1:] = np.where(np.diff(epochs) == 0, np.minimum(np.diff(firsts), self.length), self.length)
        row_of, positions = spread(firsts + self.length - new, new)
        which = np.empty((len(order), self.length), np.int64)
        which[order] = np.cumsum(new)[:, None] - self.length + np.arange(self.length)
        return Distinct(as_one_batch(self.below, pinned(positions, epochs[row_of]), self._record_spec), which)

    def prefetch(self, indices: Array) -> None:
        if self._views is not None:
            self._views.prefetch(self.firsts[indices])
        elif self.fetches_ahead:
            self._fetched.start(indices.tobytes(), self._distinct(indices))

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        wanted = self.spec if fields is None else fields
        if self._views is not None:
            views = self._views.records(self.firsts[indices], fields)
            return Columns(views.stacked(self.spec, wanted, str).arrays)
        if plain_source(self.below) is not None:
            return Columns(self._stacked(indices, wanted).arrays)
        return EitherWay(partial(self._stacked, indices), partial(self._calls, indices))

    def _stacked(self, indices: Array, fields: Collection[str]) -> Stacked:
        """Reads the records as one batch, so that each is decoded once, on threads if there are any."""
        distinct = self._fetched.take(indices.tobytes()) or self._distinct(indices)
        which = distinct.which
        batch, real = distinct.read({name: spec for name, spec in self._record_spec.items() if name in fields})
        arrays = {name: array[which] for name, array in batch.items()}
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


class EitherWay(Loaded):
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
