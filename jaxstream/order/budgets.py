"""Rows of pieces that count against several budgets at once. It uses integers only, so every machine plans alike."""

from collections import Counter
from fractions import Fraction

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.packing import Patterns
from jaxstream.order.pairs import repeated_rows

_GOLDEN = 40503  # 2**16 over the golden ratio, whose multiples are spread evenly.
_SWAPS = 3  # Pieces of a row that may be exchanged for better ones.
_STEEPNESS = 12  # The power of a budget's share of the tightest one's need by which its slots are valued.


def budget_patterns(lengths: Array, counts: Array, budgets: list[int], most: int) -> Patterns:
    """Returns rows for counts[k] pieces of lengths[:, k], with up to `most` in a row, and no side over its budget.

    A row is often a whole batch, so each is a cross-section of the pieces, and not a set of like ones.
    """
    sizes = np.vstack([lengths, np.ones(len(counts), np.int64)])  # The number of pieces is one more budget.
    widths = np.array([*budgets, most])
    return repeated_rows(sizes, counts, lambda sizes, left: _BudgetedRow(sizes, left, widths).filled())


class _BudgetedRow:
    """One row, which takes its pieces from `left`."""

    def __init__(self, sizes: Array, left: Array, widths: Array) -> None:
        self._sizes = sizes
        self._left = left
        self._room = widths.copy()
        self._kinds: list[int] = []
        totals = (sizes @ left).tolist()
        needs = [Fraction(total, width) for total, width in zip(totals, widths.tolist(), strict=True)]  # In rows.
        self._usual_count = round(totals[-1] / max(*needs, 1))
        shares = [(need / max(needs)).limit_denominator(1024) for need in needs]
        weights = [
            int(share**_STEEPNESS * 2**40 / width) + 1 for share, width in zip(shares, widths.tolist(), strict=True)
        ]
        self._value = np.array(weights) @ sizes  # What each kind is worth, mostly by the budgets that are tightest.

    def filled(self) -> dict[int, int]:
        """Returns how many copies of each kind the row has.

        The largest piece goes first, since it would be hardest to place at the end. Then comes a cross-section, and
        then whatever fills the rest best.
        """
        self._take(int(self._value.argmax()))
        self._take_cross_section(self._usual_count - 2)
        self._take_best()
        count = len(self._kinds)
        for place in sorted({count - 1 - swap * count // _SWAPS for swap in range(_SWAPS)} - {0}):
            if not self._room[:-1].any():
                break
            self._give_back(place)
            self._take(self._best())
        self._take_best()
        return Counter(self._kinds)

    def _take_cross_section(self, count: int) -> None:
        """Takes up to so many pieces, evenly spaced among those that are left."""
        if count < 1:
            return
        ends = self._left.cumsum()
        total = int(ends[-1])
        phase = total * (total * _GOLDEN % 2**16) >> 16
        kinds = ends.searchsorted((np.arange(count) * total + phase) // count, "right")
        kinds = kinds[
            np.argsort(np.arange(count) * _GOLDEN % 2**16, kind="stable")
        ]  # If not all fit, any may stay out.
        used = self._sizes[:, kinds].cumsum(axis=1)
        kinds = kinds[(used <= self._room[:, None]).all(axis=0)]
        np.subtract.at(self._left, kinds, 1)
        self._room -= self._sizes[:, kinds].sum(axis=1)
        self._kinds += kinds.tolist()

    def _take_best(self) -> None:
        while self._room[-1]:
            kind = self._best()
            if kind < 0:
                return
            self._take(kind)

    def _best(self) -> int:
        """Returns the kind of most value that fits, or -1 if none does."""
        fits = self._left > 0
        for sizes, room in zip(self._sizes[:-1], self._room.tolist(), strict=False):
            fits &= sizes <= room
        kind = int((self._value * fits).argmax())
        return kind if fits[kind] else -1

    def _take(self, kind: int) -> None:
        self._kinds.append(kind)
        self._left[kind] -= 1
        self._room -= self._sizes[:, kind]

    def _give_back(self, place: int) -> None:
        kind = self._kinds.pop(place)
        self._left[kind] += 1
        self._room += self._sizes[:, kind]
