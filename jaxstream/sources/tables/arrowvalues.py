"""Arrow's arrays as Python values, or as NumPy values that keep their declared type."""

import importlib.util
import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of
from jaxstream.sources.listarray import ListArray
from jaxstream.sources.tables.arrowtypes import arrow, cell_of, is_json, is_list, plain
from jaxstream.sources.tables.paths import Missing, value_at


def unwrapped(values: Any) -> Any:
    """Returns the array without its dictionary, its runs, or an extension type that `plain` leaves out."""
    types = arrow().types
    if types.is_dictionary(values.type):
        return values.dictionary_decode()
    if types.is_run_end_encoded(values.type):
        return importlib.import_module("pyarrow.compute").run_end_decode(values)
    return values.storage if hasattr(values, "storage") and plain(values.type) != values.type else values


def edges_of(lists: Any) -> Array:
    """Returns where each list starts among the flattened values, and then where the last one ends."""
    return offsets_of(flat_numbers(lists.value_lengths()))


def values_at(batch: Any, keys: Sequence[str]) -> Any:
    """Returns the chunked array that the keys from `type_at` lead to. A member of a null is null.

    The chunks are not joined, since one array of strings cannot hold more than 2 GiB.
    """
    pa = arrow()
    column = batch.column(batch.schema.get_all_field_indices(keys[0])[0])
    chunks = getattr(column, "chunks", [column]) or [pa.nulls(0, column.type)]
    for key in keys[1:]:
        chunks = [_members(unwrapped(chunk), key) for chunk in chunks]
    return pa.chunked_array(chunks)


def _members(values: Any, key: str) -> Any:
    pa = arrow()
    if is_json(values.type):
        found = (value_at(value, key) for value in json_values(values))
        texts = [None if isinstance(value, Missing) else json.dumps(value) for value in found]
        return pa.ExtensionArray.from_storage(values.type, pa.array(texts, values.type.storage_type))
    if is_list(values.type):
        edges = edges_of(values)
        places = edges[:-1] + int(key)
        return values.flatten().take(_nullable(places, places < edges[1:]))
    return values.flatten()[values.type.get_all_field_indices(key)[0]]


def numbers_of(values: Any, kind: Any) -> tuple[Array, Array | None]:
    """Returns an array with a row for each value of a type that has a `cell_of`, and which entries are null, if any."""
    cell = cell_of(kind)
    assert cell is not None
    count = len(values)
    nulls = np.zeros(count, bool)
    while True:
        values = unwrapped(getattr(values, "storage", values))
        if values.null_count:
            nulls |= flat_numbers(values.is_null())
        if not is_list(values.type):
            break
        size = values.type.list_size
        values = values.values.slice(values.offset * size, len(values) * size)
        nulls = nulls.repeat(size)
    if values.type == arrow().null():
        nulls = np.ones((count, *cell.shape), bool)
        flat = np.zeros(nulls.shape, cell.dtype)
    else:
        flat = flat_numbers(values).astype(cell.dtype, copy=False)
    order = getattr(kind, "permutation", None) or range(len(cell.shape))
    axes = 0, *(axis + 1 for axis in order)
    array = flat.reshape(count, *cell.shape).transpose(axes)
    return array, nulls.reshape(count, *cell.shape).transpose(axes) if nulls.any() else None


def flat_numbers(values: Any) -> Array:
    """Returns an array of numbers, flags or times as NumPy's, with 0 for a null, and with no copy where it can.

    Arrow's own `to_numpy` imports pandas, and makes floats or objects of an array that has a null.
    """
    cell = cell_of(values.type)
    assert cell is not None
    if not len(values):
        return np.empty(0, cell.dtype)
    validity, data = values.buffers()
    if cell.dtype.kind == "b":
        array = _bits(data, values)
    else:
        width = values.type.byte_width
        stored = cell.dtype if width == cell.dtype.itemsize else np.dtype(f"i{width}")
        array = np.frombuffer(data, stored, len(values), values.offset * width).astype(cell.dtype, copy=False)
    return np.where(_bits(validity, values), array, np.zeros((), cell.dtype)) if values.null_count else array


def _bits(buffer: Any, values: Any) -> Array:
    """Returns the flag that a buffer of packed bits has for each of the values."""
    first, skipped = divmod(values.offset, 8)
    bits = np.unpackbits(np.frombuffer(buffer, np.uint8)[first:], count=skipped + len(values), bitorder="little")
    return bits[skipped:].view(bool)


def _nullable(numbers: Array, valid: Array) -> Any:
    """Returns an Arrow array of int64 that is null where not `valid`. Arrow's own `array` imports pandas."""
    pa = arrow()
    buffers = [pa.py_buffer(np.packbits(valid, bitorder="little")), pa.py_buffer(np.ascontiguousarray(numbers, "i8"))]
    return pa.Array.from_buffers(pa.int64(), len(numbers), buffers)


def typed_values(values: Any, kind: Any) -> list[Any]:
    """Returns the values with each number or time in NumPy's type for `kind`, and each list of them as an array.

    A null time is NaT. Any other null is None, and a list that holds one stays a Python list.
    """
    types = arrow().types
    values = unwrapped(values)
    kind = plain(kind)
    if values.null_count == len(values) and cell_of(kind) is None:
        return [None] * len(values)
    if is_json(kind):
        return json_values(values)
    if cell_of(kind) is not None:
        array, nulls = _with_nat(*numbers_of(values, kind))
        rows = [row.copy() for row in array] if array.ndim > 1 else list(array)
        return _with_nulls(rows, values, np.arange(len(values) + 1), nulls)
    if is_list(kind) and cell_of(kind.value_type) is not None:
        array, nulls = _with_nat(*numbers_of(values.flatten(), plain(kind.value_type)))
        views = _lists(values, array.view(ListArray))
        rows = [None if row is None else row.copy() for row in views]  # A view would hold them all.
        return _with_nulls(rows, values, edges_of(values), nulls)
    if is_list(kind):
        return [_stacked(row) for row in _lists(values, typed_values(values.flatten(), kind.value_type))]
    if types.is_map(kind):
        entries = values.cast(arrow().list_(values.type.field(0).type))
        keys, items = entries.flatten().flatten()
        pairs = zip(typed_values(keys, kind.key_type), typed_values(items, kind.item_type), strict=True)
        return _lists(entries, list(pairs))
    if types.is_struct(kind):
        members = zip(values.type, values.flatten(), strict=True)
        return _dicts(values, [typed_values(member, kind.field(field.name).type) for field, member in members])
    return python_values(values)


def _with_nat(array: Array, nulls: Array | None) -> tuple[Array, Array | None]:
    if nulls is None or array.dtype.kind not in "mM":
        return array, nulls
    return np.where(nulls, np.array("NaT", array.dtype), array), None


def _with_nulls(rows: list[Any], values: Any, edges: Array, nulls: Array | None) -> list[Any]:
    """Puts Python's values in the place of each row that holds a null. Row i has the entries from edges[i] on."""
    if nulls is not None:
        entries = np.flatnonzero(nulls.reshape(len(nulls), -1).any(1))
        for row in np.unique(edges.searchsorted(entries, "right") - 1).tolist():
            rows[row] = python_values(values.slice(row, 1))[0]
    return rows


def _stacked(row: list[Any] | None) -> Any:
    """Returns a list of arrays that have one shape as one array, and any other value as it is."""
    if row and all(isinstance(part, np.ndarray) and part.shape == row[0].shape for part in row):
        return np.stack(row).view(ListArray)
    return row


def json_values(values: Any) -> list[Any]:
    """Returns the values as JSON Lines would give them: JSON is parsed, and a struct has no key that is null.

    A struct has every key that any row has, so a null there is a key that this row never had.
    """
    values = unwrapped(values)
    if is_json(values.type):
        try:
            return [None if text is None else json.loads(text) for text in values.storage.to_pylist()]
        except (ValueError, RecursionError) as error:
            raise ValueError(f"a value of the type JSON is not JSON ({error})") from None
    if arrow().types.is_struct(values.type):
        rows = _dicts(values, [json_values(member) for member in values.flatten()])
        return [row and {key: value for key, value in row.items() if value is not None} for row in rows]
    if is_list(values.type):
        return _lists(values, json_values(values.flatten()))
    return python_values(values)


def python_values(values: Any) -> list[Any]:
    """Returns what `to_pylist` does, except that a time whose Python type would lose nanoseconds comes as NumPy's."""
    pa = arrow()
    values = unwrapped(values)
    kind = values.type
    if "[ns" not in str(kind):
        return values.to_pylist()
    if pa.types.is_struct(kind):
        return _dicts(values, [python_values(member) for member in values.flatten()])
    if is_list(kind):
        return _lists(values, python_values(values.flatten()))
    if pa.types.is_temporal(kind) and (pa.types.is_time(kind) or not _has_pandas()):
        exact = np.datetime64 if pa.types.is_timestamp(kind) else np.timedelta64
        counts = flat_numbers(values.view(pa.int64())).tolist()
        return [exact(n, "ns") if n % 1000 else value.as_py() for n, value in zip(counts, values, strict=True)]
    return values.to_pylist()


def _has_pandas() -> bool:
    try:
        return importlib.util.find_spec("pandas") is not None
    except ImportError:
        return False


def _lists(values: Any, flat: Any) -> list[Any]:
    """Cuts what was made of a list array's flattened values into its rows."""
    return _where_valid(values, [flat[start:stop] for start, stop in pairwise(edges_of(values).tolist())])


def _dicts(values: Any, members: list[list[Any]]) -> list[Any]:
    """Joins what was made of a struct array's members into its rows."""
    names = [field.name for field in values.type]
    rows = zip(*members, strict=True) if members else [()] * len(values)
    return _where_valid(values, [dict(zip(names, row, strict=True)) for row in rows])


def _where_valid(values: Any, rows: list[Any]) -> list[Any]:
    if not values.null_count:
        return rows
    return [row if valid else None for row, valid in zip(rows, values.is_valid().to_pylist(), strict=True)]
