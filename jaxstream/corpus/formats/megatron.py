"""Megatron-LM: PREFIX.bin holds the tokens, and PREFIX.idx lists sequences and the documents that they form."""

import struct

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.shard import CHUNK, Hints, Index, Shard, whole_column
from jaxstream.storage.column import Column
from jaxstream.storage.files import DataError, File
from jaxstream.storage.kinds import check_raw_tokens

RANK = 0
SUFFIXES = (".bin",)
COMPANIONS = (".idx",)
INDEX = ".idx"

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class _MegatronIndex(Index):
    def __init__(self, file: File, tokens: Column, sequences: int, documents: int) -> None:
        super().__init__(file, tokens.count)
        self._width = tokens.dtype.itemsize
        self._lengths = Column(file, _HEADER.size, "<i4", sequences)
        self._offsets = Column(file, _HEADER.size + 4 * sequences, "<i8", sequences)
        self._firsts = Column(file, _HEADER.size + 12 * sequences, "<i8", documents + 1)

    @property
    def count(self) -> int:
        return self._firsts.count - 1

    def _sequence_starts(self, sequences: Array) -> Array:
        if len(sequences) and not 0 <= sequences.min() <= sequences.max() <= self._offsets.count:
            raise self.damaged(f"a document starts outside the {self._offsets.count} sequences")
        starts = np.full(len(sequences), self.tokens)
        real = sequences < self._offsets.count
        starts[real], rest = np.divmod(self._offsets.take(sequences[real]), self._width)
        if rest.any():
            raise self.damaged("a sequence starts in the middle of a token")
        return starts

    def _starts(self, documents: Array) -> Array:
        return self._sequence_starts(self._firsts.take(documents))

    def _check_sequences(self, first: int, stop: int) -> None:
        if (np.diff(self._sequence_starts(np.arange(first, stop + 1))) != self._lengths[first:stop]).any():
            raise self.damaged(f"its sequences do not lie end to end over the {self.tokens} tokens of its .bin file")

    def check_ends(self) -> None:
        super().check_ends()
        self._check_sequences(max(self._offsets.count - 1, 0), self._offsets.count)

    def check_all(self) -> None:
        super().check_all()
        for first in range(0, self._offsets.count, CHUNK):
            self._check_sequences(first, min(first + CHUNK, self._offsets.count))


def open_shard(file: File, head: bytes, hints: Hints) -> Shard | None:
    stem, _, suffix = file.url.rpartition(".")
    index = hints.beside(f"{stem}.{'IDX' if suffix.isupper() else 'idx'}") if suffix.lower() == "bin" else None
    if index is None:
        return None
    check_raw_tokens(file, head, 1)
    if index.size < _HEADER.size:
        raise DataError(f"{index.url} is truncated: it has {index.size} bytes, too few for a Megatron header")
    magic, version, code, sequences, firsts = _HEADER.unpack(index.read(0, _HEADER.size))
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise DataError(f"{index.url} is not a version 1 Megatron index: it starts {magic!r}, version {version}")
    if code not in _DTYPES:
        raise DataError(f"{index.url} has dtype code {code}, which is not an integer type")
    needed = _HEADER.size + 12 * sequences + 8 * firsts
    if not firsts or index.size not in (needed, needed + sequences):  # Multimodal files add a byte a sequence.
        raise DataError(
            f"{index.url} is truncated or damaged: {sequences} sequences and {firsts - 1} documents need "
            f"{needed} bytes, and it has {index.size}"
        )
    tokens = whole_column(file, 0, np.dtype(_DTYPES[code]))
    return Shard("Megatron", tokens, _MegatronIndex(index, tokens, sequences, firsts - 1))
