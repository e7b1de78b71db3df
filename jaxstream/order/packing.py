"""Packing on a histogram of lengths: the plan grows with the row length, and not with the number of pieces."""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, spread, stable_order
from jaxstream.order.hashing import keyed
from jaxstream.order.permutation import permute, shuffled

Pattern = tuple[Any, int, int] | None
"""The lengths in one row, as a linked list of (earlier runs, kind, copies), so that extending one copies nothing."""

Patterns = list[tuple[Pattern, int]]
"""Each pattern, and how many rows have it."""


def _best_fit(lengths: list[int], counts: list[int], width: int) -> Patterns:
    """Packs by best-fit decreasing. Rows with equal patterns are filled together."""
    by_room: dict[int, Patterns] = {width: [(None, sum(counts))]}
    rooms = [width]

    def put(room: int, pattern: Pattern, rows: int) -> None:
        if rows:
            if room not in by_room:
                bisect.insort(rooms, room)
            by_room.setdefault(room, []).append((pattern, rows))

    for kind in reversed(range(len(lengths))):
        length = lengths[kind]
        left = counts[kind]
        while left:
            place = bisect.bisect_left(rooms, length)
            room = rooms[place]
            pattern, rows = by_room[room].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
            # The tightest row stays the tightest as it fills, so it takes as many copies as fit.
            copies = min(room // length, left)
            used = min(rows, left // copies)
            put(room, pattern, rows - used)
            put(room - copies * length, (pattern, kind, copies), used)
            left -= used * copies
    return [entry for room in rooms for entry in by_room[room] if entry[0] is not None]


class _Pace(NamedTuple):
    """A setting of `_paced`."""

    share: Callable[[Fraction], int]
    """A row's number of pieces, from the average that full rows would now need."""
    even: int = 0
    """Where pieces of at most this length could fill a row, they share its room evenly."""
    short: int = 0
    """Elsewhere the short pieces are about this long. Above 0, it saves the shortest for gaps that need them."""


def _paced(lengths: list[int], counts: list[int], width: int, most: int, pace: _Pace) -> Patterns:
    """Packs rows of at most `most` pieces.

    Best fit would leave the short pieces for last, to sit `most` to a row with room to spare. So each row starts as
    the longest piece and its share of short ones, and then swaps those for the longest that fit.
    """
    kinds = {length: kind for kind, length in enumerate(lengths)}
    left = dict(zip(lengths, counts, strict=True))  # How many pieces of each length have no row yet.
    available = list(lengths)  # The lengths of which some are left, ascending.
    pieces = sum(counts)
    slots = sum(length * count for length, count in left.items())
    patterns = []

    def add(length: int, count: int) -> int:
        """Changes how many pieces of a length are left, and returns the length."""
        if not left[length]:
            bisect.insort(available, length)
        left[length] += count
        if not left[length]:
            del available[bisect.bisect_left(available, length)]
        return length

    def take(limit: int) -> int:
        """Takes the longest piece within the limit, or else the shortest, and returns its length."""
        return add(available[max(bisect.bisect_right(available, limit) - 1, 0)], -1)

    while available:
        share = min(pace.share(Fraction(pieces * width, slots)), most)
        row = [take(width)]
        held: list[int] = []  # Short pieces, which keep places in the row until they are swapped.
        room = width - row[0]
        while available and len(held) < share - 1 and available[0] <= room:
            even = room // (share - 1 - len(held))
            held.append(take(even if even <= pace.even else pace.short))
            room -= held[-1]
        while len(row) < most and (held or (available and available[0] <= room)):
            if held:
                room += add(held.pop(), 1)
            row.append(take(room))
            room -= row[-1]
        pattern: Pattern = None
        copies = Counter(row)
        more = min(left[length] // count for length, count in copies.items())
        for length, count in copies.items():
            pattern = pattern, kinds[length], count
            if more:
                add(length, -more * count)
        patterns.append((pattern, more + 1))
        pieces -= (more + 1) * len(row)
        slots -= (more + 1) * (width - room)
    return patterns


def _runs(pattern: Pattern) -> Iterator[tuple[int, int]]:
    """Yields each (kind, copies), the last to be added first."""
    while pattern is not None:
        pattern, kind, copies = pattern
        yield kind, copies


def _rows(patterns: Patterns) -> int:
    return sum(rows for _, rows in patterns)


def _fewest_rows(lengths: Array, counts: Array, width: int, most: int) -> int:
    """Returns a number of rows that no packing goes below. Some piece must be at most half a row long.

    Take any such length. The pieces too long to sit beside it need a row each, and the others from that length up
    need slots and segments in further rows.
    """
    pieces = offsets_of(counts)
    slots = offsets_of(counts * lengths)
    low = np.flatnonzero(lengths <= width // 2)
    high = lengths.searchsorted(width - lengths[low], "right")
    shared = np.maximum(-((slots[low] - slots[high]) // width), -((pieces[low] - pieces[high]) // most))
    return int((pieces[-1] - pieces[high] + shared).max())


def _further_paces(lengths: Array, counts: Array) -> list[_Pace]:
    """Returns up to 28 settings, from the lengths at each eighth of the pieces."""
    eighths = np.unique(lengths[counts.cumsum().searchsorted(counts.sum() * np.arange(1, 8) // 8)])[::-1].tolist()
    paces = [_Pace(share, length, length) for share in (round, math.floor, math.ceil) for length in eighths]
    return paces + [_Pace(math.floor, length, length // 2) for length in eighths]


def row_patterns(lengths: Array, counts: Array, width: int, most: int | None) -> tuple[Patterns, int]:
    """Returns rows of `width` slots and at most `most` pieces, for counts[k] pieces of lengths[k], ascending.

    Where slots and segments both run out, no one pace suits every histogram. So further ones are tried until the
    rows are within 0.5% of the fewest. The second result says which of those was kept, from 1, or is 0 if none was.
    Saved states hold it, because it decides the order.
    """
    histogram = (lengths.tolist(), counts.tolist())
    best = _best_fit(*histogram, width)
    kept = 0
    if most is None or all(sum(copies for _, copies in _runs(pattern)) <= most for pattern, _ in best):
        return best, kept
    best = min((_paced(*histogram, width, most, _Pace(share)) for share in (math.ceil, lambda _: most)), key=_rows)
    fewest = _fewest_rows(lengths, counts, width, most)
    for number, pace in enumerate(_further_paces(lengths, counts), 1):
        if 200 * _rows(best) <= 201 * fewest:
            break
        patterns = _paced(*histogram, width, most, pace)
        if _rows(patterns) < _rows(best):
            best = patterns
            kept = number
    return best, kept


def bounded_rows(pieces: Array, width: int, most: int) -> list[list[int]]:
    """Returns the indices of the pieces in each row, for a few pieces of these lengths, at most `most` to a row.

    It tries one pace only, so it is quick enough to run as a corpus is read.
    """
    order = stable_order(pieces).tolist()
    lengths, counts = np.unique(pieces, return_counts=True)
    unused = offsets_of(counts).tolist()  # For each length, where its first piece with no row is in `order`.
    rows = []
    for pattern, repeats in _paced(lengths.tolist(), counts.tolist(), width, most, _Pace(math.ceil)):
        for _ in range(repeats):
            row = []
            for kind, copies in _runs(pattern):
                row += order[unused[kind] : unused[kind] + copies]
                unused[kind] += copies
            rows.append(row)
    return rows


class Packing:
    """The pieces of each row, for counts[k] pieces of lengths[k], ascending. Pieces are numbered in that order.

    A slot in a pattern is "the n-th piece of length L". Each epoch, one permutation per length says which
    piece that is, and one more orders the rows.
    """

    def __init__(self, lengths: Array, counts: Array, patterns: Patterns, seed: int) -> None:
        self._lengths = lengths
        self._counts = counts
        self._seed = seed
        self._first_piece = offsets_of(counts)
        runs = [(number, *run) for number, (pattern, _) in enumerate(patterns) for run in _runs(pattern)]
        self._pattern, self._kind, self._copies = np.array(runs, np.int64).reshape(-1, 3).T.copy()
        rows = np.array([rows for _, rows in patterns], np.int64)
        self._first_row = offsets_of(rows)
        self._first_run = np.searchsorted(self._pattern, np.arange(len(patterns) + 1))
        self._by_kind = np.argsort(self._kind, kind="stable")
        self._slot_starts = offsets_of((self._copies * rows[self._pattern])[self._by_kind])
        self._first_slot = np.empty(len(runs), np.int64)
        self._first_slot[self._by_kind] = self._slot_starts[:-1]
        self.rows = int(self._first_row[-1])

    def _dealt(self, numbers: Array, kind: Array, epochs: Array, inverse: bool) -> Array:
        """Returns the piece in each of these slots of the patterns, or with `inverse`, the slot of each piece."""
        first = self._first_piece[kind]
        key = keyed(self._seed, "companions", epochs, self._lengths[kind])
        return first + permute(numbers - first, self._counts[kind], key, inverse=inverse)

    def pieces(self, rows: Array, epochs: Array) -> tuple[Array, Array, Array]:
        """Returns (index into `rows`, piece, length) for every piece of these rows, row by row."""
        rows = shuffled(rows, self.rows, self._seed, "packed rows", epochs)
        pattern = np.searchsorted(self._first_row, rows, "right") - 1
        row, run = spread(self._first_run[pattern], self._first_run[pattern + 1] - self._first_run[pattern])
        copies = self._copies[run]
        which, slots = spread(self._first_slot[run] + (rows - self._first_row[pattern])[row] * copies, copies)
        row = row[which]
        kind = self._kind[run[which]]
        return row, self._dealt(slots, kind, epochs[row], False), self._lengths[kind]

    def rows_of(self, pieces: Array, epochs: Array) -> Array:
        """Returns the row that holds each piece in its epoch."""
        slots = self._dealt(pieces, np.searchsorted(self._first_piece, pieces, "right") - 1, epochs, True)
        run = self._by_kind[np.searchsorted(self._slot_starts, slots, "right") - 1]
        rows = self._first_row[self._pattern[run]] + (slots - self._first_slot[run]) // self._copies[run]
        return shuffled(rows, self.rows, self._seed, "packed rows", epochs, inverse=True)
