"""A corpus: documents of token ids, in any format, local or remote."""

import copy
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.order.shares import split_ranges
from jaxstream.sources.documents import Documents, Indexed, Scanned
from jaxstream.sources.shard import CHUNK, Even, Shard
from jaxstream.storage.files import DataError, File, sample_pieces
from jaxstream.storage.pool import each
from jaxstream.storage.tape import Tape


class Content:
    """Hashes of a set of shards, computed on first use and shared by every view of them."""

    def __init__(self, shards: list[Shard]) -> None:
        self._shards = shards
        self.files = [file for shard in shards for file in shard.files]

    @cached_property
    def fingerprint(self) -> str:
        """From the manifest's checksums where there are some, and otherwise from samples of each file."""
        pieces = sample_pieces(len(self.files))

        def summary(file: File) -> str:
            return file.checksums.sha256 if file.checksums else file.sample(pieces)

        sampled = any(file.remote and not file.checksums for file in self.files)
        layout = (f"{shard.tokens.dtype} {shard.index is None and shard.delimiter}" for shard in self._shards)
        return digest(*each(summary, self.files, concurrent=sampled), *layout)

    def cache_key(self) -> str:
        """Samples can miss an edit, and a stale index would be wrong data, so file versions count too."""
        return digest(self.fingerprint, *(str(file.version) for file in self.files if not file.checksums))


class Corpus:
    """Documents of token ids: `len(corpus)`, `corpus[i]`, `corpus.num_tokens`. See `open_tokens`."""

    def __init__(self, name: str, shards: list[Shard], ids: dict[str, int | None], notes: dict[str, Any]) -> None:
        self.name = name
        self.eos_id, self.bos_id, self.pad_id = ids["eos_id"], ids["bos_id"], ids["pad_id"]
        self.tokenizer = shards[0].tokenizer if shards else None
        self.vocab_size: int | None = next((m.get("vocab_size") for _, m in notes["manifests"]), None)
        self._shards, self._notes, self._content = shards, notes, Content(shards)
        self._tape = Tape([shard.tokens for shard in shards])
        masks = [shard.loss_mask for shard in shards if shard.loss_mask is not None]
        _all_or_none(shards, "a loss mask", [shard.loss_mask is not None for shard in shards])
        self._loss_mask = Tape(masks) if masks else None
        delimiters = {shard.delimiter for shard in shards}
        self._delimiter = next(iter(delimiters)) if len(delimiters) == 1 else None
        scanned = [shard.index is None and shard.delimiter is not None for shard in shards]
        self._documents: Documents
        if any(scanned) and self._delimiter:
            self._documents = Scanned(self._tape, self._delimiter, self._content.cache_key)
        else:
            _all_or_none(shards, "a delimiter in place of an index", scanned)
            if any(scanned):
                raise DataError(f"the files of {name} mark their documents in different ways; open them apart")
            whole = (Even(s.tokens.file, s.tokens.count, min(s.tokens.count, 1)) for s in shards)
            indexes = [shard.index or one for shard, one in zip(shards, whole, strict=True)]
            self._documents = Indexed(self._tape, indexes)
        # A view of part of the corpus narrows these. Tokens are always numbered along the whole tape.
        self._tokens = range(self._tape.count)
        self._part: range | None = None

    @property
    def num_tokens(self) -> int:
        return len(self._tokens)

    @property
    def dtype(self) -> np.dtype:
        return self._tape.dtype

    @property
    def fingerprint(self) -> str:
        """A hash of the content that stays the same when the files move."""
        whole = self._content.fingerprint
        return whole if self._part is None else f"{whole}, documents {self._part.start} to {self._part.stop}"

    @property
    def _first(self) -> int:
        return 0 if self._part is None else self._part.start

    def __len__(self) -> int:
        return self._documents.count if self._part is None else len(self._part)

    def _bounds(self, documents: Array) -> tuple[Array, Array]:
        return self._documents.bounds(documents + self._first)

    def _offset_chunks(self) -> Iterator[tuple[int, Array]]:
        """(first document, offsets) over all documents, a bounded number at a time, and at least once."""
        for first in range(0, max(len(self), 1), CHUNK):
            yield (first, self._documents.starts(self._first + np.arange(first, min(first + CHUNK, len(self)) + 1)))

    def _cache_key(self) -> str:
        return f"{self._content.cache_key()} {self._part}"

    def _span(self, document: int) -> tuple[int, int]:
        starts, stops = self._bounds(np.array([checks.position("document", document, len(self))]))
        return int(starts[0]), int(stops[0])

    def __getitem__(self, document: int) -> Array:
        """A copy of the document's tokens."""
        return self._tape.array(*self._span(document))

    def loss_mask(self, document: int) -> Array:
        """Which of the document's tokens are trained on: all, unless the corpus has a loss mask."""
        start, stop = self._span(document)
        return np.ones(stop - start, bool) if self._loss_mask is None else self._loss_mask.array(start, stop) != 0

    def split(self, weights: Iterable[float]) -> list["Corpus"]:
        """Views of contiguous runs of documents, one per weight. Nothing is copied."""
        views = []
        for part in split_ranges(len(self), weights):
            view = copy.copy(self)
            view._part = range(self._first + part.start, self._first + part.stop)
            view._tokens = range(*self._documents.starts(np.array([view._part.start, view._part.stop])).tolist())
            views.append(view)
        return views

    def __repr__(self) -> str:
        part = "" if self._part is None else f", documents {self._part.start} to {self._part.stop}"
        return f"Corpus({self.name!r}, {self.num_tokens:,} tokens{part})"


def _all_or_none(shards: list[Shard], what: str, has: list[bool]) -> None:
    if any(has) and not all(has):
        one, other = (shards[has.index(value)].tokens.file.url for value in (True, False))
        raise DataError(f"{one} has {what} and {other} does not; open them apart and mix them")


def as_corpus(name: str, value: Any) -> Corpus:
    if not isinstance(value, Corpus):
        raise TypeError(f"{name} must be a corpus from open_tokens or write_tokens, not {type(value).__name__}")
    return value
