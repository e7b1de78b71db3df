"""Remembers the ids of words, which makes the usual byte-level tokenizers several times as fast on tokenizers 0.2x.

They cut a text by a regular expression and tokenize each piece alone. There are places where each of the expressions
here always cuts, whatever stands further off. So the text can be cut there first, and a word that was seen before need
not go to the library again.
"""

import itertools
import re
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, spread

_GAP = b"\xff"  # No UTF-8 text holds this byte.

# Those of Llama 3 and of Qwen. GPT-2's is built into the ByteLevel step.
EXPRESSIONS = tuple(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
    + digits
    + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    for digits in (r"\p{N}{1,3}", r"\p{N}")
)

# Past about 100 MB, it starts afresh.
_MOST_WORDS = 1 << 19
_MOST_IDS = 1 << 22


def suits(described: dict[str, Any]) -> bool:
    """Returns whether a tokenizer.json gives a text the ids of its words, and the same ids beside a special token."""
    splitter = described.get("pre_tokenizer") or {}
    normalizer = described.get("normalizer")
    cuts = [_always_cuts(step) for step in splitter.get("pretokenizers") or [splitter]]
    return (
        normalizer in (None, {"type": "NFC"})
        and not described["model"].get("dropout")
        and True in cuts
        and None not in cuts
        and not any(_reaches_out(token, normalizer is not None) for token in described["added_tokens"])
    )


def _reaches_out(token: dict[str, Any], normalizes: bool) -> bool:
    """Returns whether an added token depends on the text beside it, or could take the "<" that starts a separator."""
    flags = ["lstrip", "rstrip", "single_word", *["normalized"] * normalizes]
    return any(map(token.get, flags)) or (not token.get("special") and "<" in token["content"][1:])


def _always_cuts(step: dict[str, Any]) -> bool | None:
    """Returns whether a step cuts between words, or None if it may treat a word otherwise when it is alone."""
    if step.get("type") == "ByteLevel" and not step.get("add_prefix_space", True):
        return step.get("use_regex", True)
    if step.get("type") == "Split" and step["pattern"].get("Regex") in EXPRESSIONS:
        return (step.get("behavior") == "Isolated" and not step.get("invert")) or None
    return False if step.get("type") == "Digits" else None


def _words_of(texts: list[str], whole: list[int]) -> tuple[list[bytes], Array]:
    """Returns the words in UTF-8, and how many lie before each text. The texts in `whole` are one word each."""
    encoded = [text.encode() for text in texts]
    starts = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)) + 1)
    data = np.frombuffer(_GAP.join(encoded), np.uint8)
    letter = (data | 32) - ord("a") < 26
    digit = data - ord("0") < 10
    visible = data - ord("!") < 94
    space = data == ord(" ")
    ascii = data < 128
    # `cut[i]` is between bytes i and i + 1, which must both be ASCII. The expressions cut after a run of letters,
    # between a visible character and a space, at either end of a number, and before a space that starts a word.
    cut = (letter[:-1] & ~letter[1:] & ascii[1:]) | (visible[:-1] & space[1:])
    cut |= visible[:-1] & ascii[1:] & (digit[:-1] != digit[1:])
    cut[:-1] |= ascii[:-2] & space[1:-1] & letter[2:]
    for text in whole:
        cut[starts[text] : starts[text + 1]] = False
    places = np.flatnonzero(cut) + 1
    words = np.insert(data, places, _GAP[0]).tobytes().split(_GAP) if texts else []
    return words, places.searchsorted(starts) + np.arange(len(starts))


class WordCache:
    """`encode` is the library's. A text that holds one of the `added` tokens goes to it whole.

    `separator` is the text and id of a special token that no text holds.
    """

    def __init__(
        self, encode: Callable[[list[str]], tuple[Array, Array]], added: list[str], separator: tuple[str, int]
    ) -> None:
        self._encode = encode
        self._separator = separator
        self._added = re.compile("|".join(map(re.escape, added))) if added else None
        self._lock = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        # A word is numbered when it is first looked up. Word n has `_ids[_edges[n] : _edges[n + 1]]`.
        self._numbers: dict[bytes, int] = defaultdict(itertools.count().__next__)
        self._ids = np.empty(0, np.uint32)
        self._edges = np.zeros(1, np.int64)

    def encode(self, texts: list[str]) -> tuple[Array, Array]:
        with self._lock:
            if len(self._numbers) > _MOST_WORDS or len(self._ids) > _MOST_IDS:
                self._forget()
            whole = [i for i, text in enumerate(texts) if self._added.search(text)] if self._added else []
            words, firsts = _words_of(texts, whole)
            chosen = np.fromiter(map(self._numbers.__getitem__, words), np.int64, len(words))
            self._learn()
            starts = self._edges[chosen]
            counts = self._edges[chosen + 1] - starts
            return self._ids[spread(starts, counts)[1]], np.diff(offsets_of(counts)[firsts])

    def _learn(self) -> None:
        latest = itertools.islice(reversed(self._numbers), len(self._numbers) + 1 - len(self._edges))
        new = [word.decode() for word in latest][::-1]
        # The library spends as long on each text that it is given as on a word, so they go a hundred to a text.
        mark, mark_id = self._separator
        ids = self._encode([mark.join(new[at : at + 100]) + mark for at in range(0, len(new), 100)])[0]
        ends = np.flatnonzero(ids == mark_id)
        self._edges = np.concatenate([self._edges, len(self._ids) + ends - np.arange(len(new))])
        self._ids = np.concatenate([self._ids, np.delete(ids, ends)])
