"""`records`: rows from arrays, record files or any random-access source."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.rows.base import Rows
from jaxstream.rows.node import Census, Hits, Places, Query
from jaxstream.rows.plan import Fields, Origins, Plan, Spec
from jaxstream.rows.stacking import leaves_of, spec_of, stack
from jaxstream.sources.filelist import FileList
from jaxstream.sources.parquet import Parquet
from jaxstream.sources.records import ARRAY_RECORD, ArrayRecords, Arrays, Files, Objects, RecordSource
from jaxstream.storage.listing import list_files
from jaxstream.storage.remote import Store


def records(
    source: Any, *, columns: Sequence[str] | None = None, store: Store | None = None, cache_bytes: int = 2 << 30
) -> Rows:
    """Rows from a dict of arrays, Parquet or ArrayRecord files, a `FileList`, or any random-access source.

    `columns` chooses among a Parquet file's, and `cache_bytes` bounds its decoded row groups. An object with a
    string attribute `fingerprint` has that checked when a saved state is restored.

    >>> records({"x": np.arange(5)}).batch(2)[2]
    {'x': array([4, 0]), 'mask': array([ True, False])}
    """
    if isinstance(columns, str):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}]")
    opened = _open(source, columns, store or Store(), checks.integer("cache_bytes", cache_bytes))
    if columns is not None and not isinstance(opened, Parquet):
        raise ValueError("columns= is for Parquet files; choose other sources' fields with batches.select")
    return Records(opened)


def _is_parquet(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and str(path).partition("?")[0].lower().endswith(".parquet")


def _is_array_record(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and ARRAY_RECORD.search(str(path)) is not None


def _looks_like_fields(source: Any) -> bool:
    """Whether this is (images, labels) or the like: arrays of one length that cannot be stacked."""
    if not isinstance(source, tuple) or not all(isinstance(part, np.ndarray) for part in source):
        return False
    return len({part.shape[:1] for part in source}) == 1 < len({(part.shape, part.dtype) for part in source})


def _open(source: Any, columns: Sequence[str] | None, store: Store, cache_bytes: int) -> RecordSource:
    listed = isinstance(source, list | tuple | FileList) and len(source) > 0
    if isinstance(source, str | os.PathLike) or (listed and all(_is_parquet(p) or _is_array_record(p) for p in source)):
        files = [file for _, found in list_files(source, store) for file in found]
        parquet = [file for file in files if _is_parquet(file.url)]
        array_records = [file for file in files if _is_array_record(file.url)]
        if bool(parquet) == bool(array_records):
            raise ValueError(
                f"{source} must hold either .parquet or .array_record files; "
                "for a record for each file, pass FileList.find(path)"
            )
        return Parquet(parquet, columns, cache_bytes) if parquet else ArrayRecords(array_records)
    if isinstance(source, FileList):
        return Files(source)
    if isinstance(source, Mapping | np.ndarray):
        return Arrays(leaves_of(source) if isinstance(source, Mapping) else source)
    if _looks_like_fields(source):
        raise TypeError(f'this tuple would be {len(source)} records; give fields as a dict, such as {{"x": x, "y": y}}')
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise TypeError(f"records need __len__ and __getitem__, which {type(source).__name__} lacks")
    if len(source) > checks.LIMIT:
        raise ValueError("the source is endless; give it without its repeat, and repeat the rows")
    return Objects(source)


@dataclass(frozen=True, eq=False)
class Records(Rows):
    source: RecordSource

    @cached_property
    def _size(self) -> int:
        return len(self.source)

    @cached_property
    def _spec(self) -> dict[str, Spec]:
        columns = self.source.columns(np.empty(0, np.int64), None)
        if columns is not None:
            return {name: Spec(array.shape[1:], array.dtype) for name, array in columns.items()}
        return spec_of(self[0]) if self else {}

    @property
    def _documents(self) -> int:
        return len(self)

    @property
    def _group_edges(self) -> Array | None:
        return self.source.group_edges

    def _plan(self, places: Places) -> Plan:
        return _RecordsPlan(self, places)

    def _history(self, count: int) -> dict[str, Any]:
        return {"records": len(self), "data": self.source.fingerprint}

    def _census(self) -> Census:
        return Census("records", len(self))

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        present = query.documents[query.documents < len(self)]
        return Hits.in_every_epoch(epochs, present, present)

    def __repr__(self) -> str:
        return f"records(<{len(self):,} records>)"


@dataclass(frozen=True)
class _RecordsPlan(Plan):
    rows: Records
    places: Places

    def items(self, first: int, stop: int) -> list[Any]:
        return self.rows.source.items(self.places.position[first:stop])

    def read(self, first: int, stop: int, fields: Fields) -> dict[str, Array]:
        columns = self.rows.source.columns(self.places.position[first:stop], fields)
        if columns is not None:
            return columns
        return stack(self.items(first, stop), self.rows._spec, fields, lambda row: self.name(first + row))

    def fetch(self, first: int, stop: int) -> None:
        self.rows.source.fetch(self.places.position[first:stop])

    def origins(self, first: int, stop: int) -> list[Origins]:
        part = slice(first, stop)
        return [Origins(self.rows.source, np.arange(stop - first), self.places.epoch[part], self.places.position[part])]
