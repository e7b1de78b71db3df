"""The kinds of tokenizer that `prepare` takes, behind one interface."""

import os
import re
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.corpus.writing import as_ids
from jaxstream.order.arrays import digest
from jaxstream.tokenizing import hubfiles
from jaxstream.tokenizing.encoding import Tokenizer, end_to_end, pattern_of
from jaxstream.tokenizing.identity import function_identity
from jaxstream.tokenizing.vocabulary import Vocabulary, encoder, listing, role_tokens


class Bytes(Tokenizer):
    name = "bytes"
    eos_id = 256
    bos_id = 257
    vocab_size = 258

    def __init__(self) -> None:
        self._as_ids: Collection[str] = ()

    def read_as_ids(self, tokens: Collection[str]) -> None:
        self._as_ids = tokens

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        if self._as_ids:
            plain = Bytes()
            plain.eos_id = self.eos_id
            plain.bos_id = self.bos_id
            return plain.encode_parts(list(map(pattern_of(self._as_ids).split, texts)))[:2]
        parts = [text.encode() for text in texts]
        return np.frombuffer(b"".join(parts), np.uint8), np.fromiter(map(len, parts), np.int64, len(parts))

    def decode(self, ids: Array) -> str:
        special = {256: b"<eos>", 257: b"<bos>"}
        data = b"".join(bytes([i]) if i < 256 else special.get(i, b"<?>") for i in ids.tolist())
        return data.decode(errors="replace")


class Words(Tokenizer):
    name = "vocabulary"
    joiner = " "  # The text comes split into words, so a completion starts a new one.

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._as_ids: Collection[str] = ()
        self.vocab_size = len(vocabulary)
        self.eos_id = vocabulary.eos_id
        self.bos_id = vocabulary.bos_id
        self.pad_id = vocabulary.pad_id
        text = listing(vocabulary, with_roles=False)
        self.saved = f"vocabulary-{digest(text)[:12]}.tsv", text

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels as its saved file, which workers can read from the corpus's folder."""
        assert self.saved is not None
        state = {name: getattr(self, name) for name in ("eos_id", "bos_id", "_as_ids")}
        return _from_listing, (self.saved[1], role_tokens(self._vocabulary)), state

    @property
    def special_tokens(self) -> Collection[str]:
        """The unknown token is not one of them, as its name gives its id anyway."""
        tokens = role_tokens(self._vocabulary)
        return {tokens[role] for role in ("pad", "bos", "eos")}

    def read_as_ids(self, tokens: Collection[str]) -> None:
        self._as_ids = tokens

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        return end_to_end(list(map(encoder(self._vocabulary, self._as_ids), texts)))

    def identity(self) -> str:
        return f"{super().identity()} {self.pad_id} {self.bos_id} {self.eos_id} {self._vocabulary.unk_id}"

    def decode(self, ids: Array) -> str:
        return self._vocabulary.decode(ids)


def _from_listing(data: bytes, special: dict[str, str]) -> Words:
    lines = re.findall(r"(.*?)\t([0-9]+)\n", data.decode(), re.DOTALL)
    return Words(Vocabulary({token: int(id) for token, id in lines}, special=special))


class Function(Tokenizer):
    function: Callable[[str], Any]

    def __init__(self, function: Callable[[str], Any]) -> None:
        self.function = function
        self.name = f"callable {getattr(function, '__name__', type(function).__name__)}"

    @property
    def special_tokens(self) -> Collection[str]:
        """The function alone decides what a text becomes."""
        return ()

    def read_as_ids(self, tokens: Collection[str]) -> None:
        assert not tokens

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        parts = [as_ids(self.function(text), "the tokenizer's result") for text in texts]
        ids = np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64, casting="unsafe")
        checks.indices("the tokenizer's ids", ids, MAX_ID + 1, ValueError)
        return ids, np.fromiter(map(len, parts), np.int64, len(parts))

    def identity(self) -> str | None:
        return function_identity(self.function)


def as_tokenizer(given: Any) -> Tokenizer:
    if isinstance(given, Vocabulary):
        return Words(given)
    if hasattr(given, "backend_tokenizer"):  # From the transformers library.
        return hubfiles.from_transformers(given)
    if hasattr(given, "to_str"):
        return hubfiles.from_text("tokenizer.json", given.to_str())
    if callable(given):
        return Function(given)
    if not isinstance(given, str | os.PathLike):
        method = ", such as its method `encode`" if hasattr(given, "encode") else ""
        raise TypeError(f"tokenizer is {given!r:.80}; give 'bytes', a name, a file, a Vocabulary or a function{method}")
    return Bytes() if given == "bytes" else hubfiles.load(given)


def tokenizer_of(corpus: Tokens) -> Tokenizer | None:
    """Returns the tokenizer that a prepared corpus keeps with it."""
    for stored in corpus.folders[:1]:
        folder = stored.folder
        manifest = stored.manifest
        name = manifest.get("tokenizer_file") or ""
        if manifest["tokenizer"] == "bytes":
            return Bytes()
        if name.endswith(".tsv"):
            return Words(Vocabulary.load(folder.path(name), numbers="ids", store=folder.store))
        text = folder.read(name) if name else None
        if text:
            return hubfiles.from_text(name, text)
    return None
