"""Batches after batches: repeats and stages."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.batches.base import Batches
from jaxstream.batches.part import Part, RowChoice
from jaxstream.checks import Array
from jaxstream.rows.mixing import check_agree
from jaxstream.rows.node import Hits, Node, Places, Query, Usage, scaled
from jaxstream.rows.plan import Spec
from jaxstream.rows.repeating import Repeating


def distinct(specs: Iterable[dict[str, Spec]]) -> list[dict[str, Spec]]:
    return list({tuple(sorted(spec.items())): spec for spec in specs}.values())


class RepeatedBatches(Repeating, Batches):
    def _plan(self, steps: Places, choice: RowChoice) -> list[Part]:
        return self._parent._plan(self._inner(steps), choice)


class Chained(Batches):
    def __init__(self, first: Batches, later: Batches, at: int | None) -> None:
        if not isinstance(later, Batches):
            raise TypeError(f"then() takes batches, not {type(later).__name__}; call batch() on it first")
        if at is None and first._size is None:
            raise ValueError("the first stage is endless; give the step at which the next begins, as at=")
        self.first, self.later = first, later
        self.at = len(first) if at is None else checks.integer("at", at, 0, first._end)
        if first.specs and later.specs:
            check_agree({"first": first.specs[0], "next": later.specs[0]}, shapes=False, what="stage")

    @property
    def _size(self) -> int | None:
        return None if self.later._size is None else self.at + self.later._size

    @property
    def _parents(self) -> Sequence[Node]:
        return self.first, self.later

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return distinct([*(self.first.specs if self.at else []), *self.later.specs])

    def _plan(self, steps: Places, choice: RowChoice) -> list[Part]:
        parts: dict[int, Part] = {}
        early = steps.position < self.at
        for stage, start, chosen in ((self.first, 0, early), (self.later, self.at, ~early)):
            if len(members := np.flatnonzero(chosen)):
                planned = stage._plan(steps[members].moved(steps.position[members] - start), choice)
                parts.update(zip(members.tolist(), planned, strict=True))
        return [parts[i] for i in range(len(steps))]

    def _history(self, count: int) -> dict[str, Any]:
        if count <= self.at:
            return self.first._history(count)
        epochs, last = self._in_epochs(count - 1)
        return {
            "next stage from step": self.at,
            "first stage": self.first._history(max(epochs * (self.first._size or 0) + self.at, 1)),
            "next stage": self.later._history(max(epochs * (self.later._size or 0) + last + 1 - self.at, 1)),
            **self._wrapped(count, first=self.first._size),
        }

    def _usage(self, count: int) -> Usage:
        def within(steps: int) -> Usage:
            return self.first._usage(min(steps, self.at)) + self.later._usage(max(steps - self.at, 0))

        epochs, rest = self._in_epochs(count)
        return within(rest) + (scaled(within(len(self)), epochs) if epochs else Counter())

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        parts = []
        for stage, offset, end in ((self.first, 0, self.at), (self.later, self.at, stop)):
            low, high = max(start, offset) - offset, min(stop, end) - offset
            if low < high and source in stage._sources():
                hits = stage._find(query, source, epochs, low, high).between(low, high)
                parts.append(hits._replace(position=hits.position + offset))
        return Hits.join(parts)

    def __repr__(self) -> str:
        return f"{self.first!r}.then({self.later!r}, at={self.at})"
