"""Arrays that stay in their store, and are read a chunk or a slice at a time."""

import math
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import groups
from jaxstream.perprocess import per_process
from jaxstream.sources.fields import has_masked_values
from jaxstream.sources.hashing import evenly
from jaxstream.sources.holders import Holder
from jaxstream.storage import job
from jaxstream.storage.blocks import Blocks, Cache, Loading
from jaxstream.storage.buffers import new_array

_SAMPLED_ROWS = 5
_FETCHED_STEPS = 16  # More than a reader fetches ahead.
_AT_ONCE = 8  # Chunks that one read loads together.
_LONG_RUN = 8192  # The bytes from which consecutive rows are quicker to copy as a slice than by their indices.


class LazyArray(Holder):
    """An array of which only the rows that are asked for are read. It is indexed by an integer or an array of them."""

    at_hand = False

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        self.nbytes = math.prod(self.shape) * dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Any) -> Any:
        return self.rows(np.array([indices]))[0] if np.ndim(indices) == 0 else self.rows(indices)

    def checked(self) -> "LazyArray":
        return self

    def sliding(self, length: int) -> Holder:
        return SlidingArray(self, length)


class SlidingArray(LazyArray):
    """Row i is the rows from i to i + length of another lazy array."""

    def __init__(self, array: LazyArray, length: int) -> None:
        super().__init__((len(array) - length + 1, length, *array.shape[1:]), array.dtype)
        self._array = array
        self._within = np.arange(length)

    def rows(self, indices: Array) -> Array:
        return self._array.rows((indices[:, None] + self._within).ravel()).reshape(len(indices), *self.shape[1:])

    def prefetch(self, indices: Array) -> None:
        self._array.prefetch((indices[:, None] + self._within).ravel())


def regular_edges(size: int, step: int | None, origin: int = 0) -> Array | None:
    """Returns the edges of chunks of `step` rows, one of which starts at `origin`, or None if there is no step.

    >>> regular_edges(10, 4, origin=-1).tolist()
    [0, 3, 7, 10]
    """
    return np.union1d(np.arange(origin % step, size, step), [0, size]) if step else None


class ChunkedArray(LazyArray):
    """An array whose slices are `read(start, stop)`. Here a chunk is all that lies between two `edges` of the rows.

    Chunks are decoded whole, and kept in the cache. If there are none, or one would take more than half of the cache,
    each run of consecutive rows is read as a slice. With `concurrent`, chunks are loaded together and ahead of need.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        read: Callable[[int, int], Any],
        edges: Array | None,
        cache: Cache,
        concurrent: bool = True,
    ) -> None:
        super().__init__(shape, dtype)
        self._chunks = _Chunks(name, read, edges, cache)
        self._cache = cache
        longest = 0 if edges is None else int(np.diff(edges).max(initial=0))
        self._room = cache.budget // max(longest * self.row_bytes, 1) if longest else 0  # In chunks.
        self._chunks.concurrent = concurrent
        self._chunks.together = max(min(self._room // 2, _AT_ONCE), 1) if concurrent else 1
        if edges is not None and longest > 1 and len(edges) > 2:  # Otherwise any blocks follow the chunks.
            self.group_edges = edges

    @per_process
    def _coming(self) -> deque[dict[int, Loading]]:
        """The loads of the latest steps, which go on while they are held. It is empty until a row has been read."""
        return deque(maxlen=_FETCHED_STEPS)

    def prefetch(self, indices: Array) -> None:
        """An array of which no row has been read may be a field that the batches do not keep, so it is not fetched."""
        if self._coming:
            numbers = np.unique(self._chunks.holding(indices)).tolist()
            if len(numbers) * _AT_ONCE <= self._room:  # More would push out the chunks of the steps before.
                self._coming.append(self._cache.start(self._chunks, numbers))

    def rows(self, indices: Array) -> Array:
        out = new_array((len(indices), *self.shape[1:]), self.dtype)
        if len(indices) and self._room < 2:
            self._fill_from_slices(out, indices)
        elif len(indices):
            self._fill_from_chunks(out, indices)
        return out

    def sample(self) -> Array:
        """Each row may cost a chunk from a distant store, so they are few. The cache is left as it is."""
        indices = evenly(len(self), _SAMPLED_ROWS)
        out = np.empty((len(indices), *self.shape[1:]), self.dtype)
        self._fill_from_slices(out, indices)
        return out

    def _fill_from_slices(self, out: Array, indices: Array) -> None:
        distinct, which = np.unique(indices, return_inverse=True)
        starts_run = np.diff(distinct, prepend=-2) > 1
        for _, places in groups(starts_run.cumsum()[which]):
            rows = indices[places]
            first = int(rows.min())
            _copy(out, places, self._chunks.slice(first, int(rows.max()) + 1), rows - first)

    def _fill_from_chunks(self, out: Array, indices: Array) -> None:
        chunks = self._chunks
        served = dict(groups(chunks.holding(indices)))
        if chunks.concurrent and not self._coming:
            self._coming.append({})
        for number, chunk in self._cache.read(chunks, {number: len(places) for number, places in served.items()}):
            places = served[number]
            _copy(out, places, chunk, indices[places] - chunks.first_row(number))


class _Chunks(Blocks[Array]):
    def __init__(self, name: str, read: Callable[[int, int], Any], edges: Array | None, cache: Cache) -> None:
        self.cache = cache
        self._name = name
        self._read = read
        self._edges = np.zeros(1, np.int64) if edges is None else edges

    def holding(self, indices: Array) -> Array:
        """Returns the number of each row's chunk."""
        return self._edges.searchsorted(indices, "right") - 1

    def first_row(self, number: int) -> int:
        return self._edges.item(number)

    def rows(self, number: int) -> int:
        return self.first_row(number + 1) - self.first_row(number)

    def load(self, number: int) -> Array:
        return self.slice(self.first_row(number), self.first_row(number + 1))

    def describe(self, number: int) -> str:
        return self._name

    def slice(self, start: int, stop: int) -> Array:
        job.current.get().check()
        try:
            rows = self._read(start, stop)
        except Exception as error:
            error.add_note(f"jaxstream was reading rows {start} to {stop} of {self._name}")
            raise
        if has_masked_values(rows):
            raise ValueError(f"{self._name} has masked values, and what they hide would be read; fill them")
        return np.asarray(rows)


def _copy(out: Array, places: Array, part: Array, rows: Array) -> None:
    """Does `out[places] = part[rows]`. That copies twice, so long runs of rows go as slices."""
    if len(places) == 1:
        out[places[0]] = part[rows[0]]
        return
    size = len(places) * (out.nbytes // len(out))
    if size >= _LONG_RUN:
        breaks = np.flatnonzero((places[1:] - places[:-1] != 1) | (rows[1:] - rows[:-1] != 1)) + 1
        if size >= _LONG_RUN * (len(breaks) + 1):
            for first, stop in pairwise([0, *breaks.tolist(), len(places)]):
                place = places.item(first)
                row = rows.item(first)
                out[place : place + stop - first] = part[row : row + stop - first]
            return
    out[places] = part[rows]
