"""What a source of arrays keeps for each field: an array in memory, a memmap, or an array that stays in its store."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxstream.checks import Array
from jaxstream.storage.buffers import new_array


class Holder(ABC):
    """One field's array, with a record in each row."""

    at_hand = True
    """Whether the rows are in memory or mapped, so that `prefetch` has nothing to do."""
    group_edges: Array | None = None
    """The edges of the chunks, if a shuffle should follow them. They decide the order, so they are a stored format."""

    @abstractmethod
    def checked(self) -> Any:
        """Returns what to index for rows, with `shape` and `nbytes`. It raises if a file is known to have changed."""

    @abstractmethod
    def rows(self, indices: Array) -> Array:
        """Returns these rows in a new array."""

    @abstractmethod
    def sliding(self, length: int) -> "Holder":
        """Returns a view in which row i is the rows from i to i + length."""

    def prefetch(self, indices: Array) -> None:  # noqa: B027
        """Says that these rows are needed soon. It does not wait for them."""

    def sample(self) -> Array | None:
        """Returns the few rows that a fingerprint takes, or None if it may take many."""
        return None


class PlainArray(Holder):
    def __init__(self, array: Array) -> None:
        self.array = array

    def checked(self) -> Array:
        return self.array

    def rows(self, indices: Array) -> Array:
        array = np.asarray(self.checked())
        if not (array.flags.c_contiguous and array.flags.aligned):
            return array[indices]  # `take` is faster, but would first copy all of such an array.
        # In its default mode, `take` fills a second array and copies that.
        return array.take(indices, 0, new_array((len(indices), *array.shape[1:]), array.dtype), "clip")

    def sliding(self, length: int) -> Holder:
        return PlainArray(sliding_view(self.array, length))


def sliding_view(array: Array, length: int) -> Array:
    return np.moveaxis(sliding_window_view(array, length, 0), -1, 1)
