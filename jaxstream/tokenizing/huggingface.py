"""Hugging Face tokenizers, through tokenizers 0.20 and later, whose interface changed at 1.0."""

import logging
import os
import re
import uuid
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import digest, offsets_of
from jaxstream.tokenizing import wordcache
from jaxstream.tokenizing.encoding import Tokenizer, common_prefix, end_to_end
from jaxstream.tokenizing.tokenizerfile import added_tokens, leading_id, rename

# Where no config declares a role's token, the first of these that is a special token has it.
_USUAL = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"),
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "[CLS]", "<|endoftext|>"),
    "pad_token": ("<pad>", "[PAD]"),
}
_ENDS_OF_TURNS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")
_RUN = 1 << 16
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

Read = Callable[[str], bytes | None]

log = logging.getLogger("jaxstream")


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


class HuggingFace(Tokenizer):
    """`described` is the content of a tokenizer.json, and `config` that of its tokenizer_config.json.

    `read` gives another of the model's files, or None.
    """

    def __init__(self, name: str, described: dict[str, Any], config: dict[str, Any], read: Read | None = None) -> None:
        self.name, self._read, self._templates = name, read, config.get("chat_template")
        known = described["model"]["vocab"]  # A dict of ids, or for Unigram, a list in the order of its ids.
        known = known if isinstance(known, dict) else {piece: i for i, (piece, _) in enumerate(known)}
        declared = {key: _content(value) for key, value in config.items() if key.endswith("_token")}
        declared = {key: token for key, token in declared.items() if isinstance(token, str)}
        added = added_tokens(described, config, known, set(declared.values()))
        described = {**described, "added_tokens": added}
        text, self._by_words = orjson.dumps(described), wordcache.suits(described)
        self.saved = f"tokenizer-{digest(text)[:12]}.json", text
        self._special = {token["content"]: token["id"] for token in added if token.get("special")}
        usual = {role: next(filter(self._special.__contains__, tokens), None) for role, tokens in _USUAL.items()}
        tokens: dict[str, Any] = {**usual, **declared}
        self.eos_id, self.bos_id, self.pad_id = (self._special.get(tokens[role]) for role in _USUAL)
        leading = leading_id(described.get("post_processor"))
        self.bos_id = leading if self.bos_id is None else self.bos_id
        self.adds_bos = self.bos_id is not None and (leading == self.bos_id or config.get("add_bos_token") is True)
        self._named = {role: token for role, token in usual.items() if token and role not in config} | declared
        self._unknown = described["model"].get("unk_id", known.get(described["model"].get("unk_token")))
        self.vocab_size = max([*known.values(), *(token["id"] for token in added)]) + 1
        self._affixes = [
            described["model"].get(key) or "" for key in ("continuing_subword_prefix", "end_of_word_suffix")
        ]
        self._guessed_end = None if "eos_token" in declared else usual["eos_token"]
        # Special tokens answer to these names alone, which no text holds. The ids do not depend on them.
        salt = uuid.uuid4().hex[:16]
        unfit = [token for token in self._special if token in known and (len(token) == 1 or _BYTE.fullmatch(token))]
        self._aliases = {token: f"<{salt}{i}>" for token, i in self._special.items() if token not in unfit}
        self._plain = [token["content"] for token in added if token["content"] not in self._aliases]

    @property
    def batch_bytes(self) -> int:
        """Version 1.0 is quicker with more. Before it, a result takes about 100 bytes a token."""
        return super().batch_bytes * (1 if hasattr(self._renamed, "encode_batch_fast") else 4)

    @property
    def markers(self) -> dict[str, int]:
        """Not the model's unknown token, which text can give too."""
        return {token: self._special[token] for token in self._aliases if self._special[token] != self._unknown}

    @property
    def named_tokens(self) -> dict[str, str]:
        return self._named

    def chat_templates(self) -> dict[str, str]:
        if self._read and (default := self._read("chat_template.jinja")):
            files = {"default": default, "tool_use": self._read("additional_chat_templates/tool_use.jinja")}
            return {name: data.decode("utf-8-sig") for name, data in files.items() if data}
        if isinstance(self._templates, list):
            return {entry["name"]: entry["template"] for entry in self._templates}
        return {"default": self._templates} if isinstance(self._templates, str) else dict(self._templates or {})

    def check_end(self) -> None:
        """Call it when the user gave no EOS id."""
        if self.eos_id is None:
            raise ValueError(f"cannot tell which token of {self.name} ends a document; give eos_id")
        if self._guessed_end and (others := [token for token in _ENDS_OF_TURNS if token in self._special]):
            log.warning(
                "no tokenizer_config.json declares the EOS of %s, so it is taken to be %s and not %s; "
                "give the model's name or folder, or eos_id",
                *(self.name, self._guessed_end, others[0]),
            )

    def _built(self, text: bytes) -> Any:
        library = checks.extra("tokenizers", "tokenizers")
        try:
            tokenizer = library.Tokenizer.from_str(text.decode())
            if hasattr(tokenizer, "compile"):
                tokenizer.truncation = tokenizer.padding = None  # The file's own would cut documents.
                return tokenizer.compile()
        except Exception as error:  # The library raises plain Exception.
            raise ValueError(f"cannot load the tokenizer {self.name}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _original(self) -> Any:
        assert self.saved is not None
        return self._built(self.saved[1])

    @cached_property
    def _renamed(self) -> Any:
        assert self.saved is not None
        return self._built(orjson.dumps(rename(orjson.loads(self.saved[1]), self._aliases)))

    @cached_property
    def _words(self) -> wordcache.WordCache | None:
        """Version 1.0 is quicker without one."""
        if not (self._by_words and self.markers and hasattr(self._renamed, "encode_batch_fast")):
            return None
        marker, id = next(iter(self.markers.items()))
        return wordcache.WordCache(self._encode, self._plain, (self._aliases[marker], id))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("_original", "_renamed", "_words")}

    def use_one_thread(self) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if limit := getattr(checks.extra("tokenizers", "tokenizers"), "set_max_threads", None):
            limit(1)

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        return self._encode(texts) if self._words is None else self._words.encode(texts)

    def _encode(self, texts: list[str]) -> tuple[Array, Array]:
        if hasattr(self._renamed, "encode_batch_fast"):
            return end_to_end([each.ids for each in self._renamed.encode_batch_fast(texts, add_special_tokens=False)])
        encoded = self._renamed.encode_batch(texts, add_special_tokens=False)
        if sum(map(len, texts)) < 128 * len(texts):  # A list is cheaper than an array for a few ids.
            return end_to_end([each.ids for each in encoded])
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        ids, edges = np.empty(lengths.sum(), np.min_scalar_type(self.vocab_size or 0)), offsets_of(lengths).tolist()
        for each, start, stop in zip(encoded, edges, edges[1:], strict=False):
            ids[start:stop] = np.from_dlpack(each.ids_dlpack)  # One int64 copy at a time stays in the CPU's cache.
        return ids, lengths

    def encode_ended(self, texts: list[str], eos_id: int) -> tuple[Array, Array] | None:
        """Texts go to the library joined by EOS, in runs that fit the processor's cache, if that changes no id."""
        end = next((self._aliases[token] for token, id in self.markers.items() if id == eos_id), None)
        if end is None or not self._by_words or self._words is not None:
            return None
        step = _RUN * len(texts) // (sum(map(len, texts)) + len(end) * len(texts) + 1) + 1
        ids = self._encode([end.join([*texts[at : at + step], ""]) for at in range(0, len(texts), step)])[0]
        return ids, np.diff(np.flatnonzero(ids == eos_id), prepend=-1)

    def encode_parts(self, documents: list[list[str]]) -> tuple[Array, Array, Array]:
        """Each document goes to the library whole, as some tokenizers change the text beside a special token."""
        if self._words is not None:  # Those that suit the cache change none.
            return super().encode_parts(documents)
        texts = []
        for parts in documents:
            renamed = list(parts)
            renamed[1::2] = map(self._aliases.__getitem__, parts[1::2])
            texts.append("".join(renamed))
        ids, lengths = self.encode(texts)
        return ids, lengths, np.flatnonzero(np.isin(ids, list(self.markers.values()), kind="table"))

    def _spelling(self, id: int) -> bytes:
        piece = self._renamed.id_to_token(id)
        if byte := _BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.removeprefix(self._affixes[0]).removesuffix(self._affixes[1]).encode()

    def overlap(self, ids: Sequence[int], head: Sequence[int], rest: str) -> tuple[int, int]:
        """Goes by the tokens' spellings, as tokenizers 1.0 gives no offsets."""
        count = common_prefix(ids, head)
        left = b"".join(map(self._spelling, head[count:]))
        while left and count < len(ids) and left.startswith(piece := self._spelling(ids[count])):
            left, count = left[len(piece) :], count + 1
        return count, min(count + bool(left), len(ids))

    def decode(self, ids: Array) -> str:
        return self._original.decode(ids.tolist(), skip_special_tokens=False)


def _json(data: bytes | str | None) -> dict[str, Any]:
    data = data.decode("utf-8-sig") if isinstance(data, bytes) else data
    return {} if data is None else dict(orjson.loads(data))


def from_text(name: str, text: bytes | str, config: dict[str, Any] | None = None) -> HuggingFace:
    return HuggingFace(name, _json(text), config or {})


def from_transformers(given: Any) -> HuggingFace:
    config = {role: getattr(given, role) for role in _USUAL} | given.special_tokens_map
    config["chat_template"] = given.chat_template
    return from_text(Path(given.name_or_path).name, given.backend_tokenizer.to_str(), config)


def _from_folder(folder: Path, name: str) -> bytes | None:
    return (folder / name).read_bytes() if (folder / name).is_file() else None


def _from_hub(model: str, name: str) -> bytes | None:
    hub = checks.extra("huggingface_hub", "tokenizers")
    try:
        return Path(hub.hf_hub_download(model, name)).read_bytes()
    except hub.errors.EntryNotFoundError:
        if name == "tokenizer.json":
            raise
        return None


def load(given: str | os.PathLike[str]) -> HuggingFace:
    """From a model's name, its folder, or a tokenizer file. A file named tokenizer.json has its config beside it."""
    checks.extra("tokenizers", "tokenizers")
    if "://" in str(given):  # Not shown, as it may be signed.
        raise ValueError("a tokenizer cannot be a URL; give the model's name, or download its files")
    path = Path(given, "tokenizer.json") if os.path.isdir(given) else Path(given)
    local = path.exists() or path.suffix.lower() == ".json"
    read: Read = partial(_from_folder, path.parent) if local else partial(_from_hub, str(given))
    try:
        if local and path.name != "tokenizer.json":
            return from_text(path.name, path.read_bytes())
        described = _json(path.read_bytes() if local else read("tokenizer.json"))
        config = _json(read("tokenizer_config.json"))
        if "eos_token" not in config:
            config = _json(read("special_tokens_map.json")) | config
        return HuggingFace(path.name if local else str(given), described, config, read)
    except Exception as error:  # The hub's client has many kinds, and so has a file of another shape.
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot load the tokenizer {given}: {reason}") from error
