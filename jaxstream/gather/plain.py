"""Rows from pieces of tokens, in NumPy. This is the specification, which `kernel.py` follows bit for bit."""

from typing import NamedTuple

import numpy as np

from jaxstream.checks import MAX_ID, Array
from jaxstream.order.arrays import offsets_of


class PieceColumns(NamedTuple):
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
    tokens: Array,
    masks: Array,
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
    """Writes those of the five [rows, width] arrays that are not empty. Returns whether every id fits them.

    `tokens` and `masks` are the runs, end to end. If `masks` is empty, every target is trained on. A piece's
    sequence is `bos_id`, its tokens and `eos_id`, without those that are -1.
    """
    pieces = PieceColumns(*matrix.T)
    rows = int(pieces.row[-1] - pieces.row[0]) + 1
    lengths = pieces.tokens + (bos_id >= 0) + (eos_id >= 0)  # Of each piece's sequence.
    slot = (pieces.row - pieces.row[0]) * width + pieces.column  # Each piece's first, counted through all the rows.
    pairs = np.maximum(lengths - 1, 0)  # Of an input and its target.
    firsts = offsets_of(lengths)
    full = len(slot) == rows and bool((pairs == width).all())  # As windows are: nothing to scatter, and no padding.

    def sequences(values: Array, before: int, after: int) -> Array:
        """Returns the values with `before` in the place of each `bos_id`, and `after` in that of each `eos_id`."""
        if bos_id < 0 and eos_id < 0:
            return values
        out = np.full(firsts[-1], after, np.int64)
        out[firsts[:-1]] = before if bos_id >= 0 else after
        out[_covered(firsts[:-1] + (bos_id >= 0), pieces.tokens, len(out))] = values
        return out

    def lay(values: Array, skip: int, counts: Array, padding: int, out: Array) -> Array:
        """Puts `counts` values of each sequence, after the first `skip`, in its slots."""
        if full:
            out[...] = values.reshape(rows, width + 1)[:, skip : skip + width]
        else:
            taken = _covered(firsts[:-1] + np.minimum(lengths, skip), counts, len(values))
            out.fill(padding)
            out.reshape(-1)[_covered(slot, counts, out.size)] = values[taken]
        return out

    delimited = len(tokens) and bool(segment_ids.size or positions.size) and pieces.delimiter.max() >= 0
    if inputs.size or targets.size or delimited:
        ids = sequences(tokens, bos_id, eos_id)
        if ids.size and not np.can_cast(ids.dtype, np.uint16) and not 0 <= ids.min() <= ids.max() <= MAX_ID:
            return False
        if inputs.size:
            lay(ids, 0, pieces.slots, pad_id, inputs)
        if targets.size and inputs.size and not full:
            _shift(inputs.reshape(-1), slot, pairs, ids[firsts[1:][pairs > 0] - 1], pad_id, targets.reshape(-1))
        elif targets.size:
            lay(ids, 1, pairs, pad_id, targets)
    if weights.size:
        if len(masks):
            lay(sequences(masks, 1, 1) != 0, 1, pairs, 0, weights)
        else:
            weights[...] = 1 if full else _covered(slot, pairs, weights.size).reshape(rows, width)
        if pieces.unscored.any():
            weights.reshape(-1)[_covered(slot, np.minimum(pieces.unscored, pairs), weights.size)] = 0
    if segment_ids.size or positions.size:
        starts = [slot[pieces.slots > 0], cuts + slot.repeat(pieces.cuts)]
        starts += _at_delimiters(ids, firsts, pieces, slot) if delimited else []
        _segments(np.concatenate(starts), slot + pieces.slots, rows, width, segment_ids, positions)
    return True


def _covered(starts: Array, counts: Array, size: int) -> Array:
    """Returns which of `size` places lie in these ranges, which ascend and do not overlap."""
    edges = np.zeros(2 * len(starts) + 2, np.int64)
    edges[1:-1:2] = starts
    edges[2::2] = starts + counts
    edges[-1] = size
    inside = np.zeros(2 * len(starts) + 1, bool)
    inside[1::2] = True
    return inside.repeat(edges[1:] - edges[:-1])


def _shift(inputs: Array, slot: Array, pairs: Array, lasts: Array, pad_id: int, targets: Array) -> None:
    """A target is the next input, bar each piece's last and the padding before a piece. A copy beats a scatter."""
    targets[:-1] = inputs[1:]
    targets[-1] = pad_id
    targets[slot - 1] = pad_id
    targets[(slot + pairs - 1)[pairs > 0]] = lasts


def _at_delimiters(ids: Array, firsts: Array, pieces: PieceColumns, slot: Array) -> list[Array]:
    """Returns the slots at which delimiters start segments."""
    starts = []
    for delimiter in set(pieces.delimiter.tolist()) - {-1}:
        found = np.flatnonzero(ids == delimiter)
        piece = firsts.searchsorted(found, "right") - 1
        within = found - firsts[piece] + pieces.lag[piece]
        starts.append((slot[piece] + within)[(pieces.delimiter[piece] == delimiter) & (within < pieces.slots[piece])])
    return starts


def _segments(starts: Array, ends: Array, rows: int, width: int, segment_ids: Array, positions: Array) -> None:
    """A segment runs from one of `starts` to the next of those or of the pieces' `ends`. The rest is padding."""
    marks = np.sort(np.concatenate([[0], 2 * ends, 2 * starts + 1, [2 * rows * width]]), kind="stable")
    lengths = marks[1:] // 2 - marks[:-1] // 2  # Of several marks on one slot, the last counts: a start, if any is.
    edges, real = np.divmod(marks[:-1][lengths > 0], 2)
    lengths = lengths[lengths > 0]
    row, column = np.divmod(edges, width)
    narrow = np.min_scalar_type(width)  # The work is in proportion to the bytes.
    if segment_ids.size:
        before = offsets_of(real)
        numbers = (before[1:] - before[row.searchsorted(row)]) * real
        segment_ids.reshape(-1)[:] = numbers.astype(narrow).repeat(lengths)
    if positions.size:
        firsts = column.astype(narrow).repeat(lengths).reshape(rows, width)
        positions[...] = np.subtract(np.arange(width, dtype=narrow), firsts, out=firsts)
        if not real.all():
            positions.reshape(-1)[(real == 0).repeat(lengths)] = 0
