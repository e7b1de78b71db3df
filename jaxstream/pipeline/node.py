"""A definition is a tree of nodes, each a little index arithmetic. Rows and batches are the same kind of tree."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.traits import Traits, not_for_streams
from jaxstream.sources.fields import Spec

RowChoice = Callable[[int], Array]
"""Given a step's batch size, it returns the rows to read."""

Specs = list[dict[str, Spec]]


@dataclass(frozen=True, slots=True)
class Places:
    """Positions in a node, each with its epoch. If they are steps, `choice` says which of their rows are wanted."""

    position: Array
    epoch: Array
    order_epoch: Array
    """Keys the shuffles. It is `epoch`, except under a split, which holds it at 0: otherwise a shuffle below the split
    would move rows between training and validation from one epoch to the next."""
    choice: RowChoice = np.arange
    sampled: bool = False
    """Whether a sampler above has chosen the order, so that a split below must not change it."""
    draw: Array | None = None
    """Tells apart the draws of a sampler above that repeats rows, so that `random_map` treats each anew."""
    scattered: bool = False
    """Whether a sampler above takes rows far from their neighbours, so that fetching those too would be a waste."""

    @classmethod
    def first_epoch(cls, positions: Array, choice: RowChoice = np.arange) -> "Places":
        zeros = np.zeros(len(positions), np.int64)
        return cls(positions, zeros, zeros, choice)

    def moved(self, positions: Array) -> "Places":
        return Places(positions, self.epoch, self.order_epoch, self.choice, self.sampled, self.draw, self.scattered)

    def __getitem__(self, members: Array) -> "Places":
        draw = None if self.draw is None else self.draw[members]
        arrays = self.position[members], self.epoch[members], self.order_epoch[members]
        return Places(*arrays, self.choice, self.sampled, draw, self.scattered)

    def __len__(self) -> int:
        return len(self.position)


@dataclass(frozen=True, slots=True)
class ParentSpan:
    """The positions [start, stop) of a parent, from which some positions of a node come."""

    parent: "Node"
    start: int
    stop: int
    times: float = 1
    """How often each of them is read, on average."""
    name: str = ""
    """The parent's name as a source, if it has one."""
    first_epoch: bool = True
    """False where the node has gone on into a later epoch of the parent."""
    scattered: bool = False
    """Whether the node reads them in an order of its own."""
    interrupts: bool = False
    """Whether the node may end in the middle of the parent's epoch, where others read all that they are meant to."""
    only: Array | None = None
    """If the node passes some of them by, the positions that it reads: one for each of its own, ascending."""


@dataclass(frozen=True, eq=False, repr=False)
class Node(ABC):
    """One call of a definition. By default it passes everything on to its one parent.

    A subclass overrides some of `size`, `specs`, `plan`, `find`, `history`, `spans` and `traits`, and has a repr.
    Whatever else is asked of a definition is a function that walks the tree through those.
    """

    parents: tuple["Node", ...]

    @cached_property
    def size(self) -> int | None:
        """The rows or steps in an epoch, or None if they are endless."""
        return self.parent.size

    def specs(self, within: range | None = None) -> Specs:
        """Returns every shape that a row or a batch can have, or those that the positions `within` may have."""
        return distinct(spec for _, specs in self.specs_of_parents(within) for spec in specs)

    @abstractmethod
    def plan(self, places: Places) -> Pieces:
        """Returns what these places hold. It costs no more at a late position than at an early one, and runs no map."""

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        """Returns every occurrence at positions [start, stop) of these epochs. Some outside may come too.

        This is the method to override, and `look_up` is the one to call.
        """
        return self.parent.look_up(query, source, epochs, start, stop)

    def history(self, count: int) -> Any:
        """Returns, for JSON, all that decides the first `count` positions and nothing else.

        A count past `size` runs on into later epochs. Saved states hold the result, so it is a stored format.
        """
        return self.parent.history(count)

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        """Returns the positions of its parents that the positions [start, stop) come from. Some may be empty."""
        return [ParentSpan(parent, start, stop) for parent in self.parents]

    @cached_property
    def traits(self) -> Traits:
        """What later calls have to know of these rows or batches."""
        return self.parent.traits

    # The rest is derived from those, and is not overridden.

    @property
    def parent(self) -> "Node":
        return self.parents[0]

    @property
    def end(self) -> int:
        """The first position that cannot be read, endless or not."""
        return LIMIT if self.size is None else self.size

    @cached_property
    def depth(self) -> int:
        return 1 + max((parent.depth for parent in self.parents), default=0)

    def look_up(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        """Returns what `find` gives within [start, stop), in the numbers by which users know the documents."""
        if self.parents:
            return self.find(query, source, epochs, start, stop).between(start, stop)
        hits = query.in_own_numbers(self.traits, lambda own: self.find(own, source, epochs, start, stop))
        return hits.between(start, stop)

    def specs_of_parents(self, within: range | None) -> list[tuple["Node", Specs]]:
        """Returns the parents that the positions `within` read, or all of them, each with its shapes there."""
        if within is None:
            return [(parent, parent.specs()) for parent in self.parents]
        spans = (span for span in self.spans(within.start, within.stop) if span.start < span.stop)
        return [(span.parent, span.parent.specs(range(span.start, span.stop))) for span in spans]

    def in_epochs(self, count: int) -> tuple[int, int]:
        """Returns the whole epochs in `count` positions, and the positions left over."""
        return divmod(count, self.size) if self.size else (0, count)

    def wrapped(self, count: int, **lengths: int | None) -> dict[str, Any]:
        """Returns, for a history, the lengths that matter only once `count` has run on into a second epoch."""
        return {"length": self.size, **lengths} if self.size and count > self.size else {}


def walk(top: Node) -> Iterator[Node]:
    """Yields each node of the tree once, a node before its parents."""
    seen = set()
    waiting = [top]
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            yield node
            waiting += reversed(node.parents)


def leaves(top: Node) -> Iterator[Node]:
    """Yields the nodes that read a source themselves."""
    return (node for node in walk(top) if not node.parents)


def refuse_streams(top: Node, what: str, error: type[Exception] = ValueError) -> None:
    """Raises if the tree reads a stream of raw data."""
    if top.traits.raw:
        raise error(not_for_streams(what))


def distinct(specs: Iterable[dict[str, Spec]]) -> Specs:
    return list({tuple(sorted(spec.items())): spec for spec in specs}.values())
