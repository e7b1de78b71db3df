"""What `Rows` and `Batches` share. They are what users hold; the work is done by the nodes inside."""

import sys
from abc import ABC, abstractmethod
from typing import Any

from jaxstream.pipeline.advice import warn_of_one_order
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.repeat import Repeated


class Definition(ABC):
    def __init__(self, node: Node) -> None:
        self._node = node

    def _repeated(self, epochs: float | None) -> Node:
        node = Repeated(self._node, epochs)
        warn_of_one_order(node)
        return node

    def to_grain(self) -> Any:
        """Returns a `grain.MapDataset` with the same elements, which is infinite if these are endless."""
        import grain

        if self._node.size is None:
            return grain.MapDataset.range(sys.maxsize).map(self.__getitem__)
        return grain.MapDataset.source(self)

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    def __len__(self) -> int:
        if self._node.size is None:
            raise TypeError("this repeats without end, so it has no length")
        return self._node.size

    def __bool__(self) -> bool:
        return self._node.size != 0

    def __repr__(self) -> str:
        return repr(self._node)


def node_of(definition: Definition) -> Node:
    return definition._node
