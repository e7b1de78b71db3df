"""`Corpus`: what users hold of a source of tokens."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.corpus.kept import Kept
from jaxstream.corpus.selecting import joined, lengths_of, parts_of, selected
from jaxstream.corpus.tokens import Tokens


class Corpus:
    """Documents of token ids, which stay in their files until they are read.

    `open_tokens`, `prepare` and `write_tokens` give one; it is not made directly. `len(corpus)` is the number of
    documents, and `corpus[i]` is one of them. `windows`, `packed`, `padded` and `bucketed` turn a corpus into rows.

    If only a delimiter marks the documents, the first call that counts or numbers them scans all the tokens, and keeps
    the result in the cache.

    Attributes:
        name: The path that was opened, for messages.
        eos_id: The id that ends a document, or None if it is not known.
        bos_id: The id that starts a document, or None if it is not known.
        pad_id: The tokenizer's id for padding, or None if it is not known.
        tokenizer: The name of the tokenizer, or None if the files do not give it.
        vocab_size: The number of ids in that tokenizer, or None if `prepare` did not record it.

    Examples:
        >>> corpus = js.write_tokens(folder / "two", [[7, 8, 2], [9, 2]], eos_id=2)
        >>> len(corpus), corpus.num_tokens, corpus.eos_id
        (2, 5, 2)
        >>> corpus[0]
        array([7, 8, 2], dtype=uint8)
    """

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._allowed = rules.allowed()
        self.name = tokens.name
        self.eos_id = tokens.ids["eos_id"]
        self.bos_id = tokens.ids["bos_id"]
        self.pad_id = tokens.ids["pad_id"]
        self.tokenizer = tokens.shards[0].tokenizer if tokens.shards else None
        # Of a tokenizer and its superset, the larger decides how many embeddings a model needs.
        self.vocab_size = max(filter(None, (each.get("vocab_size") for each in tokens.manifests)), default=None)

    @property
    def num_tokens(self) -> int:
        """The number of tokens in all the documents."""
        return self._tokens.count

    @property
    def dtype(self) -> np.dtype:
        """The integer type of `corpus[i]`, which is wide enough for every file's ids."""
        return self._tokens.tape.dtype

    @property
    def fingerprint(self) -> str:
        """A hash of the content, which stays the same when the files move. Saved states are checked against it.

        It comes from the manifest's checksums. Files of other formats have none, so it comes from samples of them:
        about 1 MiB in all, and at least 8 KiB of each. An edit between the samples does not change it.
        """
        return self._tokens.fingerprint

    @property
    def kept(self) -> Mapping[str, Array]:
        """The fields that `prepare` was told to `keep`, by name. Each is an array with a value for each document.

        A field is read from its files each time that it is asked for. Whole numbers come as int64, other numbers as
        float64 with NaN for a missing one, text as NumPy strings with None for a missing one, and the rest as objects.
        Whole numbers that those types would change come as objects too.
        """
        return Kept(self._tokens)

    def __len__(self) -> int:
        """The number of documents."""
        return len(self._tokens)

    def _range(self, document: int) -> tuple[Array, Array]:
        starts, stops = self._tokens.documents.bounds(np.array([checks.position("document", document, len(self))]))
        return starts, stops - starts

    def __getitem__(self, document: int) -> Array:
        """Reads one document's ids into a new array.

        Args:
            document: Its number, from 0. A negative one is an `IndexError`.
        """
        return self._tokens.read(*self._range(document))

    def loss_mask(self, document: int) -> Array:
        """Reads a boolean for each token of a document, which says whether it is trained on.

        All are true unless the corpus has a loss mask.

        Args:
            document: Its number, from 0.
        """
        return self._tokens.trained(*self._range(document))

    @property
    def lengths(self) -> Array:
        """Each document's number of tokens, as a new array. Every use reads the whole index of documents."""
        return lengths_of(self._tokens)

    @rules.remembering
    def select(self, documents: Any) -> "Corpus":
        """Gives a corpus of some of the documents, without copying a token.

        It takes about 12 bytes of memory for each of its documents. `explain`, `find` and `mask_documents` go on
        using the numbers that the documents have in the whole corpus.

        A document that is selected twice is found and masked in both places. `view[i]`, a further `select` and a
        batch's `index` count within the view. The selection is part of the fingerprint, so a saved state does not
        restore under another.

        Args:
            documents: Their numbers, in any order and with any repeats, or a boolean for each document of this corpus.
                At least one must be selected. Zeros and ones in place of booleans are refused.

        Examples:
            >>> corpus = js.write_tokens(folder / "three", [[1, 2, 3], [4], [5, 6]])
            >>> corpus.select(corpus.lengths > 1)[1].tolist()
            [5, 6]
            >>> corpus.select([2, 0]).lengths.tolist()
            [2, 3]
        """
        return Corpus(selected(self._tokens, documents))

    @rules.remembering
    def split(self, weights: Iterable[float], *, seed: int | None = None) -> list["Corpus"]:
        """Shares out the documents among several corpora, such as one for training and one for validation.

        No token is copied, and each part keeps this corpus's order.

        A random split depends only on the seed, the weights and the number of documents. So split before you select,
        and the held-out part stays the same while you try selections. If a whole corpus is split with no seed, each
        part numbers its documents from 0. To keep their numbers, use `select(range(start, stop))`.

        Args:
            weights: The parts' relative numbers of documents, such as `[99, 1]`.
            seed: With a seed, the documents are drawn at random, and keep their numbers as they do under `select`. The
                draw is the same for all corpora of one length, so parallel corpora stay in step. With None, each
                part is a run of consecutive documents, and a split that would part the copies of one is refused.

        Returns:
            One corpus for each weight.

        Examples:
            >>> corpus = js.write_tokens(folder / "four", [[1], [2], [3], [4]])
            >>> train, validation = corpus.split([3, 1])
            >>> len(train), validation[0].tolist()
            (3, [4])
        """
        seed = None if seed is None else checks.random_seed(seed)
        return [Corpus(part) for part in parts_of(self._tokens, weights, seed)]

    def __repr__(self) -> str:
        return repr(self._tokens)


def concatenated(corpora: Sequence[Corpus]) -> Corpus:
    """Returns the documents of all these corpora in turn. It remembers whatever any of them was allowed."""
    with rules.inherited(*corpora):
        return Corpus(joined([corpus._tokens for corpus in corpora]))


def tokens_of(corpus: Any, name: str = "corpus") -> Tokens:
    """Returns the source behind a corpus. `name` is the argument that should have been one."""
    if not isinstance(corpus, Corpus):
        given = type(corpus).__name__
        raise TypeError(f"{name} must be a corpus from js.prepare, open_tokens or write_tokens, not {given}")
    return corpus._tokens
