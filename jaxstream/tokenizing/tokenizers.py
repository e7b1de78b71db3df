"""The kinds of tokenizer that `prepare` takes, behind one interface."""

import marshal
import os
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from jaxstream import checks
from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.corpus.writing import as_ids
from jaxstream.order.arrays import digest
from jaxstream.storage.folder import Folder
from jaxstream.tokenizing import huggingface
from jaxstream.tokenizing.encoding import Tokenizer, end_to_end
from jaxstream.tokenizing.vocabulary import Vocabulary, saved_form


class Bytes(Tokenizer):
    name, eos_id, bos_id, vocab_size = "bytes", 256, 257, 258

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        parts = [text.encode() for text in texts]
        return np.frombuffer(b"".join(parts), np.uint8), np.fromiter(map(len, parts), np.int64, len(parts))

    def decode(self, ids: Array) -> str:
        special = {256: b"<eos>", 257: b"<bos>"}
        return b"".join(bytes([i]) if i < 256 else special.get(i, b"<?>") for i in ids.tolist()).decode(
            errors="replace"
        )


class Words(Tokenizer):
    name = "vocabulary"
    joiner = " "  # The text comes split into words, so a completion starts a new one.

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.vocab_size, text = vocabulary, len(vocabulary), saved_form(vocabulary)
        self.eos_id, self.bos_id, self.pad_id = vocabulary.eos_id, vocabulary.bos_id, vocabulary.pad_id
        self.saved = f"vocabulary-{digest(text)[:12]}.tsv", text

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        return end_to_end([self._vocabulary.encode(text) for text in texts])

    def identity(self) -> str:
        return f"{super().identity()} {self.pad_id} {self.bos_id} {self.eos_id} {self._vocabulary.unk_id}"

    def decode(self, ids: Array) -> str:
        return self._vocabulary.decode(ids)


class Function(Tokenizer):
    def __init__(self, function: Callable[[str], Any]) -> None:
        self._function = function
        self.name = f"callable {getattr(function, '__name__', type(function).__name__)}"

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        parts = [as_ids(self._function(text), "the tokenizer's result") for text in texts]
        ids = np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64, casting="unsafe")
        checks.indices("the tokenizer's ids", ids, MAX_ID + 1, ValueError)
        return ids, np.fromiter(map(len, parts), np.int64, len(parts))

    def identity(self) -> str | None:
        code = getattr(self._function, "__code__", None)  # A module's function is pickled by its name alone.
        try:
            return digest(cloudpickle.dumps(self._function), marshal.dumps(code, 2))
        except (TypeError, pickle.PicklingError):
            return None


def as_tokenizer(given: Any) -> Tokenizer:
    if isinstance(given, Vocabulary):
        return Words(given)
    if hasattr(given, "backend_tokenizer"):  # From the transformers library.
        return huggingface.from_transformers(given)
    if hasattr(given, "to_str"):
        return huggingface.from_text("tokenizer.json", given.to_str())
    if callable(given):
        return Function(given)
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"tokenizer must be 'bytes', a name, a file, a Vocabulary or a function, not {given!r}")
    return Bytes() if given == "bytes" else huggingface.load(given)


def tokenizer_of(corpus: Tokens) -> Tokenizer | None:
    """The tokenizer that a prepared corpus keeps with it."""
    for url, manifest in corpus.notes["manifests"][:1]:
        folder, name = (Folder(url.rpartition("/")[0], corpus.notes["store"]), manifest.get("tokenizer_file") or "")
        if manifest["tokenizer"] == "bytes":
            return Bytes()
        if name.endswith(".tsv"):
            return Words(Vocabulary.load(folder.path(name), numbers="ids", store=folder.store))
        if name and (text := folder.read(name)):
            return huggingface.from_text(name, text)
    return None
