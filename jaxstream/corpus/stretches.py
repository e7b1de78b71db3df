"""Long stretches of a corpus: the documents that start in them, and copies of those that were costly to fetch."""

from dataclasses import dataclass
from typing import NamedTuple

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

    def excerpt(self, starts: Array, counts: Array) -> "Excerpt":
        """Returns a copy of these ranges of the corpus's tokens, which must lie in the stretch."""
        low = starts - self.first
        parts = list(map(slice, low.tolist(), (low + counts).tolist()))

        def copied(values: Array) -> Array:
            return np.frombuffer(b"".join(map(values.data.__getitem__, parts)), values.dtype)

        return Excerpt(starts, counts, copied(self.tokens), None if self.trained is None else copied(self.trained))


class Excerpt(NamedTuple):
    """Ranges of a corpus's tokens, end to end, with their loss mask. Range i is counts[i] tokens from starts[i]."""

    starts: Array
    counts: Array
    tokens: Array
    trained: Array | None


class HeldTokens:
    """Copies of the tokens of a plan's pieces, from which the gather reads in place of the corpus's files.

    So a plan holds only its own rows, and the blocks that they came from stay or go as the budget decides.
    """

    def __init__(self, source: Tokens, excerpts: list[Excerpt]) -> None:
        self.tape = Tape([ArrayColumn(source.name, excerpt.tokens) for excerpt in excerpts])
        loss_masks = [ArrayColumn(source.name, excerpt.trained) for excerpt in excerpts if excerpt.trained is not None]
        self.loss_mask = Tape(loss_masks) if loss_masks else None
        starts = np.concatenate([excerpt.starts for excerpt in excerpts])
        order = np.argsort(starts)
        self._starts = starts[order]
        self._places = offsets_of(np.concatenate([excerpt.counts for excerpt in excerpts]))[order]

    def on_tape(self, starts: Array, counts: Array) -> tuple[Array, Array, Array]:
        """Returns where these ranges of the corpus's tokens lie on `tape`, as `Offsets.on_tape` does.

        Each must be one of the pieces, or a part of one.
        """
        which = np.flatnonzero(counts)
        numbers = self._starts.searchsorted(starts[which], "right") - 1
        return which, starts[which] - self._starts[numbers] + self._places[numbers], counts[which]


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
