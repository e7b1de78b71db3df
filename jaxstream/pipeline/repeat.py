"""`repeat`, for rows and for batches."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces
from jaxstream.order.shares import exact_weight
from jaxstream.pipeline.node import Hits, Node, Places, Query, Usage


class TooManyEpochs(ValueError):
    """A query would list more than it may: `listed` occurrences."""

    def __init__(self, listed: int, epochs: int = 0) -> None:
        super().__init__(f"those steps span {epochs} epochs, too many to list; look in fewer steps")
        self.listed = listed


class Repeated(Node):
    """Whole epochs have no history of their own, so a run can be given more epochs when it is restored."""

    def __init__(self, parent: Node, epochs: float | None) -> None:
        if parent.size is None:
            raise ValueError("this is endless already; repeat it once only")
        if parent.size == 0 and epochs is None:
            raise ValueError(f"cannot repeat without end what is empty: {parent!r}")
        self.parents, self._each = [parent], parent.size
        self.epochs, self.size = epochs, None
        self._begun = 0  # The epochs that are begun, whether or not the last is finished.
        if epochs is not None:
            fractional = isinstance(epochs, float | np.floating | Fraction)
            exact = exact_weight("epochs", epochs) if fractional else checks.integer("epochs", epochs)
            checks.integer("epochs", math.ceil(exact), 0, LIMIT // max(self._each, 1))
            self.size = math.floor(exact * self._each + Fraction(1, 2))  # Halves round up, as in a split.
            self._begun = -(-self.size // max(self._each, 1))
            self.epochs = float(exact) if exact % 1 else int(exact)
        self.again = self.end > self._each

    def plan(self, places: Places) -> Pieces:
        turn, position = np.divmod(places.position, self._each)
        epoch, order_epoch = (outer * self._begun + turn for outer in (places.epoch, places.order_epoch))
        return self.parent.plan(Places(position, epoch, order_epoch, places.choice))

    def over(self, parents: Sequence[Node]) -> Node:
        return Repeated(parents[0], self.epochs)

    def drawn(self, start: int, stop: int) -> list[tuple[Node, int, int]]:
        before = start // self._each * self._each
        if stop - before > self._each:
            return [(self.parent, 0, self._each)]
        return [(self.parent, start - before, stop - before)]

    def history(self, count: int) -> Any:
        turns, last = self.in_epochs(count - 1)
        if not turns or self.end == self._begun * self._each:
            return self.parent.history(count)
        # A last epoch that is cut short moves all that comes after it, when these are repeated in their turn.
        reached = min(turns * self._begun * self._each + last + 1, LIMIT)
        return {"repeated for": self.size, "of": self.parent.history(reached)}

    def usage(self, count: int) -> Usage:
        return self.over_epochs(self.parent.usage, count)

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
                inner = (epochs[:, None] * self._begun + np.arange(low, high)).ravel()
                span = max(start - low * each, 0), min(stop - (high - 1) * each, each)
                hits = self.parent.look_up(query, source, inner, *span)
                turn, repeat = np.divmod(hits.turn, high - low)
                parts.append(hits._replace(turn=turn, position=hits.position + (low + repeat) * each))
        return Hits.join(parts)

    def __repr__(self) -> str:
        return f"{self.parent!r}.repeat({'' if self.epochs is None else self.epochs})"
