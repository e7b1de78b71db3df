"""Documents that were picked from a corpus, and those of several corpora end to end. Neither holds a token."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.documents import Documents
from jaxstream.order.arrays import digest, groups, offsets_of, spread


class Selection(Documents):
    """Any documents of a whole corpus, in any order and any number of times. `chunks` give `count` numbers in all."""

    def __init__(self, whole: Documents, count: int, chunks: Iterable[Array]) -> None:
        self._whole, self.ascending = whole, True
        self.numbers = np.empty(count, np.uint32 if whole.count < 2**32 else np.int64)
        self._offsets = np.zeros(count + 1, np.int64)
        first, last = 0, -1
        for numbers in filter(len, chunks):
            starts, stops = whole.bounds(numbers)
            stop = first + len(numbers)
            self.numbers[first:stop] = numbers
            self._offsets[first + 1 : stop + 1] = np.cumsum(stops - starts) + self._offsets[first]
            self.ascending &= bool(numbers[0] > last and (numbers[1:] > numbers[:-1]).all())
            first, last = stop, numbers[-1]
        self.tokens = int(self._offsets[-1])

    @cached_property
    def label(self) -> str:  # type: ignore[override]
        return f"{self._whole.label}, {self.count} documents selected as {digest(self.numbers)}"

    @property
    def whole(self) -> Documents:
        return self._whole

    @property
    def count(self) -> int:
        return len(self.numbers)

    def starts(self, documents: Array) -> Array:
        return self._offsets[documents]

    def locate(self, tokens: Array) -> Array:
        order, found = np.argsort(tokens), np.empty(len(tokens), np.int64)
        found[order] = self._offsets.searchsorted(tokens[order], "right") - 1  # In order, searches share cache lines.
        return found

    def in_whole(self, documents: Array) -> Array:
        return self.numbers[documents].astype(np.int64)

    def holding(self, numbers: Array) -> Array:
        """Those of these documents that have one of the whole corpus's `numbers`."""
        numbers = numbers[numbers < self._whole.count].astype(self.numbers.dtype)
        if not self.ascending:
            return np.flatnonzero(np.isin(self.numbers, numbers))
        found = self.numbers.searchsorted(numbers)
        inside = found < self.count
        return found[inside][self.numbers[found[inside]] == numbers[inside]]

    def on_tape(self, starts: Array, counts: Array) -> tuple[Array, Array, Array]:
        stops = starts + counts
        first, last = np.split(np.minimum(self.locate(np.concatenate([starts, stops - 1])), self.count - 1), 2)
        which, documents = spread(first, np.maximum(last - first, 0) + 1)
        numbers, follows = self.numbers[documents], which[1:] == which[:-1]
        # Documents that are neighbours in the whole corpus too make one stretch.
        opens = np.flatnonzero(np.append(len(which) > 0, ~follows | (numbers[1:] != numbers[:-1] + 1)))
        which, begin = which[opens], self._offsets[documents[opens]]
        low = np.maximum(begin, starts[which])
        high = stops[which]
        np.copyto(high[:-1], low[1:], where=which[1:] == which[:-1])
        return which, self._whole.starts(numbers[opens].astype(np.int64)) + (low - begin), high - low


class Joined(Documents):
    """The documents of whole corpora whose tapes lie end to end. None runs on from one corpus into the next."""

    def __init__(self, parts: list[Documents]) -> None:
        self._parts, self._starts = parts, offsets_of([part.tokens for part in parts])
        self.tokens = int(self._starts[-1])
        self.label = f", {len(parts)} corpora joined as {digest(self._starts)}"

    @cached_property
    def _firsts(self) -> Array:
        """Counting documents can take a scan, which windows never ask for."""
        return offsets_of([part.count for part in self._parts])

    @property
    def count(self) -> int:
        return int(self._firsts[-1])

    def _across(self, values: Array, given: Array, wanted: Array, ask: Callable[[Documents, Array], Array]) -> Array:
        """`given` and `wanted` are where the parts start, in the unit of the values and in that of the answers."""
        out = np.empty(len(values), np.int64)
        for number, members in groups(np.minimum(given.searchsorted(values, "right"), len(self._parts)) - 1):
            out[members] = ask(self._parts[number], values[members] - given[number]) + wanted[number]
        return out

    def starts(self, documents: Array) -> Array:
        return self._across(documents, self._firsts, self._starts, lambda part, within: part.starts(within))

    def locate(self, tokens: Array) -> Array:
        return self._across(tokens, self._starts, self._firsts, lambda part, within: part.locate(within))
