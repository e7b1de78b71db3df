"""Remembers the ids of words, which makes the usual byte-level tokenizers several times as fast on tokenizers 0.2x.

They cut a text by a regular expression and tokenize each piece alone. Among ASCII characters, each of the expressions
here always cuts after a letter that no letter or apostrophe follows, before a space that follows a visible character,
and before a space that a letter follows. So the text can be cut there first, and a word that was seen before need not
go to the library again.
"""

import array
import itertools
import re
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, spread

_CUT = r"(?<=[A-Za-z])(?![A-Za-z'\x80-\U0010ffff])|(?<=[!-~])(?= )|(?= [A-Za-z])|\Z"
_WORD = re.compile(rf" ?[A-Za-z]++(?!['\x80-\U0010ffff])|.[ \n]*(?= [A-Za-z])|.+?(?:{_CUT})", re.DOTALL)

# Those of Llama 3 and of Qwen. GPT-2's is built into the ByteLevel step.
EXPRESSIONS = tuple(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
)

# Past about 100 MB, it starts afresh.
_MOST_WORDS, _MOST_IDS = 1 << 19, 1 << 22


def suits(described: dict[str, Any]) -> bool:
    """Whether the tokenizer of this tokenizer.json gives a text the ids of its words."""
    splitter = described.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers") or [splitter]
    cuts = [_always_cuts(step) for step in steps]
    return (
        described.get("normalizer") in (None, {"type": "NFC"})
        and not described["model"].get("dropout")
        and True in cuts
        and None not in cuts
        and not any(
            token.get(flag) for token in described["added_tokens"] for flag in ("lstrip", "rstrip", "single_word")
        )
    )


def _always_cuts(step: dict[str, Any]) -> bool | None:
    """None for a step that may treat a word otherwise when it is alone."""
    if step.get("type") == "ByteLevel" and not step.get("add_prefix_space", True):
        return step.get("use_regex", True)
    if step.get("type") == "Split" and step["pattern"].get("Regex") in EXPRESSIONS:
        return (step.get("behavior") == "Isolated" and not step.get("invert")) or None
    return False if step.get("type") == "Digits" else None


class WordCache:
    """`encode` is the library's. A text that holds one of the `added` tokens goes to it whole.

    `separator` is the text and id of a special token that no text holds.
    """

    def __init__(
        self, encode: Callable[[list[str]], tuple[Array, Array]], added: list[str], separator: tuple[str, int]
    ) -> None:
        self._encode, self._separator = encode, separator
        self._added = re.compile("|".join(map(re.escape, added))) if added else None
        self._lock = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        # A word is numbered when it is first looked up. Word n has `_ids[_edges[n] : _edges[n + 1]]`.
        self._numbers: dict[str, int] = defaultdict(itertools.count().__next__)
        self._ids, self._edges = np.empty(0, np.uint32), np.zeros(1, np.int64)

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        with self._lock:
            if len(self._numbers) > _MOST_WORDS or len(self._ids) > _MOST_IDS:
                self._forget()
            numbers, ends = array.array("q"), [0]
            for text in texts:
                words = [text] if self._added and self._added.search(text) else _WORD.findall(text)
                numbers.fromlist(list(map(self._numbers.__getitem__, words)))
                ends.append(len(numbers))
            self._learn()
            chosen = np.frombuffer(numbers, np.int64)
            starts = self._edges[chosen]
            counts = self._edges[chosen + 1] - starts
            return self._ids[spread(starts, counts)[1]], np.diff(offsets_of(counts)[ends])

    def _learn(self) -> None:
        new = list(itertools.islice(reversed(self._numbers), len(self._numbers) + 1 - len(self._edges)))[::-1]
        # The library spends as long on each text that it is given as on a word, so they go a hundred to a text.
        mark, mark_id = self._separator
        ids = self._encode([mark.join(new[at : at + 100]) + mark for at in range(0, len(new), 100)])[0]
        ends = np.flatnonzero(ids == mark_id)
        self._edges = np.concatenate([self._edges, len(self._ids) + ends - np.arange(len(new))])
        self._ids = np.concatenate([self._ids, np.delete(ids, ends)])
