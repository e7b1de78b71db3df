"""`repeat`, for rows and for batches."""

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces
from jaxstream.pipeline.node import Hits, Node, Places, Query


class TooManyEpochs(ValueError):
    """A query would list more than it may: `listed` occurrences."""

    def __init__(self, listed: int, epochs: int = 0) -> None:
        super().__init__(f"those steps span {epochs} epochs, too many to list; look in fewer steps")
        self.listed = listed


class Repeated(Node):
    """It has no history of its own, so a run can be given more epochs when it is restored."""

    def __init__(self, parent: Node, epochs: int | None) -> None:
        if parent.size is None:
            raise ValueError("this is endless already; repeat it once only")
        if parent.size == 0 and epochs is None:
            raise ValueError(f"cannot repeat without end what is empty: {parent!r}")
        self.parents, self._each = [parent], parent.size
        self.epochs = None if epochs is None else checks.integer("epochs", epochs, 0, LIMIT // max(self._each, 1))
        self.size = None if self.epochs is None else self.epochs * self._each
        self.again = self.end > self._each

    def plan(self, places: Places) -> Pieces:
        turn, position = np.divmod(places.position, self._each)
        epoch, order_epoch = (outer * (self.epochs or 0) + turn for outer in (places.epoch, places.order_epoch))
        return self.parent.plan(Places(position, epoch, order_epoch, places.choice))

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if start >= stop:
            return Hits.join([])
        each, parts = self._each, []
        first, last = start // each, (stop - 1) // each
        if (listed := (last - first) * len(epochs) * len(query.documents)) > query.most:
            raise TooManyEpochs(listed, last - first + 1)
        # The first and last epochs go alone, so that a scan covers no more than was asked for.
        for low, high in dict.fromkeys([(first, first + 1), (first + 1, last), (last, last + 1)]):
            if low < high:
                inner = (epochs[:, None] * (self.epochs or 0) + np.arange(low, high)).ravel()
                span = max(start - low * each, 0), min(stop - (high - 1) * each, each)
                hits = self.parent.find(query, source, inner, *span)
                turn, repeat = np.divmod(hits.turn, high - low)
                parts.append(hits._replace(turn=turn, position=hits.position + (low + repeat) * each))
        return Hits.join(parts)

    def __repr__(self) -> str:
        return f"{self.parent!r}.repeat({'' if self.epochs is None else self.epochs})"
