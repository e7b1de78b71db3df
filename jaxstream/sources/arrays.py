"""Records from arrays in memory, from memmaps, and from a list of files."""

import logging
import mmap
import os
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.sources.filelist import FileList
from jaxstream.sources.hashing import HASHED_RECORDS, content_of, evenly
from jaxstream.sources.hdf5 import Dataset
from jaxstream.sources.loaded import Columns, Items, Loaded
from jaxstream.sources.source import Source
from jaxstream.storage import job
from jaxstream.storage.addresses import shown
from jaxstream.storage.buffers import new_array

_HASHED_BYTES = 64 << 20

log = logging.getLogger("jaxstream")


class Arrays(Source):
    """Arrays, memmaps or HDF5 datasets with a record in each row. A lone array is the field `data`."""

    def __init__(self, arrays: Mapping[str, Any] | Array) -> None:
        self._lone = not isinstance(arrays, Mapping)
        given = arrays if isinstance(arrays, Mapping) else {"data": arrays}
        self._arrays = {name: _as_column(name, value) for name, value in given.items()}
        lengths = {name: len(array) for name, array in self._arrays.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"records need one or more fields, all of one length, but the lengths are {lengths}")
        self._inodes = {name: _inode(array) for name, array in self._arrays.items()}

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def columns(self, indices: Array, fields: Collection[str] | None) -> dict[str, Array]:
        columns = {}
        for name, array in self._arrays.items():
            if fields is None or name in fields:
                rows = array[indices] if isinstance(array, Dataset) else _rows(np.asarray(array), indices)
                job.current.get().bytes_read += rows.nbytes
                wanted = np.dtype(object) if rows.dtype.kind in "STU" else rows.dtype.newbyteorder("=")
                columns[name] = rows.astype(wanted, copy=False)
        return columns

    def stretches(self, length: int) -> "Arrays | None":
        """Views in which record i is records i to i + length, so that one copy reads them. HDF5 has no views."""
        if not all(isinstance(array, np.ndarray) for array in self._arrays.values()):
            return None
        views = {name: sliding_window_view(array, length, 0) for name, array in self._arrays.items()}
        return Arrays({name: np.moveaxis(view, -1, 1) for name, view in views.items()})

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        columns = self.columns(indices, fields)
        return Items(self.items(indices)) if columns is None else Columns(columns, self._lone)

    @cached_property
    def fingerprint(self) -> str:
        parts: list[Array | bytes | str] = []
        for name, array in sorted(self._arrays.items()):
            small = array.nbytes <= _HASHED_BYTES
            rows = min(HASHED_RECORDS, max(2, _HASHED_BYTES * len(array) // max(array.nbytes, 1)))
            parts += [name, str(array.shape), *content_of(array if small else array[evenly(len(array), rows)])]
        return digest(*parts)

    def __getstate__(self) -> dict[str, Any]:
        """A memmap goes by its path, unless that no longer leads to its file."""
        mapped = {name for name, inode in self._inodes.items() if inode and inode == _inode(self._arrays[name])}
        arrays = {name: _ByPath(array) if name in mapped else array for name, array in self._arrays.items()}
        return {**self.__dict__, "_arrays": arrays}


def _rows(array: Array, indices: Array) -> Array:
    if not (array.flags.c_contiguous and array.flags.aligned):
        return array[indices]  # `take` is faster, but would first copy all of such an array.
    # In its default mode, `take` fills a second array and copies that.
    return array.take(indices, 0, new_array((len(indices), *array.shape[1:]), array.dtype), "clip")


def _as_column(name: str, value: Any) -> Any:
    if isinstance(value, Dataset):
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        log.warning("field %r has masked values, and what lies under the mask is read; give array.filled(value)", name)
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | bytes):
        return np.fromiter(value, object, len(value))
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"the records of field {name!r} differ in shape") from error
    if array.ndim == 0:
        raise TypeError(f"field {name!r} must be an array with one row for each record, not {value!r:.60}")
    return array


class _ByPath:
    """Unpickles as a view of a memory-mapped file. A pickled memmap itself would carry all its data."""

    def __init__(self, view: Array) -> None:
        whole = _whole(view)
        start = view.ctypes.data - whole.ctypes.data
        self._arguments = (whole.filename, whole.offset, whole.nbytes, view.shape, view.dtype, start, view.strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return _remap, self._arguments


def _remap(path: str, offset: int, size: int, shape: Any, dtype: Any, start: int, strides: Any) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r", offset, size), start, strides)


def _whole(array: Any) -> Any:
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array


def _inode(array: Array) -> int | None:
    """Of the file at the path that the array is mapped from, if another process could map it from there."""
    whole = _whole(array)
    shared = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.mode != "c"
    if shared and whole.filename and array.size and os.path.exists(whole.filename):
        return os.stat(whole.filename).st_ino
    return None


class Files(Arrays):
    """A record for each file: its `path` and, if it has one, the number of its `label`."""

    def __init__(self, files: FileList) -> None:
        columns: dict[str, Any] = {"path": np.fromiter(files, object, len(files))}
        if files.labels is not None:
            numbers = {label: number for number, label in enumerate(files.classes)}
            columns["label"] = np.array([numbers[label] for label in files.labels], np.int32)
        super().__init__(columns)
        self._files = files

    def file_of(self, index: int) -> str:
        return shown(self._files[index])

    @cached_property
    def fingerprint(self) -> str:
        return digest(*content_of([self._files.names, self._files.labels, self._files.classes]))
