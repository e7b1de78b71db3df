"""A second order for things that are stored in runs, such as an index's records by length."""

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, stable_order


class Regrouping:
    """Runs of counts[i] places lie end to end. Ranks number the same places with the runs sorted by their labels.

    >>> Regrouping(np.array([2, 1, 2]), np.array([1, 0, 1])).places(np.arange(5)).tolist()
    [2, 0, 1, 3, 4]
    """

    def __init__(self, counts: Array, labels: Array) -> None:
        self._order = stable_order(labels)
        self._first_place = offsets_of(counts)
        self._first_rank = offsets_of(counts[self._order])
        self._shift = np.empty(len(counts), np.int64)
        self._shift[self._order] = self._first_place[self._order] - self._first_rank[:-1]
        self._moves = bool(self._shift.any())

    def places(self, ranks: Array) -> Array:
        if not self._moves:
            return ranks
        return ranks + self._shift[self._order[self._first_rank.searchsorted(ranks, "right") - 1]]

    def ranks(self, places: Array) -> Array:
        return places - self._shift[self._first_place.searchsorted(places, "right") - 1]
