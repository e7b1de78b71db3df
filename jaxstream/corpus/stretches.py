"""Long stretches of a corpus: the documents that start in them, and copies of those that were costly to fetch."""

from dataclasses import dataclass

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.order.arrays import offsets_of, spread
from jaxstream.storage.column import ArrayColumn
from jaxstream.storage.pool import each
from jaxstream.storage.tape import Tape


@dataclass(frozen=True)
class Stretch:
    """A copy of the tokens from `first` on, and of their loss mask if there is one."""

    first: int
    tokens: Array
    trained: Array | None

    @staticmethod
    def of(source: Tokens, first: int, stop: int) -> "Stretch":
        span = np.array([first]), np.array([stop - first])
        readers = [source.read, source.trained][: 1 + (source.loss_mask is not None)]
        tokens, *trained = each(lambda read: read(*span), readers, concurrent=source.tape.remote)
        return Stretch(first, tokens, trained[0].view(np.uint8) if trained else None)

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + (0 if self.trained is None else len(self.trained))


class HeldTokens:
    """Copies of stretches of a corpus, from which the gather reads in place of the corpus's files.

    A range that starts at or after `owns[i]`, and before `owns[i + 1]`, must lie in `stretches[i]`.
    """

    def __init__(self, source: Tokens, stretches: list[Stretch], owns: list[int]) -> None:
        self.tape = Tape([ArrayColumn(source.name, stretch.tokens) for stretch in stretches])
        masks = [ArrayColumn(source.name, stretch.trained) for stretch in stretches if stretch.trained is not None]
        self.loss_mask = Tape(masks) if masks else None
        self._owns = np.array(owns)
        self._firsts = np.array([stretch.first for stretch in stretches])

    def on_tape(self, starts: Array, counts: Array) -> tuple[Array, Array, Array]:
        """Returns where these ranges of the corpus's tokens lie on `tape`, as `Offsets.on_tape` does."""
        which = np.flatnonzero(counts)
        numbers = self._owns.searchsorted(starts[which], "right") - 1
        return which, starts[which] - self._firsts[numbers] + self.tape.starts[numbers], counts[which]


def is_scanned(source: Tokens) -> bool:
    """Returns whether documents are best found in the tokens: there is no index, or probing it takes requests."""
    return source.delimiter is not None and (source.tape.remote or source.by_delimiter)


def starts_in(source: Tokens, first: int, tokens: Array) -> Array:
    """Returns where the delimiters among these tokens, from `first` on, start documents, and any end of the corpus."""
    assert source.delimiter is not None
    starts = np.flatnonzero(tokens == source.delimiter.id) + first + (not source.delimiter.leads)
    ends = [np.array([end] if first <= end <= first + len(tokens) else [], np.int64) for end in (0, source.count)]
    return np.concatenate([ends[0], starts, ends[1]])


def indexed_starts(source: Tokens, firsts: Array, stops: Array) -> list[Array]:
    """Returns, for each range of tokens, the starts of the documents that touch it, and the end of the last."""
    low, high = np.split(source.documents.locate(np.concatenate([firsts, stops - 1])), 2)
    return np.split(source.documents.starts(spread(low, high - low + 2)[1]), offsets_of(high - low + 2)[1:-1])
