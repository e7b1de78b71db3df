"""Random-access sources of records, behind one interface."""

import mmap
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.sources.filelist import FileList
from jaxstream.storage import job
from jaxstream.storage.files import File, sample_pieces

ARRAY_RECORD = re.compile(r"\.(array_?record|riegeli)s?(-\d+-of-\d+)?$", re.IGNORECASE)

_HASHED_BYTES = 64 << 20
_HASHED_RECORDS = 1024


class RecordSource(ABC):
    group_edges: Array | None = None
    """Where the groups of records that are decoded together start, if there are such groups."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def items(self, indices: Array) -> list[Any]:
        """The records, as the source gives them."""

    @property
    @abstractmethod
    def fingerprint(self) -> str: ...

    def columns(self, indices: Array, fields: Collection[str] | None) -> dict[str, Array] | None:
        """The records already stacked, if the source can do that in one read."""
        return None

    def fetch(self, indices: Array) -> None:  # noqa: B027
        """Says that these records are needed soon."""

    def file_of(self, index: int) -> str | None:
        return None


_CONTAINERS = frozenset((dict, list, tuple, np.ndarray, np.memmap))


def _detached(value: Any) -> Any:
    """A copy of plain containers and arrays. A user's function may edit them, and a source may use them again."""
    kind = type(value)
    if kind is dict:
        return {name: _detached(part) for name, part in value.items()}
    if kind is list or kind is tuple:
        return kind(value if _CONTAINERS.isdisjoint(map(type, value)) else map(_detached, value))
    return np.array(value) if kind in _CONTAINERS else value


def unstack(columns: Mapping[str, Array]) -> list[Any]:
    cells = (map(_detached, column) if column.dtype == object else column for column in columns.values())
    return [dict(zip(columns, values, strict=True)) for values in zip(*cells, strict=True)]


def _evenly(size: int, count: int) -> Array:
    return np.arange(size) if size <= count else np.array([(size - 1) * i // (count - 1) for i in range(count)])


def _content(value: Any) -> Iterable[Array | bytes | str]:
    """What to hash of a value: the same in every process, so never an address or a set's order."""
    if isinstance(value, str | bytes):
        yield value
    elif isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield str(name)
            yield from _content(value[name])
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _content(part)
    elif isinstance(value, int | float):
        yield repr(value if type(value) in (int, bool) else float(value))
    elif isinstance(value, os.PathLike | date | Enum):
        yield str(value)
    elif is_dataclass(value):
        yield from _content({field.name: getattr(value, field.name) for field in fields(value)})
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield from _content(array.tolist()) if array.dtype.kind in "OSTU" else [array]
    else:
        yield type(value).__name__


class Arrays(RecordSource):
    """Arrays or memmaps with a record in each row. A lone array is the field `data`."""

    def __init__(self, arrays: Mapping[str, Any] | Array) -> None:
        self._lone = not isinstance(arrays, Mapping)
        given = arrays if isinstance(arrays, Mapping) else {"data": arrays}
        self._arrays = {name: _as_column(name, value) for name, value in given.items()}
        lengths = {name: len(array) for name, array in self._arrays.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"records need one or more fields, all of one length, but the lengths are {lengths}")

    def __len__(self) -> int:
        return len(next(iter(self._arrays.values())))

    def columns(self, indices: Array, fields: Collection[str] | None) -> dict[str, Array]:
        columns = {}
        for name, array in self._arrays.items():
            if fields is None or name in fields:
                # `take` copies whole rows, but would first copy all of an array that is not contiguous.
                plain = np.asarray(array)
                rows = (
                    plain.take(indices, axis=0) if plain.flags.c_contiguous and plain.flags.aligned else plain[indices]
                )
                job.current.get().bytes_read += rows.nbytes
                wanted = np.dtype(object) if rows.dtype.kind in "STU" else rows.dtype.newbyteorder("=")
                columns[name] = rows.astype(wanted, copy=False)
        return columns

    def items(self, indices: Array) -> list[Any]:
        columns = self.columns(indices, None)
        return [item["data"] for item in unstack(columns)] if self._lone else unstack(columns)

    @cached_property
    def fingerprint(self) -> str:
        parts: list[Array | bytes | str] = []
        for name, array in sorted(self._arrays.items()):
            small = array.nbytes <= _HASHED_BYTES
            rows = min(_HASHED_RECORDS, max(2, _HASHED_BYTES * len(array) // max(array.nbytes, 1)))
            parts += [name, str(array.shape), *_content(array if small else array[_evenly(len(array), rows)])]
        return digest(*parts)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_arrays": {name: _by_path(array) for name, array in self._arrays.items()}}


def _as_column(name: str, value: Any) -> Array:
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

    def __init__(self, view: Array, whole: np.memmap) -> None:
        start = view.ctypes.data - whole.ctypes.data
        self._arguments = (whole.filename, whole.offset, whole.nbytes, view.shape, view.dtype, start, view.strides)

    def __reduce__(self) -> tuple[Any, ...]:
        return _remap, self._arguments


def _remap(path: str, offset: int, size: int, shape: Any, dtype: Any, start: int, strides: Any) -> Array:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r", offset, size), start, strides)


def _by_path(array: Array) -> Any:
    whole: Any = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    shared = isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.mode != "c"
    return _ByPath(array, whole) if shared and whole.filename and array.size else array


class Objects(RecordSource):
    """Anything with `__len__` and `__getitem__`, read through `__getitems__` where it has that."""

    def __init__(self, source: Any) -> None:
        self._source, self._length = source, len(source)

    def __len__(self) -> int:
        return self._length

    def _one(self, index: int) -> Any:
        job.current.get().check()
        try:
            return _detached(self._source[index])
        except Exception as error:
            error.add_note(f"jaxstream was reading record {index}")
            raise

    def items(self, indices: Array) -> list[Any]:
        wanted = indices.tolist()
        batched = getattr(self._source, "__getitems__", None)
        if batched is None or not wanted:
            return [self._one(index) for index in wanted]
        try:
            items = list(map(_detached, batched(wanted)))
        except Exception as error:
            for index in wanted:  # Finds the record at fault, whose own error then takes over.
                self._one(index)
            error.add_note(f"jaxstream was reading records {wanted}")
            raise
        if len(items) != len(wanted):
            raise ValueError(f"the source's __getitems__ gave {len(items)} records for {len(wanted)} indices")
        return items

    @cached_property
    def fingerprint(self) -> str:
        """Samples the content of plain containers. Other code may be costly or random, so it is not run."""
        source = self._source
        if isinstance(own := getattr(source, "fingerprint", None), str):
            return own
        if type(source).__module__ == "datasets.arrow_dataset":
            table = source.with_format("arrow")[_evenly(len(self), _HASHED_RECORDS).tolist()]
            return digest(*_content(table.to_pylist()))
        if isinstance(source, list | tuple | range):
            return digest(*_content([source[i] for i in _evenly(len(self), 16 * _HASHED_RECORDS).tolist()]))
        if hasattr(source, "__array__"):  # JAX, PyTorch, HDF5 and Zarr arrays.
            return digest(*(digest(*_content(source[i])) for i in _evenly(len(self), _HASHED_RECORDS).tolist()))
        return "unknown"


class ArrayRecords(Objects):
    def __init__(self, files: list[File]) -> None:
        import grain

        if remote := [file.url for file in files if file.remote]:
            raise ValueError(f"ArrayRecord files are read from a local or mounted path, not from {remote[0]}")
        super().__init__(grain.sources.ArrayRecordDataSource([file.url for file in files]))
        self._files = files

    @cached_property
    def _ends(self) -> Array:
        import grain

        return np.cumsum([len(grain.sources.ArrayRecordDataSource([file.url])) for file in self._files])

    def file_of(self, index: int) -> str:
        return self._files[np.searchsorted(self._ends, index, "right")].url

    @cached_property
    def fingerprint(self) -> str:
        return digest(*(file.sample(sample_pieces(len(self._files))) for file in self._files))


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
        return self._files[index]

    @cached_property
    def fingerprint(self) -> str:
        return digest(*_content([self._files.names, self._files.labels, self._files.classes]))
