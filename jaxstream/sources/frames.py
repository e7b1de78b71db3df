"""Records from tables in memory: pandas' and pyarrow's. A record is a row, by position."""

from collections.abc import Collection
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.arrays import Arrays
from jaxstream.sources.fields import unstack
from jaxstream.sources.source import Options, Source
from jaxstream.sources.tables import common_fields, located, values_at


class Frame(Arrays):
    """Columns whose cells may be lists, dicts or arrays, which are then stacked a record at a time."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        super().__init__(arrays)
        cells = (cell for array in arrays.values() if array.dtype == object for cell in array[:1024])
        self._nested = any(isinstance(cell, list | tuple | dict | np.ndarray) for cell in cells)

    def columns(self, indices: Array, fields: Collection[str] | None) -> dict[str, Array] | None:  # type: ignore[override]
        return None if self._nested else super().columns(indices, fields)

    def stretches(self, length: int) -> Arrays | None:
        return None if self._nested else super().stretches(length)

    def items(self, indices: Array) -> list[Any]:
        return unstack(super().columns(indices, None))


def from_pandas(frame: Any, options: Options) -> Source:
    """Each column is a field, and so is each level of the index that has a name. Numbers are not copied."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    pairs = [*((name, frame.index.get_level_values(name)) for name in levels), *frame.items()]
    series = {"/".join(map(str, name)) if isinstance(name, tuple) else str(name): values for name, values in pairs}
    if len(series) < len(pairs):
        raise ValueError(f"the DataFrame has two columns of one name, among {list(frame.columns)}; rename one")
    names = options.chosen(list(series), "the DataFrame")
    return Frame({name: _from_series(name, series[name], options.fills.get(name)) for name in names})


def _from_series(name: str, values: Any, fill: Any) -> Array:
    values = values if fill is None else values.fillna(fill)
    # With a null among them, pandas would turn such integers into floats, and such booleans into objects.
    dtype = getattr(getattr(values.dtype, "categories", values), "dtype", values.dtype)
    if dtype.kind in "biu" and values.hasnans:
        raise ValueError(f"column {name!r} has nulls; say what stands for them, as in fill_nulls={{{name!r}: 0}}")
    return values.to_numpy()


def from_arrow(table: Any, options: Options) -> Source:
    arrays = {}
    for name, field in common_fields([("the table", table.schema)], options.columns, options.fills).items():
        path, _ = located(table.schema, name) or ([], None)
        arrays[name] = field.array(values_at(table, path), "the table")
    return Frame(arrays)
