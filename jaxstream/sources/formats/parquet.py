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
from jaxstream.sources.hashing import content_of, sampled
from jaxstream.sources.partitions import partitions
from jaxstream.sources.source import Options, Source, check_kind
from jaxstream.sources.tables import arrow, common_fields, located, values_at
from jaxstream.storage import job
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError, File
from jaxstream.storage.pool import Pending, Pool, each
from jaxstream.storage.recording import recorded

NAMES, SUFFIX = re.compile(r"\.parquet(\?|$)", re.IGNORECASE), ".parquet"
LISTED = True

log = logging.getLogger("jaxstream")


def open_records(files: list[File], options: Options) -> Source:
    return Parquet(files, options)


def read_footer(file: File) -> Any:
    parquet = checks.extra("pyarrow.parquet", "parquet")
    try:
        with file.open() as stream:
            footer = parquet.read_metadata(stream)
        counts = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        if min(counts, default=0) < 0 or footer.num_rows not in (0, sum(counts)):  # Some writers leave the total at 0.
            raise ValueError(f"its row groups have {sum(counts)} rows, and its footer says {footer.num_rows}")
        return footer
    except (ValueError, OSError) as error:  # Arrow raises either for damage, and passes on the file's own errors.
        if isinstance(error, DataError) or getattr(error, "errno", None) or file.url in str(error):
            raise
        check_kind(file, "a Parquet file")
        raise DataError(f"{file.url} is not a whole Parquet file: {error}") from error


def _read_footers(files: list[File], store: Store) -> list[Any]:
    remote = any(file.remote for file in files)
    return recorded("footers", files, store, lambda _: each(read_footer, files, concurrent=remote))


def read_group(file: File, footer: Any, group: int, columns: Sequence[str]) -> Any:
    parquet = checks.extra("pyarrow.parquet", "parquet")
    try:
        with file.open(4096) as stream:
            reader = parquet.ParquetFile(stream, metadata=footer, pre_buffer=False, page_checksum_verification=True)
            table = reader.read_row_group(group, list(columns), use_threads=False)
        if columns and len(table) != (listed := footer.row_group(group).num_rows):
            raise ValueError(f"it has {len(table)} rows, and the footer says {listed}")
        return table
    except (ValueError, OSError) as error:
        raise DataError(f"cannot read row group {group} of {file.url}: {error}") from error


class Parquet(Source):
    """Keeps the most recently used row groups decoded, up to `cache_bytes`."""

    def __init__(self, files: list[File], options: Options) -> None:
        self._files, self._cache_bytes, self._options = files, max(options.cache_bytes, 1), options
        self._footers = _read_footers(files, options.store)
        self._partitions = partitions([file.url for file in files], options.root, options.columns or ())
        schemas, stored = [], set()
        for file, footer, folders in zip(files, self._footers, self._partitions, strict=True):
            schema = footer.schema.to_arrow_schema()
            stored.update(schema.names)
            for name, value in folders.items():
                schema = schema if name in schema.names else schema.append(arrow().field(name, value.type))
            schemas.append((file.url, schema))
        self._fields = common_fields(schemas, options.columns, options.fills)
        self._only_folders = {name for folders in self._partitions for name in folders} - stored
        self._nested = any(field.nested for field in self._fields.values())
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
        file, footer, arrays = self._files[number], self._footers[number], {}
        schema, count = footer.schema.to_arrow_schema(), footer.row_group(within).num_rows
        paths = {name: place[0] for name in self._fields if (place := located(schema, name))}
        table = read_group(file, footer, within, list(dict.fromkeys(map(".".join, paths.values()))))
        size, where = table.nbytes, f"row group {within} of {file.url}"
        for name, field in self._fields.items():
            if name in paths:
                arrays[name] = field.array(values_at(table, paths[name]), where)
            else:
                one = field.array(arrow().repeat(self._partitions[number].get(name), 1), where)
                arrays[name] = np.broadcast_to(one, (count, *one.shape[1:]))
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
        cells = {name: field.spec for name, field in self._fields.items() if fields is None or name in fields}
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
        """Folders' values count only if `columns` names them, since saved states hold it without them."""
        folders = sorted(self._only_folders & self._fields.keys())
        names = sorted(self._fields.keys() - (() if self._options.columns else folders))
        values = [str(known.get(name)) for name in folders if name in names for known in self._partitions]
        return digest(*sampled(self._files, self._options.store), *names, *values, *content_of(self._options.fills))
