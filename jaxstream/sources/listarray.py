"""The array that stands for a table's list of numbers in a record."""

from typing import Any

import numpy as np


class ListArray(np.ndarray):
    """A NumPy array that refuses `ids + [eos]`.

    Whoever writes that takes the array for a list, and NumPy would add `eos` to every id. A longer list fails by its
    shape. A slice refuses too, and the result of any arithmetic is a plain array.
    """

    __slots__ = ()

    def __add__(self, other: Any) -> Any:
        return np.asarray(self) + _addend(other)

    def __radd__(self, other: Any) -> Any:
        return _addend(other) + np.asarray(self)

    def __iadd__(self, other: Any) -> Any:
        return super().__iadd__(_addend(other))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else array

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _addend(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1:
        raise TypeError(
            f"a table's list of numbers is a NumPy array, so + would add {value!r:.40} to each of them; to join the "
            "two, use np.append or np.concatenate, and to add a number, leave out its brackets"
        )
    return value
