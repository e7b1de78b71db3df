"""Notices when the file behind a user's memmap or HDF5 dataset changes, which would otherwise be read as data."""

import os
from typing import Any

import numpy as np

from jaxstream.order.arrays import digest
from jaxstream.perprocess import PerProcess
from jaxstream.sources.hashing import content_of, evenly
from jaxstream.storage.files import DataError

_SAMPLED_ROWS = 64
_SAMPLED_BYTES = 1 << 20


class FileWatch:
    """Remembers how the file at `path` was when `array`, which is read from it, was opened. `name` is for messages.

    A file that is open for writing gets a new time when it is merely flushed or closed. So if it is `writable`, a new
    time or size is accepted as long as it has `least` bytes, and some evenly spaced rows are as they were.
    """

    def __init__(self, path: str, name: str, array: Any, writable: bool, least: int = 0) -> None:
        self._path = path
        self._name = name
        self._least = least
        status = os.stat(path)
        self._size = status.st_size
        self._time = status.st_mtime_ns
        self._sample = _sample(array) if writable else None
        self._inode = PerProcess[int]()  # Another machine may number the same file otherwise.
        self._inode.value = status.st_ino

    def leads_to_file(self) -> bool:
        """Returns whether the path is still that of the file that was opened, so that a worker can open it too."""
        try:
            return os.stat(self._path).st_ino == self._inode.value
        except FileNotFoundError:
            return False

    def check(self, array: Any) -> None:
        """Raises `DataError` if the file has been cut, rewritten or replaced. It costs one `stat`."""
        try:
            status = os.stat(self._path)
        except FileNotFoundError:
            return  # A file that was removed lives on, unchanged, for those that have it open.
        if status.st_ino != self._inode.get(lambda: status.st_ino) or status.st_size < self._least:
            raise self.changed()
        if (status.st_size, status.st_mtime_ns) != (self._size, self._time):
            if self._sample is None or not self._has_same_sample(array):
                raise self.changed()
            self._size = status.st_size
            self._time = status.st_mtime_ns

    def _has_same_sample(self, array: Any) -> bool:
        try:
            return _sample(array) == self._sample
        except OSError:  # HDF5 cannot make sense of the new bytes.
            return False

    def changed(self) -> DataError:
        return DataError(f"{self._name} has changed since it was opened; restore it, or open it again and start anew")


def _sample(array: Any) -> str:
    affordable = _SAMPLED_BYTES * len(array) // max(array.nbytes, 1)
    rows = evenly(len(array), max(min(affordable, _SAMPLED_ROWS), 2))
    return digest(*content_of(np.asarray(array[rows])))
