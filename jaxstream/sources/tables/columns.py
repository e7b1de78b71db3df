"""The columns of decoded rows. Lists and short strings stay as values and offsets, with no Python object a row."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec, stack, unstack
from jaxstream.sources.loaded import Loaded, Namer, Stacked
from jaxstream.sources.ragged import FieldPadding, Ragged
from jaxstream.sources.tables.arrowtypes import arrow

_FEW = 48  # Fewer strings than this are quicker to cut out in Python than by a call of Arrow.


class Strings:
    """A copy of an Arrow array of valid strings with no nulls. Indexing it gives an array of Python's strings."""

    def __init__(self, values: Any) -> None:
        pa = arrow()
        _, offsets, data = values.buffers()
        dtype = np.dtype(np.int32 if values.type == pa.string() else np.int64)
        stored = np.frombuffer(offsets, dtype, len(values) + 1, values.offset * dtype.itemsize)
        self._offsets = stored - stored[0]
        self._data = b"" if data is None else data[stored[0] : stored[-1]].to_pybytes()
        buffers = [None, pa.py_buffer(self._offsets), pa.py_buffer(self._data)]
        self._values = pa.Array.from_buffers(values.type, len(values), buffers)
        self._values.validate(full=True)
        self.nbytes = self._offsets.nbytes + len(self._data)

    def __getitem__(self, rows: Array) -> Array:
        if len(rows) < _FEW:
            at = self._offsets.item
            strings = [self._data[at(row) : at(row + 1)].decode() for row in rows.tolist()]
        else:
            pa = arrow()
            numbers = pa.py_buffer(np.ascontiguousarray(rows, np.int64))
            places = pa.Array.from_buffers(pa.int64(), len(rows), [None, numbers])  # Arrow's `array` imports pandas.
            strings = self._values.take(places).to_pylist()
        return np.fromiter(strings, object, len(rows))


Column = Array | Ragged | Strings


def in_their_places(parts: Sequence[Array | Ragged], places: Sequence[Array]) -> Array | Ragged:
    """Returns one column of lists, in which the rows of each part are at that part's places.

    A part that holds nulls is an array of objects, and then so is the whole.
    """
    order = np.concatenate([np.empty(0, np.int64), *places])
    inverse = np.empty_like(order)
    inverse[order] = np.arange(len(order))
    ragged = [part for part in parts if isinstance(part, Ragged)]
    if ragged and len(ragged) == len(parts):
        return Ragged.joined(ragged)[inverse]
    return np.concatenate([np.empty(0, object), *map(as_objects, parts)])[inverse]


def as_objects(column: Array | Ragged) -> Array:
    """Returns a column of lists as an array of objects, and any other as it is."""
    return column.objects() if isinstance(column, Ragged) else column


@dataclass
class TableRows(Loaded):
    """Some rows of a table, as a new array for each field. The fields in `lists` hold a list of numbers in each row."""

    columns: dict[str, Array | Ragged]
    lists: Collection[str]

    columnar = True

    def items(self) -> list[Any]:
        return unstack({field: as_objects(column) for field, column in self.columns.items()})

    def stacked(self, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        return Stacked({field: self._even(field, spec[field], name) for field in self.columns if field in fields})

    def _even(self, field: str, spec: Spec, name: Namer) -> Array:
        """Returns a field as one array. Lists must all be like the first record's."""
        column = self.columns[field]
        if isinstance(column, Ragged) and spec.shape and (column.lengths == spec.shape[0]).all():
            return column.padded(spec.shape[0])
        if field not in self.lists:
            return as_objects(column)
        return stack([{field: value} for value in as_objects(column)], {field: spec}, [field], name)[field]

    def padded(self, padding: FieldPadding, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        arrays = {}
        for field, column in self.columns.items():
            if field not in padding.specs:
                arrays[field] = self._even(field, spec[field], name)
            elif isinstance(column, Ragged):
                arrays.update(padding.column(field, column, name))
            else:
                return super().padded(padding, {field: spec[field] for field in self.columns}, fields, name)
        return Stacked({field: array for field, array in arrays.items() if field in fields})

    def values(self, fields: Collection[str]) -> dict[str, Array]:
        return {field: as_objects(self.columns[field]) for field in fields}
