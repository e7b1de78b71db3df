"""Packing within blocks of neighbouring tokens, from the starts of the documents in and around one block."""

import bisect
from typing import NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, spread, stable_order

LOOK_BACK = 64
"""A document that began more than this many rows before a block's edge is cut there, so no search is unbounded."""


class PackedBlock(NamedTuple):
    """Row r has pieces [firsts[r], firsts[r + 1]), each of `pairs` from token `start`. A row may have none."""

    firsts: Array
    start: Array
    pairs: Array


def _edge(starts: Array, token: int, width: int) -> int:
    """Returns the first token from this one on at which a piece may start."""
    after = int(starts.searchsorted(token, "right"))
    if not after or token - starts[after - 1] > LOOK_BACK * width:
        return token
    on_grid = token + int(starts[after - 1] - token) % width
    return min(on_grid, int(starts[after])) if after < len(starts) else on_grid


def pack_block(starts: Array, first: int, stop: int, width: int, rows: int) -> PackedBlock:
    """Packs the pieces that start in tokens [first, stop), of which there are at most (rows - 1) x width.

    `starts` ascends. It has every document start from LOOK_BACK rows before `first`, or else the last one up to
    `first`, to one row after `stop`. The end of the corpus counts as a start.

    >>> block = pack_block(np.array([0, 3, 5, 11]), 0, 11, 4, 4)
    >>> block.firsts.tolist(), block.start.tolist(), block.pairs.tolist()
    ([0, 1, 4], [5, 0, 3, 9], [4, 2, 1, 1])
    """
    low = _edge(starts, first, width)
    high = _edge(starts, stop, width)
    bounds = np.concatenate([[low], starts[(starts > low) & (starts < high)], [high]])
    needed = np.diff(bounds) - 1
    needed[-1] += high not in starts  # A document that goes on has a target for its last input here.
    document, part = spread(np.zeros_like(needed), -(-needed.clip(0) // width))
    start = bounds[document] + part * width
    pairs = np.minimum(needed[document] - part * width, width)
    order = stable_order(width - pairs)
    row, start, pairs = (np.array(column, np.int64) for column in _fit(start[order], pairs[order], width, rows))
    order = stable_order(row)
    return PackedBlock(offsets_of(np.bincount(row)), start[order], pairs[order])


def _fit(start: Array, pairs: Array, width: int, rows: int) -> tuple[list[int], list[int], list[int]]:
    """Returns the row, start and length of each piece, by best fit. The pieces must come longest first.

    Those that find no gap are cut across the gaps.
    """
    gaps = list(range(width * rows, (width + 1) * rows))  # Each is room x rows + row, ascending.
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
