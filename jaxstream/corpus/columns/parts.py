"""The ids, loss masks and offsets that a `DecodedTable` keeps, in the forms that a corpus reads."""

import functools
import math
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.columns.decoded import DecodedTable
from jaxstream.corpus.offsets import Offsets
from jaxstream.perprocess import per_process
from jaxstream.storage.column import BaseColumn, InMemory
from jaxstream.storage.files import File


class DecodedColumn(BaseColumn):
    """Values from byte `offset` of what is kept of a table. `file` is the table's own file, if it has one."""

    def __init__(self, decoded: DecodedTable, file: File | None, offset: int, dtype: Any, count: int) -> None:
        super().__init__(decoded.table.name, dtype, count)
        self._decoded = decoded
        self.file = file
        self.offset = offset
        self._per_word = 8 // self.dtype.itemsize

    def mapped(self) -> Array | None:
        if self.memory is None and self._decoded.small:
            self._decoded.values[:]  # One check of them all costs less than one for each column.
            fresh = InMemory(self._read(0, self.count), math.inf)
            self.memory = self.memory or fresh  # Another thread's address may be in use already.
        return None if self.memory is None else self.memory.values

    def _read(self, start: int, stop: int) -> Array:
        first, skipped = divmod(start, self._per_word)
        base = self.offset // 8
        words = self._decoded.values[base + first : base + math.ceil(stop / self._per_word)]
        return words.view(self.dtype)[skipped : skipped + stop - start]

    def __getitem__(self, part: slice) -> Array:
        values = self.mapped()
        return self._read(part.start, part.stop) if values is None else values[part]

    def take(self, indices: Array) -> Array:
        words, within = np.divmod(indices, self._per_word)
        values = self._decoded.values[self.offset // 8 + words].view(self.dtype)
        return values[np.arange(len(indices)) * self._per_word + within]


@functools.cache
def _ones(bits: int) -> Array:
    ones = np.ones(1 << bits, np.uint8)
    ones.flags.writeable = False
    return ones


class AllTrained(BaseColumn):
    """The loss mask of a block in which every token is trained on. All of them share their memory."""

    def __init__(self, url: str, count: int) -> None:
        super().__init__(url, np.uint8, count)

    def mapped(self) -> Array:
        self.memory = self.memory or InMemory(_ones(self.count.bit_length())[: self.count], math.inf)
        return self.memory.values

    def __getitem__(self, part: slice) -> Array:
        return self.mapped()[part]

    def take(self, indices: Array) -> Array:
        return np.ones(len(indices), np.uint8)


class DecodedOffsets(Offsets):
    """Where one table's documents start."""

    def __init__(self, decoded: DecodedTable) -> None:
        self._decoded = decoded
        self.tokens = sum(entry.tokens for entry in decoded.entries)

    @property
    def count(self) -> int:
        return len(self._decoded.starts) - 1

    def starts(self, documents: Array) -> Array:
        return self._decoded.values[documents + self._decoded.starts.start]

    @per_process
    def _ends(self) -> Array:
        return self._decoded.values[self._decoded.starts.start + 1 : self._decoded.starts.stop]

    def locate(self, tokens: Array) -> Array:
        return np.minimum(self._ends.searchsorted(tokens, "right"), self.count - 1)
