"""Hugging Face tokenizers, through tokenizers 0.20 and later, whose interface changed at 1.0."""

import os
import re
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any

import msgspec
import numpy as np
import orjson

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import digest, offsets_of
from jaxstream.perprocess import per_process
from jaxstream.tokenizing import wordcache
from jaxstream.tokenizing.encoding import Tokenizer, common_prefix, end_to_end
from jaxstream.tokenizing.tokenizerfile import added_tokens, frame_of, rename

# Where no config declares a role's token, the first of these that is a special token has it.
ROLES = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"),
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "[CLS]", "<|endoftext|>"),
    "pad_token": ("<pad>", "[PAD]"),
}
_ENDS_OF_TURNS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<turn|>", "<|end|>", "<|return|>")
_RUN = 1 << 16
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

Read = Callable[[str], bytes | None]


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def _declared_tokens(config: dict[str, Any]) -> dict[str, str]:
    declared = {}
    for role, token in config.items():
        text = token.get("content") if isinstance(token, dict) else token
        if role.endswith("_token") and isinstance(text, str):
            declared[role] = text
    return declared


class HuggingFace(Tokenizer):
    """`described` is the content of a tokenizer.json, and `config` that of its tokenizer_config.json.

    `read` gives another of the model's files, or None.
    """

    def __init__(self, name: str, described: dict[str, Any], config: dict[str, Any], read: Read | None = None) -> None:
        self.name = name
        self._read = read
        self._templates = config.get("chat_template")
        model = described["model"]
        known = model["vocab"]  # This is a dict of ids, or for Unigram, a list in the order of its ids.
        known = known if isinstance(known, dict) else {piece: i for i, (piece, _) in enumerate(known)}
        declared = _declared_tokens(config)
        added = added_tokens(described, config, known, set(declared.values()))
        described = {**described, "added_tokens": added}
        text = orjson.dumps(described)
        self.saved = f"tokenizer-{digest(text)[:12]}.json", text
        self.vocab_size = max([*known.values(), *(token["id"] for token in added)]) + 1
        self._by_words = wordcache.suits(described)
        self._unknown = model.get("unk_id", known.get(model.get("unk_token")))
        self._affixes = [model.get(key) or "" for key in ("continuing_subword_prefix", "end_of_word_suffix")]
        self._added = [token["content"] for token in added]
        self._special = {token["content"]: token["id"] for token in added if token.get("special")}
        self._special.pop("", None)  # The library passes over an empty one too.
        self.prefix, self.suffix = frame_of(described.get("post_processor"))
        self._find_roles(declared, config)
        # Special tokens answer to these names alone, which no text holds. The ids do not depend on them.
        salt = uuid.uuid4().hex[:16]
        unfit = [token for token in self._special if token in known and (len(token) == 1 or _BYTE.fullmatch(token))]
        self._aliases = {token: f"<{salt}{i}>" for token, i in self._special.items() if token not in unfit}

    def _find_roles(self, declared: dict[str, str], config: dict[str, Any]) -> None:
        usual: dict[str, Any] = {
            role: next((token for token in tokens if token in self._special), None) for role, tokens in ROLES.items()
        }
        likely_ends = [token for token in (*ROLES["eos_token"], *_ENDS_OF_TURNS) if token in self._special]
        written_ends = [token for token in likely_ends if self._special[token] in self.suffix]
        if written_ends:
            usual["eos_token"] = written_ends[0]
        self._eos_is_declared = "eos_token" in declared
        self._likely_ends = [] if self._eos_is_declared or written_ends else likely_ends
        self._named = {role: token for role, token in usual.items() if token and role not in config} | declared
        tokens = usual | declared
        self.eos_id = self._special.get(tokens["eos_token"])
        self.bos_id = self._special.get(tokens["bos_token"], self.prefix[0] if self.prefix else None)
        self.pad_id = self._special.get(tokens["pad_token"])
        if not self.prefix and self.bos_id is not None and config.get("add_bos_token") is True:
            self.prefix = (self.bos_id,)

    @property
    def batch_bytes(self) -> int:
        """Version 1.0 is quicker with more text. Before it, a result takes about 100 bytes a token."""
        return super().batch_bytes * (1 if hasattr(self._renamed, "encode_batch_fast") else 4)

    @property
    def markers(self) -> dict[str, int]:
        """The model's unknown token is not one of them, as text can give it too."""
        return {token: self._special[token] for token in self._aliases if self._special[token] != self._unknown}

    @property
    def special_tokens(self) -> Collection[str]:
        return self._aliases.keys()

    @property
    def named_tokens(self) -> dict[str, str]:
        return self._named

    def chat_templates(self) -> dict[str, str]:
        default = self._read("chat_template.jinja") if self._read else None
        if self._read and default:
            files = {"default": default, "tool_use": self._read("additional_chat_templates/tool_use.jinja")}
            return {name: data.decode("utf-8-sig") for name, data in files.items() if data}
        try:
            listed = msgspec.convert(self._templates or {}, str | dict[str, str] | list[_NamedTemplate])
        except msgspec.ValidationError as error:
            raise ValueError(
                f"the chat_template in the config of the tokenizer {self.name} is neither a text nor texts with names "
                f"({error}); correct it, or give chat_template as text or a Path"
            ) from None
        if isinstance(listed, list):
            return {entry.name: entry.template for entry in listed}
        return {"default": listed} if isinstance(listed, str) else listed

    def choose_eos(self, id: int) -> None:
        self.eos_id = id
        self._likely_ends = []
        if not self._eos_is_declared:
            self._named.update(("eos_token", token) for token, own in self._special.items() if own == id)

    def check_eos(self) -> None:
        if len(self._likely_ends) > 1:
            choices = " or ".join(f"{token} (id {self._special[token]})" for token in self._likely_ends)
            raise ValueError(
                f"{self.name} is a tokenizer file with no tokenizer_config.json to declare its EOS, which may be "
                f"{choices}; give the model's name or folder, or eos_id"
            )
        if self.eos_id is None:
            raise ValueError(f"cannot tell which token of {self.name} ends a document; give eos_id")

    def read_as_ids(self, tokens: Collection[str]) -> None:
        """They keep their names, so the library reads them as it always does."""
        self._aliases = {token: alias for token, alias in self._aliases.items() if token not in tokens}

    def _built(self, text: bytes) -> Any:
        library = checks.extra("tokenizers", "tokenizers")
        try:
            tokenizer = library.Tokenizer.from_str(text.decode())
            if hasattr(tokenizer, "compile"):
                tokenizer.truncation = None  # The file's own would cut documents.
                tokenizer.padding = None
                return tokenizer.compile()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The library raises plain Exception, and its panics are not even that.
            raise ValueError(f"cannot load the tokenizer {self.name}: {error}") from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @per_process
    def _original(self) -> Any:
        assert self.saved is not None
        return self._built(self.saved[1])

    @per_process
    def _renamed(self) -> Any:
        assert self.saved is not None
        try:
            renamed = rename(orjson.loads(self.saved[1]), self._aliases)
        except (AttributeError, TypeError, ValueError) as error:  # The library has not checked the file yet.
            raise ValueError(f"cannot load the tokenizer {self.name}: its model is malformed ({error})") from error
        return self._built(orjson.dumps(renamed))

    @per_process
    def _words(self) -> wordcache.WordCache | None:
        """Version 1.0 is quicker without one."""
        if not (self._by_words and self.markers and hasattr(self._renamed, "encode_batch_fast")):
            return None
        marker, id = next(iter(self.markers.items()))
        spelled = [token for token in self._added if token not in self._aliases]
        return wordcache.WordCache(self._encode, spelled, (self._aliases[marker], id))

    def use_one_thread(self) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        library = checks.extra("tokenizers", "tokenizers")
        if hasattr(library, "set_max_threads"):
            library.set_max_threads(1)

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        return self._encode(texts) if self._words is None else self._words.encode(texts)

    def _encode(self, texts: list[str]) -> tuple[Array, Array]:
        if hasattr(self._renamed, "encode_batch_fast"):
            return end_to_end([each.ids for each in self._renamed.encode_batch_fast(texts, add_special_tokens=False)])
        encoded = self._renamed.encode_batch(texts, add_special_tokens=False)
        if sum(map(len, texts)) < 128 * len(texts):  # A list is cheaper than an array for a few ids.
            return end_to_end([each.ids for each in encoded])
        lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
        ids = np.empty(lengths.sum(), np.min_scalar_type(self.vocab_size or 0))
        edges = offsets_of(lengths).tolist()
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
        byte = _BYTE.fullmatch(piece)
        if byte:
            return bytes.fromhex(byte[1])
        return piece.removeprefix(self._affixes[0]).removesuffix(self._affixes[1]).encode()

    def overlap(self, ids: Sequence[int], head: Sequence[int], rest: str) -> tuple[int, int]:
        """It goes by the tokens' spellings, as tokenizers 1.0 gives no offsets."""
        count = common_prefix(ids, head)
        left = b"".join(map(self._spelling, head[count:]))
        for piece in map(self._spelling, ids[count:]):
            if not (left and left.startswith(piece)):
                break
            left = left[len(piece) :]
            count += 1
        return count, min(count + bool(left), len(ids))

    def decode(self, ids: Array) -> str:
        return self._original.decode(ids.tolist(), skip_special_tokens=False)
