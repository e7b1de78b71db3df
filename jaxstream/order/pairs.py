"""Packing for pieces with two lengths or more, on their histogram: the plan is no larger for more pieces."""

from collections.abc import Callable

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.packing import Pattern, Patterns

MAX_KINDS = 8192
_POWERS_OF_TWO = 2 ** np.arange(32)


def kinds_of(lengths: Array) -> tuple[Array, Array]:
    """Returns the [sides, kinds] room that is kept for each kind, ascending, and the kind of each of these lengths.

    Past `MAX_KINDS`, lengths that agree in their leading bits share a kind, with room for the longest.
    """
    sides = [np.unique(values, return_inverse=True) for values in lengths]
    bits = int(lengths.max(initial=0)).bit_length()
    while True:
        first, *others = (_rounded_up(distinct, bits)[which] for distinct, which in sides)
        keys, kind = np.unique(first, return_inverse=True)
        rooms = keys[None]
        for values in others:
            keys, kind = np.unique(kind << 32 | values, return_inverse=True)
            rooms = np.vstack([rooms[:, keys >> 32], keys & 0xFFFFFFFF])
        if len(keys) <= MAX_KINDS:
            return rooms, kind
        bits -= 1


def _rounded_up(values: Array, bits: int) -> Array:
    """Returns, for each of these ascending values, the largest that has the same size and leading `bits`."""
    dropped = np.maximum(_POWERS_OF_TWO.searchsorted(values, "right") - bits, 0)
    coarse = values >> dropped << dropped
    return values[coarse.searchsorted(coarse, "right") - 1]


def pair_patterns(lengths: Array, counts: Array, widths: tuple[int, int], most: int) -> Patterns:
    """Returns rows for counts[k] pieces of lengths[:, k], ascending, with up to `most` in a row."""
    return repeated_rows(lengths, counts, lambda lengths, left: _fill_row(lengths, left, widths, most))


def repeated_rows(lengths: Array, counts: Array, fill_row: Callable[[Array, Array], dict[int, int]]) -> Patterns:
    """Returns rows for all the pieces. `fill_row(lengths, left)` takes one row's from `left`, and counts them by kind.

    One row is filled, and repeated until one of its kinds runs out. So there are about as many patterns as kinds.
    """
    kinds = np.arange(len(counts))  # Those of which some pieces are left.
    left = counts.copy()
    patterns = []
    while len(kinds):
        taken = fill_row(lengths, left)
        more = min(int(left[kind]) // copies for kind, copies in taken.items())
        pattern: Pattern = None
        for kind, copies in taken.items():
            left[kind] -= more * copies
            pattern = pattern, int(kinds[kind]), copies
        patterns.append((pattern, more + 1))
        live = np.flatnonzero(left)
        kinds = kinds[live]
        lengths = lengths.take(live, axis=1)
        left = left[live]
    return patterns


def _fill_row(lengths: Array, left: Array, widths: tuple[int, int], most: int) -> dict[int, int]:
    """Takes one row's pieces from `left`: the longest, and then those that fill both sides of the rest most evenly."""
    sources, targets = lengths
    needs = [total / width for total, width in zip((lengths @ left).tolist(), widths, strict=True)]
    tighter = int(needs[1] >= needs[0])  # The side that needs more rows.
    crowded = int(left.sum()) > most * max(needs)
    source_room, target_room = widths
    taken: dict[int, int] = {}  # How many copies of each kind the row has.
    while most:
        fit = np.flatnonzero((sources <= source_room) & (targets <= target_room) & (left > 0))
        if not len(fit):
            break
        shares = sources[fit] * target_room, targets[fit] * source_room  # Of the room, over one denominator.
        if not taken:
            kind = fit[np.maximum(*shares).argmax()]
        elif crowded and most > 1:  # Rows run out of segments before slots, so each piece keeps to its part.
            kind = fit[np.abs(np.maximum(*shares) - source_room * target_room // most).argmin()]
        else:
            score = 4 * np.minimum(*shares) + shares[tighter]
            kind = fit[score.argmax()]
            if (sources[kind], targets[kind]) != (source_room, target_room) and source_room <= 3 * sources[kind]:
                keys = sources[fit] << 32 | targets[fit]
                rest = (source_room << 32 | target_room) - keys
                other = np.minimum(keys.searchsorted(rest), len(fit) - 1)
                exact = (keys[other] == rest) & ((keys != rest) | (left[fit] > 1))
                if exact.any():  # Two pieces fill the row to the last slot.
                    kind = fit[(score * exact).argmax()]
        source = int(sources[kind])
        target = int(targets[kind])
        # Copies make wide rows quick to plan. They take a third of the room, so the rest can even the sides out.
        copies = max(min(min(source_room // source, target_room // target, most) // 3, int(left[kind])), 1)
        taken[int(kind)] = taken.get(int(kind), 0) + copies
        left[kind] -= copies
        source_room -= copies * source
        target_room -= copies * target
        most -= copies
    return taken
