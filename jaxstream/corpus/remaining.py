"""All the documents but a few. This is the large part of a random split, whose memory follows the small ones."""

from functools import cached_property

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.offsets import Offsets, chunks
from jaxstream.order.arrays import offsets_of, spread
from jaxstream.saved import corpora
from jaxstream.storage.indexcache import cached_bytes

_HASHED_AT_ONCE = 1 << 26  # The label of more documents than this takes long enough to be kept in the index cache.


class RemainingOffsets(Offsets):
    """The documents of `base`, which ascend, without those in `removed`. It holds 32 bytes for each of those."""

    renumbered = True

    def __init__(self, base: Offsets, removed: Array) -> None:
        self._base = base
        self._removed = removed
        self._seams = removed - np.arange(len(removed))  # How many documents remain before each that is removed.
        starts = np.empty(len(removed), np.int64)
        lengths = np.empty(len(removed), np.int64)
        for chunk in chunks(len(removed)):
            starts[chunk], stops = base.bounds(removed[chunk])
            lengths[chunk] = stops - starts[chunk]
        self._tokens_gone = offsets_of(lengths)
        self._token_seams = starts - self._tokens_gone[:-1]
        self.tokens = base.tokens - int(self._tokens_gone[-1])
        self.remote = base.remote

    @cached_property
    def label(self) -> str:  # type: ignore[override]
        """The label that `select` would give the same documents, so it hashes all their numbers."""
        dtype = np.dtype(np.uint32 if self.whole.count < 2**32 else np.int64)

        def hashed() -> bytes:
            numbers = (self.in_whole(chunk).astype(dtype) for chunk in chunks(self.count))
            return corpora.long_selection_label(self.count, dtype, numbers).encode()

        if self.count <= _HASHED_AT_ONCE:
            return self.whole.label + hashed().decode()
        key = f"label {self.whole.count} {self._base.label} without {corpora.selection_label(self._removed)}"
        return self.whole.label + cached_bytes(key, hashed, None).decode()

    @property
    def count(self) -> int:
        return self._base.count - len(self._removed)

    def starts(self, documents: Array) -> Array:
        gone = self._seams.searchsorted(documents, "right")
        return self._base.starts(documents + gone) - self._tokens_gone[gone]

    def locate(self, tokens: Array) -> Array:
        gone = self._token_seams.searchsorted(tokens, "right")
        return self._base.locate(tokens + self._tokens_gone[gone]) - gone

    @property
    def whole(self) -> Offsets:
        return self._base.whole

    @property
    def numbers(self) -> Array:
        return self.in_whole(np.arange(self.count))

    def in_whole(self, documents: Array) -> Array:
        return self._base.in_whole(documents + self._seams.searchsorted(documents, "right"))

    def of_whole(self, numbers: Array) -> Array:
        documents = self._base.of_whole(numbers)
        gone = self._removed.searchsorted(documents)
        remain = self._removed.searchsorted(documents, "right") == gone
        return (documents - gone)[remain]

    def holding(self, numbers: Array) -> Array:
        return self.of_whole(numbers)

    def on_tape(self, starts: Array, counts: Array) -> tuple[Array, Array, Array]:
        stops = starts + counts
        first = self._token_seams.searchsorted(starts, "right")
        last = np.maximum(self._token_seams.searchsorted(stops, "left"), first)
        which, gone = spread(first, last - first + 1)
        low = np.where(gone > first[which], self._token_seams.take(gone - 1, mode="clip"), starts[which])
        high = np.where(gone < last[which], self._token_seams.take(gone, mode="clip"), stops[which])
        stretch, begins, lengths = self._base.on_tape(low + self._tokens_gone[gone], high - low)
        return which[stretch], begins, lengths

    def slice(self, documents: range) -> Offsets:
        return self.select(len(documents), (chunk + documents.start for chunk in chunks(len(documents))))
