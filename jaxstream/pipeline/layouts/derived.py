"""Layouts of other rows, where the rest lay out a source."""

from collections import Counter
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces
from jaxstream.pipeline.layouts.base import Layout
from jaxstream.pipeline.node import Hits, Node, Places, Query, Usage, scaled
from jaxstream.sources.source import Source


def pinned(positions: Array, epochs: Array) -> Places:
    """Places that are shuffled as in the first epoch, while `random_map` goes by their own."""
    return Places(positions, epochs, np.zeros_like(epochs))


class Derived(Layout):
    """It was planned for the rows in one order, so a shuffle below it stays as in the first epoch.

    To `plan` it is the source, unless the rows are a mixture, whose sources keep their names.
    """

    def __init__(self, rows: Node, name: str) -> None:
        if rows.size is None:
            raise ValueError(f"{name} takes finite rows; give them without repeat(), and repeat the result")
        self.parents, self._leaves = [rows], rows.layouts()

    @property
    def documents(self) -> int:
        return max(leaf.documents for leaves in self._leaves.values() for leaf in leaves)

    @cached_property
    def leaf_sources(self) -> list[Source]:
        return [source for leaves in self._leaves.values() for leaf in leaves for source in leaf.leaf_sources]

    def shift(self, number: int) -> None:
        return None

    def layouts(self) -> dict[str, list[Any]]:
        return {"": [self]} if "" in self._leaves else self._leaves

    def usage(self, count: int) -> Usage:
        if "" in self._leaves:
            return Counter({("", self): count})
        return scaled(self.parent.usage(self.parent.end), count / max(self.census().size, 1))

    def lost_below(self) -> dict[str, int]:
        return {what: count for leaf in self._leaves.get("", ()) for what, count in leaf.census().lost.items()}

    def rows_at(self, positions: Array, epochs: Array) -> Pieces:
        return self.parent.plan(pinned(positions, epochs))

    def rows_with(self, query: Query, source: str) -> Hits:
        """Where the documents are among the rows below."""
        end = self.parent.end
        return (
            self.parent.look_up(query, source, np.zeros(1, np.int64), 0, end).between(0, end) if end else Hits.join([])
        )

    def history_below(self, count: int) -> Any:
        epochs = -(-count // max(self.census().size, 1))
        return self.parent.history(min(max(epochs * self.parent.end, 1), LIMIT))
