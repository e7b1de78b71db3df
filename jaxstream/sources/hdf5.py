"""h5py's datasets, read in place, in this process or in a worker."""

import os
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.perprocess import PerProcess, per_process
from jaxstream.sources.changes import FileWatch
from jaxstream.sources.lazy import ChunkedArray, LazyArray, regular_edges
from jaxstream.storage.blocks import Cache
from jaxstream.storage.files import DataError

_UNPACKED_ONCE = 64 << 20
_ROWS_AT_ONCE = 64  # The cost of one read in HDF5 grows faster than its number of rows.


def in_place(dataset: Any, cache: Cache) -> Any:
    """Returns an `Hdf5Dataset`. One that no path leads back to, as in a file object, is read into an array."""
    lasting = dataset.file.driver in ("sec2", "stdio", "direct") and os.path.isfile(dataset.file.filename)
    if lasting and dataset.name and dataset.shape and dataset.size:
        return Hdf5Dataset(dataset, cache)
    return np.asarray(dataset)


class Hdf5Dataset(LazyArray):
    """A dataset that outlives the user's handle, and is pickled by its path."""

    def __init__(self, dataset: Any, cache: Cache) -> None:
        super().__init__(dataset.shape, dataset.dtype)
        self._path = os.path.abspath(dataset.file.filename)
        self._name = dataset.name
        self._handle = PerProcess[Any]()
        self._handle.value = dataset
        writable = dataset.file.mode != "r" or dataset.file.swmr_mode
        self._watch = FileWatch(self._path, f"{self._name} in {self._path}", dataset, writable)
        self._by_chunks: ChunkedArray | None = None
        # h5py names only its own filters, so those of plugins, such as Blosc, are counted.
        filtered = dataset.chunks and dataset.id.get_create_plist().get_nfilters()
        if filtered and dataset.chunks[0] > 1 and self.nbytes > _UNPACKED_ONCE and not dataset.dtype.subdtype:
            edges = regular_edges(len(self), dataset.chunks[0])
            name = f"{self._name} in {self._path}"
            # h5py reads under one lock, so threads would gain nothing.
            self._by_chunks = ChunkedArray(name, self.shape, self.dtype, self._slice, edges, cache, concurrent=False)
            self.group_edges = self._by_chunks.group_edges

    def _slice(self, start: int, stop: int) -> Array:
        return self._open()[start:stop]

    def _open(self) -> Any:
        """Returns an open handle, after making sure that the file has not changed."""
        if not self._handle.value:  # A closed handle is false too.
            self._handle.value = self._reopened()
        self._watch.check(self._handle.value)
        return self._handle.value

    def _reopened(self) -> Any:
        h5py = checks.extra("h5py", "hdf5")
        try:
            try:
                file = h5py.File(self._path, "r")
            except OSError:  # The process that started this worker has it open for writing.
                file = h5py.File(self._path, "r", locking=False)
        except FileNotFoundError:
            raise DataError(f"{self._path} is missing") from None
        except OSError as error:
            raise DataError(f"{self._path} has changed since it was opened, or cannot be read: {error}") from None
        handle = file.get(self._name)
        if (getattr(handle, "shape", None), getattr(handle, "dtype", None)) != (self.shape, self.dtype):
            raise self._watch.changed()
        return handle

    @per_process
    def _unpacked(self) -> Array | None:
        """All of a small dataset, if a shuffle would otherwise unpack a chunk for each row."""
        dataset = self._open()
        return dataset[...] if dataset.compression and self.nbytes <= _UNPACKED_ONCE else None

    def rows(self, indices: Array) -> Array:
        dataset = self._open()
        if self._unpacked is not None:
            return self._unpacked[indices]
        if self._by_chunks is not None:
            return self._by_chunks.rows(indices)
        rows, which = np.unique(indices, return_inverse=True)  # HDF5 wants the rows in order.
        parts = [dataset[:0]]
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            part = rows[first : first + _ROWS_AT_ONCE]
            is_run = part[-1] - part[0] < len(part)
            parts.append(dataset[slice(part[0], part[-1] + 1) if is_run else part])
        return np.concatenate(parts, dtype=parts[0].dtype)[which]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return list(self[np.array(indices)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._open(), dtype)

    def __getstate__(self) -> dict[str, Any]:
        """A worker opens the file anew, so what this process has written must be in it."""
        handle = self._handle.value
        if handle and handle.file.mode != "r":
            handle.file.flush()
        return self.__dict__
