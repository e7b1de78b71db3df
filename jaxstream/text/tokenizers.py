"""The kinds of tokenizer that `prepare` takes, behind one interface."""

import array
import json
import marshal
import os
import pickle
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import MAX_ID, Array
from jaxstream.order.arrays import digest
from jaxstream.sources.tokens import Tokens
from jaxstream.sources.writing import as_ids
from jaxstream.storage.folder import Folder
from jaxstream.text.vocabulary import Vocabulary, saved_form


class Tokenizer(ABC):
    name: str
    eos_id: int | None = None
    bos_id: int | None = None
    pad_id: int | None = None
    vocab_size: int | None = None
    saved: tuple[str, bytes] | None = None
    """The name and content of a file that is kept with the corpus, so that its ids can be decoded."""

    @abstractmethod
    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        """All the ids end to end, and how many each text has."""

    def decode(self, ids: Array) -> str | None:
        return None

    def identity(self) -> str:
        """Changes when the output might, so that an interrupted run is never finished by another tokenizer."""
        return self.saved[0] if self.saved else self.name

    def use_one_thread(self) -> None:  # noqa: B027
        """Called in a worker that shares the machine's cores with others."""


def _joined(parts: list[Any]) -> tuple[Array, Array]:
    lengths = np.fromiter(map(len, parts), np.int64, len(parts))
    if parts and isinstance(parts[0], list):
        ids = array.array("I")  # It takes in a list four times as fast as NumPy does.
        for part in parts:
            ids.fromlist(part)
        return np.frombuffer(ids, np.uint32), lengths
    return np.concatenate([np.empty(0, np.int32), *parts], dtype=np.int32, casting="unsafe"), lengths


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

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.vocab_size, text = vocabulary, len(vocabulary), saved_form(vocabulary)
        self.eos_id, self.bos_id, self.pad_id = vocabulary.eos_id, vocabulary.bos_id, vocabulary.pad_id
        self.saved = f"vocabulary-{digest(text)[:12]}.tsv", text

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        return _joined([self._vocabulary.encode(text) for text in texts])

    def decode(self, ids: Array) -> str:
        return self._vocabulary.decode(ids)


class HuggingFace(Tokenizer):
    """Works with tokenizers 0.20 and later, whose interface changed at 1.0."""

    # A tokenizer file does not say which token ends a document, so these are tried in turn.
    _ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
    _BEGINNINGS = ("<|begin_of_text|>", "<s>", "<bos>", "[CLS]", "<|endoftext|>")

    def __init__(self, name: str, tokenizer: Any) -> None:
        self.name, text = name, tokenizer.to_str().encode()
        self.saved = f"tokenizer-{digest(text)[:12]}.json", text
        described = json.loads(text)
        added = {token["content"]: token["id"] for token in described.get("added_tokens") or ()}
        self.eos_id, self.bos_id, self.pad_id = (
            next((added[token] for token in tokens if token in added), None)
            for tokens in (self._ENDS, self._BEGINNINGS, ("<pad>", "[PAD]"))
        )
        known = described["model"]["vocab"]  # A dict of ids, or for Unigram, a list in the order of its ids.
        self.vocab_size = max([*(known.values() if isinstance(known, dict) else [len(known) - 1]), *added.values()]) + 1

    @cached_property
    def _ready(self) -> Any:
        assert self.saved is not None
        tokenizer = checks.extra("tokenizers", "tokenizers").Tokenizer.from_str(self.saved[1].decode())
        if hasattr(tokenizer, "compile"):
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_ready"}

    def use_one_thread(self) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if limit := getattr(checks.extra("tokenizers", "tokenizers"), "set_max_threads", None):
            limit(1)

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        # The file's own truncation would cut documents, and special tokens written in the text must stay text.
        if hasattr(self._ready, "encode_batch_fast"):
            return _joined([each.ids for each in self._ready.encode_batch_fast(texts, add_special_tokens=False)])
        encoded = self._ready.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=True, truncation=None, padding=None
        )
        if sum(map(len, texts)) < 128 * len(texts):  # A list is cheaper than an array for a few ids.
            return _joined([each.ids for each in encoded])
        return _joined([np.from_dlpack(each.ids_dlpack) for each in encoded])

    def decode(self, ids: Array) -> str:
        return self._ready.decode(ids.tolist(), skip_special_tokens=False)


class Function(Tokenizer):
    def __init__(self, function: Callable[[str], Any]) -> None:
        self._function = function
        self.name = f"callable {getattr(function, '__name__', type(function).__name__)}"

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        parts = [as_ids(self._function(text), "the tokenizer's result") for text in texts]
        ids = np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64, casting="unsafe")
        checks.indices("the tokenizer's ids", ids, MAX_ID + 1, ValueError)
        return ids, np.fromiter(map(len, parts), np.int64, len(parts))

    def identity(self) -> str:
        import cloudpickle

        code = getattr(self._function, "__code__", None)  # A module's function is pickled by its name alone.
        try:
            return digest(cloudpickle.dumps(self._function), marshal.dumps(code, 2))
        except (TypeError, pickle.PicklingError):
            return uuid.uuid4().hex  # Nothing can vouch for it, so a run with it starts afresh.


def as_tokenizer(given: Any) -> Tokenizer:
    if isinstance(given, Vocabulary):
        return Words(given)
    if hasattr(given, "backend_tokenizer"):  # From the transformers library.
        tokenizer = HuggingFace(Path(given.name_or_path).name, given.backend_tokenizer)
        tokenizer.eos_id = tokenizer.eos_id if given.eos_token_id is None else given.eos_token_id
        return tokenizer
    if hasattr(given, "to_str"):
        return HuggingFace("tokenizer.json", given)
    if callable(given):
        return Function(given)
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"tokenizer must be 'bytes', a name, a file, a Vocabulary or a function, not {given!r}")
    if given == "bytes":
        return Bytes()
    library = checks.extra("tokenizers", "tokenizers").Tokenizer
    path = Path(given, "tokenizer.json") if os.path.isdir(given) else Path(given)
    try:
        if path.exists() or path.suffix.lower() == ".json":
            return HuggingFace(path.name, library.from_str(path.read_text("utf-8-sig")))
        return HuggingFace(str(given), library.from_pretrained(str(given)))
    except Exception as error:  # The library raises plain Exception.
        raise ValueError(f"cannot load the tokenizer {given}: {error}") from error


def tokenizer_of(corpus: Tokens) -> Tokenizer | None:
    """The tokenizer that a prepared corpus keeps with it."""
    for url, manifest in corpus.notes["manifests"][:1]:
        folder, name = (Folder(url.rpartition("/")[0], corpus.notes["store"]), manifest.get("tokenizer_file") or "")
        if manifest["tokenizer"] == "bytes":
            return Bytes()
        if name.endswith(".tsv"):
            return Words(Vocabulary.load(folder.path(name), store=folder.store))
        if name and (text := folder.read(name)):
            return HuggingFace(name, checks.extra("tokenizers", "tokenizers").Tokenizer.from_str(text.decode()))
    return None
