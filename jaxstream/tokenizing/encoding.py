"""What `prepare` asks of a tokenizer."""

import array
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.text.records import BATCH


class Tokenizer(ABC):
    name: str
    eos_id: int | None = None
    bos_id: int | None = None
    pad_id: int | None = None
    vocab_size: int | None = None
    saved: tuple[str, bytes] | None = None
    """The name and content of a file that is kept with the corpus, so that its ids can be decoded."""
    joiner = ""
    """What goes between a prompt and its completion."""

    adds_bos = False
    """Whether the model's own code starts every text with BOS."""

    @property
    def batch_bytes(self) -> int:
        """About how much text it is best given at once."""
        return BATCH

    @property
    def markers(self) -> dict[str, int]:
        """The special tokens that a chat template can write, and their ids."""
        return {text: id for text, id in (("<eos>", self.eos_id), ("<bos>", self.bos_id)) if id is not None}

    @property
    def named_tokens(self) -> dict[str, str]:
        """`eos_token` and the like, as a chat template sees them."""
        return {f"{text[1:-1]}_token": text for text in self.markers}

    def chat_templates(self) -> dict[str, str]:
        return {}

    @abstractmethod
    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        """All the ids end to end, and how many each text has. A special token's name in a text stays text."""

    def encode_ended(self, texts: list[str], eos_id: int) -> tuple[Array, Array] | None:
        """As `encode`, with `eos_id` after each text. None unless that is quicker than to put it in afterwards."""
        return None

    def encode_parts(self, documents: list[list[str]]) -> tuple[Array, Array, Array]:
        """As `encode`, for documents of text, marker, text, ... Also gives the markers' places among the ids."""
        ids, sizes = self.encode([text for parts in documents for text in parts[::2]])
        lasts = np.cumsum([len(parts) // 2 + 1 for parts in documents], dtype=np.int64) - 1
        ends, known = np.cumsum(sizes), self.markers
        before = np.delete(ends, lasts)
        ids = np.insert(ids.astype(np.int32), before, [known[marker] for parts in documents for marker in parts[1::2]])
        lengths = np.diff(ends[lasts], prepend=0) + np.diff(lasts, prepend=-1) - 1
        return ids, lengths, before + np.arange(len(before))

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
        """Changes when the output might, so that no other tokenizer's work is taken up. None if nothing can tell."""
        return self.saved[0] if self.saved else self.name

    def use_one_thread(self) -> None:  # noqa: B027
        """Called in a worker that shares the machine's cores with others."""


def common_prefix(one: Sequence[Any], other: Sequence[Any]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def end_to_end(parts: list[list[int]]) -> tuple[Array, Array]:
    """Lists of ids as one array, and their lengths."""
    ids = array.array("I")  # It takes in a list four times as fast as NumPy does.
    for part in parts:
        ids.fromlist(part)
    return np.frombuffer(ids, np.uint32), np.fromiter(map(len, parts), np.int64, len(parts))
