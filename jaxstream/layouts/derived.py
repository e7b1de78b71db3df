"""The base of layouts that arrange other rows, where the rest arrange a source."""

from abc import abstractmethod
from collections import Counter
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces
from jaxstream.pipeline.node import Census, Hits, Node, Places, Query, Usage, scaled


def pinned(positions: Array, epochs: Array) -> Places:
    """Places that are shuffled as in the first epoch, while `random_map` goes by their own."""
    return Places(positions, epochs, np.zeros_like(epochs))


class Derived(Node):
    """Its arrangement holds for one order of the rows below, so a shuffle there stays as in the first epoch.

    `jaxstream plan` lists it as the source, unless the rows are a mixture, whose sources keep their names.
    """

    def __init__(self, rows: Node, name: str) -> None:
        if rows.size is None:
            raise ValueError(f"{name} takes finite rows; give them without repeat(), and repeat the result")
        self.parents, self._below = [rows], rows.layouts()

    @abstractmethod
    def census(self) -> Census: ...

    @abstractmethod
    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits: ...

    def shift(self, number: int) -> None:
        return None

    def layouts(self) -> dict[str, list[Any]]:
        return {"": [self]} if "" in self._below else self._below

    def usage(self, count: int) -> Usage:
        if "" in self._below:
            return Counter({("", self): count})
        return scaled(self.parent.usage(self.parent.end), count / max(self.census().size, 1))

    def lost_below(self) -> dict[str, int]:
        return {what: count for leaf in self._below.get("", ()) for what, count in leaf.census().lost.items()}

    def rows_at(self, positions: Array, epochs: Array) -> Pieces:
        return self.parent.plan(pinned(positions, epochs))

    def rows_with(self, query: Query, source: str) -> Hits:
        """Where the documents are among the rows below."""
        end = self.parent.end
        return self.parent.look_up(query, source, np.zeros(1, np.int64), 0, end) if end else Hits.join([])

    def history_below(self, count: int) -> Any:
        epochs = -(-count // max(self.census().size, 1))
        return self.parent.history(min(max(epochs * self.parent.end, 1), LIMIT))
