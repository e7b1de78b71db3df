"""Hugging Face data sets, as tables and as records."""

import hashlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxstream.perprocess import per_process
from jaxstream.sources.objects import Objects
from jaxstream.sources.scanning import Progress
from jaxstream.sources.tables.arrowtable import ArrowTable, Batch
from jaxstream.sources.tables.arrowvalues import typed_values
from jaxstream.sources.tables.block import Fields

_BATCH_BYTES = 16 << 20
_KEEPS_ROWS = ("replace_schema_metadata", "drop", "select")  # Of a table's edits; `select` is of columns.


def is_dataset(value: Any) -> bool:
    """Returns whether this is a `datasets.Dataset`. It imports nothing, since whoever has one has imported that."""
    library = sys.modules.get("datasets")
    if isinstance(value, Mapping) and isinstance(value, getattr(library, "DatasetDict", ())):
        raise TypeError(f"this DatasetDict has the splits {list(value)}; open one, such as data[{next(iter(value))!r}]")
    return isinstance(value, getattr(library, "Dataset", ()))


def files_of(dataset: Any) -> list[str] | None:
    """Returns the files whose rows, in order, are the data set's, or None if it is in memory or has been edited."""
    blocks = getattr(dataset.data, "blocks", [[dataset.data]])
    if getattr(dataset, "_indices", "unknown") is not None or any(len(row) != 1 for row in blocks):
        return None
    tables = [table for (table,) in blocks]
    untouched = (hasattr(t, "path") and all(edit[0] in _KEEPS_ROWS for edit in t.replays) for t in tables)
    return [table.path for table in tables] if all(untouched) else None


class DatasetTable(ArrowTable):
    """The rows that a data set shows, after any `select`, `filter` or `shuffle`. `start` and `stop` count them."""

    def __init__(self, dataset: Any) -> None:
        self._row_bytes = max(dataset.data.nbytes // max(len(dataset.data), 1), 1)
        super().__init__("the data set", self._row_bytes * len(dataset))
        self.dataset = dataset.with_format("arrow")

    @property
    def schema(self) -> Any:
        return self.dataset.data.schema

    def _rows(self) -> range:
        return range(self.start, len(self.dataset) if self.stop is None else self.stop)

    def cut(self, size: int) -> list[Self]:
        rows = self._rows()
        step = max(size // self._row_bytes, 1)
        parts = []
        for start in rows[::step]:
            stop = min(start + step, rows.stop)
            parts.append(self.part(start, stop, (stop - start) * self._row_bytes))
            parts[-1].first_row = start
        return parts

    def batches(self, paths: Sequence[Sequence[str]], progress: Progress) -> Iterator[Batch]:
        columns = list(dict.fromkeys(keys[0] for keys in paths)) or self.dataset.column_names[:1]
        dataset = self.dataset.select_columns(columns)
        rows = self._rows()
        step = min(max(_BATCH_BYTES // self._row_bytes, 1), 1 << 16)
        for start in rows[::step]:
            stop = min(start + step, rows.stop)
            yield Batch(dataset[start:stop], stop)
            progress((stop - rows.start) * self._row_bytes)

    def identity(self, fields: Fields) -> str:
        """Returns a hash of these fields of all the records, which takes a pass over them."""
        state = hashlib.sha256()
        for block in self.read(fields):
            for row in zip(*block.columns.values(), *filter(None, [block.records]), strict=True):
                state.update(repr(row).encode())
        return state.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        """A data set in files goes by their paths. Of one in memory, only this part's rows travel."""
        if self.stop is None or self.dataset.cache_files:
            return self.__dict__
        rows = self.dataset[self.start : self.stop]
        copied = type(self.dataset)(
            rows.take(np.arange(len(rows))), fingerprint="part"
        )  # A slice would take all along.
        return self.__dict__ | {"dataset": copied.with_format("arrow"), "start": 0, "stop": None}


class TypedDataset:
    """Gives a data set's records with each column in its declared type, where the library would give Python's.

    Columns that the library decodes, such as images, are left to it.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._names = dataset.format["columns"]

    @per_process
    def _decoded(self) -> Any:
        names = [name for name in self._names if _is_decoded(self._dataset.features[name])]
        return self._dataset.select_columns(names) if names else None

    @per_process
    def _typed(self) -> Any:
        names = [name for name in self._names if not _is_decoded(self._dataset.features[name])]
        return self._dataset.with_format("arrow").select_columns(names) if names else None

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        columns = {} if self._decoded is None else self._decoded[indices]
        if self._typed is not None:
            rows = self._typed[indices]
            for name, column in zip(rows.column_names, rows.columns, strict=True):
                chunks = column.chunks if column.nbytes >= 2**31 else [column.combine_chunks()]
                columns[name] = [value for chunk in chunks for value in typed_values(chunk, column.type)]
        return [{name: columns[name][row] for name in self._names} for row in range(len(indices))]

    @cached_property
    def fingerprint(self) -> str:
        return Objects(self._dataset).fingerprint


def with_declared_types(dataset: Any) -> Any:
    """Returns the data set as a `TypedDataset`, unless its user has chosen a format, a transform or a subclass."""
    format = dataset.format
    plain = format["type"] is None and not format["output_all_columns"]
    return TypedDataset(dataset) if plain and type(dataset).__module__ == "datasets.arrow_dataset" else dataset


def _is_decoded(feature: Any) -> bool:
    if isinstance(feature, Mapping):
        return any(map(_is_decoded, feature.values()))
    if isinstance(feature, list | tuple):
        return any(map(_is_decoded, feature))
    return _is_decoded(feature.feature) if hasattr(feature, "feature") else hasattr(feature, "decode_example")
