"""Records as users' code gives them, seen as named arrays."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.storage.buffers import new_array

_CONTAINERS = frozenset((dict, list, tuple, np.ndarray, np.memmap))


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def leaves_of(record: Any, prefix: str = "") -> dict[str, Any]:
    """A dict's keys name the fields, nested ones as "a/b". A tuple's are "0", "1", ...; a lone value's, "data"."""
    if isinstance(record, tuple) and not prefix:
        record = dict(zip(getattr(record, "_fields", map(str, range(len(record)))), record, strict=True))
    if not isinstance(record, Mapping):
        return {prefix[:-1] or "data": record}
    leaves = {}
    for name, value in record.items():
        if isinstance(value, Mapping):
            leaves.update(leaves_of(value, f"{prefix}{name}/"))
        else:
            leaves[f"{prefix}{name}"] = value
    return leaves


def as_array(value: Any, field: str, record: Callable[[], str]) -> Array:
    if isinstance(value, str | bytes | os.PathLike):
        return np.array(value, object)  # As an object: NumPy's own string types drop trailing NULs.
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"field {field!r} of {record()} is not an array: {error}") from error
    return np.array(value, object) if array.dtype.kind in "STU" else array


def spec_of(record: Any) -> dict[str, Spec]:
    if record is None:
        raise TypeError("a record is None; a function given to map must return the new record")
    arrays = {name: as_array(value, name, lambda: "the first record") for name, value in leaves_of(record).items()}
    return {name: Spec(array.shape, array.dtype) for name, array in arrays.items()}


def stack(
    records: list[Any], spec: dict[str, Spec], fields: Collection[str], name: Callable[[int], str]
) -> dict[str, Array]:
    """`name(i)` says which record records[i] is, should it not match `spec`."""
    out = {key: new_array((len(records), *s.shape), s.dtype) for key, s in spec.items() if key in fields}
    for row, record in enumerate(records):
        leaves = leaves_of(record)
        if leaves.keys() != spec.keys():
            raise ValueError(f"{name(row)} has the fields {list(leaves)}, but the first record has {list(spec)}")
        for key, column in out.items():
            array = as_array(leaves[key], key, partial(name, row))
            if (array.shape, array.dtype) != spec[key]:
                raise ValueError(
                    f"field {key!r} of {name(row)} is {array.dtype}{list(array.shape)}, but the first record's is "
                    f"{spec[key].dtype}{list(spec[key].shape)}; pad or convert it with map, before batch"
                )
            column[row, ...] = array
    return out


def unstack(columns: Mapping[str, Array]) -> list[Any]:
    cells = (map(detached, column) if column.dtype == object else column for column in columns.values())
    return [dict(zip(columns, values, strict=True)) for values in zip(*cells, strict=True)]


def detached(value: Any) -> Any:
    """A copy of plain containers and arrays. A user's function may edit them, and a source may use them again."""
    kind = type(value)
    if kind is dict:
        return {name: detached(part) for name, part in value.items()}
    if kind is list or kind is tuple:
        return kind(value if _CONTAINERS.isdisjoint(map(type, value)) else map(detached, value))
    return np.array(value) if kind in _CONTAINERS else value
