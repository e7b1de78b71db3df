"""Repetition, which is the same arithmetic for rows and for batches."""

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.rows.node import Hits, Node, Places, Query

MAX_FOUND = 10**8


class Repeating(Node):
    """It has no history of its own, so a run can be given more epochs when it is restored."""

    def __init__(self, parent: Node, epochs: int | None) -> None:
        if parent._size is None:
            raise ValueError("this is endless already; repeat it once only")
        if parent._size == 0 and epochs is None:
            raise ValueError(f"cannot repeat without end what is empty: {parent!r}")
        self.parent, self._each = parent, parent._size
        self.epochs = None if epochs is None else checks.integer("epochs", epochs, 0, LIMIT // max(self._each, 1))

    @property
    def _size(self) -> int | None:
        return None if self.epochs is None else self.epochs * self._each

    def _inner(self, places: Places) -> Places:
        turn, position = np.divmod(places.position, self._each)
        if self.epochs is None:
            return Places(position, turn, turn)
        return Places(position, places.epoch * self.epochs + turn, places.order_epoch * self.epochs + turn)

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if start >= stop:
            return Hits.join([])
        each, parts = self._each, []
        first, last = start // each, (stop - 1) // each
        if (last - first) * len(epochs) * len(query.documents) > MAX_FOUND:
            raise ValueError(f"those steps span {last - first + 1} epochs, too many to list; look in fewer steps")
        # The first and last epochs go alone, so that a scan covers no more than was asked for.
        for low, high in dict.fromkeys([(first, first + 1), (first + 1, last), (last, last + 1)]):
            if low < high:
                inner = (epochs[:, None] * (self.epochs or 0) + np.arange(low, high)).ravel()
                span = max(start - low * each, 0), min(stop - (high - 1) * each, each)
                hits = self.parent._find(query, source, inner, *span)
                turn, repeat = np.divmod(hits.turn, high - low)
                parts.append(hits._replace(turn=turn, position=hits.position + (low + repeat) * each))
        return Hits.join(parts)

    def __repr__(self) -> str:
        return f"{self.parent!r}.repeat({'' if self.epochs is None else self.epochs})"
