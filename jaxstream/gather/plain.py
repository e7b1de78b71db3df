"""Rows from pieces of tokens, in NumPy. This is the specification, which `kernel.py` follows bit for bit."""

from typing import NamedTuple

import numpy as np

from jaxstream.checks import MAX_ID, Array
from jaxstream.order.arrays import offsets_of, spread

_LONG = 64  # Pieces of at least this many slots, on average, are quicker to copy one by one than slot by slot.
_NOWHERE: Array = np.empty(0, np.int64)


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
    loss_mask: Array,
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

    `tokens` and `loss_mask` are the runs, end to end. If `loss_mask` is empty, every target is trained on. A piece's
    sequence is `bos_id`, its tokens and `eos_id`, without those that are -1.
    """
    slots = _Slots(PieceColumns(*matrix.T), len(tokens), bos_id >= 0, eos_id >= 0, width)
    with_segments = bool(segment_ids.size or positions.size)
    ids = tokens
    if len(tokens) or inputs.size or targets.size:
        ids = slots.sequences(tokens, bos_id, eos_id)
        if ids.size and not np.can_cast(ids.dtype, np.uint16) and not 0 <= ids.min() <= ids.max() <= MAX_ID:
            return False
    # The small arrays are worked out first, since each pass over a field empties the processor's cache.
    segments = _segments(slots, cuts, ids) if with_segments else None
    if inputs.size or targets.size:
        laid = slots.laid(ids)
        if inputs.size:
            inputs[...] = laid[:, :-1]
            inputs.reshape(-1)[slots.without_input] = pad_id
        if targets.size:
            slots.put_targets(laid, ids, pad_id, targets)
    if weights.size:
        _put_weights(slots, loss_mask, weights)
    if segments is not None:
        _put_segments(slots, segments, segment_ids, positions)
    return True


class _Slots:
    """Where the pieces lie. Slots are counted through all the rows.

    Each field is first written everywhere, with whatever is quickest between the pieces, and then its padding is set.
    """

    def __init__(self, pieces: PieceColumns, tokens: int, has_bos: bool, has_eos: bool, width: int) -> None:
        self.pieces = pieces
        self.width = width
        self.rows = pieces.row.item(-1) - pieces.row.item(0) + 1
        self.size = self.rows * width
        self._has_bos = has_bos
        self._added = has_bos + has_eos
        count = len(pieces.row)
        self.is_full = count == self.rows and tokens + count * self._added == self.size + count
        """Whether each piece fills a row, as windows do, so that there is nothing to move and no padding."""
        self.first: Array
        """Each piece's first slot."""
        self.offsets: Array
        """Where each piece's sequence starts when they lie end to end, and then their total length."""
        self.pairs = pieces.slots
        """How many of each piece's inputs have a target."""
        self.without_input = _NOWHERE
        self.without_target = _NOWHERE
        if self.is_full:
            self.first = np.arange(count) * width
            self.offsets = np.arange(count + 1) * (width + 1)
            return
        lengths = pieces.tokens + self._added
        self.first = (pieces.row - pieces.row[0]) * width + pieces.column
        self.offsets = offsets_of(lengths)
        self.pairs = np.maximum(lengths - 1, 0)
        self.without_input = _outside(self.first, pieces.slots, self.size)
        self.without_target = self.without_input
        if (self.pairs != pieces.slots).any():
            self.without_target = _outside(self.first, self.pairs, self.size)

    def sequences(self, values: Array, before: int, after: int) -> Array:
        """Returns the values with `before` in the place of each `bos_id`, and `after` in that of each `eos_id`."""
        if not self._added:
            return values
        out = np.full(self.offsets[-1], after, np.int32 if np.can_cast(values.dtype, np.int32) else np.int64)
        out[self.offsets[:-1]] = before if self._has_bos else after
        out[_covered(self.offsets[:-1] + self._has_bos, self.pieces.tokens, len(out))] = values
        return out

    def laid(self, values: Array) -> Array:
        """Returns [rows, width + 1], in which each sequence runs from its piece's first slot until the next piece."""
        if self.is_full:
            return values.reshape(self.rows, self.width + 1)
        edges = np.append(self.first, self.size + 1)
        edges[0] = 0  # The padding before the first piece is given to it.
        moves = self.offsets[:-1] - self.first
        if moves[0] < 0 or (edges[1:] + moves).max() > len(values):
            margin = np.zeros(2 * self.width + 1, values.dtype)
            values = np.concatenate([margin, values, margin])
            moves += len(margin)
        if self.size >= _LONG * len(moves):
            view = values.data
            spans = zip((edges[:-1] + moves).tolist(), (edges[1:] + moves).tolist(), strict=True)
            flat = np.frombuffer(b"".join([view[start:stop] for start, stop in spans]), values.dtype)
        else:
            flat = values.take(np.arange(self.size + 1) + moves.repeat(edges[1:] - edges[:-1]))
        return np.ndarray((self.rows, self.width + 1), flat.dtype, flat, 0, (self.width * flat.itemsize, flat.itemsize))

    def put_targets(self, laid: Array, values: Array, padding: int, out: Array) -> None:
        """Writes the value that follows each input. The next piece may lie where a piece's last would be."""
        out[...] = laid[:, 1:]
        if not self.is_full:
            has_any = self.pairs > 0
            out.reshape(-1)[(self.first + self.pairs - 1)[has_any]] = values[self.offsets[1:][has_any] - 1]
            out.reshape(-1)[self.without_target] = padding


def _covered(starts: Array, counts: Array, size: int) -> Array:
    """Returns which of `size` places lie in these ranges, which ascend and do not overlap."""
    edges = np.zeros(2 * len(starts) + 2, np.int64)
    edges[1:-1:2] = starts
    edges[2::2] = starts + counts
    edges[-1] = size
    inside = np.zeros(2 * len(starts) + 1, bool)
    inside[1::2] = True
    return inside.repeat(edges[1:] - edges[:-1])


def _outside(starts: Array, counts: Array, size: int) -> Array:
    """Returns an index of the places that lie in none of these ranges: their numbers if they are few, or booleans."""
    if 16 * (size - int(counts.sum())) > size:
        return ~_covered(starts, counts, size)
    ends = np.append(0, starts + counts)
    return spread(ends, np.append(starts, size) - ends)[1]


def _put_weights(slots: _Slots, loss_mask: Array, weights: Array) -> None:
    if len(loss_mask):
        scored = slots.sequences(loss_mask, 1, 1) != 0
        slots.put_targets(slots.laid(scored), scored, 0, weights)
    else:
        weights.fill(1)
        weights.reshape(-1)[slots.without_target] = 0
    unscored = slots.pieces.unscored
    if unscored.any():
        weights.reshape(-1)[_covered(slots.first, np.minimum(unscored, slots.pairs), slots.size)] = 0


class _Segments(NamedTuple):
    """Each segment's number in its row, its first column, and how many slots there are until the next segment."""

    number: Array
    column: Array
    length: Array


def _segments(slots: _Slots, cuts: Array, ids: Array) -> _Segments:
    """A segment starts with each piece, at each cut, and at each delimiter among the `ids`, if they have been read."""
    pieces = slots.pieces
    starts: list[Array] = [slots.first[pieces.slots > 0], np.array([slots.size])]
    if len(cuts):
        starts.append(cuts + slots.first.repeat(pieces.cuts))
    for delimiter in set(pieces.delimiter.tolist()) - {-1}:
        found = np.flatnonzero(ids == delimiter)
        piece = slots.offsets[1:].searchsorted(found, "right")
        within = found + (pieces.lag - slots.offsets[:-1])[piece]
        limits = pieces.slots * (pieces.delimiter == delimiter)
        starts.append((slots.first[piece] + within)[(within > 0) & (within < limits[piece])])
    edges = np.concatenate(starts)
    edges.sort(kind="stable")
    if len(cuts):  # Empty documents start where others do.
        edges = edges[np.append(edges[1:] > edges[:-1], True)]
    if len(edges) == 1:
        edges = np.append(0, edges)
    row, column = np.divmod(edges[:-1], slots.width)
    edges[0] = 0  # The first segment takes in the padding before it, as each does the padding after it.
    number = np.arange(1, len(edges)) - row.searchsorted(row)
    # The work is in proportion to the bytes, so each has the narrowest type that holds it.
    number = number.astype(np.min_scalar_type(number.max()))
    return _Segments(number, column.astype(np.min_scalar_type(slots.width)), edges[1:] - edges[:-1])


def _put_segments(slots: _Slots, segments: _Segments, segment_ids: Array, positions: Array) -> None:
    if segment_ids.size:
        segment_ids.reshape(-1)[:] = segments.number.repeat(segments.length)
        segment_ids.reshape(-1)[slots.without_input] = 0
    if positions.size:
        firsts = segments.column.repeat(segments.length).reshape(positions.shape)
        positions[...] = np.subtract(np.arange(slots.width, dtype=firsts.dtype), firsts, out=firsts)
        positions.reshape(-1)[slots.without_input] = 0
