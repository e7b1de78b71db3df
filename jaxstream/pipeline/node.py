"""A definition is a tree of nodes, each a little index arithmetic. Rows and batches are the same kind of tree."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import Pieces
from jaxstream.order.ramp import Ramp
from jaxstream.sources.fields import Spec
from jaxstream.sources.source import Source

RowChoice = Callable[[int], Array]
"""Given a step's batch size, the rows to read."""


@dataclass(frozen=True, slots=True)
class Places:
    """Positions in a node, each with its epoch. If they are steps, `choice` says which of their rows are wanted.

    `order_epoch` keys the shuffles. It is `epoch`, except under a split, which holds it at 0: otherwise a
    shuffle below the split would move rows between training and validation from one epoch to the next.
    """

    position: Array
    epoch: Array
    order_epoch: Array
    choice: RowChoice = np.arange

    @classmethod
    def first_epoch(cls, positions: Array, choice: RowChoice = np.arange) -> "Places":
        zeros = np.zeros(len(positions), np.int64)
        return cls(positions, zeros, zeros, choice)

    def moved(self, positions: Array) -> "Places":
        return Places(positions, self.epoch, self.order_epoch, self.choice)

    def __getitem__(self, members: Array) -> "Places":
        return Places(self.position[members], self.epoch[members], self.order_epoch[members], self.choice)

    def __len__(self) -> int:
        return len(self.position)


@dataclass
class Query:
    """Documents to look for in one source. A node that has to scan for them sets `scanned`.

    `most` bounds the number of documents times the number of epochs that they are listed in.
    """

    documents: Array
    may_scan: bool = True
    most: int = 10**8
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
    """One epoch of a layout in figures, for `jaxstream plan`."""

    kind: str
    size: int
    """Its rows, or its steps if it makes whole batches."""
    tokens: int | None = None
    slots: int | None = None
    lost: Mapping[str, int] = field(default_factory=dict)
    """Counts of what is left out, each under the words that describe it."""
    lengths: tuple[Array, Array] | None = None
    """A histogram to draw: lengths, and how many of `counted` have each. `boundaries` are marked on it."""
    boundaries: Sequence[int] = ()
    counted: str = "records"

    @property
    def fill(self) -> float:
        return (self.tokens or 0) / (self.slots or 1)


Usage = Counter[tuple[str, "Node"]]
"""How many positions are drawn from each (source name, layout)."""


class Node(ABC):
    """By default a node passes everything to its one parent. Counts past `size` run on into later epochs."""

    parents: Sequence["Node"] = ()
    size: int | None
    """The rows or steps in an epoch; None if endless."""
    leaf_sources: Sequence[Source] = ()
    """What a leaf reads. If there are several, they are parallel."""
    cuts_documents = False
    """Whether a leaf may spread one document over several rows."""

    @abstractmethod
    def plan(self, places: Places) -> Pieces:
        """What these places hold. It costs no more at a late position than at an early one, and calls no `map`."""

    @property
    def parent(self) -> "Node":
        return self.parents[0]

    @property
    def end(self) -> int:
        """The first position that cannot be read, endless or not."""
        return LIMIT if self.size is None else self.size

    @property
    def specs(self) -> list[dict[str, Spec]]:
        """Every shape that a batch can have, or a row. Only rows of one shape can be batched."""
        return self.parent.specs

    @property
    def filler(self) -> Mapping[str, Any]:
        """What filler rows hold, in the fields where that is not zero."""
        return self.parent.filler if self.parents else {}

    @property
    def block_starts(self) -> range | None:
        """If the rows are made in blocks of one size, where those start. Rows may come before the first."""
        return None

    @property
    def group_edges(self) -> Array | None:
        """If the rows are read in groups, such as those blocks: 0, and then where each group ends."""
        if (starts := self.block_starts) is None:
            return None
        return np.union1d(np.arange(starts.start, starts.stop, starts.step), [0, self.end])

    @property
    def corpora(self) -> list[Tokens]:
        """Those of a leaf's sources that hold tokens."""
        return [source for source in self.leaf_sources if isinstance(source, Tokens)]

    def shift(self, number: int) -> int | None:
        """What is added to the positions of that parent to give these. None if its neighbours do not stay so."""
        return 0

    def drawn(self, start: int, stop: int) -> list[tuple["Node", int, int]]:
        """Each parent, with a range of its positions that covers all that [start, stop) of these come from."""
        spans = []
        for number, parent in enumerate(self.parents):
            shift = self.shift(number)
            low, high = (0, parent.end) if shift is None else (start - shift, stop - shift)
            spans.append((parent, min(max(low, 0), parent.end), min(max(high, 0), parent.end)))
        return spans

    def retimed(self, sizes: Ramp, taken: Ramp) -> "Node":
        """These rows, for batches of `sizes` that each use up only `taken` of them. Schedules keep their steps."""
        parents = [parent.retimed(sizes, taken) for parent in self.parents]
        if parents == list(self.parents):
            return self
        if (node := self.over(parents)) is None:
            raise ValueError(
                "under this seq_len, the mixture's schedule changes the number of rows that were split or shuffled; "
                f"give mix() batch_size={taken}, which counts the long rows of each step"
            )
        return node

    def over(self, parents: Sequence["Node"]) -> "Node | None":
        """The same step of a definition over other parents, or None if it depends on lengths that they change."""
        node = copy.copy(self)
        node.parents = parents
        return node if [new.size for new in parents] == [old.size for old in self.parents] else None

    def check_batch(self, sizes: Ramp) -> None:
        """Refuses batch sizes other than those that these rows were laid out for."""
        for parent in self.parents:
            parent.check_batch(sizes)

    def warn_if_moved(self, shifted: bool = False, scattered: bool = False) -> None:
        """For rows that count on where they fall in the batches. On the way there, they may have been `shifted` from
        their positions, or `scattered` from their neighbours."""
        for number, parent in enumerate(self.parents):
            shift = self.shift(number)
            parent.warn_if_moved(shifted or shift != 0, scattered or shift is None)

    def check_shapes(self) -> None:
        """For rows of several shapes: raises the error that says where those come from."""
        for parent in self.parents:
            if len(parent.specs) > 1:
                parent.check_shapes()

    def history(self, count: int) -> Any:
        """For JSON, all that decides the first `count` positions and nothing else.

        Saved states hold this, so its keys and values are a stored format.
        """
        return self.parent.history(count)

    def usage(self, count: int) -> Usage:
        """How much the first `count` positions draw from each (source name, layout)."""
        return self.parent.usage(count) if self.parents else Counter({("", self): count})

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        """Every occurrence at positions [start, stop) of these epochs. Ones outside may come too.

        This is the method to override, and `look_up` is the one to call.
        """
        return self.parent.look_up(query, source, epochs, start, stop)

    def look_up(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        """What `find` gives within [start, stop), in the numbers by which users know the documents."""
        return self.find(query, source, epochs, start, stop).between(start, stop)

    def layouts(self) -> dict[str, list[Any]]:
        """The layouts in the tree, by their sources' names in mixtures. Outside one, the name is empty."""
        found: dict[str, list[Any]] = {}
        for parent in self.parents:
            for name, leaves in parent.layouts().items():
                found.setdefault(name, []).extend(leaves)
        return found or {"": [self]}

    def source_ids(self) -> set[tuple[int, str]]:
        """Each value of the field `source_id`, with the name of the source that it stands for."""
        return {pair for parent in self.parents for pair in parent.source_ids()}

    def walk(self) -> Iterator["Node"]:
        yield self
        for parent in self.parents:
            yield from parent.walk()

    def leaves(self) -> Iterator["Node"]:
        """The nodes that read a source themselves."""
        return (node for node in self.walk() if not node.parents)

    def in_epochs(self, count: int) -> tuple[int, int]:
        """The whole epochs in `count` positions, and the positions left over."""
        return divmod(count, self.size) if self.size else (0, count)

    def wrapped(self, count: int, **lengths: int | None) -> dict[str, Any]:
        """For a history: lengths that matter only once `count` has run on into a second epoch."""
        return {"length": self.size, **lengths} if self.size and count > self.size else {}

    def over_epochs(self, within: Callable[[int], Usage], count: int) -> Usage:
        """The usage of `count` positions, from that of the first so many of one epoch."""
        epochs, rest = self.in_epochs(count)
        return within(rest) + (scaled(within(self.end), epochs) if epochs else Counter())


def distinct(specs: Iterable[dict[str, Spec]]) -> list[dict[str, Spec]]:
    return list({tuple(sorted(spec.items())): spec for spec in specs}.values())


def scaled(usage: Usage, factor: float) -> Usage:
    result: Any = Counter({key: count * factor for key, count in usage.items()})
    return result
