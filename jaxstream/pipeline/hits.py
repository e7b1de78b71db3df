"""What `find` asks of a node, and what the node answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import matches
from jaxstream.pipeline.traits import Traits

_MOST_LISTED = 10**8


class Hits(NamedTuple):
    """Occurrences of documents, with an entry for each in every column."""

    epoch_index: Array
    """Which of the epochs that were asked about."""
    position: Array
    document: Array
    row: Array
    """The row of the batch. Below the batches it is 0."""

    def where(self, members: Array) -> "Hits":
        return Hits(*(column[members] for column in self))

    def between(self, start: int, stop: int) -> "Hits":
        return self.where((self.position >= start) & (self.position < stop))

    def at(self, positions: Array) -> "Hits":
        return self._replace(position=positions)

    def distinct(self) -> "Hits":
        return Hits(*np.unique(np.stack(self), axis=1))

    @staticmethod
    def join(parts: Sequence["Hits"]) -> "Hits":
        return Hits(*(np.concatenate([np.empty(0, np.int64), *(part[i] for part in parts)]) for i in range(4)))

    @staticmethod
    def in_every_epoch(epochs: Array, positions: Array, documents: Array) -> "Hits":
        index = np.repeat(np.arange(len(epochs)), len(positions))
        return Hits(index, np.tile(positions, len(epochs)), np.tile(documents, len(epochs)), np.zeros_like(index))


@dataclass
class _Search:
    """What all the copies of one query have done."""

    scanned: bool = False


@dataclass
class Query:
    """Documents to look for in one source."""

    documents: Array
    sampled: bool = False
    """Whether a sampler above has chosen the order, as in `Places`."""
    search: _Search = field(default_factory=_Search)

    def will_scan(self) -> None:
        """A node calls this before it goes through its positions one by one."""
        self.search.scanned = True

    def will_list(self, epochs: int) -> None:
        """A node calls this before it lists the documents' occurrences in so many epochs."""
        if epochs * len(self.documents) > _MOST_LISTED:
            raise ValueError(f"those steps span {epochs + 1} epochs, too many to list; look in fewer steps")

    def in_own_numbers(self, leaf: Traits, find: Callable[["Query"], Hits]) -> Hits:
        """Asks a leaf for the documents that it has. Users know a view's by their numbers in the whole corpus."""
        if leaf.raw:
            return find(self)
        if not any(corpus.renumbered for corpus in leaf.corpora):
            return find(replace(self, documents=self.documents[self.documents < len(leaf.sources[0])]))
        pairs = []
        for corpus in leaf.corpora:
            own = corpus.holding(self.documents)
            pairs.append(np.stack([own, corpus.numbered(own)]))
        documents, numbers = np.unique(np.hstack(pairs), axis=1)
        if not len(documents):
            return Hits.join([])
        hits = find(replace(self, documents=np.unique(documents)))
        which, entry = matches(documents, hits.document)
        return hits.where(which)._replace(document=numbers[entry])
