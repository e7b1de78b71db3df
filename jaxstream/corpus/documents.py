"""Where the documents of a corpus start: from its shards' indexes, from a delimiter, or from those of a larger one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.shard import Delimiter, Index
from jaxstream.order.arrays import groups, offsets_of, spread
from jaxstream.storage.client import Store
from jaxstream.storage.indexcache import Integers, cached_integers
from jaxstream.storage.pool import each
from jaxstream.storage.recording import identity
from jaxstream.storage.tape import Tape

_SCAN = 1 << 22


class Documents(ABC):
    tokens: int
    """How many tokens the documents hold."""

    label = ""
    """What sets a view apart from the whole corpus. It is part of the fingerprint."""

    @property
    def whole(self) -> "Documents":
        """The documents of the corpus that these are a view of."""
        return self

    @property
    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def starts(self, documents: Array) -> Array:
        """The first token of each document. Document `count` starts at the end."""

    @abstractmethod
    def locate(self, tokens: Array) -> Array:
        """The document that holds each token."""

    def in_whole(self, documents: Array) -> Array:
        """The numbers that these documents have in `whole`."""
        return documents

    def on_tape(self, starts: Array, counts: Array) -> tuple[Array, Array, Array]:
        """The stretches of the tape that hold these ranges of tokens: each one's range, start and count."""
        return np.arange(len(starts)), starts, counts

    def bounds(self, documents: Array) -> tuple[Array, Array]:
        both = self.starts(np.column_stack([documents, documents + 1]).ravel())
        return both[0::2], both[1::2]

    def touching(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """(range, document) for the documents that overlap each non-empty range of tokens."""
        first, last = np.split(self.locate(np.concatenate([starts, stops - 1])), 2)
        return spread(first, np.maximum(last - first + 1, 0))

    def cuts(self, starts: Array, stops: Array) -> tuple[Array, Array]:
        """(range, token) for each document start that lies strictly inside a range."""
        which, documents = self.touching(starts, stops)
        tokens = self.starts(documents)
        inside = (tokens > starts[which]) & (tokens < stops[which])
        return which[inside], tokens[inside]


class Indexed(Documents):
    def __init__(self, tape: Tape, indexes: list[Index], store: Store | None = None) -> None:
        self._tape, self._indexes, self._store, self.tokens = tape, indexes, store, tape.count

    @cached_property
    def _firsts(self) -> Array:
        slow = self._tape.remote and not all(index.knows_count for index in self._indexes)

        def count() -> Array:
            return offsets_of(each(lambda index: index.count, self._indexes, concurrent=slow)).astype("<i8")

        def write(out: BinaryIO) -> None:
            out.write(count().data)

        name = identity(index.file for index in self._indexes) if slow else None
        return cached_integers(f"documents {name}", write, self._store) if name else count()

    @property
    def count(self) -> int:
        return int(self._firsts[-1])

    def _by_shard(self, shards: Array, values: Array, look_up: Callable[[int, Array], Array]) -> Array:
        out = np.empty(len(values), np.int64)

        def fill(group: tuple[int, Array]) -> None:
            out[group[1]] = look_up(group[0], values[group[1]])

        each(fill, groups(shards), concurrent=self._tape.remote)
        return out

    def _is_merged(self, asked: int) -> bool:
        """Asking each of many local shards in turn costs more than holding all their offsets, up to 128 MiB."""
        many = asked > 4096 and len(self._indexes) > 64 and not self._tape.remote and self.count <= 1 << 24
        return many or "_offsets" in self.__dict__

    @cached_property
    def _offsets(self) -> Array:
        shards = zip(self._indexes, self._tape.starts.tolist(), strict=False)
        return np.concatenate(
            [*(index.starts(np.arange(index.count)) + first for index, first in shards), [self.tokens]]
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_offsets"}

    def starts(self, documents: Array) -> Array:
        if "_offsets" in self.__dict__:
            return self._offsets[documents]
        if len(self._indexes) < 2:
            return self._indexes[0].starts(documents) if self._indexes else np.zeros_like(documents)
        shards = np.minimum(np.searchsorted(self._firsts, documents, "right"), len(self._indexes)) - 1
        within = self._by_shard(shards, documents - self._firsts[shards], lambda n, d: self._indexes[n].starts(d))
        return within + self._tape.starts[shards]

    def locate(self, tokens: Array) -> Array:
        if self._is_merged(len(tokens)):
            return self._offsets.searchsorted(tokens, "right") - 1
        shards = self._tape.column_of(tokens)
        within = self._by_shard(shards, tokens - self._tape.starts[shards], lambda n, t: self._indexes[n].locate(t))
        return within + self._firsts[shards]


class Scanned(Documents):
    """Documents marked by a delimiter, which may straddle files. The first use scans once and caches."""

    def __init__(self, tape: Tape, delimiter: Delimiter, key: Callable[[], str], store: Store | None = None) -> None:
        self._tape, self._delimiter, self._key, self.tokens = tape, delimiter, key, tape.count
        self._store = store

    @cached_property
    def _offsets(self) -> Integers:
        return Integers(f"delimiters {self._delimiter} {self._key()}", self._scan, self._store)

    def _scan(self, out: BinaryIO) -> None:
        total = self._tape.count

        def found(first: int) -> Array:
            tokens = self._tape.read(np.array([first]), np.array([min(_SCAN, total - first)]))
            starts = np.flatnonzero(tokens == self._delimiter.id) + first + (not self._delimiter.leads)
            return starts[(starts > 0) & (starts < total)]

        out.write(np.zeros(1, "<i8").data)
        for first in range(0, total, 16 * _SCAN):
            chunks = range(first, min(first + 16 * _SCAN, total), _SCAN)
            out.write(np.concatenate(each(found, chunks, concurrent=self._tape.remote)).astype("<i8").data)
        if total:
            out.write(np.array([total], "<i8").data)

    @property
    def count(self) -> int:
        return len(self._offsets) - 1

    def starts(self, documents: Array) -> Array:
        return self._offsets[documents]

    def locate(self, tokens: Array) -> Array:
        return self._offsets.count_to(tokens) - 1

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_offsets"}


class Part(Documents):
    """Consecutive documents of a corpus."""

    def __init__(self, parent: Documents, documents: range) -> None:
        before = parent._documents.start if isinstance(parent, Part) else 0
        self._parent: Documents = parent._parent if isinstance(parent, Part) else parent
        self._documents: range = range(before + documents.start, before + documents.stop)
        self._first, stop = self._parent.starts(np.array([self._documents.start, self._documents.stop])).tolist()
        self.tokens = stop - self._first
        self.label = f"{self._parent.label}, documents {self._documents.start} to {self._documents.stop}"

    @property
    def whole(self) -> Documents:
        return self._parent.whole

    @property
    def count(self) -> int:
        return len(self._documents)

    def starts(self, documents: Array) -> Array:
        return self._parent.starts(documents + self._documents.start) - self._first

    def locate(self, tokens: Array) -> Array:
        return self._parent.locate(tokens + self._first) - self._documents.start

    def in_whole(self, documents: Array) -> Array:
        return self._parent.in_whole(documents + self._documents.start)

    def on_tape(self, starts: Array, counts: Array) -> tuple[Array, Array, Array]:
        return self._parent.on_tape(starts + self._first, counts)
