"""Best-fit decreasing on a histogram of lengths: a packing whose size depends on the row length alone."""

import bisect
from collections import Counter
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, spread
from jaxstream.order.hashing import keyed
from jaxstream.order.permutation import permute, shuffled

# A layout is a linked list of runs, (earlier runs, kind, copies), so extending one copies nothing.
Layout = tuple[Any, int, int] | None


def _best_fit(lengths: list[int], counts: list[int], width: int) -> list[tuple[Layout, int]]:
    """(layout, rows that have it). Rows with equal layouts are filled together."""
    by_room: dict[int, list[tuple[Layout, int]]] = {width: [(None, sum(counts))]}
    rooms = [width]

    def put(room: int, layout: Layout, rows: int) -> None:
        if rows:
            if room not in by_room:
                bisect.insort(rooms, room)
            by_room.setdefault(room, []).append((layout, rows))

    for kind in reversed(range(len(lengths))):
        length, left = lengths[kind], counts[kind]
        while left:
            place = bisect.bisect_left(rooms, length)
            room = rooms[place]
            layout, rows = by_room[room].pop()
            if not by_room[room]:
                del by_room[room], rooms[place]
            # The tightest row stays the tightest as it fills, so it takes as many copies as fit.
            copies = min(room // length, left)
            used = min(rows, left // copies)
            put(room, layout, rows - used)
            put(room - copies * length, (layout, kind, copies), used)
            left -= used * copies
    return [entry for room in rooms for entry in by_room[room] if entry[0] is not None]


def _paced(lengths: list[int], counts: list[int], width: int, most: int, eager: bool) -> list[tuple[Layout, int]]:
    """As `_best_fit`, with at most `most` pieces in a row.

    Best fit would leave the short pieces for last, to sit `most` to a row with room to spare. So each row starts as
    the longest piece and its share of the shortest, and then swaps those for the longest that fit. That share is
    all that the bound allows if `eager`, and otherwise enough to keep pace with the rows that remain.
    """
    left, kinds = dict(zip(lengths, counts, strict=True)), {length: kind for kind, length in enumerate(lengths)}
    stock, layouts = list(lengths), []
    pieces, slots = sum(counts), sum(length * count for length, count in left.items())

    def add(length: int, count: int) -> int:
        if not left[length]:
            bisect.insort(stock, length)
        left[length] += count
        if not left[length]:
            del stock[bisect.bisect_left(stock, length)]
        return length

    while stock:
        share = most if eager else min(most, -(-pieces * width // slots))
        row, shortest = [add(stock[-1], -1)], list[int]()
        room = width - row[0]
        while stock and len(shortest) + 1 < share and stock[0] <= room:
            shortest.append(add(stock[0], -1))
            room -= shortest[-1]
        while len(row) < most and (shortest or (stock and stock[0] <= room)):
            room += add(shortest.pop(), 1) if shortest else 0
            row.append(add(stock[bisect.bisect_right(stock, room) - 1], -1))
            room -= row[-1]
        layout: Layout = None
        copies = Counter(row)
        more = min(left[length] // count for length, count in copies.items())
        for length, count in copies.items():
            layout = layout, kinds[length], count
            if more:
                add(length, -more * count)
        layouts.append((layout, more + 1))
        pieces, slots = pieces - (more + 1) * len(row), slots - (more + 1) * (width - room)
    return layouts


def _segments(layout: Layout) -> int:
    count = 0
    while layout is not None:
        layout, _, copies = layout
        count += copies
    return count


def row_layouts(lengths: Array, counts: Array, width: int, most: int | None) -> list[tuple[Layout, int]]:
    """(layout, rows that have it) for rows of `width` slots, none of which has more than `most` pieces."""
    layouts = _best_fit(lengths.tolist(), counts.tolist(), width)
    if most is not None and any(_segments(layout) > most for layout, _ in layouts):
        tries = (_paced(lengths.tolist(), counts.tolist(), width, most, eager) for eager in (False, True))
        layouts = min(tries, key=lambda layouts: sum(rows for _, rows in layouts))
    return layouts


class Packing:
    """Row -> pieces, for counts[k] pieces of lengths[k], ascending. Pieces are numbered in that order.

    A slot in a layout is "the n-th piece of length L". Each epoch, one permutation per length says which
    piece that is, and one more orders the rows.
    """

    def __init__(self, lengths: Array, counts: Array, layouts: list[tuple[Layout, int]], seed: int) -> None:
        self._lengths, self._counts, self._seed = lengths, counts, seed
        self._first_piece = offsets_of(counts)
        runs: list[tuple[int, int, int]] = []
        for number, (layout, _) in enumerate(layouts):
            while layout is not None:
                layout, kind, copies = layout
                runs.append((number, kind, copies))
        self._layout, self._kind, self._copies = np.array(runs, np.int64).reshape(-1, 3).T.copy()
        rows = np.array([rows for _, rows in layouts], np.int64)
        self._first_row = offsets_of(rows)
        self._first_run = np.searchsorted(self._layout, np.arange(len(layouts) + 1))
        self._by_kind = np.argsort(self._kind, kind="stable")
        self._slot_starts = offsets_of((self._copies * rows[self._layout])[self._by_kind])
        self._first_slot = np.empty(len(runs), np.int64)
        self._first_slot[self._by_kind] = self._slot_starts[:-1]
        self.rows = int(self._first_row[-1])

    def _dealt(self, numbers: Array, kind: Array, epochs: Array, inverse: bool) -> Array:
        first, key = self._first_piece[kind], keyed(self._seed, "companions", epochs, self._lengths[kind])
        return first + permute(numbers - first, self._counts[kind], key, inverse=inverse)

    def pieces(self, rows: Array, epochs: Array) -> tuple[Array, Array, Array]:
        """(index into `rows`, piece, length) for every piece of these rows, row by row."""
        rows = shuffled(rows, self.rows, self._seed, "packed rows", epochs)
        layout = np.searchsorted(self._first_row, rows, "right") - 1
        row, run = spread(self._first_run[layout], self._first_run[layout + 1] - self._first_run[layout])
        copies = self._copies[run]
        which, slots = spread(self._first_slot[run] + (rows - self._first_row[layout])[row] * copies, copies)
        row, kind = row[which], self._kind[run[which]]
        return row, self._dealt(slots, kind, epochs[row], False), self._lengths[kind]

    def rows_of(self, pieces: Array, epochs: Array) -> Array:
        """The row that holds each piece in its epoch."""
        slots = self._dealt(pieces, np.searchsorted(self._first_piece, pieces, "right") - 1, epochs, True)
        run = self._by_kind[np.searchsorted(self._slot_starts, slots, "right") - 1]
        rows = self._first_row[self._layout[run]] + (slots - self._first_slot[run]) // self._copies[run]
        return shuffled(rows, self.rows, self._seed, "packed rows", epochs, inverse=True)
