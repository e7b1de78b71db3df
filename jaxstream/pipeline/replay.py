"""Whether two definitions read the same data, told from their trees."""

from collections.abc import Hashable, Iterator
from functools import cache

from jaxstream.checks import LIMIT, Array
from jaxstream.corpus.selecting import holdings, overlap
from jaxstream.corpus.tokens import Tokens
from jaxstream.pipeline.node import Node
from jaxstream.sources.source import Source

Path = list[tuple[Node, int, int]]
"""The nodes from a leaf up to the top, each with the range of its positions that is read."""


def _key(source: Source) -> Hashable:
    return source if source.fingerprint == "unknown" else (len(source), source.fingerprint)


def numbering_of(layout: Node) -> Hashable:
    """Equal for layouts in which a number names the same document or record."""
    sources = (source for leaf in layout.leaves() for source in leaf.leaf_sources)
    return tuple(source.numbering if isinstance(source, Tokens) else _key(source) for source in sources)


def _paths(node: Node, start: int, stop: int) -> Iterator[Path]:
    if start < stop and not node.parents:
        yield [(node, start, stop)]
    elif start < stop:
        for below in node.drawn(start, stop):
            yield from ([*path, (node, start, stop)] for path in _paths(*below))


def _apart(one: Path, other: Path) -> bool:
    """Whether at some level they read different stretches of the same rows or steps."""
    return any(
        (stop <= begin or end <= start) and (a is b or a.history(max(start, begin)) == b.history(max(start, begin)))
        for a, start, stop in one
        for b, begin, end in other
    )


def replayed(first: Node, at: int, later: Node) -> Node | None:
    """A leaf of `later` that may give again what the first `at` steps of `first` gave."""

    @cache
    def held(source: Source) -> dict[Hashable, range | Array]:
        return holdings(source) if isinstance(source, Tokens) else {_key(source): range(LIMIT)}

    used: dict[Hashable, list[tuple[Path, range | Array]]] = {}
    for path in _paths(first, 0, at):
        for source in path[0][0].leaf_sources:
            for key, numbers in held(source).items():
                used.setdefault(key, []).append((path, numbers))
    for path in _paths(later, 0, later.end):
        for source in path[0][0].leaf_sources:
            for key, numbers in held(source).items():
                if any(overlap(numbers, theirs) and not _apart(path, other) for other, theirs in used.get(key, ())):
                    return path[0][0]
    return None
