"""h5py's datasets, read in place, in this process or in a worker."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.storage.files import DataError

_UNPACKED_ONCE = 64 << 20


def in_place(dataset: Any) -> Any:
    """A `Dataset`. One that no path leads back to, as in a file object, is read into an array."""
    lasting = dataset.file.driver in ("sec2", "stdio", "direct") and os.path.isfile(dataset.file.filename)
    return Dataset(dataset) if lasting and dataset.name and dataset.shape and dataset.size else np.asarray(dataset)


class Dataset:
    """Indexed by an integer or an array of them. It outlives the user's handle, and is pickled by its path."""

    def __init__(self, dataset: Any) -> None:
        self._handle, self._path, self._name = dataset, os.path.abspath(dataset.file.filename), dataset.name
        self.shape, self.dtype, self.nbytes = dataset.shape, dataset.dtype, dataset.nbytes

    def _open(self) -> Any:
        if not self._handle:  # As a closed one is.
            h5py = checks.extra("h5py", "hdf5")
            try:
                file = h5py.File(self._path, "r")
            except OSError:  # The process that started this worker has it open for writing.
                file = h5py.File(self._path, "r", locking=False)
            handle = file.get(self._name)
            if (getattr(handle, "shape", None), getattr(handle, "dtype", None)) != (self.shape, self.dtype):
                raise DataError(f"{self._name} in {self._path} has changed since it was opened")
            self._handle = handle
        return self._handle

    @cached_property
    def _unpacked(self) -> Array | None:
        """All of a small dataset, if a shuffle would otherwise unpack a chunk for each row."""
        dataset = self._open()
        return dataset[...] if dataset.compression and self.nbytes <= _UNPACKED_ONCE else None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Any) -> Any:
        if self._unpacked is not None:
            return self._unpacked[indices]
        dataset = self._open()
        if np.ndim(indices) == 0:
            return dataset[indices]
        # HDF5 wants a selection in order, and its cost grows faster than the selection's length.
        rows, which = np.unique(indices, return_inverse=True)
        parts = [dataset[:0]]
        for part in (rows[first : first + 64] for first in range(0, len(rows), 64)):
            parts.append(dataset[slice(part[0], part[-1] + 1) if part[-1] - part[0] < len(part) else part])
        return np.concatenate(parts, dtype=parts[0].dtype)[which]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return list(self[np.array(indices)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self._open(), dtype)

    def __getstate__(self) -> dict[str, Any]:
        if self._handle and self._handle.file.mode != "r":
            self._handle.file.flush()
        return {name: value for name, value in self.__dict__.items() if name != "_unpacked"} | {"_handle": None}
