"""The offsets of documents that only a delimiter marks."""

from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.offsets import Offsets
from jaxstream.corpus.shard import Delimiter
from jaxstream.perprocess import per_process
from jaxstream.storage.client import Store
from jaxstream.storage.indexcache import Integers
from jaxstream.storage.pool import each
from jaxstream.storage.tape import Tape

_SCAN = 1 << 22


class ScannedOffsets(Offsets):
    """The first use scans the tape once, and keeps the result under `key()`. A document may straddle two files."""

    needs_pass = True

    def __init__(self, tape: Tape, delimiter: Delimiter, key: Callable[[], str], store: Store) -> None:
        self._tape = tape
        self._delimiter = delimiter
        self._key = key
        self._store = store
        self.tokens = tape.count

    @per_process
    def _starts(self) -> Integers:
        return Integers(f"delimiters {self._delimiter.label} {self._key()}", self._scan, self._store)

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
        return len(self._starts) - 1

    def starts(self, documents: Array) -> Array:
        return self._starts[documents]

    def locate(self, tokens: Array) -> Array:
        return self._starts.count_to(tokens) - 1
