"""Makes a corpus of tables. Each block of rows is a shard, whose ids stay in the file if they can be read there."""

import sys
import uuid
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from jaxstream.corpus.columns.decoded import NO_LOSS_MASK, DecodedTable, Labels
from jaxstream.corpus.columns.labels import usual_names
from jaxstream.corpus.columns.parts import AllTrained, DecodedColumn, DecodedOffsets
from jaxstream.corpus.offsets import ConcatenatedOffsets
from jaxstream.corpus.shard import Shard
from jaxstream.corpus.tokens import Content, Tokens
from jaxstream.order.arrays import digest
from jaxstream.sources.formats import format_by_name, formats_among, table_formats
from jaxstream.sources.hashing import HASHED_RECORDS, evenly, sampled
from jaxstream.sources.scanning import key_of, scan_each
from jaxstream.sources.tables import datasets
from jaxstream.sources.tables.arrowtypes import type_at
from jaxstream.sources.tables.arrowvalues import values_at
from jaxstream.sources.tables.table import FileTable
from jaxstream.storage.addresses import Paths
from jaxstream.storage.client import Store
from jaxstream.storage.column import BaseColumn, Column
from jaxstream.storage.files import DataError, File
from jaxstream.storage.finder import Finder
from jaxstream.storage.pool import each

_CHECKED_AT_ONCE = 1 << 30
_DATASET = "a Hugging Face data set"


def is_dataset(value: Any) -> bool:
    if isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
        raise TypeError("a streamed data set has no random access; give the hf:// address of its Parquet files")
    return datasets.is_dataset(value)


def open_column(paths: Any, column: Any, labels: Any, dtype: Any, ids: dict[str, int | None], store: Store) -> Tokens:
    """Returns the tokens in a column of some tables. The arguments are those of `open_tokens`."""
    if column is None:
        raise ValueError("say which column holds the ids, as in column='input_ids'")
    if not (isinstance(column, str) and (labels is False or isinstance(labels, str | None))):
        raise TypeError(f"column and labels must each be the name of a column, not {column!r} and {labels!r}")
    if dtype is not None:
        raise ValueError("a column has its own dtype; leave dtype out")
    shown = None
    if is_dataset(paths):
        sample = _sample(paths, [column, labels] if labels else [column])
        listed = datasets.files_of(paths)
        if not listed:
            return _of_dataset(paths, sample, column, labels, ids, store)
        shown = paths.column_names
        paths = listed
    name, tables = _find_tables(paths, store)
    files = [table.file for table in tables]
    remote = any(file.remote for file in files)
    keys = each(key_of, files, concurrent=remote)
    decoded = [DecodedTable(table, key, column, labels, shown, store) for table, key in zip(tables, keys, strict=True)]
    used = _load(decoded, column, labels, remote)
    label = _label(column, used)
    tokens = _assembled(_DATASET if shown else name, decoded, files, label, bool(used), ids, store)
    tokens.content = _TableContent(files, partial(sampled, files, store), label)
    return tokens


def _of_dataset(
    dataset: Any, sample: str, column: str, labels: Labels, ids: dict[str, int | None], store: Store
) -> Tokens:
    """Returns the tokens of a data set that is in memory or has been edited, which are copied to the cache."""
    key = f"{getattr(dataset, '_fingerprint', None) or uuid.uuid4()} {sample}"
    decoded = [DecodedTable(datasets.DatasetTable(dataset), key, column, labels, None, store)]
    used = _load(decoded, column, labels, remote=False)
    label = _label(column, used)
    # Data sets have no names of their own, so only the key tells the shards of two apart.
    tokens = _assembled(_DATASET, decoded, [None], f"{label} {key}", bool(used), ids, store)
    sample = _sample(dataset, [column, *used]) if labels is None and used else sample
    tokens.content = _TableContent([], partial(list, [sample]), label)
    return tokens


def _find_tables(paths: Paths, store: Store) -> tuple[str, list[FileTable]]:
    """Returns a name for the paths, and their tables. Beside files that declare their types, others are not data."""
    finder = Finder(paths, store)
    formats = table_formats()
    present = formats_among(finder.candidates, formats)
    wanted = [format for format in present if format.table and format.table.declares_types] or present
    endings = " or ".join(f".{format.name}" for format in wanted or (formats["parquet"], formats["arrow"]))
    files = finder.files(lambda url: any(f.matches(url) for f in wanted), endings, any_name=len(finder.candidates) == 1)

    def table_of(file: File) -> FileTable:
        format = format_by_name(file.url, formats) or formats["parquet" if file.head()[:4] == b"PAR1" else "arrow"]
        return format.open_table(file)

    return finder.name, each(table_of, files, concurrent=finder.remote)


def _load(decoded: list[DecodedTable], column: str, labels: Labels, remote: bool) -> list[str]:
    """Loads the tables, and returns the names of the columns that make their loss mask."""
    scan_each(DecodedTable.load, decoded, [each.table.size for each in decoded], remote)
    small = 8 * sum(len(each.values) for each in decoded) <= _CHECKED_AT_ONCE
    for table in decoded:
        table.small = small
    if labels is not None:
        return [labels] if labels else []
    used = [name for name in usual_names(column) if any(name in each.used for each in decoded)]
    for table in decoded:
        for name in table.ignored.intersection(used):
            raise DataError(
                f"{name!r} does not line up with the ids in {table.table.name}, as it does in other files; open them "
                "apart, or to ignore it, give labels=False"
            )
    return used


def _label(column: str, used: list[str]) -> str:
    """Returns the words by which a fingerprint knows the columns. Saved states depend on them."""
    return f"{column!r} {'+'.join(used) or None!r}"


def _assembled(
    name: str,
    decoded: list[DecodedTable],
    files: Sequence[File | None],
    label: str,
    has_loss_mask: bool,
    ids: dict[str, int | None],
    store: Store,
) -> Tokens:
    shards = []
    for table, file in zip(decoded, files, strict=True):
        for entry in table.entries:
            place = entry.ids, chr(entry.dtype), entry.tokens
            tokens: BaseColumn = Column(file, *place) if file and entry.in_place else DecodedColumn(table, file, *place)
            loss_mask: BaseColumn | None = AllTrained(table.table.name, entry.tokens) if has_loss_mask else None
            if entry.loss_mask != NO_LOSS_MASK:
                loss_mask = DecodedColumn(table, file, entry.loss_mask, "u1", entry.tokens)
            format = "Arrow" if entry.in_place else "decoded column"
            shards.append(Shard(format, tokens, loss_mask=loss_mask, columns=label))
    return Tokens(name, shards, ids, store, ConcatenatedOffsets([DecodedOffsets(table) for table in decoded]))


def _sample(dataset: Any, names: list[str]) -> str:
    """Returns a hash of a data set's length, and of some rows of these columns."""
    if not len(dataset):
        return ""
    rows = dataset.with_format("arrow")[evenly(len(dataset), HASHED_RECORDS // 8).tolist()]
    parts = [str(len(dataset))]
    for name in names:
        keys, _ = type_at(rows.schema, name)
        if not keys:
            raise DataError(f"the data set has no column {name!r}; it has {dataset.column_names}")
        parts.append(str(values_at(rows, keys).to_pylist()))
    return digest(*parts)


class _TableContent(Content):
    """Hashes the tables and the columns' names, so it does not depend on what is kept of them."""

    def __init__(self, files: list[File], summary: Callable[[], list[str]], label: str) -> None:
        self.files = files
        self._summary = summary
        self._label = label

    @cached_property
    def fingerprint(self) -> str:
        return digest(*self._summary(), self._label)
