"""The lengths of rows' ragged fields: a user gives them, or names a column that has them, such as a sample count."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.pipeline.map import Mapped
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.passes import FieldPass, FieldValues, fields_of_rows
from jaxstream.sources.fields import Spec, from_first, spec_of

_TRIED = 4  # Rows that are decoded to see whether the functions change a column.


def stated_lengths(rows: Node, field: str, given: Any) -> Array:
    """Returns a field's length in each row. `given` is those lengths, or the name of a column that has them."""
    listed = _listed_lengths(rows, given) if isinstance(given, str) else given
    lengths = checks.indices(f"the lengths of {field!r}", listed, 2**31, ValueError)
    if lengths.shape != (rows.end,):
        raise ValueError(
            f"the lengths of {field!r} have the shape {lengths.shape}; give one for each of {rows.end} rows"
        )
    return lengths


def spec_of_full_row(rows: Mapped, lengths: Sequence[Array] | Array) -> dict[str, Spec]:
    """Returns the spec of a row in which none of these lengths is 0, if there is one. An empty list shows no dtype."""
    full = np.flatnonzero(np.all(lengths, axis=0))
    tried = full if len(full) else np.arange(rows.end)
    return spec_of(from_first(len(tried), lambda number: rows.result_at(tried[number])))


def _listed_lengths(rows: Node, column: str) -> Array:
    """Returns each row's value in a column of integers, or its length in a column of lists.

    The column is read from the records, so that none is decoded, unless a function makes it or changes it.
    """
    if not rows.end:
        return np.zeros(0, np.int64)
    lengths = partial(_lengths, column)
    known = fields_of_rows(rows)
    records = _undecoded(rows)
    listed = known if records is rows else fields_of_rows(records)
    checks.choice("a column in lengths", column, dict.fromkeys([*listed, *known]))
    if column in listed and column in known and records is not rows:
        stored = FieldPass(records, [column])
        positions = stored.some_positions(_TRIED)
        read, made = FieldPass(rows, [column]).read(positions)
        if len(read) and not _same_lengths(column, made, stored.read(positions[read])[1]):
            records = rows
    return FieldPass(records if column in listed else rows, [column]).results(lengths, 0, "lengths")


def _undecoded(rows: Node) -> Node:
    """Returns the same rows before any function, or these rows if some of them are joined only after one."""

    def bare(node: Node) -> Node:
        if not node.traits.functions:
            return node
        parents = tuple(map(bare, node.parents))
        return parents[0] if isinstance(node, Mapped) else replace(node, parents=parents)

    try:
        return bare(rows)
    except ValueError:  # The parts of a mixture or a `concat` do not have the same fields.
        return rows


def _same_lengths(column: str, made: FieldValues, stored: FieldValues) -> bool:
    try:
        return np.array_equal(_lengths(column, made), _lengths(column, stored))
    except TypeError:  # The records hold what the field is decoded from.
        return False


def _lengths(column: str, values: FieldValues) -> Array:
    array = values[column]
    if array.ndim > 1:
        return np.full(len(array), array.shape[1])
    if array.dtype.kind in "iu" or (array.dtype.kind == "f" and np.isfinite(array).all() and not (array % 1).any()):
        return array.astype(np.int64)
    odd = next((value for value in array if not isinstance(value, np.ndarray | list)), array)
    if odd is not array:
        raise TypeError(
            f"lengths names the column {column!r}, which holds {odd!r:.40}; it must hold lists, or whole numbers that "
            "count entries, such as samples and not seconds"
        )
    return np.fromiter(map(len, array), np.int64, len(array))
