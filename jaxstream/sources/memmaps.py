"""NumPy's memmaps, and views of them, which are watched for changes and reach workers by their path."""

import mmap
import os
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.changes import FileWatch
from jaxstream.sources.holders import PlainArray, sliding_view
from jaxstream.storage.files import DataError


class Memmap(PlainArray):
    """An `array` that is mapped from a file. `memmap_of` makes one."""

    def __init__(self, array: Array, watch: FileWatch, place: tuple[Any, ...] | None) -> None:
        super().__init__(array)
        self._watched = array
        self._watch = watch
        self._place = place  # The arguments with which `_mapped` gives the array, if another process can.

    def checked(self) -> Array:
        """Raises `DataError` if the file has changed. Reading past its end would kill the process."""
        self._watch.check(self._watched)
        return self.array

    def sliding(self, length: int) -> "Memmap":
        """Returns a view of the array, for this process alone, which is checked as the array is."""
        viewed = Memmap(self._watched, self._watch, None)
        viewed.array = sliding_view(self.checked(), length)
        return viewed

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled memmap would carry all its data, so it goes by its path while that leads to its file."""
        if self._place is not None and self._watch.leads_to_file():
            return _reopened, (self._watch, self._place)
        return PlainArray, (np.asarray(self.array),)


def memmap_of(array: Array) -> Memmap | None:
    """Returns the array as a `Memmap`, or None if it is not mapped from a file that is still there."""
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and array.size):
        return None
    if not whole.filename or not os.path.exists(whole.filename):
        return None
    path = os.fspath(whole.filename)
    start = array.ctypes.data - whole.ctypes.data
    place = (path, whole.offset, whole.nbytes, array.shape, array.dtype, start, array.strides)
    watch = FileWatch(path, path, array, writable=whole.mode in ("r+", "w+"), least=whole.offset + whole.nbytes)
    return Memmap(array, watch, None if whole.mode == "c" else place)  # In mode "c", edits are this process's alone.


def _reopened(watch: FileWatch, place: tuple[Any, ...]) -> Memmap:
    try:
        return Memmap(_mapped(*place), watch, place)
    except FileNotFoundError:
        raise DataError(f"{place[0]} is missing") from None
    except ValueError:  # The file is now too short.
        raise watch.changed() from None


def _mapped(path: str, offset: int, size: int, shape: Any, dtype: Any, start: int, strides: Any) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r", offset, size), start, strides)
