"""`repeat`, for rows and for batches."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.node import Node, ParentSpan, Places, refuse_streams
from jaxstream.pipeline.traits import Sharing, Traits


@dataclass(frozen=True, eq=False, repr=False)
class Repeated(Node):
    """Whole epochs have no history of their own, so a run can be given more epochs when it is restored."""

    epochs: Fraction | int | None

    def __post_init__(self) -> None:
        if self.parent.size is None:
            refuse_streams(self.parent, "repeat")
            raise ValueError("this is endless already; repeat it once only")
        if self.epochs is not None:
            checks.integer("epochs", math.ceil(self.epochs), 0, LIMIT // max(self._each, 1))
        elif not self._each:
            raise ValueError(f"cannot repeat without end what is empty: {self.parent!r}")

    @cached_property
    def _each(self) -> int:
        return self.parent.end

    @cached_property
    def _begun(self) -> int:
        """The epochs that are begun, whether or not the last is finished. It is 0 if they have no end."""
        return -(-(self.size or 0) // max(self._each, 1))

    @cached_property
    def size(self) -> int | None:
        if self.epochs is None:
            return None
        return math.floor(self.epochs * self._each + Fraction(1, 2))  # Halves round up, as in a split.

    def plan(self, places: Places) -> Pieces:
        own_epoch, position = np.divmod(places.position, self._each)
        epoch = places.epoch * self._begun + own_epoch
        order_epoch = places.order_epoch * self._begun + own_epoch
        return self.parent.plan(replace(places, position=position, epoch=epoch, order_epoch=order_epoch))

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if start >= stop:
            return Hits.join([])
        each = self._each
        first = start // each
        last = (stop - 1) // each
        query.will_list((last - first) * len(epochs))
        parts = []
        # The first and last epochs go alone, so that a scan covers no more than was asked for.
        for low, high in dict.fromkeys([(first, first + 1), (first + 1, last), (last, last + 1)]):
            if low < high:
                inner = (epochs[:, None] * self._begun + np.arange(low, high)).ravel()
                begin = max(start - low * each, 0)
                end = min(stop - (high - 1) * each, each)
                hits = self.parent.look_up(query, source, inner, begin, end)
                epoch_index, own_epoch = np.divmod(hits.epoch_index, high - low)
                parts.append(hits._replace(epoch_index=epoch_index, position=hits.position + (low + own_epoch) * each))
        return Hits.join(parts)

    def history(self, count: int) -> Any:
        outer_epochs, last = self.in_epochs(count - 1)
        if not outer_epochs or self.end == self._begun * self._each:
            return self.parent.history(count)
        # A last epoch that is cut short moves all that comes after it, when these are repeated in their turn.
        reached = min(outer_epochs * self._begun * self._each + last + 1, LIMIT)
        return {"repeated for": self.size, "of": self.parent.history(reached)}

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        if start >= stop:
            return []
        first, begin = divmod(start, self._each)
        last, end = divmod(stop, self._each)
        span = ParentSpan(self.parent, begin, end, first_epoch=not first, interrupts=True)
        if first == last:
            return [span]
        return [
            replace(span, stop=self._each),
            replace(span, start=0, stop=self._each * (last > first + 1), times=last - first - 1, first_epoch=False),
            replace(span, start=0, first_epoch=False),
        ]

    @cached_property
    def traits(self) -> Traits:
        below = self.parent.traits.shifted(0)
        return replace(below, sharing=Sharing.ANY) if self.end > self._each else below

    def __repr__(self) -> str:
        if self.epochs is None:
            return f"{self.parent!r}.repeat()"
        return f"{self.parent!r}.repeat({float(self.epochs) if self.epochs % 1 else int(self.epochs)})"
