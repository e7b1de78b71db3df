"""Records from Parquet files, decoded a row group at a time."""

import logging
import re
import threading
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
from cachetools import LRUCache

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import digest, groups, offsets_of
from jaxstream.sources.fields import unstack
from jaxstream.sources.source import Options, Source
from jaxstream.storage import job
from jaxstream.storage.files import DataError, File, sample_pieces
from jaxstream.storage.pool import Pending, Pool, each

NAMES, SUFFIX = re.compile(r"\.parquet(\?|$)", re.IGNORECASE), ".parquet"

log = logging.getLogger("jaxstream")


def open_records(files: list[File], options: Options) -> Source:
    return Parquet(files, options.columns, options.cache_bytes)


def read_footer(file: File) -> Any:
    parquet = checks.extra("pyarrow.parquet", "parquet")
    try:
        with file.open() as stream:
            return parquet.read_metadata(stream)
    except ValueError as error:
        raise DataError(f"{file.url} is not a whole Parquet file: {error}") from error


def read_group(file: File, footer: Any, group: int, columns: Sequence[str]) -> Any:
    parquet = checks.extra("pyarrow.parquet", "parquet")
    try:
        with file.open(4096) as stream:
            reader = parquet.ParquetFile(stream, metadata=footer, pre_buffer=False, page_checksum_verification=True)
            return reader.read_row_group(group, list(columns), use_threads=False)
    except (ValueError, OSError) as error:
        raise DataError(f"cannot read row group {group} of {file.url}: {error}") from error


def column_types(file: File, footer: Any, columns: Sequence[str] | None) -> dict[str, Any]:
    schema = footer.schema.to_arrow_schema()
    for name in columns or ():
        if name not in schema.names:
            raise DataError(f"{file.url} has no column {name!r}; it has {schema.names}")
    return {name: schema.field(name).type for name in columns or schema.names}


def _cell(kind: Any) -> tuple[tuple[int, ...], Any] | None:
    """The shape and dtype of a column's values, if they are numbers of a fixed shape."""
    types = checks.extra("pyarrow", "parquet").types
    if types.is_fixed_size_list(kind):
        inner = _cell(kind.value_type)
        return inner and ((kind.list_size, *inner[0]), inner[1])
    numeric = types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)
    return ((), np.dtype(kind.to_pandas_dtype())) if numeric else None


class Parquet(Source):
    """Keeps the most recently used row groups decoded, up to `cache_bytes`."""

    def __init__(self, files: list[File], columns: Sequence[str] | None, cache_bytes: int) -> None:
        self._files, self._cache_bytes = files, max(cache_bytes, 1)
        self._footers = each(read_footer, files, concurrent=any(file.remote for file in files))
        types = column_types(files[0], self._footers[0], columns)
        for file, footer in zip(files, self._footers, strict=True):
            for name, kind in column_types(file, footer, list(types)).items():
                if kind != types[name]:
                    raise DataError(f"column {name!r} is {kind} in {file.url} but {types[name]} in {files[0].url}")
        self._cells = {name: _cell(kind) for name, kind in types.items()}
        self._nested = any(self._cells[name] is None and kind.num_fields for name, kind in types.items())
        listed = [
            (number, group, footer.row_group(group).num_rows)
            for number, footer in enumerate(self._footers)
            for group in range(footer.num_row_groups)
        ]
        self._groups = [(number, group) for number, group, rows in listed if rows]
        self._edges = self.group_edges = offsets_of([rows for _, _, rows in listed if rows])
        self._start()

    def _start(self) -> None:
        self._lock, self._pool = threading.Lock(), Pool(8)
        self._decoded: LRUCache[int, tuple[dict[str, Array], int]] = LRUCache(self._cache_bytes, itemgetter(1))
        self._coming: dict[int, tuple[job.Job, Pending[dict[str, Array]]]] = {}
        self._warned = False

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k not in ("_lock", "_pool", "_decoded", "_coming")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()

    def __len__(self) -> int:
        return int(self._edges[-1])

    def _group_of(self, indices: Array) -> Array:
        return np.searchsorted(self._edges, indices, "right") - 1

    def _decode(self, group: int) -> dict[str, Array]:
        number, within = self._groups[group]
        file, arrays = self._files[number], {}
        table = read_group(file, self._footers[number], within, list(self._cells))
        size = table.nbytes
        for name, cell in self._cells.items():
            values = table[name].combine_chunks()
            if cell is None:
                arrays[name] = np.fromiter(values.to_pylist(), object, len(values))
                continue
            nulls = values.null_count
            for _ in cell[0]:
                values = values.flatten()
                nulls += values.null_count
            if nulls:
                raise DataError(f"column {name!r} has nulls in row group {within} of {file.url}; fill them in")
            arrays[name] = values.to_numpy(zero_copy_only=False).reshape(len(table), *cell[0])
        with self._lock:
            self._coming.pop(group, None)
            job.current.get().bytes_read += size
            self._decoded[group] = arrays, min(size, self._cache_bytes)  # One that is too large is kept alone.
        return arrays

    def prefetch(self, indices: Array) -> None:
        reader = job.current.get()
        with self._lock:
            self._coming = {group: entry for group, entry in self._coming.items() if not entry[0].cancelled.is_set()}
            for group in np.unique(self._group_of(indices)).tolist():
                if group not in self._decoded and group not in self._coming:
                    url = self._files[self._groups[group][0]].url
                    self._coming[group] = reader, self._pool.submit(partial(self._decode, group), url)

    def _group(self, group: int) -> dict[str, Array]:
        with self._lock:
            if group in self._decoded:
                return self._decoded[group][0]
            reader, task = self._coming.pop(group, (None, None))
        return task.result() if task is not None and reader is job.current.get() else self._decode(group)

    def _rows(self, indices: Array, fields: Collection[str] | None) -> dict[str, Array]:
        cells = {name: cell or ((), object) for name, cell in self._cells.items() if fields is None or name in fields}
        out = {name: np.empty((len(indices), *shape), dtype) for name, (shape, dtype) in cells.items()}
        needed = list(groups(self._group_of(indices)))
        for group, members in needed:
            arrays = self._group(group)
            for name in out:
                out[name][members] = arrays[name][indices[members] - self._edges[group]]
        if len(needed) > len(self._decoded) and not self._warned:
            self._warned = True
            log.warning(
                "one batch needs %d Parquet row groups and cache_bytes holds %d, so they are decoded again and "
                "again; use shuffle_blocks with fewer streams, or raise cache_bytes",
                len(needed),
                len(self._decoded),
            )
        return out

    def columns(self, indices: Array, fields: Collection[str] | None) -> dict[str, Array] | None:
        return None if self._nested else self._rows(indices, fields)

    def items(self, indices: Array) -> list[Any]:
        return unstack(self._rows(indices, None))

    def file_of(self, index: int) -> str:
        return self._files[self._groups[self._group_of(np.array([index]))[0]][0]].url

    @cached_property
    def fingerprint(self) -> str:
        pieces = sample_pieces(len(self._files))
        remote = any(file.remote for file in self._files)
        return digest(*each(lambda file: file.sample(pieces), self._files, concurrent=remote), *sorted(self._cells))
