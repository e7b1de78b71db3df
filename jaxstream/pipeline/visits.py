"""Follows some positions of a definition down its tree, through the nodes' `spans`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.pieces import under
from jaxstream.pipeline.node import Node, ParentSpan


@dataclass(frozen=True, slots=True)
class Visit:
    """The positions [start, stop) of a node, which are read for those of the visit `above`."""

    node: Node
    start: int
    stop: int
    above: "Visit | None" = None
    times: float = 1
    """How often each of them is read, on average."""
    source: str = ""
    """The node's name in the mixtures above it."""
    branch: int = 0
    """Which of the spans of the node above this is."""
    first_epoch: bool = True
    """Whether every node above is in its first epoch."""
    finished: bool = False
    """Whether these positions are a whole epoch of the node, or all of it that the nodes above are meant to read."""
    scattered: bool = False
    """Whether a node above reads them in an order of its own."""
    scatters: bool = False
    """Whether this node reads its parent in an order of its own."""
    only: Array | None = None
    """If a filter above is known to pass some of the positions by, those that are read, ascending."""

    def meets(self, other: "Visit") -> bool:
        """Returns whether two visits, of nodes that have one order, read any position in common."""
        start = max(self.start, other.start)
        stop = min(self.stop, other.stop)
        if start >= stop:
            return False
        listed = [each.only for each in (self, other) if each.only is not None]
        within = [only[only.searchsorted(start) : only.searchsorted(stop)] for only in listed]
        return bool(np.isin(within[0], within[1]).any()) if len(within) == 2 else all(map(len, within))


def visits(top: Node, start: int, stop: int, only: Array | None = None) -> Iterator[Visit]:
    """Yields the positions of every node that [start, stop) of `top` read, a node's before those of its parents."""
    waiting = [_visit(top, start, stop, only=only)] if start < stop else []
    while waiting:
        visit, below = waiting.pop()
        yield visit
        for branch, span in reversed(list(enumerate(below))):
            if span.start < span.stop:
                waiting.append(
                    _visit(
                        span.parent,
                        span.start,
                        span.stop,
                        above=visit,
                        times=visit.times * span.times,
                        source=under(visit.source, span.name),
                        branch=branch,
                        first_epoch=visit.first_epoch and span.first_epoch,
                        finished=visit.finished and not span.interrupts,
                        scattered=visit.scattered or span.scattered,
                        only=_only_of(visit, span),
                    )
                )


def _only_of(visit: Visit, span: ParentSpan) -> Array | None:
    """Returns the positions of a span that are read, if it is known that they are not all of them."""
    if visit.only is None:
        return span.only
    if span.only is not None:
        return span.only[visit.only - visit.start]
    one_for_one = span.stop - span.start == visit.stop - visit.start and span.times == 1 and not span.scattered
    return visit.only + (span.start - visit.start) if one_for_one else None


def _visit(node: Node, start: int, stop: int, finished: bool = False, **rest: Any) -> tuple[Visit, list[ParentSpan]]:
    below = node.spans(start, stop)
    finished = finished or stop - start == node.size
    scatters = any(span.scattered for span in below)
    return Visit(node, start, stop, finished=finished, scatters=scatters, **rest), below


def orders(top: Node, count: int) -> Iterator[Visit]:
    """Yields the visits that order the first `count` positions: of each source's last shuffle, or else of its leaf."""
    for visit in visits(top, 0, count):
        if not visit.scattered and (visit.scatters or not visit.node.parents):
            yield visit


def usage(top: Node, count: int) -> Counter[tuple[str, Node]]:
    """Returns how many positions the first `count` draw from each (source name, layout)."""
    drawn: Any = Counter()
    for visit in visits(top, 0, count):
        if visit.node in visit.node.traits.layouts.get("", ()):
            drawn[visit.source, visit.node] += (visit.stop - visit.start) * visit.times
    return drawn


def first_free_step(batches: Node, step: int) -> int:
    """Returns the first step at which a change anywhere in the definition leaves the steps before `step` as they are.

    That is later than `step` where steps have been skipped, because what lies below a skip counts them too.
    """
    stops = [visit.stop for visit in visits(batches, 0, min(step, batches.end)) if visit.node.traits.batched]
    return max([step, *stops])
