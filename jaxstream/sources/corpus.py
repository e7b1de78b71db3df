"""`Corpus`: what users hold of a source of tokens."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.shares import split_ranges
from jaxstream.sources.kept import Kept
from jaxstream.sources.selecting import lengths_of, random_parts, selected
from jaxstream.sources.tokens import Tokens


class Corpus:
    """Documents of token ids: `len(corpus)`, `corpus[i]`, `corpus.num_tokens`. See `open_tokens`."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens, self.name = tokens, tokens.name
        self.eos_id, self.bos_id, self.pad_id = (tokens.ids[name] for name in ("eos_id", "bos_id", "pad_id"))
        self.tokenizer = tokens.shards[0].tokenizer if tokens.shards else None
        self.vocab_size: int | None = next((m.get("vocab_size") for _, m in tokens.notes["manifests"]), None)

    @property
    def num_tokens(self) -> int:
        return self._tokens.count

    @property
    def dtype(self) -> np.dtype:
        return self._tokens.tape.dtype

    @property
    def fingerprint(self) -> str:
        """A hash of the content that stays the same when the files move."""
        return self._tokens.fingerprint

    @property
    def kept(self) -> Mapping[str, Array]:
        """For each field that `prepare` was told to `keep`, an array with a value for each document."""
        return Kept(self._tokens, lambda: self._tokens.documents.in_whole(np.arange(len(self))))

    def __len__(self) -> int:
        return len(self._tokens)

    def _range(self, document: int) -> tuple[Array, Array]:
        starts, stops = self._tokens.documents.bounds(np.array([checks.position("document", document, len(self))]))
        return starts, stops - starts

    def __getitem__(self, document: int) -> Array:
        """A copy of the document's tokens."""
        return self._tokens.read(*self._range(document))

    def loss_mask(self, document: int) -> Array:
        """Which of the document's tokens are trained on: all, unless the corpus has a loss mask."""
        return self._tokens.trained(*self._range(document))

    @property
    def lengths(self) -> Array:
        """Each document's number of tokens, as a new array. Every use reads the document index, and no token."""
        return lengths_of(self._tokens)

    def select(self, documents: Any) -> "Corpus":
        """A view of some `documents`: indices, in any order and with any repeats, or a boolean for each document.

        No token is copied. `explain`, `find` and `mask_documents` keep to the whole corpus's document numbers.

        >>> corpus = js.write_tokens(folder / "three", [[1, 2, 3], [4], [5, 6]])
        >>> corpus.select(corpus.lengths > 1)[1].tolist(), corpus.select([2, 0]).lengths.tolist()
        ([5, 6], [2, 3])
        """
        return Corpus(selected(self._tokens, documents))

    def split(self, weights: Iterable[float], *, seed: int | None = None) -> list["Corpus"]:
        """Views that share out the documents, one per weight, each in the corpus's order. Nothing is copied.

        With a `seed` the documents are drawn at random, alike for all corpora of this length, and keep their numbers
        as under `select`. With none, the parts are contiguous runs.
        """
        if seed is not None:
            return [Corpus(part) for part in random_parts(self._tokens, weights, checks.random_seed(seed))]
        return [Corpus(self._tokens.part(part)) for part in split_ranges(len(self), weights)]

    def __repr__(self) -> str:
        return repr(self._tokens)


def tokens_of(corpus: Any, name: str = "corpus") -> Tokens:
    """The source behind a corpus. `name` is the argument that should have been one."""
    if not isinstance(corpus, Corpus):
        raise TypeError(f"{name} must be a corpus from open_tokens or write_tokens, not {type(corpus).__name__}")
    return corpus._tokens
