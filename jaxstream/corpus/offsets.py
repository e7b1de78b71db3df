"""`Offsets`: where documents start. A slice, a selection or a concatenation of offsets is `Offsets` again.

The tokens of a whole corpus lie on one tape. A view numbers its own tokens and documents from 0, and `on_tape` and
`in_whole` translate those numbers back.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import BinaryIO

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import groups, offsets_of, spread
from jaxstream.perprocess import PerProcess
from jaxstream.saved import corpora
from jaxstream.storage.client import Store
from jaxstream.storage.indexcache import cached_integers
from jaxstream.storage.pool import each

_CHUNK = 1 << 15  # The working arrays of this many documents stay in cache, and add little to a view's own size.


def chunks(count: int) -> Iterator[Array]:
    """Yields the numbers from 0 to `count`, a bounded number at a time."""
    for first in range(0, count, _CHUNK):
        yield np.arange(first, min(first + _CHUNK, count))


class Offsets(ABC):
    """Where each of `count` documents starts among `tokens` tokens. The defaults are those of a whole corpus."""

    tokens: int
    label = ""
    """What sets these documents apart from those of the files alone. It is part of the fingerprint."""
    remote = False
    """Whether a look-up may wait for a store."""
    needs_pass = False
    """Whether it takes a pass over the files even to count the documents."""
    renumbered = False
    """Whether users know the documents by the numbers of the whole corpus. A slice counts its own from 0."""
    ascending = True
    """Whether the documents are in the order of the whole corpus, with none twice."""

    @property
    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def starts(self, documents: Array) -> Array:
        """Returns the first token of each document. Document `count` starts at the end."""

    @abstractmethod
    def locate(self, tokens: Array) -> Array:
        """Returns the document that holds each token."""

    @property
    def identity(self) -> str | None:
        """A name for these offsets under which their count can be kept, if a change to their file would change it."""
        return None

    @property
    def whole(self) -> "Offsets":
        """The documents of the corpus that these are a view of."""
        return self

    @property
    def numbers(self) -> range | Array:
        """The numbers that all these documents have in `whole`."""
        return range(self.count)

    def in_whole(self, documents: Array) -> Array:
        """Returns the numbers that some of these documents have in `whole`."""
        return documents

    def of_whole(self, numbers: Array) -> Array:
        """Returns the documents that have one of these numbers in `whole`."""
        return numbers[numbers < self.count]

    def holding(self, numbers: Array) -> Array:
        """Returns the documents that users know by one of these numbers."""
        return numbers[numbers < self.count]

    def on_tape(self, starts: Array, counts: Array) -> tuple[Array, Array, Array]:
        """Returns the stretches of the tape that hold these ranges of tokens: each one's range, start and count."""
        return np.arange(len(starts)), starts, counts

    def slice(self, documents: range) -> "Offsets":
        """Returns a run of these documents."""
        return SlicedOffsets(self, documents)

    def select(self, count: int, documents: Iterable[Array]) -> "Offsets":
        """Returns any `count` of these documents, whose numbers come a chunk at a time."""
        return SelectedOffsets(self.whole, count, map(self.in_whole, documents))

    def bounds(self, documents: Array) -> tuple[Array, Array]:
        """Returns the first token of each document, and the first after it."""
        both = self.starts(np.column_stack([documents, documents + 1]).ravel())
        return both[0::2], both[1::2]

    def touching(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Returns (range, document) for the documents that overlap each non-empty range of tokens."""
        first, last = np.split(self.locate(np.concatenate([starts, stops - 1])), 2)
        return spread(first, np.maximum(last - first + 1, 0))

    def cuts(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Returns (range, token) for each document start that lies strictly inside a range."""
        which, documents = self.touching(starts, stops)
        tokens = self.starts(documents)
        inside = (tokens > starts[which]) & (tokens < stops[which])
        return which[inside], tokens[inside]


class ConcatenatedOffsets(Offsets):
    """The documents of shards or of whole corpora whose tokens lie end to end. None runs on into the next part."""

    def __init__(self, parts: Sequence[Offsets], store: Store | None = None, label: str = "") -> None:
        self._parts = parts
        self._store = store
        self._merged: PerProcess[Array] = PerProcess()
        self._first_tokens = offsets_of([part.tokens for part in parts])
        self.tokens = int(self._first_tokens[-1])
        self.label = label
        self.remote = any(part.remote for part in parts)

    @cached_property
    def _first_documents(self) -> Array:
        """Counting documents can take a pass over the files, which windows never ask for."""
        if not (self.remote and any(part.needs_pass for part in self._parts)):
            return offsets_of([part.count for part in self._parts])

        def count() -> Array:
            return offsets_of(each(lambda part: part.count, self._parts, concurrent=True)).astype("<i8")

        def write(out: BinaryIO) -> None:
            out.write(count().data)

        names = [part.identity or "" for part in self._parts]
        return cached_integers(" ".join(["documents", *names]), write, self._store) if all(names) else count()

    @property
    def count(self) -> int:
        return int(self._first_documents[-1])

    def _all_starts(self) -> Array:
        firsts = self._first_tokens.tolist()
        starts = [part.starts(np.arange(part.count)) + first for part, first in zip(self._parts, firsts, strict=False)]
        return np.concatenate([*starts, [self.tokens]])

    def _by_part(self, values: Array, given: Array, wanted: Array, ask: Callable[[Offsets, Array], Array]) -> Array:
        """`given` and `wanted` are where the parts start, in the unit of the values and in that of the answers."""
        out = np.zeros(len(values), np.int64)

        def fill(group: tuple[int, Array]) -> None:
            number, members = group
            out[members] = ask(self._parts[number], values[members] - given[number]) + wanted[number]

        by_part = groups(np.minimum(given.searchsorted(values, "right"), len(self._parts)) - 1)
        if self.remote:
            each(fill, by_part, concurrent=True)
        elif self._parts:
            for group in by_part:
                fill(group)
        return out

    def starts(self, documents: Array) -> Array:
        if self._merged.value is not None:
            return self._merged.value[documents]
        if len(self._parts) == 1:
            return self._parts[0].starts(documents)
        return self._by_part(documents, self._first_documents, self._first_tokens, lambda part, n: part.starts(n))

    def locate(self, tokens: Array) -> Array:
        # Asking each of many local parts in turn costs more than holding all their offsets, up to 128 MiB.
        many = len(tokens) > 4096 and len(self._parts) > 64 and not self.remote and self.count <= 1 << 24
        if many or self._merged.value is not None:
            return self._merged.get(self._all_starts).searchsorted(tokens, "right") - 1
        return self._by_part(tokens, self._first_tokens, self._first_documents, lambda part, n: part.locate(n))


class SlicedOffsets(Offsets):
    """Consecutive documents of a whole corpus."""

    def __init__(self, whole: Offsets, documents: range) -> None:
        self._whole = whole
        self._documents = documents
        self._first_token, stop = whole.starts(np.array([documents.start, documents.stop])).tolist()
        self.tokens = stop - self._first_token
        self.label = whole.label + corpora.slice_label(documents)

    @property
    def count(self) -> int:
        return len(self._documents)

    def starts(self, documents: Array) -> Array:
        return self._whole.starts(self.in_whole(documents)) - self._first_token

    def locate(self, tokens: Array) -> Array:
        return self._whole.locate(tokens + self._first_token) - self._documents.start

    @property
    def whole(self) -> Offsets:
        return self._whole

    @property
    def numbers(self) -> range:
        return self._documents

    def in_whole(self, documents: Array) -> Array:
        return documents + self._documents.start

    def of_whole(self, numbers: Array) -> Array:
        return numbers[(numbers >= self._documents.start) & (numbers < self._documents.stop)] - self._documents.start

    def on_tape(self, starts: Array, counts: Array) -> tuple[Array, Array, Array]:
        return np.arange(len(starts)), starts + self._first_token, counts

    def slice(self, documents: range) -> Offsets:
        first = self._documents.start
        return SlicedOffsets(self._whole, range(first + documents.start, first + documents.stop))


class SelectedOffsets(Offsets):
    """Any documents of a whole corpus, in any order and any number of times. It holds 12 bytes for each."""

    renumbered = True

    def __init__(self, whole: Offsets, count: int, documents: Iterable[Array]) -> None:
        self._whole = whole
        self._numbers = np.empty(count, np.uint32 if whole.count < 2**32 else np.int64)
        self._starts = np.zeros(count + 1, np.int64)
        first = 0
        last = -1
        for numbers in filter(len, documents):
            starts, stops = whole.bounds(numbers)
            stop = first + len(numbers)
            self._numbers[first:stop] = numbers
            self._starts[first + 1 : stop + 1] = np.cumsum(stops - starts) + self._starts[first]
            self.ascending &= bool(numbers[0] > last and (numbers[1:] > numbers[:-1]).all())
            first = stop
            last = numbers[-1]
        self.tokens = int(self._starts[-1])

    @cached_property
    def label(self) -> str:  # type: ignore[override]
        return self._whole.label + corpora.selection_label(self._numbers)

    @property
    def count(self) -> int:
        return len(self._numbers)

    def starts(self, documents: Array) -> Array:
        return self._starts[documents]

    def locate(self, tokens: Array) -> Array:
        order = np.argsort(tokens)  # In order, the searches share cache lines.
        found = np.empty(len(tokens), np.int64)
        found[order] = self._starts.searchsorted(tokens[order], "right") - 1
        return found

    @property
    def whole(self) -> Offsets:
        return self._whole

    @property
    def numbers(self) -> Array:
        return self._numbers

    def in_whole(self, documents: Array) -> Array:
        return self._numbers[documents].astype(np.int64)

    def holding(self, numbers: Array) -> Array:
        return self.of_whole(numbers)

    def of_whole(self, numbers: Array) -> Array:
        numbers = numbers[numbers < self._whole.count].astype(self._numbers.dtype)
        if not self.ascending:
            return np.flatnonzero(np.isin(self._numbers, numbers))
        found = self._numbers.searchsorted(numbers)
        inside = found < self.count
        return found[inside][self._numbers[found[inside]] == numbers[inside]]

    def on_tape(self, starts: Array, counts: Array) -> tuple[Array, Array, Array]:
        stops = starts + counts
        first, last = np.split(np.minimum(self.locate(np.concatenate([starts, stops - 1])), self.count - 1), 2)
        which, documents = spread(first, np.maximum(last - first, 0) + 1)
        numbers = self._numbers[documents]
        # Documents of one range that are neighbours in the whole corpus too make one stretch.
        apart = (which[1:] != which[:-1]) | (numbers[1:] != numbers[:-1] + 1)
        opens = np.flatnonzero(np.append(len(which) > 0, apart))
        which = which[opens]
        begin = self._starts[documents[opens]]
        low = np.maximum(begin, starts[which])
        high = stops[which]
        np.copyto(high[:-1], low[1:], where=which[1:] == which[:-1])
        return which, self._whole.starts(numbers[opens].astype(np.int64)) + (low - begin), high - low

    def slice(self, documents: range) -> Offsets:
        return self.select(len(documents), (chunk + documents.start for chunk in chunks(len(documents))))
