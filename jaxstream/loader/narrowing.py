"""64-bit fields, which JAX narrows to 32 bits unless its x64 mode is on."""

import math

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array

# Any two floats may round alike, and among many measurements some always do. What is refused is a large offset with
# small differences, as times and map coordinates have, where narrowing merges a good share of a few dozen values.
_LARGE = 2.0**20  # From here on, float32 cannot hold sixteenths.
_VALUES = 64
_SHARE = 0.1
_FEWEST = 3  # Fewer merged pairs than this may be chance.
_NOISE = 1e-14  # Values that differ by this small a part are one value, computed in two ways.


def narrowed(name: str, rows: Array, dtype: np.dtype) -> Array:
    """Returns the rows in the narrower type, if every value fits it."""
    with np.errstate(over="ignore"):
        narrow = rows.astype(dtype)
    wrong = narrow != rows if rows.dtype.kind in "iu" else np.isinf(narrow) & ~np.isinf(rows)
    if wrong.any():
        raise OverflowError(
            f"field {name!r} holds {rows[wrong][0]}, which does not fit {dtype}; "
            "turn on jax_enable_x64, or leave the field out with select()"
        )
    return narrow


def check_distinct(name: str, rows: Array) -> None:
    """Refuses float64 values that float32 cannot tell apart, from row to row or along a row."""
    if rows.dtype.kind != "f" or not (np.abs(rows) >= _LARGE).any():
        return
    for axis in range(min(rows.ndim, 2)):
        lines = np.moveaxis(rows, axis, 0)[:_VALUES]
        features = lines.shape[-1] if axis < rows.ndim - 1 else 1  # Each may be a quantity of another kind.
        pair = _merged_pair(lines.reshape(len(lines), math.prod(lines.shape[1:]) // features, features))
        if pair is not None:
            rules.refuse(
                "narrowing",
                f"field {name!r} holds {pair[0]!r} and {pair[1]!r}, which become equal as float32, and so do many of "
                "its values; subtract an offset from them, make them integers, or turn on jax_enable_x64",
            )


def _merged_pair(lines: Array) -> list[float] | None:
    """Returns two values that become equal, if too many of one feature do. `lines` is [value, line, feature]."""
    ordered = np.sort(lines, axis=0)
    low = ordered[:-1]
    high = ordered[1:]
    with np.errstate(over="ignore", invalid="ignore"):
        distinct = (np.abs(low) >= _LARGE) & (high - low > _NOISE * np.abs(low))
        merged = distinct & (low.astype(np.float32) == high.astype(np.float32))
    fewest = min(_FEWEST, low.size)  # A host may hold only two values.
    merged &= merged.sum(axis=(0, 1)) >= np.maximum(fewest, _SHARE * distinct.sum(axis=(0, 1)))
    return [float(low[merged][0]), float(high[merged][0])] if merged.any() else None
