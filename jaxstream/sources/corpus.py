"""`Corpus`: what users hold of a source of tokens."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.shares import split_ranges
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

    def split(self, weights: Iterable[float]) -> list["Corpus"]:
        """Views of contiguous runs of documents, one per weight. Nothing is copied."""
        return [Corpus(self._tokens.part(part)) for part in split_ranges(len(self), weights)]

    def __repr__(self) -> str:
        return repr(self._tokens)


def tokens_of(corpus: Any, name: str = "corpus") -> Tokens:
    """The source behind a corpus. `name` is the argument that should have been one."""
    if not isinstance(corpus, Corpus):
        raise TypeError(f"{name} must be a corpus from open_tokens or write_tokens, not {type(corpus).__name__}")
    return corpus._tokens
