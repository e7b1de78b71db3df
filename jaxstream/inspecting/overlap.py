"""Whether two sets of positions, of one definition or of two, hold any of the same documents or records.

It is told from the trees alone. No row is read, so where the answer would depend on a shuffle, it is yes.
"""

import enum
import json
from collections.abc import Hashable, Iterable, Iterator
from fractions import Fraction
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.selecting import share_documents
from jaxstream.corpus.tokens import Tokens
from jaxstream.pipeline.concatenated import identity_of
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.traits import Sharing
from jaxstream.pipeline.visits import Visit, visits


class Overlap(enum.IntEnum):
    NONE = 0
    AT_THE_CUT = 1
    """They are different stretches of the same sequences, whose rows share records only where those meet."""
    ANYWHERE = 2


def leaf_visits(node: Node, parts: Iterable[range], only: Array | None = None) -> list[Visit]:
    """Returns what these positions of a node read of the leaves, or what `only` those of them do."""
    return [visit for part in parts for visit in visits(node, part.start, part.stop, only) if not visit.node.parents]


class Comparison:
    """Compares what some positions read. It remembers what it has learnt of each node."""

    def __init__(self) -> None:
        self.data_of = cache(_data_of)
        self._order_of = cache(_order_of)
        self._repeats = cache(lambda test: test())

    def same_order(self, one: Node, other: Node) -> bool:
        """Returns whether two nodes give the same data in the same order, whatever functions make of it."""
        return one is other or self._order_of(one) == self._order_of(other)

    def overlap(self, ours: list[Visit], theirs: list[Visit]) -> Overlap:
        """Returns how much two lists of `leaf_visits` share."""
        return max((self._between(*pair) for pair in self._pairs(ours, theirs)), default=Overlap.NONE)

    def _pairs(self, ours: list[Visit], theirs: list[Visit]) -> Iterable[tuple[Visit, Visit]]:
        """Returns the pairs of visits that have a corpus or a source in common."""
        if len({visit.node for visit in (*ours, *theirs)}) == 1:  # So one leaf's data is not asked what it is.
            return product(ours, theirs)
        by_data: dict[Hashable, list[Visit]] = {}
        for visit in theirs:
            for key in self.data_of(visit.node):
                by_data.setdefault(key, []).append(visit)
        return ((visit, other) for visit in ours for key in self.data_of(visit.node) for other in by_data.get(key, ()))

    def _between(self, one: Visit, other: Visit) -> Overlap:
        """Goes up from two leaves, to the first node of which they read different positions."""
        if not self.same_order(one.node, other.node):
            return Overlap.ANYWHERE if _leaves_meet(one, other) else Overlap.NONE
        for (ours, our_branch), (theirs, their_branch) in zip(_moving(one), _moving(other), strict=False):
            if our_branch != their_branch or not self.same_order(ours.node, theirs.node):
                break
            traits = ours.node.traits
            sharing = Sharing.ANY if any(map(self._repeats, traits.repeat_tests)) else traits.sharing
            apart = not ours.meets(theirs)
            if apart and sharing == Sharing.NEIGHBOURS and ours.node.parents:
                return Overlap.AT_THE_CUT
            # A cut between two windows parts one document, but gives no target to both sides.
            if apart and sharing != Sharing.ANY:
                return Overlap.NONE
            if sharing != Sharing.NONE:
                break
        return Overlap.ANYWHERE


def _moving(leaf: Visit) -> Iterator[tuple[Visit, int]]:
    """Yields the leaf's visit and those above it that move rows, each with the branch that leads down to the leaf."""
    yield leaf, 0
    below = leaf
    while below.above is not None:
        visit = below.above
        node = visit.node
        if visit.scatters or len(node.parents) > 1 or node.size != below.node.size or node.traits.sharing:
            yield visit, below.branch
        below = visit


def _data_of(leaf: Node) -> set[Hashable]:
    """Returns a key for each corpus or source that a leaf reads, which is the same in any other leaf that reads it."""
    traits = leaf.traits
    if not traits.corpora:
        return set(map(identity_of, traits.sources))
    return {member.key for corpus in traits.corpora for member in corpus.members}


def _order_of(node: Node) -> str:
    return json.dumps(_without_functions(node.history(max(node.end, 1))), default=_data_name)


def _without_functions(history: Any) -> Any:
    if not isinstance(history, dict):
        return history
    if history.keys() >= {"map", "of"}:
        return _without_functions(history["of"])
    return {key: _without_functions(value) for key, value in history.items()}


def _data_name(data: Any) -> str:
    return f"object {id(data)}" if data.fingerprint == "unknown" else data.fingerprint


def _leaves_meet(one: Visit, other: Visit) -> bool:
    """Returns whether two unlike leaves, which have a corpus or a source in common, read the same part of it."""
    ours = one.node.traits.corpora
    theirs = other.node.traits.corpora
    if not (ours and theirs):
        return True
    if ours[0].fingerprint == theirs[0].fingerprint:
        starts, stops = zip(_share(one), _share(other), strict=True)
        return bool(max(starts) <= min(stops))
    read = [_documents_between(corpus, *_share(one)) for corpus in ours]
    others = [_documents_between(corpus, *_share(other)) for corpus in theirs]
    return any(share_documents(*pair) for pair in product(read, others))


def _share(visit: Visit) -> tuple[Fraction, Fraction]:
    """Returns the part of its corpus that a visit of a leaf reads, as two fractions of the tokens.

    It ends in the middle of the rows at its edges, because the rows of two layouts seldom meet exactly.
    """
    traits = visit.node.traits
    size = visit.node.end
    if traits.reshuffle is not None or traits.bucketed or traits.timings:  # They do not follow the corpus's order.
        return Fraction(0), Fraction(1)
    start = Fraction(2 * visit.start + 1, 2 * size) if visit.start else Fraction(0)
    stop = Fraction(2 * visit.stop - 1, 2 * size) if visit.stop < size else Fraction(1)
    return start, stop


def _documents_between(corpus: Tokens, start: Fraction, stop: Fraction) -> Tokens:
    if stop - start == 1 or not corpus.count:
        return corpus
    places = [min(int(share * corpus.count), corpus.count - 1) for share in (start, stop)]
    first, last = corpus.documents.locate(np.array(places)).tolist()
    return corpus.view(corpus.documents.slice(range(first, last + 1)))
