"""Long stretches of a corpus: the documents that start in them, and copies of those that were costly to fetch."""

from dataclasses import dataclass

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.order.arrays import offsets_of, spread
from jaxstream.storage.column import ArrayColumn
from jaxstream.storage.pool import each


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


class Stock:
    """Stands in for a source, for ranges that each start at or after `owns[i]` and lie in `stretches[i]`."""

    def __init__(self, source: Tokens, stretches: list[Stretch], owns: list[int]) -> None:
        tokens = [ArrayColumn(source.name, stretch.tokens) for stretch in stretches]
        masks = [ArrayColumn(source.name, stretch.trained) for stretch in stretches if stretch.trained is not None]
        self.columns = tokens, masks
        self._owns, self._firsts = np.array(owns), np.array([stretch.first for stretch in stretches])

    def runs(self, starts: Array, counts: Array) -> tuple[Array, Array, Array, Array]:
        which = np.flatnonzero(counts)
        numbers = self._owns.searchsorted(starts[which], "right") - 1
        return which, numbers, starts[which] - self._firsts[numbers], counts[which]


def is_scanned(source: Tokens) -> bool:
    """Whether documents are best found in the tokens: there is no index, or each probe of it would be a request."""
    return source.delimiter is not None and (source.tape.remote or source.by_delimiter)


def starts_in(source: Tokens, first: int, tokens: Array) -> Array:
    """Where the delimiters among these tokens, from `first` on, start documents. The corpus's two ends count."""
    assert source.delimiter is not None
    starts = np.flatnonzero(tokens == source.delimiter.id) + first + (not source.delimiter.leads)
    ends = [np.array([end] if first <= end <= first + len(tokens) else [], np.int64) for end in (0, source.count)]
    return np.concatenate([ends[0], starts, ends[1]])


def indexed_starts(source: Tokens, firsts: Array, stops: Array) -> list[Array]:
    """For each range of tokens, the starts of the documents that touch it, and the end of the last."""
    low, high = np.split(source.documents.locate(np.concatenate([firsts, stops - 1])), 2)
    return np.split(source.documents.starts(spread(low, high - low + 2)[1]), offsets_of(high - low + 2)[1:-1])
