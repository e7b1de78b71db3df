"""Packing within blocks of neighbouring tokens, from the starts of the documents in and around one block."""

import bisect
from typing import NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, spread, stable_order
from jaxstream.order.packing import bounded_rows

LOOK_BACK = 64
"""A document that began more than this many rows before a block's edge is cut there, so no search is unbounded."""


class PackedBlock(NamedTuple):
    """Row r has pieces [firsts[r], firsts[r + 1]), each of `pairs` from token `start`. A row may have none."""

    firsts: Array
    start: Array
    pairs: Array

    def surplus(self, most: int) -> int:
        """Returns how many pieces the rows have beyond `most` each."""
        return int((np.diff(self.firsts) - most).clip(0).sum())


def _edge(starts: Array, token: int, width: int) -> int:
    """Returns the first token from this one on at which a piece may start."""
    after = int(starts.searchsorted(token, "right"))
    if not after or token - starts[after - 1] > LOOK_BACK * width:
        return token
    on_grid = token + int(starts[after - 1] - token) % width
    return min(on_grid, int(starts[after])) if after < len(starts) else on_grid


def pack_block(
    starts: Array, first: int, stop: int, width: int, rows: int, shift: int, most: int | None
) -> PackedBlock:
    """Packs the pieces that start in tokens [first, stop), of which there are at most (rows - 1) x width.

    `starts` ascends. It has every document start from LOOK_BACK rows before `first`, or else the last one up to
    `first`, to one row after `stop`. The end of the corpus counts as a start. A document takes `shift` fewer
    slots than it has tokens. Rows keep to `most` pieces as far as they can, and list their longest first.

    >>> block = pack_block(np.array([0, 3, 5, 11]), 0, 11, width=4, rows=4, shift=1, most=None)
    >>> block.firsts.tolist(), block.start.tolist(), block.pairs.tolist()
    ([0, 1, 4], [5, 0, 3, 9], [4, 2, 1, 1])
    """
    low = _edge(starts, first, width)
    high = _edge(starts, stop, width)
    bounds = np.concatenate([[low], starts[(starts > low) & (starts < high)], [high]])
    needed = np.diff(bounds) - shift
    needed[-1] += shift * (high not in starts)  # A document that goes on has a target for its last input here.
    document, part = spread(np.zeros_like(needed), -(-needed.clip(0) // width))
    start = bounds[document] + part * width
    pairs = np.minimum(needed[document] - part * width, width)
    order = stable_order(width - pairs)
    start = start[order]
    pairs = pairs[order]
    block = _by_row(*_fit(start, pairs, [width] * rows))
    if most is None or not block.surplus(most):
        return block
    # A cut costs a document some of its context, so it counts as much as a shared segment does.
    candidates = block, _bounded(start, pairs, width, rows, most)
    block = min(candidates, key=lambda each: each.surplus(most) + len(each.start))
    row = np.arange(len(block.firsts) - 1).repeat(np.diff(block.firsts))
    order = np.lexsort((-block.pairs, row))
    return PackedBlock(block.firsts, block.start[order], block.pairs[order])


def _by_row(row: list[int], start: list[int], pairs: list[int]) -> PackedBlock:
    rows = np.array(row, np.int64)
    order = stable_order(rows)
    return PackedBlock(
        offsets_of(np.bincount(rows)), np.array(start, np.int64)[order], np.array(pairs, np.int64)[order]
    )


def _bounded(start: Array, pairs: Array, width: int, rows: int, most: int) -> PackedBlock:
    """Packs rows of at most `most` pieces. If that takes too many, the pieces of the emptiest go into the others."""
    lengths = pairs.tolist()
    kept = sorted(bounded_rows(pairs, width, most), key=lambda row: -sum(lengths[piece] for piece in row))[:rows]
    placed = np.concatenate(kept)
    row = np.arange(len(kept)).repeat([len(each) for each in kept])
    rooms = width - np.bincount(row, pairs[placed]).astype(np.int64)
    left = np.setdiff1d(np.arange(len(pairs)), placed)
    more_rows, more_starts, more_pairs = _fit(start[left], pairs[left], rooms.tolist())
    return _by_row(row.tolist() + more_rows, start[placed].tolist() + more_starts, pairs[placed].tolist() + more_pairs)


def _fit(start: Array, pairs: Array, rooms: list[int]) -> tuple[list[int], list[int], list[int]]:
    """Returns the row, start and length of each piece, by best fit in rows with so many free slots.

    The pieces must come longest first. Those that find no gap are cut across the gaps.
    """
    rows = len(rooms)
    gaps = sorted(room * rows + row for row, room in enumerate(rooms))
    starts = start.tolist()
    lengths = pairs.tolist()
    row = [0] * len(lengths)
    unplaced = []
    for piece, length in enumerate(lengths):
        tightest = bisect.bisect_left(gaps, length * rows)
        if tightest == len(gaps):
            unplaced.append(piece)
            continue
        gap = gaps.pop(tightest)
        row[piece] = gap % rows
        bisect.insort(gaps, gap - length * rows)
    for piece in unplaced:
        while lengths[piece] > gaps[-1] // rows:
            room, roomiest = divmod(gaps.pop(), rows)
            row.append(roomiest)
            starts.append(starts[piece])
            lengths.append(room)
            starts[piece] += room
            lengths[piece] -= room
        gap = gaps.pop(bisect.bisect_left(gaps, lengths[piece] * rows))
        row[piece] = gap % rows
        bisect.insort(gaps, gap - lengths[piece] * rows)
    return row, starts, lengths


def spread_out(block: PackedBlock, rows: int) -> PackedBlock:
    """Returns the block in exactly `rows` rows. A row that would be empty takes a piece from one with several."""
    counts = np.diff(block.firsts)
    row = np.arange(len(counts)).repeat(counts)
    moved = np.flatnonzero(row[1:] == row[:-1])[: rows - len(counts)] + 1
    row[moved] = len(counts) + np.arange(len(moved))
    order = stable_order(row)
    return PackedBlock(offsets_of(np.bincount(row, minlength=rows)), block.start[order], block.pairs[order])
