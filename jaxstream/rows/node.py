"""What rows and batches share: a definition is a tree of nodes, each a little index arithmetic."""

import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import LIMIT, Array


@dataclass(frozen=True, slots=True)
class Places:
    """Positions in a node, each with its epoch.

    `order_epoch` keys the shuffles. It is `epoch`, except under a split, which holds it at 0: otherwise a
    shuffle below the split would move rows between training and validation from one epoch to the next.
    """

    position: Array
    epoch: Array
    order_epoch: Array

    @classmethod
    def first_epoch(cls, positions: Array) -> "Places":
        zeros = np.zeros(len(positions), np.int64)
        return cls(positions, zeros, zeros)

    def moved(self, positions: Array) -> "Places":
        return Places(positions, self.epoch, self.order_epoch)

    def __getitem__(self, members: Array) -> "Places":
        return Places(self.position[members], self.epoch[members], self.order_epoch[members])

    def __len__(self) -> int:
        return len(self.position)


@dataclass
class Query:
    """Documents to look for in one source. A node that has to scan for them sets `scanned`."""

    documents: Array
    may_scan: bool = True
    scanned: bool = False


class Hits(NamedTuple):
    """Occurrences of documents. `turn` indexes the epochs asked about. `row` is 0 below the batches."""

    turn: Array
    position: Array
    document: Array
    row: Array

    def where(self, members: Array) -> "Hits":
        return Hits(*(column[members] for column in self))

    def between(self, start: int, stop: int) -> "Hits":
        return self.where((self.position >= start) & (self.position < stop))

    @staticmethod
    def join(parts: Sequence["Hits"]) -> "Hits":
        return Hits(*(np.concatenate([np.empty(0, np.int64), *(part[i] for part in parts)]) for i in range(4)))

    @staticmethod
    def in_every_epoch(epochs: Array, positions: Array, documents: Array) -> "Hits":
        turn = np.repeat(np.arange(len(epochs)), len(positions))
        return Hits(turn, np.tile(positions, len(epochs)), np.tile(documents, len(epochs)), np.zeros_like(turn))


@dataclass(frozen=True)
class Census:
    """One epoch of a source, known without reading it. `size` counts its rows, or its steps if it is bucketed."""

    kind: str
    size: int
    tokens: int | None = None
    slots: int | None = None
    lost: dict[str, int] = field(default_factory=dict)
    lengths: tuple[Array, Array] | None = None
    boundaries: Sequence[int] = ()


Usage = Counter[tuple[str, "Node"]]


class Node(ABC):
    """By default a node passes everything to its one parent. Counts past `_size` run on into later epochs."""

    @property
    @abstractmethod
    def _size(self) -> int | None:
        """The positions in an epoch; None if endless."""

    @property
    def _end(self) -> int:
        """The first position that cannot be read, endless or not."""
        return LIMIT if self._size is None else self._size

    def _in_epochs(self, count: int) -> tuple[int, int]:
        """The whole epochs in `count` positions, and the positions left over."""
        return divmod(count, self._size) if self._size else (0, count)

    @property
    def _parents(self) -> Sequence["Node"]:
        parent = getattr(self, "parent", None)
        return () if parent is None else (parent,)

    def _history(self, count: int) -> dict[str, Any]:
        """As JSON, all that decides the first `count` positions and nothing else. Saved states compare this."""
        return self._parents[0]._history(count)

    def _wrapped(self, count: int, **lengths: int | None) -> dict[str, Any]:
        """For a history: lengths that matter only once `count` has run on into a second epoch."""
        return {"length": self._size, **lengths} if self._size and count > self._size else {}

    def _usage(self, count: int) -> Usage:
        """How much the first `count` positions draw from each (source name, source)."""
        return self._parents[0]._usage(count) if self._parents else Counter({("", self): count})

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        """Every occurrence at positions [start, stop) of these epochs. Ones outside may come too."""
        return self._parents[0]._find(query, source, epochs, start, stop)

    def _sources(self) -> dict[str, list["Node"]]:
        """The sources at the bottom of the tree, by their names in mixtures. Outside one, the name is empty."""
        found: dict[str, list[Node]] = {}
        for parent in self._parents:
            for name, leaves in parent._sources().items():
                found.setdefault(name, []).extend(leaves)
        return found or {"": [self]}

    @property
    def _documents(self) -> int:
        raise NotImplementedError("only sources have documents")

    def _census(self) -> Census:
        raise NotImplementedError("only sources have a census")

    def _walk(self) -> Iterator["Node"]:
        yield self
        for parent in self._parents:
            yield from parent._walk()

    def to_grain(self) -> Any:
        """A `grain.MapDataset` with the same elements; an infinite one if these are endless."""
        import grain

        if self._size is None:
            return grain.MapDataset.range(sys.maxsize).map(self.__getitem__)
        return grain.MapDataset.source(self)

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    def __len__(self) -> int:
        if self._size is None:
            raise TypeError("this repeats without end, so it has no length")
        return self._size

    def __bool__(self) -> bool:
        return self._size != 0


def scaled(usage: Usage, factor: float) -> Usage:
    result: Any = Counter({key: count * factor for key, count in usage.items()})
    return result
