"""From records as users' code gives them to arrays of one shape and dtype."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.rows.plan import Fields, Spec, aligned, wanted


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


def _array(value: Any, field: str, record: Callable[[], str]) -> Array:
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
    arrays = {name: _array(value, name, lambda: "the first record") for name, value in leaves_of(record).items()}
    return {name: Spec(array.shape, array.dtype) for name, array in arrays.items()}


def stack(records: list[Any], spec: dict[str, Spec], fields: Fields, name: Callable[[int], str]) -> dict[str, Array]:
    """`name(i)` says which record records[i] is, should it not match `spec`."""
    out = {key: aligned((len(records), *s.shape), s.dtype) for key, s in spec.items() if wanted(key, fields)}
    for row, record in enumerate(records):
        leaves = leaves_of(record)
        if leaves.keys() != spec.keys():
            raise ValueError(f"{name(row)} has the fields {list(leaves)}, but the first record has {list(spec)}")
        for key, column in out.items():
            array = _array(leaves[key], key, partial(name, row))
            if (array.shape, array.dtype) != spec[key]:
                raise ValueError(
                    f"field {key!r} of {name(row)} is {array.dtype}{list(array.shape)}, but the first record's is "
                    f"{spec[key].dtype}{list(spec[key].shape)}; pad or convert it with map, before mix or batch"
                )
            column[row, ...] = array
    return out
