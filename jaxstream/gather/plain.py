"""Rows from pieces of tokens, in NumPy. This is the specification, which `kernel.py` follows bit for bit."""

from typing import NamedTuple

import numpy as np

from jaxstream.checks import MAX_ID, Array
from jaxstream.order.arrays import offsets_of


class Table(NamedTuple):
    """The columns of the matrix that describes the pieces, which come in row order and fill consecutive rows."""

    row: Array
    column: Array
    slots: Array
    tokens: Array
    unscored: Array
    delimiter: Array
    """An input with this id starts a segment `lag` slots on. -1 for none."""
    lag: Array
    runs: Array
    """How many of the runs, which are taken in turn, hold the piece's `tokens`."""
    cuts: Array
    """How many of the cuts are the piece's. A cut is a slot, counted within the piece, that starts a segment."""


def fill(
    matrix: Array,
    cuts: Array,
    tokens: list[Array],
    masks: list[Array],
    pad_id: int,
    bos_id: int,
    eos_id: int,
    width: int,
    inputs: Array,
    targets: Array,
    weights: Array,
    segment_ids: Array,
    positions: Array,
) -> bool:
    """Writes those of the five [rows, width] arrays that are not empty. False if an id does not fit them.

    `tokens` and `masks` are the runs; with no `masks`, every target is trained on. A piece's sequence is `bos_id`,
    its tokens and `eos_id`, without those that are -1.
    """
    pieces = Table(*matrix.T)
    rows, lengths = int(pieces.row[-1] - pieces.row[0]) + 1, pieces.tokens + (bos_id >= 0) + (eos_id >= 0)
    slot, pairs = (pieces.row - pieces.row[0]) * width + pieces.column, np.maximum(lengths - 1, 0)
    full = len(slot) == rows and bool((pairs == width).all())  # As windows are: nothing to scatter, and no padding.

    def sequences(runs: list[Array], before: int, after: int) -> Array:
        wide = any(run.dtype != runs[0].dtype for run in runs) or not runs or max(bos_id, eos_id) >= 0
        values = np.concatenate(runs or [np.empty(0)], dtype=np.int64 if wide else runs[0].dtype, casting="unsafe")
        ends = np.cumsum(pieces.tokens)
        if eos_id >= 0:
            values, ends = np.insert(values, ends, after), ends + np.arange(1, len(ends) + 1)
        return np.insert(values, np.append(0, ends[:-1]), before) if bos_id >= 0 else values

    def lay(values: Array, skip: int, counts: Array, padding: int, out: Array) -> Array:
        """Puts `counts` values of each sequence, after the first `skip`, in its slots."""
        if full:
            out[...] = values.reshape(rows, width + 1)[:, skip : skip + width]
        else:
            firsts = offsets_of(lengths)[:-1] + np.minimum(lengths, skip)
            out.fill(padding)
            out.reshape(-1)[_covered(slot, counts, out.size)] = values[_covered(firsts, counts, len(values))]
        return out

    delimited = bool(tokens) and bool(segment_ids.size or positions.size) and pieces.delimiter.max() >= 0
    if inputs.size or targets.size or delimited:
        ids = sequences(tokens, bos_id, eos_id)
        if ids.size and not np.can_cast(ids.dtype, np.uint16) and not 0 <= ids.min() <= ids.max() <= MAX_ID:
            return False
        if inputs.size:
            lay(ids, 0, pieces.slots, pad_id, inputs)
        if targets.size:
            lay(ids, 1, pairs, pad_id, targets)
    if weights.size:
        if masks:
            lay(sequences(masks, 1, 1) != 0, 1, pairs, 0, weights)
        else:
            weights[...] = 1 if full else _covered(slot, pairs, weights.size).reshape(rows, width)
        if pieces.unscored.any():
            weights.reshape(-1)[_covered(slot, np.minimum(pieces.unscored, pairs), weights.size)] = 0
    if segment_ids.size or positions.size:
        starts = [slot[pieces.slots > 0], cuts + slot.repeat(pieces.cuts)]
        starts += _at_delimiters(ids, lengths, pieces, slot) if delimited else []
        _segments(np.concatenate(starts), slot + pieces.slots, rows, width, segment_ids, positions)
    return True


def _covered(starts: Array, counts: Array, size: int) -> Array:
    """Which of `size` places lie in these ranges, which ascend and do not overlap."""
    edges = np.concatenate([[0], np.column_stack([starts, starts + counts]).ravel(), [size]])
    return (np.arange(len(edges) - 1) % 2 == 1).repeat(np.diff(edges))


def _at_delimiters(ids: Array, lengths: Array, pieces: Table, slot: Array) -> list[Array]:
    firsts, starts = offsets_of(lengths), []
    for delimiter in set(pieces.delimiter.tolist()) - {-1}:
        found = np.flatnonzero(ids == delimiter)
        piece = firsts.searchsorted(found, "right") - 1
        within = found - firsts[piece] + pieces.lag[piece]
        starts.append((slot[piece] + within)[(pieces.delimiter[piece] == delimiter) & (within < pieces.slots[piece])])
    return starts


def _segments(starts: Array, ends: Array, rows: int, width: int, segment_ids: Array, positions: Array) -> None:
    """A segment runs from one of `starts` to the next of those or of the pieces' `ends`. The rest is padding."""
    starts = np.unique(starts)
    edges = np.unique(np.concatenate([[0, rows * width], starts, ends]))
    lengths, edges = np.diff(edges), edges[:-1]
    real = starts.searchsorted(edges, "right") > starts.searchsorted(edges)
    if segment_ids.size:
        numbers = (starts.searchsorted(edges, "right") - starts.searchsorted(edges // width * width)) * real
        segment_ids.reshape(-1)[:] = numbers.astype(np.int32).repeat(lengths)
    if positions.size:
        firsts = (edges % width).astype(np.int32).repeat(lengths).reshape(rows, width)
        np.subtract(np.arange(width, dtype=np.int32), firsts, out=positions)
        if not real.all():
            positions.reshape(-1)[(~real).repeat(lengths)] = 0
