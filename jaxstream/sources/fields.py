"""Records as users' code gives them, seen as named arrays."""

import contextlib
import copy
import dataclasses
import os
from array import ArrayType
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.listarray import ListArray
from jaxstream.sources.pytrees import attributes_of, elements_of, is_one_array
from jaxstream.storage.buffers import new_array

T = TypeVar("T")

PLAIN_ARRAYS = (np.ndarray, ListArray)
"""An array of one of these types holds nothing but its values, as a masked one does not."""

_SCALARS = frozenset((bool, int, float, str, bytes, type(None), *np.sctypeDict.values())) - {np.void}
_NUMBERS = frozenset((*PLAIN_ARRAYS, bool, int, float, np.int32, np.int64, np.float32))  # These need no checks.
_UNREACHABLE = ConnectionError, TimeoutError, PermissionError  # No other record would fare better.
_TRIES = 12


class Spec(NamedTuple):
    """The shape and type of one field's array.

    Attributes:
        shape: The length of each axis. For a field of a batch, the first axis is the batch's rows.
        dtype: Its NumPy type. Text and bytes have the type `object`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype


def leaves_of(
    record: Any, opens: Callable[[str, Any], bool] | None = None, prefix: str = "", nullable: Collection[str] = ()
) -> dict[str, Any]:
    """Returns a record's values by the names of their fields.

    Keys and attributes name the fields, nested ones as "a/b". A tuple's are "0", "1" and so on, and a lone value's is
    "data". As in JAX, a tuple's None is no field, unless it is among the `nullable` ones.

    `opens(prefix, value)` says whether a value inside the record that is not a dict holds several fields. By
    default a dataclass does, and a sequence or a value of a compound type does not.
    """
    children: Mapping[Any, Any] | None = None
    if type(record) is dict or isinstance(record, Mapping):  # The first test is far quicker.
        children = record
    elif isinstance(record, tuple | list):
        if (isinstance(record, tuple) and not prefix) or (opens and opens(prefix, record)):
            elements = elements_of(record).items()
            children = {name: part for name, part in elements if part is not None or f"{prefix}{name}" in nullable}
    elif isinstance(record, np.ndarray | np.void):
        if record.dtype.names and opens:
            return members_of(record, prefix)
    elif opens is None or opens(prefix, record):
        children = attributes_of(record)
    if children is None:
        return {prefix[:-1] or "data": record}
    leaves = {}
    for name, value in children.items():
        kind = type(value)
        if kind in _SCALARS or (kind in PLAIN_ARRAYS and value.dtype.names is None):
            leaves[f"{prefix}{name}"] = value
        else:
            leaves.update(leaves_of(value, opens, f"{prefix}{name}/", nullable))
    return leaves


def members_of(compound: Any, prefix: str) -> dict[str, Any]:
    """Returns the members of an array or a scalar of a compound type, as `leaves_of` names them. They are views."""
    members = {}
    for name in compound.dtype.names:
        if compound.dtype[name].base.names:
            members.update(members_of(compound[name], f"{prefix}{name}/"))
        else:
            members[f"{prefix}{name}"] = compound[name]
    return members


def leaves_like(record: Any, spec: Collection[str]) -> dict[str, Any]:
    """Returns a record's fields, if it has the structure of the first. Its own shapes do not say what is one array."""
    return leaves_of(record, lambda prefix, value: _opens_as_in(spec, prefix, value), nullable=spec)


def checked_leaves(record: Any, spec: Mapping[str, Spec], name: Callable[[], str]) -> dict[str, Any]:
    """Returns a record's fields, which must be those in `spec`, the first record's. `name()` says which this is."""
    leaves = leaves_like(record, spec)
    if leaves.keys() != spec.keys():
        raise ValueError(f"{name()} has the fields {list(leaves)}, but the first record has {list(spec)}")
    return leaves


def _opens_as_in(spec: Collection[str], prefix: str, value: Any) -> bool:
    if not prefix and not isinstance(value, list):
        return True  # A dataclass may have a field that is called "data".
    return (prefix[:-1] or "data") not in spec and any(name.startswith(prefix) for name in spec)


def has_masked_values(value: Any) -> bool:
    """Returns whether a value is a masked array with some entry masked, or a list of arrays with such among them."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], np.ndarray) and any(map(has_masked_values, value))
    if type(value) in PLAIN_ARRAYS or not isinstance(value, np.ndarray):  # This spares the import of `np.ma`.
        return False
    # NumPy keeps a flag for each member of a compound type, so the flags are seen as bytes.
    return isinstance(value, np.ma.MaskedArray) and b"\1" in np.ma.getmask(value).tobytes()


def as_array(value: Any, field: str, record: Callable[[], str]) -> Array:
    """Returns a field's value as an array. `record()` says whose it is, for an error."""
    if type(value) not in _NUMBERS:
        if isinstance(value, str | bytes | os.PathLike):
            return np.array(value, object)  # NumPy's own string types drop trailing NULs.
        if has_masked_values(value):
            raise ValueError(
                f"field {field!r} of {record()} has masked values, and what they hide would be read; "
                "fill them with map, as in array.filled(value)"
            )
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"field {field!r} of {record()} is not an array: {error}") from error
    return np.array(value, object) if array.dtype.kind in "STU" else array


def as_field(array: Array) -> Array:
    """Returns a source's array as a batch holds it: with text as objects, and numbers in this machine's byte order."""
    dtype = array.dtype
    if dtype.kind in "STU":
        return array.astype(object)
    return array if dtype.isnative else array.astype(dtype.newbyteorder("="))


def holds_fields(_: str, value: Any) -> bool:
    """Returns whether a value holds several fields. It is `opens` for `leaves_of`, before any first record is known."""
    return not (isinstance(value, tuple | list) and is_one_array(value))


def spec_of(record: Any) -> dict[str, Spec]:
    """Returns the shape and dtype of each of a first record's fields."""
    if record is None:
        raise TypeError("a record is None; a function given to map must return the new record")
    leaves = leaves_of(record, holds_fields)
    arrays = {name: as_array(value, name, lambda: "the first record") for name, value in leaves.items()}
    return {name: Spec(array.shape, array.dtype) for name, array in arrays.items()}


def from_first(count: int, read: Callable[[int], T]) -> T:
    """Returns `read(0)`, or if that raises, the first of `read(1)`, `read(2)`, `read(4)`, ... that does not.

    Shapes are learnt in this way, so that a bad first record can be masked like any other.
    """
    try:
        return read(0)
    except _UNREACHABLE:
        raise
    except Exception:
        for index in (1 << power for power in range(_TRIES) if 1 << power < count):
            with contextlib.suppress(Exception):
                return read(index)
        raise


class Stack:
    """New arrays of those `fields`, filled a row at a time. `name(row)` names a record that does not match `spec`."""

    def __init__(self, rows: int, spec: dict[str, Spec], fields: Collection[str], name: Callable[[int], str]) -> None:
        self._spec = spec
        self._name = name
        self.columns = {key: new_array((rows, *s.shape), s.dtype) for key, s in spec.items() if key in fields}

    def put(self, row: int, record: Any) -> dict[str, Any]:
        """Copies a record into a row, and returns the record's own fields."""
        spec = self._spec
        name = partial(self._name, row)
        leaves = checked_leaves(record, spec, name)
        for key, column in self.columns.items():
            array = as_array(leaves[key], key, name)
            if (array.shape, array.dtype) != spec[key]:
                raise ValueError(
                    f"field {key!r} of {name()} is {array.dtype}{list(array.shape)}, but the first record's is "
                    f"{spec[key].dtype}{list(spec[key].shape)}; pad it with batch(pad=), or convert it with map"
                )
            column[row, ...] = array
        return leaves


def stack(
    records: list[Any], spec: dict[str, Spec], fields: Collection[str], name: Callable[[int], str]
) -> dict[str, Array]:
    """Returns those fields of the records, each in a new array."""
    stacked = Stack(len(records), spec, fields, name)
    for row, record in enumerate(records):
        stacked.put(row, record)
    return stacked.columns


def unstack(columns: Mapping[str, Array]) -> list[Any]:
    """Returns a dict for each row of these arrays."""
    cells = (map(detached, column) if column.dtype == object else column for column in columns.values())
    return [dict(zip(columns, values, strict=True)) for values in zip(*cells, strict=True)]


def detached(value: Any) -> Any:
    """Returns a copy of containers and arrays, which a user's function may edit, and their maker may use again."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is dict:
        copied = {}
        for name, part in value.items():  # On Python 3.11, a comprehension would halve the depth that can be copied.
            copied[name] = detached(part)
        return copied
    if kind is list or kind is tuple:
        return kind(value if _SCALARS.issuperset(map(type, value)) else map(detached, value))
    if kind is np.ndarray or kind is np.memmap:
        return np.array(value)
    if kind is ListArray:
        return value.copy()
    if isinstance(value, np.ndarray | np.void | bytearray | ArrayType):
        return copy.copy(value)
    if isinstance(value, tuple) and hasattr(kind, "_asdict"):
        return tuple.__new__(kind, map(detached, value))
    if isinstance(value, OrderedDict | defaultdict | UserDict):
        twin = copy.copy(value)
        for name, part in value.items():
            twin[name] = detached(part)
        return twin
    if dataclasses.is_dataclass(kind):
        twin = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(kind) if hasattr(value, field.name)):
            object.__setattr__(twin, name, detached(getattr(value, name)))  # It may be frozen.
        return twin
    return value.clone() if (kind.__module__, kind.__name__) == ("torch", "Tensor") else value
