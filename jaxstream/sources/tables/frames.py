"""Records from tables in memory: pandas' and pyarrow's. A record is a row, by position."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.arrays import Arrays
from jaxstream.sources.loaded import Items, Loaded
from jaxstream.sources.ragged import Ragged
from jaxstream.sources.source import Options, Source
from jaxstream.sources.tables.arrowtypes import arrow, type_at
from jaxstream.sources.tables.arrowvalues import python_values, values_at
from jaxstream.sources.tables.columns import TableRows
from jaxstream.sources.tables.declared import declared_fields

_NESTED = list, tuple, dict, np.ndarray


class TableInMemory(Arrays):
    """A table's columns.

    Saved states know some of them by their values as the table's own library gives them. `hashed` makes those.
    """

    def __init__(self, arrays: dict[str, Array], hashed: Mapping[str, Callable[[], Array]]) -> None:
        super().__init__(arrays)
        self._as_hashed = hashed

    @cached_property
    def fingerprint(self) -> str:
        return Arrays(self._arrays() | {name: make() for name, make in self._as_hashed.items()}).fingerprint


class NestedTable(Source):
    """A table whose cells may be lists, dicts or arrays, so that its records are stacked one at a time."""

    def __init__(self, table: TableInMemory) -> None:
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        return Items(self._table.records(indices).items())

    @property
    def fingerprint(self) -> str:
        return self._table.fingerprint


class TableWithLists(Source):
    """A table some of whose columns hold lists of numbers, as values and offsets. `others` has only their lengths."""

    def __init__(self, names: list[str], lists: dict[str, Ragged], others: TableInMemory) -> None:
        self._names = names
        self._lists = lists
        self._others = others

    def __len__(self) -> int:
        return len(self._others)

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        names = [name for name in self._names if fields is None or name in fields]
        others = self._others.columns(indices, set(names).difference(self._lists))
        columns = {name: others[name] if name in others else self._lists[name][indices] for name in names}
        return TableRows(columns, self._lists)

    @property
    def fingerprint(self) -> str:
        return self._others.fingerprint


def _source(arrays: dict[str, Array], hashed: Mapping[str, Callable[[], Array]]) -> Source:
    table = TableInMemory(arrays, hashed)
    cells = (cell for array in arrays.values() if array.dtype.hasobject for cell in array[:1024])
    return NestedTable(table) if any(isinstance(cell, _NESTED) for cell in cells) else table


def from_pandas(frame: Any, options: Options) -> Source:
    """Returns records in which each column is a field, as is each named level of the index. Numbers are not copied."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    pairs = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
    series = {"/".join(map(str, name)) if isinstance(name, tuple) else str(name): values for name, values in pairs}
    if len(series) < len(pairs):
        raise ValueError(f"the DataFrame has two columns of one name, among {list(frame.columns)}; rename one")
    arrays = {}
    hashed = {}
    for name in options.chosen(list(series), "the DataFrame"):
        values = _filled(name, series[name], options.fills.get(name))
        typed = _typed(name, values)
        arrays[name] = values.to_numpy() if typed is None else typed
        if typed is not None:
            hashed[name] = values.to_numpy
    return _source(arrays, hashed)


def _filled(name: str, values: Any, fill: Any) -> Any:
    values = values if fill is None else values.fillna(fill)
    # With a null among them, pandas would turn such integers into floats, and such booleans into objects.
    dtype = getattr(getattr(values.dtype, "categories", values), "dtype", values.dtype)
    if dtype.kind in "biu" and values.hasnans:
        raise ValueError(f"column {name!r} has nulls; say what stands for them, as in fill_nulls={{{name!r}: 0}}")
    return values


def _typed(name: str, values: Any) -> Array | None:
    """Returns a column in its declared type, if pandas would make objects of it."""
    kind = getattr(values.dtype, "pyarrow_dtype", None)
    if kind is not None and values.dtype.kind not in "biufU":
        table = arrow().table({name: values.array})
        return declared_fields([("the DataFrame", table.schema)], None, {})[name].array(table[name], "the DataFrame")
    if getattr(values.dtype, "tz", None) is not None:
        return values.array.tz_convert(None).to_numpy()
    return None


def from_arrow(table: Any, options: Options) -> Source:
    arrays = {}
    hashed = {}
    lists = {}
    fields = declared_fields([("the table", table.schema)], options.columns, options.fills)
    columns = {name: values_at(table, type_at(table.schema, name)[0]) for name in fields}
    found = {name: field.lists(columns[name]) for name, field in fields.items() if field.holds_lists}
    if all(found.get(name) is not None for name, field in fields.items() if field.nested):
        lists = {name: rows for name, rows in found.items() if rows is not None}
    for name, field in fields.items():
        values = columns[name]
        arrays[name] = lists[name].lengths if name in lists else field.array(values, "the table")
        if field.nested or field.spec.dtype.kind in "mM":
            hashed[name] = partial(_as_objects, values, field.fill)
    return TableWithLists(list(fields), lists, TableInMemory(arrays, hashed)) if lists else _source(arrays, hashed)


def _as_objects(values: Any, fill: Any) -> Array:
    listed = (fill if value is None else value for chunk in values.chunks for value in python_values(chunk))
    return np.fromiter(listed, object, len(values))
