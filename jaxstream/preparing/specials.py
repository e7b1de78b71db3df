"""Notices text in which most documents spell the tokenizer's special tokens, which are then surely meant as ids."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from jaxstream.storage.files import DataError
from jaxstream.tokenizing.encoding import Tokenizer, pattern_of
from jaxstream.tokenizing.lossmasks import Rendered

# To search all of the text would slow the quickest tokenizers by a tenth. So a large block is judged by some of
# its documents, and a long document by its two ends.
_SMALL_BLOCK = 1 << 18
_SAMPLE = 32
_END = 1024
_GOLDEN_RATIO = 0.6180339887  # Its multiples fall in step with no period of the data.


@dataclass(frozen=True)
class Spelled:
    """About how many `documents` spell a special token, how many `times` one was seen, and an `example` of one."""

    documents: int = 0
    times: int = 0
    example: str = ""

    def __add__(self, other: "Spelled") -> "Spelled":
        return Spelled(self.documents + other.documents, self.times + other.times, self.example or other.example)

    def check_rare(self, documents: int) -> None:
        """Raises DataError if these are most of so many documents. A token that is seen just once is rare."""
        if self.times > 1 and 2 * self.documents > documents:
            raise DataError(
                f"most of the documents hold special tokens, such as {self.example}, which would be split into "
                f"letters; give special_tokens='ids' or a list such as [{self.example!r}] to read them as ids, or "
                "special_tokens='text' to keep them as text (--special-tokens)"
            )


@functools.lru_cache(maxsize=4)
def _patterns(tokens: frozenset[str]) -> list[re.Pattern[str]]:
    """A search is several times as quick when all its choices start with one character."""
    starts = sorted({token[0] for token in tokens})
    return [pattern_of([token for token in tokens if token[0] == start]) for start in starts]


def spelled_in_texts(tokenizer: Tokenizer, columns: list[list[str]], size: int) -> Spelled:
    """Looks at documents whose text is in these columns, and which take about `size` bytes."""
    count = len(columns[0])
    patterns = _patterns(frozenset(tokenizer.special_tokens))
    sample: Sequence[int] = range(count)
    if size > _SMALL_BLOCK and count > _SAMPLE:
        sample = [int(n * _GOLDEN_RATIO % 1 * count) for n in range(_SAMPLE)]
    found = []
    for number in sample:
        texts = [column[number] for column in columns]
        ends = " ".join(text if len(text) <= 2 * _END else f"{text[:_END]} {text[-_END:]}" for text in texts)
        tokens = [token for pattern in patterns for token in pattern.findall(ends)]
        if tokens:
            found.append(tokens)
    if not found:
        return Spelled()
    return Spelled(round(len(found) * count / len(sample)), sum(map(len, found)), found[0][0])


def spelled_in_conversations(documents: list[Rendered]) -> Spelled:
    found = [document.escaped for document in documents if document.escaped]
    return Spelled(len(found), len(found), found[0] if found else "")
