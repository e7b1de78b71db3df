"""What `Rows` and `Batches` share. They are what users hold; the work is done by the nodes inside."""

import sys
from abc import ABC, abstractmethod
from fractions import Fraction
from operator import attrgetter
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.inspecting.shares import check_repeat_reads_all
from jaxstream.order.shares import exact_weight
from jaxstream.pipeline.node import Node, refuse_streams, walk
from jaxstream.pipeline.repeat import Repeated

MAX_DEPTH = 256
"""The most calls that may be nested in a definition. Reading one recurses through them all."""


class Definition(ABC):
    def __init__(self, node: Node) -> None:
        if node.depth > MAX_DEPTH:
            raise ValueError(
                f"the definition nests more than {MAX_DEPTH} calls; give all the parts to one concat or mix, and "
                "use a schedule in place of many stages"
            )
        self._node = node
        self._size = node.size
        self._allowed = rules.allowed()

    def _repeated(self, epochs: float | None) -> Node:
        exact: Fraction | int | None = None
        if isinstance(epochs, float | np.floating | Fraction):
            exact = exact_weight("epochs", epochs)
        elif epochs is not None:
            exact = checks.integer("epochs", epochs)
        node = Repeated((self._node,), exact)
        if node.end > self._node.end:
            check_repeat_reads_all(self._node)
        return node

    def __getstate__(self) -> dict[str, Any]:
        """Lists the nodes from the leaves up, so that pickle does not have to recurse through a deep definition."""
        return {"_nodes": sorted(walk(self._node), key=attrgetter("depth")), **self.__dict__}

    def to_grain(self) -> Any:
        """Returns a `grain.MapDataset` with the same elements, which is infinite if these are endless."""
        import grain

        if self._size is None:
            return grain.MapDataset.range(sys.maxsize).map(self.__getitem__)
        return grain.MapDataset.source(self)

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    def __len__(self) -> int:
        if self._size is None:
            refuse_streams(self._node, "len", TypeError)
            raise TypeError("this repeats without end, so it has no length")
        return self._size

    def __bool__(self) -> bool:
        return self._size != 0

    def __repr__(self) -> str:
        return repr(self._node)


def node_of(definition: Definition) -> Node:
    return definition._node
