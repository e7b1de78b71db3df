"""Records from arrays in memory, from memmaps, from lazy arrays, and from a list of files."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.saved.states import FEW_ROWS
from jaxstream.sources.fields import Spec, as_field, has_masked_values
from jaxstream.sources.filelist import FileList
from jaxstream.sources.hashing import HASHED_RECORDS, content_of, evenly
from jaxstream.sources.holders import Holder, PlainArray
from jaxstream.sources.loaded import Columns, Loaded
from jaxstream.sources.memmaps import memmap_of
from jaxstream.sources.objects import fingerprint_by_rows
from jaxstream.sources.source import Source
from jaxstream.storage import job
from jaxstream.storage.addresses import shown

_HASHED_BYTES = 64 << 20


class Arrays(Source):
    """Arrays, memmaps or lazy arrays with a record in each row. A lone array is the field `data`.

    In a batch, an array of a compound type gives a field for each member.
    """

    def __init__(self, arrays: Mapping[str, Any] | Array | Holder) -> None:
        self._lone = not isinstance(arrays, Mapping)
        given = arrays if isinstance(arrays, Mapping) else {"data": arrays}
        self._held = {name: _holder_of(name, value) for name, value in given.items()}
        lengths = {name: len(array) for name, array in self._arrays().items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"records need one or more fields, all of one length, but the lengths are {lengths}")
        self._length = next(iter(lengths.values()))
        self._lazy = {name: held for name, held in sorted(self._held.items()) if not held.at_hand}
        self.at_hand = not self._lazy
        if self._lazy:  # Where the chunks differ, those of the largest array cost most to read twice.
            self.group_edges = max(self._lazy.values(), key=lambda held: held.checked().nbytes).group_edges

    def __len__(self) -> int:
        return self._length

    def _arrays(self) -> dict[str, Any]:
        return {name: held.checked() for name, held in self._held.items()}

    def columns(self, indices: Array, fields: Collection[str] | None) -> dict[str, Array]:
        """Returns those fields of these records, or with None all of them, in new arrays."""
        columns = {}
        for name, held in self._held.items():
            if fields is None or name in fields or self._may_be_compound(name, fields):
                rows = held.rows(indices)
                job.current.get().bytes_read += rows.nbytes
                columns[name] = as_field(rows)
        return columns

    def _may_be_compound(self, name: str, fields: Collection[str]) -> bool:
        return self._lone or any(field.startswith(f"{name}/") for field in fields)

    def prefetch(self, indices: Array) -> None:
        for array in self._lazy.values():
            array.prefetch(indices)

    def stretches(self, length: int) -> "Arrays":
        views = Arrays({name: held.sliding(length) for name, held in self._held.items()})
        views._lone = self._lone
        return views

    def part(self, fields: Collection[str]) -> "Arrays":
        names = [name for name in self._held if name in fields or self._may_be_compound(name, fields)]
        part = Arrays({name: self._held[name] for name in names})
        part._lone = self._lone
        return part

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        return Columns(self.columns(indices, fields), self._lone)

    @cached_property
    def spec(self) -> dict[str, Spec]:
        arrays = Columns(self.columns(np.empty(0, np.int64), None), self._lone).flat()
        return {name: Spec(array.shape[1:], array.dtype) for name, array in arrays.items()}

    @cached_property
    def fingerprint(self) -> str:
        samples = {name: array.sample() for name, array in self._lazy.items()}
        return self._digest(samples) + FEW_ROWS * any(sample is not None for sample in samples.values())

    @property
    def former_fingerprint(self) -> str:
        if not self.fingerprint.endswith(FEW_ROWS):
            return self.fingerprint
        return fingerprint_by_rows(self._held["data"].checked()) if self._lone else self._digest({})

    def _digest(self, samples: Mapping[str, Array | None]) -> str:
        """Returns a hash of each array's sample, or if it has none, of as many of its rows as are quick to hash."""
        parts: list[Array | bytes | str] = []
        for name, array in sorted(self._arrays().items()):
            sample = samples.get(name)
            parts += [name, str(array.shape), *content_of(_many_rows(array) if sample is None else sample)]
        return digest(*parts)


def _many_rows(array: Any) -> Array:
    if array.nbytes <= _HASHED_BYTES:
        return array if hasattr(array, "__array__") else array[np.arange(len(array))]
    return array[evenly(len(array), min(HASHED_RECORDS, max(2, _HASHED_BYTES * len(array) // array.nbytes)))]


def _holder_of(name: str, value: Any) -> Holder:
    if isinstance(value, Holder):
        return value
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | bytes):
        return PlainArray(np.fromiter(value, object, len(value)))
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"the records of field {name!r} differ in shape") from error
    if array.ndim == 0:
        raise TypeError(f"field {name!r} must be an array with one row for each record, not {value!r:.60}")
    if has_masked_values(value if isinstance(value, list | tuple) else array):
        raise ValueError(
            f"field {name!r} has masked values, and what they hide would be read; give array.filled(value), "
            "with np.ma.getmaskarray(array) as another field if the loss needs it"
        )
    return memmap_of(array) or PlainArray(array)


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
