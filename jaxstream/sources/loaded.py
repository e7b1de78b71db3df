"""Records that have been read, in the form that suits their source: as columns, or one by one.

Whoever asked for them takes either form as stacked arrays, for a batch, or as single records, for a function.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec, Stack, as_array, as_field, leaves_like, members_of, stack, unstack
from jaxstream.sources.ragged import FieldPadding, Ragged

Call = Callable[[], Any]
"""Makes one record, from data that has been read already. Any thread may run it."""

Namer = Callable[[int], str]
"""Says which record is in a row, for an error message."""


class Stacked(NamedTuple):
    """An array for each field, with a row for each record.

    If reading has shown that some records are not data, `status` has each one's, as a table of pieces does.
    """

    arrays: dict[str, Array]
    status: Array | None = None


class Loaded(ABC):
    """Some records of a source, in the order in which they were asked for. They are the caller's to change."""

    columnar = False
    """Whether they were read as whole columns, so that many records cost little more than their bytes."""

    @abstractmethod
    def items(self) -> list[Any]:
        """Returns each record as a user's function gets it."""

    def calls(self) -> list[Call]:
        """Returns a call for each record, which gives it. Users' functions run only in these calls."""
        return [partial(_itself, item) for item in self.items()]

    def stacked(self, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        """Returns an array for each of those `fields`, with a row for each record. A record has all of `spec`."""
        return Stacked(stack(self.items(), spec, fields, name))

    def padded(self, padding: FieldPadding, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        """Returns what `stacked` does, with some fields padded. `spec` is the first record's, before that."""
        records = self.items()
        stacked = Stack(len(records), padding.spec_of(spec), fields, name)
        for row, record in enumerate(records):
            stacked.put(row, padding.record(record, spec, partial(name, row)))
        return Stacked(stacked.columns)

    def values(self, fields: Collection[str]) -> dict[str, Array]:
        """Returns an array for each field. Where records come one by one, a field with axes is an array of objects."""
        records = [leaves_like(record, fields) for record in self.items()]
        return {field: _column([record.get(field) for record in records]) for field in fields}


def _column(values: list[Any]) -> Array:
    cells = [_cell(value) for value in values]
    if all(isinstance(cell, np.generic | int | float) for cell in cells):
        return np.array(cells)
    return np.fromiter(cells, object, len(cells))


def _cell(value: Any) -> Any:
    """Returns a number as a scalar, a sequence as an array, and whatever cannot be either as it is."""
    if isinstance(value, np.generic | int | float | str | bytes | None):
        return value
    try:
        return as_array(value, "", str)[()]
    except ValueError:
        return value


def _itself(item: Any) -> Any:
    return item


@dataclass
class Items(Loaded):
    """Records of any structure, one by one."""

    records: list[Any]

    def items(self) -> list[Any]:
        return self.records


@dataclass
class Columns(Loaded):
    """New arrays with a row for each record. If `lone`, a record is not a dict but its one field's value."""

    arrays: dict[str, Array]
    lone: bool = False
    status: Array | None = None

    columnar = True

    def items(self) -> list[Any]:
        records = unstack(self.arrays)
        return [record["data"] for record in records] if self.lone else records

    def stacked(self, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        return Stacked({field: array for field, array in self.flat().items() if field in fields}, self.status)

    def padded(self, padding: FieldPadding, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        arrays = self.flat()
        if any(arrays[field].dtype.hasobject for field in padding.specs):
            return Stacked(super().padded(padding, {field: spec[field] for field in arrays}, fields, name).arrays)
        for field in padding.specs:
            arrays.update(padding.column(field, Ragged.of_equal_rows(arrays[field]), name))
        return Stacked({field: array for field, array in arrays.items() if field in fields}, self.status)

    def values(self, fields: Collection[str]) -> dict[str, Array]:
        arrays = self.flat()
        return {field: arrays[field] for field in fields}

    def flat(self) -> dict[str, Array]:
        """Returns the arrays, with one for each member in place of any of a compound type."""
        arrays = {}
        for name, array in self.arrays.items():
            if array.dtype.names is None:
                arrays[name] = array
            else:
                members = members_of(array, "" if self.lone else f"{name}/")
                arrays.update({field: as_field(member.copy()) for field, member in members.items()})
        return arrays
