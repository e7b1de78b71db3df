"""The source behind `sequences(offsets=)`, whose records hold each field at its own offsets in another definition."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.gather import Gather
from jaxstream.gather.masking import Computed
from jaxstream.gather.pieces import DATA, FILLER, Pieces
from jaxstream.layouts.consecutive import AT_ONCE, Distinct, EitherWay, Fetched, as_one_batch, plain_source
from jaxstream.order.offsetrows import OffsetRows
from jaxstream.pipeline.layout import pinned
from jaxstream.pipeline.node import Node, leaves
from jaxstream.sources.fields import Spec, stack
from jaxstream.sources.loaded import Call, Columns, Loaded, Stacked
from jaxstream.sources.source import Source


def mask_of(name: str) -> str:
    return f"{name}_mask"


class _FieldGroup(NamedTuple):
    """Fields that are read together."""

    columns: Array
    """Which of the rows' distinct offsets they are read at."""
    places: dict[str, Array]
    """Where each field's own offsets are among those."""
    source: Source | None
    """The source of these fields alone, if they can be read without a plan."""


@dataclass(frozen=True, eq=False)
class OffsetFields:
    """What the rows of one call of `sequences` read of the rows `below`. An offset with no axis gives no new axis."""

    below: Node
    rows: OffsetRows
    offsets: dict[str, Array]

    @cached_property
    def record_spec(self) -> dict[str, Spec]:
        return self.below.specs()[0]

    @cached_property
    def spec(self) -> dict[str, Spec]:
        if not self.below.end and not self.record_spec:
            return {}
        spec = {}
        for name, offsets in self.offsets.items():
            shape, dtype = self.record_spec[name]
            spec[name] = Spec((*offsets.shape, *shape), dtype)
            if self.rows.padded:
                spec[mask_of(name)] = Spec(offsets.shape, np.dtype(bool))
        return spec

    @cached_property
    def columns(self) -> dict[str, Array]:
        """Where each field's offsets are among the distinct ones of all the fields."""
        return {name: self.rows.offsets.searchsorted(offsets) for name, offsets in self.offsets.items()}

    @cached_property
    def columnar(self) -> bool:
        """Whether the rows below are read by their columns, with no function between."""
        traits = [leaf.traits for leaf in leaves(self.below)]
        if self.below.traits.functions or any(each.corpora for each in traits):
            return False
        return all(each.sources[0].records(np.arange(0), list(self.offsets)).columnar for each in traits)

    @cached_property
    def groups(self) -> list[_FieldGroup]:
        """Columns are read at each field's own offsets. Otherwise each record that some field needs is read once."""
        if not self.columnar:
            return [_FieldGroup(np.arange(len(self.rows.offsets)), self.columns, None)]
        alike: dict[tuple[int, ...], dict[str, Array]] = {}
        for name, columns in self.columns.items():
            places = alike.setdefault(tuple(np.ravel(columns).tolist()), {})
            places[name] = np.arange(columns.size).reshape(columns.shape)
        source = plain_source(self.below)
        return [
            _FieldGroup(np.array(columns), places, None if source is None else source.part(places))
            for columns, places in alike.items()
        ]


@dataclass(frozen=True, eq=False)
class AtOffsets(Computed):
    """Record i is row positions[i] of `fields`, in epochs[i]. What it reads is listed only when it is read.

    With `fetches_ahead`, what one plan fetches of the rows below is of use to another, so it is worth fetching.
    """

    fields: OffsetFields
    positions: Array
    epochs: Array
    fetches_ahead: bool
    _fetched: Fetched = field(default_factory=Fetched)

    runs_code = True

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def spec(self) -> dict[str, Spec]:
        return self.fields.spec

    def _records(self, indices: Array) -> tuple[Array, Array]:
        """Returns the record below at each distinct offset of these rows, and whether it is really at that offset."""
        return self.fields.rows.records(self.positions[indices], self.fields.rows.offsets)

    def _listed(self, indices: Array, records: Array) -> tuple[Pieces, Array]:
        """Returns a table with a place for each distinct record of each row, and which of `records` those are."""
        new = np.diff(records, axis=1, prepend=-1) > 0
        epochs = self.epochs[indices].repeat(new.sum(axis=1))
        return self.fields.below.plan(pinned(records[new], epochs)), new

    def pieces(self, indices: Array) -> Iterator[Pieces]:
        """Yields what these records are made from, a bounded part at a time."""
        step = max(AT_ONCE // len(self.fields.rows.offsets), 1)
        for first in range(0, len(indices), step):
            some = indices[first : first + step]
            pieces, new = self._listed(some, self._records(some)[0])
            yield replace(pieces, place=some.repeat(new.sum(axis=1))[pieces.place])

    def _distinct(self, indices: Array, records: Array) -> Distinct:
        """Returns `records`, which has a line for each of these rows, as one batch that has each of them once."""
        epochs, epoch_number = np.unique(self.epochs[indices], return_inverse=True)
        positions, position_number = np.unique(records, return_inverse=True)
        keys = epoch_number[:, None] * len(positions) + position_number.reshape(records.shape)
        keys, which = np.unique(keys, return_inverse=True)
        places = pinned(positions[keys % len(positions)], epochs[keys // len(positions)])
        return Distinct(as_one_batch(self.fields.below, places, self.fields.record_spec), which.reshape(records.shape))

    def prefetch(self, indices: Array) -> None:
        groups = self.fields.groups
        if not self.fetches_ahead or all(group.source is not None and group.source.at_hand for group in groups):
            return
        records, _ = self._records(indices)
        for number, group in enumerate(groups):
            if group.source is None:
                self._fetched.start((number, indices.tobytes()), self._distinct(indices, records[:, group.columns]))
            else:
                group.source.prefetch(records[:, group.columns].ravel())

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        if self.fields.columnar or plain_source(self.fields.below) is not None:
            return Columns(self._stacked(indices, self.spec if fields is None else fields).arrays)
        return EitherWay(partial(self._stacked, indices), partial(self._calls, indices))

    def _stacked(self, indices: Array, fields: Collection[str]) -> Stacked:
        records, within = self._records(indices)
        arrays = {}
        real = np.ones(len(indices), bool)
        for number, group in enumerate(self.fields.groups):
            names = [name for name in group.places if name in fields]
            own = records[:, group.columns]
            if group.source is None:
                distinct = self._fetched.take((number, indices.tobytes())) or self._distinct(indices, own)
                batch, made = distinct.read({name: self.fields.record_spec[name] for name in names})
                real &= made[distinct.which].all(axis=1)  # A record that fails takes its rows along.
                for name in names:
                    arrays[name] = batch[name][distinct.which[:, group.places[name]]]
            elif names:
                batch = group.source.records(own.ravel(), names).stacked(self.fields.record_spec, names, str).arrays
                arrays |= {name: batch[name].reshape(len(indices), *self.spec[name].shape) for name in names}
        if self.fields.rows.padded:
            masks = self.fields.columns.items()
            arrays |= {mask_of(name): within.take(columns, 1) for name, columns in masks if mask_of(name) in fields}
        arrays = {name: arrays[name] for name in self.spec if name in arrays}
        return Stacked(arrays, None if real.all() else np.where(real, DATA, FILLER))

    def _calls(self, indices: Array) -> list[Call]:
        records, within = self._records(indices)
        pieces, new = self._listed(indices, records)
        count = int(new.sum())
        gather = Gather(pieces, count)
        calls = gather.calls(np.arange(count))
        places = new.cumsum().reshape(new.shape) - 1
        fields = self.fields

        def row(number: int) -> dict[str, Any]:
            first = places.item(number, 0)
            items = [call() for call in calls[first : places.item(number, -1) + 1]]
            read = stack(items, fields.record_spec, fields.offsets, lambda at: gather.describe(first + at))
            made = {}
            for name, columns in fields.columns.items():
                made[name] = read[name][places[number, columns] - first]
                if fields.rows.padded:
                    made[mask_of(name)] = within[number, columns]
            return made

        return [partial(row, number) for number in range(len(indices))]
