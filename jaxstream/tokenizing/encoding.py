"""What `prepare` asks of a tokenizer."""

import array
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.tables.block import BATCH


class Tokenizer(ABC):
    name: str
    eos_id: int | None = None
    bos_id: int | None = None
    pad_id: int | None = None
    vocab_size: int | None = None
    saved: tuple[str, bytes] | None = None
    """This is the name and content of a file that is kept with the corpus, so that its ids can be decoded."""
    function: Callable[[str], Any] | None = None
    """This is the user's function, if one makes the ids."""
    joiner = ""
    """This goes between a prompt and its completion."""
    prefix: tuple[int, ...] = ()
    """The model's own code puts these ids before every plain text."""
    suffix: tuple[int, ...] = ()
    """The model's own code puts these ids after every plain text."""

    @property
    def batch_bytes(self) -> int:
        """It is best given about this much text at once."""
        return BATCH

    @property
    def markers(self) -> dict[str, int]:
        """A chat template can write these special tokens. Each is given with its id."""
        return {text: id for text, id in (("<eos>", self.eos_id), ("<bos>", self.bos_id)) if id is not None}

    @property
    def special_tokens(self) -> Collection[str]:
        """`encode` takes these names of special tokens for ordinary text, unless `read_as_ids` was told of them."""
        return self.markers.keys()

    @property
    def named_tokens(self) -> dict[str, str]:
        """A chat template sees these as `eos_token` and the like."""
        return {f"{text[1:-1]}_token": text for text in self.markers}

    def chat_templates(self) -> dict[str, str]:
        return {}

    def choose_eos(self, id: int) -> None:
        self.eos_id = id

    def check_eos(self) -> None:  # noqa: B027
        """Raises ValueError if the model has an EOS, but it is not known which token that is."""

    @abstractmethod
    def read_as_ids(self, tokens: Collection[str]) -> None:
        """Makes `encode` give each of these `special_tokens` its own id. It is called before any text is encoded."""

    @abstractmethod
    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        """Returns all the ids end to end, and how many each text has."""

    def encode_ended(self, texts: list[str], eos_id: int) -> tuple[Array, Array] | None:
        """Encodes with `eos_id` after each text, or returns None if that is no quicker than to put it in afterwards."""
        return None

    def encode_parts(self, documents: list[list[str]]) -> tuple[Array, Array, Array]:
        """Encodes documents of text, marker, text, ... The third result has the markers' places among the ids."""
        ids, sizes = self.encode([text for parts in documents for text in parts[::2]])
        known = self.markers
        marker_ids = [known[marker] for parts in documents for marker in parts[1::2]]
        last_texts = np.cumsum([len(parts) // 2 + 1 for parts in documents], dtype=np.int64) - 1
        ends = np.cumsum(sizes)
        places = np.delete(ends, last_texts)
        lengths = np.diff(ends[last_texts], prepend=0) + np.diff(last_texts, prepend=-1) - 1
        return np.insert(ids.astype(np.int32), places, marker_ids), lengths, places + np.arange(len(places))

    def decode(self, ids: Array) -> str | None:
        return None

    def overlap(self, ids: Sequence[int], head: Sequence[int], rest: str) -> tuple[int, int]:
        """Places a cut in a text whose `ids` do not start with `head`, the ids of the part before the cut alone.

        `rest` is the text after the cut. Returns how many ids end by the cut, and how many start before it.
        """
        same = common_prefix(ids, head)
        tail = self.encode([rest])[0].tolist()
        before = len(ids) - len(tail)
        return (before, before) if before >= same and ids[before:] == tail else (same, min(same + 1, len(ids)))

    def identity(self) -> str | None:
        """Returns a text that changes whenever the ids might, or None if nothing can tell."""
        return self.saved[0] if self.saved else self.name

    def use_one_thread(self) -> None:  # noqa: B027
        """A worker calls this if it shares the machine's cores with others."""


def common_prefix(one: Sequence[Any], other: Sequence[Any]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def pattern_of(tokens: Collection[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of these tokens. Its `split` keeps them."""
    longest_first = sorted(tokens, key=lambda token: (-len(token), token))
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def end_to_end(parts: list[list[int]]) -> tuple[Array, Array]:
    """Returns lists of ids as one array, and their lengths."""
    ids = array.array("I")  # It takes in a list four times as fast as NumPy does.
    for part in parts:
        ids.fromlist(part)
    return np.frombuffer(ids, np.uint32), np.fromiter(map(len, parts), np.int64, len(parts))
