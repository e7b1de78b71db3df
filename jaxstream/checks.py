"""Checks on users' arguments, worded alike everywhere."""

import importlib
import operator
from collections.abc import Collection
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

LIMIT = 2**62
"""The largest size, position or step. Sums of two such numbers still fit int64."""

MAX_ID = 2**31 - 1
"""The largest token id: batches carry ids as int32."""


def integer(name: str, value: Any, low: int = 0, high: int = LIMIT) -> int:
    """Returns `value` as a Python int, so that arithmetic on a NumPy or JAX int32 cannot wrap."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < low:
        raise ValueError(f"{name} is {number}; it must be at least {low}")
    if number > high:
        raise ValueError(f"{name} is {number}; it must be at most {high}")
    return number


def random_seed(value: Any) -> int:
    return integer("seed", value, 0, 2**64 - 1)


def token_id(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value, 0, MAX_ID)


def pad_id(value: Any) -> int:
    """Accepts any int32, so that padding can be marked with an id that no token has."""
    return integer("pad_id", value, -MAX_ID - 1, MAX_ID)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: str, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(repr, options))}")
    return value


def indices(name: str, values: Any, size: int, error: type[Exception] = IndexError) -> Array:
    """Returns `values` as a new int64 array, if each is within [0, size)."""
    if isinstance(values, range):
        indices(name, [*values[:1], *values[-1:]], size, error)  # A huge range is refused before it is listed.
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    array = np.asarray(values)
    if array.size == 0:
        return array.astype(np.int64)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be integers below 2**62, not values of type {array.dtype}")
    low = int(array.min())
    high = int(array.max())
    if low < 0 or high >= size:
        raise error(f"{name} must be at least 0 and below {size}, but one is {low if low < 0 else high}")
    return array.astype(np.int64)


def position(name: str, value: Any, size: int | None) -> int:
    """Returns an index into `size` things, or into endless ones if that is None. Nothing wraps round, not even -1."""
    number = integer(name, value, -LIMIT, 2**64)
    if not 0 <= number < (LIMIT if size is None else size):
        count = "it must be from 0 to 2**62 - 1" if size is None else f"there are {size}"
        raise IndexError(f"{name} {number} is out of range: {count}")
    return number


def missing_extra(what: str, name: str) -> ImportError:
    return ImportError(f'{what} is not installed; in the jaxstream checkout, run: pip install ".[{name}]"')


def extra(module: str, name: str) -> ModuleType:
    """Imports an optional dependency, or says how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(module, name) from error
