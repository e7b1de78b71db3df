"""What every token format boils down to: a column of tokens, and perhaps an index of its documents."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.offsets import Offsets
from jaxstream.saved import corpora
from jaxstream.storage.column import BaseColumn, Column
from jaxstream.storage.files import DataError, File
from jaxstream.storage.recording import identity

CHUNK = 1 << 20
"""Whatever passes over all the documents takes this many at a time."""


class Index(Offsets):
    """The offsets of one shard, as a file gives them. They are read on demand, and what is read is checked."""

    def __init__(self, file: File, tokens: int) -> None:
        self.file = file
        self.tokens = tokens
        self.remote = file.remote

    @property
    def identity(self) -> str | None:
        return identity([self.file])

    @abstractmethod
    def _starts(self, documents: Array) -> Array: ...

    def damaged(self, cause: str) -> DataError:
        return DataError(f"{self.file.url} is damaged: {cause}")

    def starts(self, documents: Array) -> Array:
        starts = self._starts(documents)
        if len(starts) and not 0 <= starts.min() <= starts.max() <= self.tokens:
            raise self.damaged(f"a document lies outside the {self.tokens} tokens")
        if ((starts[1:] < starts[:-1]) & (documents[1:] > documents[:-1])).any():
            raise self.damaged("a document ends before it starts")
        return starts

    def locate(self, tokens: Array) -> Array:
        """Returns the document that holds each token.

        Guessing from the mean document length takes about five probes where halving takes twenty, and on an
        object store a probe is a round trip. Halving takes over if the guesses are slow to close in.
        """
        low = np.zeros(len(tokens), np.int64)
        high = np.full(len(tokens), self.count)
        at_low = np.zeros(len(tokens), np.int64)
        at_high = np.full(len(tokens), self.tokens)
        probes = 0
        while True:
            active = np.flatnonzero(high - low > 1)
            if not len(active):
                return low
            first = low[active]
            stop = high[active]
            token = tokens[active]
            share = (token - at_low[active]) / (at_high[active] - at_low[active]) if probes < 10 else 0.5
            guess = np.minimum(first + (share * (stop - first)).astype(np.int64), stop - 1)
            begin, end = self.bounds(guess)
            if (begin < at_low[active]).any() or (end > at_high[active]).any():
                raise self.damaged("its documents are out of order")
            before = token < begin
            after = token >= end
            low[active] = np.where(before, first, guess + after)
            high[active] = np.where(after, stop, guess + ~before)
            at_low[active[after]] = end[after]
            at_high[active[before]] = begin[before]
            probes += 1

    def check_ends(self) -> None:
        first, last = self.starts(np.array([0, self.count])).tolist()
        if (first, last) != (0, self.tokens):
            raise self.damaged(f"its documents cover tokens {first} to {last}, and the token file has {self.tokens}")

    def check_all(self) -> None:
        self.check_ends()
        for first in range(0, self.count, CHUNK):
            self.starts(np.arange(first, min(first + CHUNK, self.count) + 1))


class Ends(Index):
    """An index that lists where each document ends. Opening may read none of it, so its last end is checked in use."""

    def __init__(self, ends: Column, tokens: int) -> None:
        super().__init__(ends.file, tokens)
        self._ends = ends
        self._last_is_checked = False

    @property
    def count(self) -> int:
        return self._ends.count

    def _starts(self, documents: Array) -> Array:
        if not self.count:
            return np.zeros_like(documents)
        starts = self._ends.take(np.maximum(documents - 1, 0)) * (documents > 0)
        if not self._last_is_checked:
            last = starts[documents == self.count]
            if len(last) and last[0] != self.tokens:
                raise self.damaged(f"its documents end at token {last[0]}, and the shard has {self.tokens}")
            self._last_is_checked = bool(len(last))
        return starts

    def locate(self, tokens: Array) -> Array:
        ends = self._ends.mapped()
        if ends is None:
            return super().locate(tokens)
        if not self._last_is_checked:
            self._starts(np.array([self.count]))
        return np.minimum(np.searchsorted(ends, tokens, "right"), self.count - 1)


class Even(Index):
    """Documents of one length: the rows of a matrix, or a whole file as one document."""

    def __init__(self, file: File, tokens: int, documents: int) -> None:
        super().__init__(file, tokens)
        self._count = documents

    @property
    def count(self) -> int:
        return self._count

    def _starts(self, documents: Array) -> Array:
        return documents * (self.tokens // max(self._count, 1))

    def check_all(self) -> None:
        """These offsets are computed, so none can be damaged."""


@dataclass(frozen=True)
class Delimiter:
    """A token that ends each document or, if `leads`, starts it."""

    id: int
    leads: bool = False

    @property
    def label(self) -> str:
        return corpora.delimiter_label(self.id, self.leads)


@dataclass(frozen=True, eq=False)
class Shard:
    """One token file. With a `delimiter` beside an `index`, the two are known to agree."""

    format: str
    tokens: BaseColumn
    index: Index | None = None
    delimiter: Delimiter | None = None
    loss_mask: BaseColumn | None = None
    tokenizer: str | None = None
    columns: str = ""
    """Which of a table's columns these are, if the file is a table."""

    @property
    def by_delimiter(self) -> bool:
        """Whether nothing but the delimiter marks the documents."""
        return self.index is None and self.delimiter is not None

    @property
    def label(self) -> str:
        """How the file is read. It is part of the fingerprint."""
        delimiter = self.delimiter.label if self.delimiter else None
        return corpora.shard_label(self.tokens.dtype.name, self.index is not None, delimiter, self.columns)

    @property
    def files(self) -> list[File]:
        """The file of the tokens, and then the others. A column of a table in memory has none."""
        files = (getattr(part, "file", None) for part in (self.tokens, self.index, self.loss_mask))
        return list(dict.fromkeys(filter(None, files)))


@dataclass(frozen=True)
class Hints:
    """What a format is told beside the file: the user's arguments, and a way to find a file's companions."""

    dtype: np.dtype | None
    delimiter: Delimiter | None
    beside: Callable[[str], File | None]


def whole_column(file: File, offset: int, dtype: np.dtype, count: int | None = None) -> Column:
    """Returns the values from `offset` to the end of the file, which must be `count` if a header gives one."""
    found, rest = divmod(file.size - offset, dtype.itemsize)
    if count is not None and (found, rest) != (count, 0):
        raise DataError(
            f"{file.url} is truncated or damaged: {count} tokens of {dtype} need "
            f"{offset + count * dtype.itemsize} bytes, and it has {file.size}"
        )
    if rest:
        raise DataError(f"{file.url} has {file.size} bytes, which is not a whole number of {dtype} values")
    return Column(file, offset, dtype, found)
