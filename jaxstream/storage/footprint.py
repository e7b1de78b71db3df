"""How much memory a block really takes, which for Python's objects is many times their size in a file."""

import sys
from typing import Any

import numpy as np

_SAMPLED = 64  # Entries of a long list that are measured. Lists inside those get an eighth as many.
_DEEPEST = 32  # What is nested more deeply is not measured, since Python's stack has a limit.


def footprint(value: Any, sampled: int = _SAMPLED, depth: int = 0) -> int:
    """Returns the bytes that a value keeps in memory, with all that it holds.

    It knows arrays, dicts, tuples, lists and anything that has `nbytes`. A view counts as the array that it keeps
    alive. Long lists and arrays of objects are estimated from evenly spaced entries, so the cost is bounded.

    Examples:
        >>> 8000 < footprint({"x": np.zeros(1000)[:1]}) < 9000
        True
    """
    if depth > _DEEPEST:
        return sys.getsizeof(value)
    if isinstance(value, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        cells = _entries(value.reshape(-1), sampled, depth) if value.dtype == object else 0
        return np.ndarray.__basicsize__ + value.nbytes + cells
    if isinstance(value, dict):
        return sys.getsizeof(value) + sum(footprint(part, sampled, depth + 1) for part in value.values())
    if isinstance(value, tuple):
        return sys.getsizeof(value) + sum(footprint(part, sampled, depth + 1) for part in value)
    if isinstance(value, list):
        return sys.getsizeof(value) + _entries(value, sampled, depth)
    return getattr(value, "nbytes", 0) or sys.getsizeof(value)


def _entries(values: Any, sampled: int, depth: int) -> int:
    some = values[:: max(len(values) // sampled, 1)]
    measured = sum(footprint(entry, max(sampled // 8, 1), depth + 1) for entry in some)
    return measured * len(values) // max(len(some), 1)
