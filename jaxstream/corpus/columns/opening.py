"""A corpus over tables. Each batch of rows is a shard, whose ids stay in the file if they can be read there."""

import logging
import sys
import uuid
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.columns import batches
from jaxstream.corpus.columns.cached import UNTRAINED, BatchEntry, Cached
from jaxstream.corpus.columns.finding import files_of, find_tables
from jaxstream.corpus.documents import Indexed
from jaxstream.corpus.shard import Ends, Index, Shard
from jaxstream.corpus.tokens import Content, Tokens
from jaxstream.order.arrays import digest
from jaxstream.sources.hashing import HASHED_RECORDS, evenly, sampled
from jaxstream.sources.scanning import key_of, scan_each
from jaxstream.sources.tables import located, values_at
from jaxstream.storage.addresses import as_urls, shown_together
from jaxstream.storage.client import Store
from jaxstream.storage.column import Column
from jaxstream.storage.files import DataError, File
from jaxstream.storage.pool import each
from jaxstream.storage.tape import Tape

_CHECKED_AT_ONCE = 1 << 30

log = logging.getLogger("jaxstream")


def is_dataset(value: Any) -> bool:
    library = sys.modules.get("datasets")
    if isinstance(value, Mapping) and isinstance(value, getattr(library, "DatasetDict", ())):
        raise TypeError(f"this DatasetDict has the splits {list(value)}; open one, such as data[{next(iter(value))!r}]")
    if isinstance(value, getattr(library, "IterableDataset", ())):
        raise TypeError("a streamed data set has no random access; give the hf:// address of its Parquet files")
    return isinstance(value, getattr(library, "Dataset", ()))


def open_column(paths: Any, column: Any, labels: Any, dtype: Any, ids: dict[str, int | None], store: Store) -> Tokens:
    """The arguments are those of `open_tokens`."""
    if column is None:
        raise ValueError("say which column holds the ids, as in column='input_ids'")
    if not (isinstance(column, str) and isinstance(labels, str | None)):
        raise TypeError(f"column and labels must each be the name of a column, not {column!r} and {labels!r}")
    if dtype is not None:
        raise ValueError("a column has its own dtype; leave dtype out")
    if is_dataset(paths):
        name, sample = "a Hugging Face data set", _sample(paths, [column, *filter(None, [labels])])
        files = find_tables(listed, store) if (listed := files_of(paths)) else []
    else:
        given = as_urls(paths)
        name, files = shown_together(given), find_tables(given, store)
    remote = any(file.remote for file in files)
    if files or not is_dataset(paths):
        keys = zip(files, each(key_of, files, concurrent=remote), strict=True)
        cached = [Cached(file.url, key, partial(batches.of_file, file), column, labels, store) for file, key in keys]
        sizes, summary = [file.size for file in files], partial(sampled, files, store)
    else:
        key = f"{getattr(paths, '_fingerprint', None) or uuid.uuid4()} {sample}"
        cached = [Cached(name, key, partial(batches.of_dataset, paths), column, labels, store)]
        sizes, summary = [paths.data.nbytes], partial(list, [sample])
    entries = scan_each(Cached.load, cached, sizes, remote)
    small = sum(table.size for table in cached) <= _CHECKED_AT_ONCE
    names, shards, wholes = f"{column!r} {labels!r}", [], []
    indexes: list[Index] = []
    for table, file, own in zip(cached, files or cached, entries, strict=True):
        table.small, count = small, sum(entry.tokens for entry in own)
        indexes.append(Ends(Column(table, table.ends, "<i8", table.documents), count))
        wholes.append(Column(table, 0, "u1", count))
        shards += _shards(file, table, own, indexes[-1], names, labels is not None)
    if padded := [table.url for table in cached if table.padded]:
        log.warning(
            "%r has zeros in its attention_mask, so its rows are padded, and the padding would be trained on; give "
            "labels= that are %d there, or tokenize without padding",
            *(padded[0], UNTRAINED),
        )
    # The same documents as the shards', looked up a file at a time and not in each of its thousands of batches.
    documents = Indexed(Tape(wholes), indexes)
    tokens = Tokens(name, shards, ids, {"manifests": [], "store": store, "skipped_empty": False}, documents)
    tokens.content = _Content(files or [*cached], summary, names)
    return tokens


def _sample(dataset: Any, names: list[str]) -> str:
    """A hash of a data set's length, and of some rows of these columns."""
    if not len(dataset):
        return ""
    rows, parts = dataset.with_format("arrow")[evenly(len(dataset), HASHED_RECORDS // 8).tolist()], [str(len(dataset))]
    for name in names:
        if not (found := located(rows.schema, name)):
            raise DataError(f"the data set has no column {name!r}; it has {dataset.column_names}")
        parts.append(str(values_at(rows, found[0]).to_pylist()))
    return digest(*parts)


def _shards(
    file: File, cached: Cached, entries: list[BatchEntry], index: Index, names: str, masked: bool
) -> list[Shard]:
    shards, documents, tokens = [], 0, 0
    for entry in entries:
        ids = Column(file if entry.in_place else cached, entry.ids, chr(entry.dtype), entry.tokens)
        mask = Column(cached, entry.mask, "u1", entry.tokens) if masked else None
        within = _Within(index, documents, tokens, entry)
        shards.append(Shard("Arrow" if entry.in_place else "decoded column", ids, within, None, mask, columns=names))
        documents, tokens = documents + entry.documents, tokens + entry.tokens
    return shards


class _Within(Index):
    """One batch's part of a table's index."""

    def __init__(self, whole: Index, document: int, token: int, entry: BatchEntry) -> None:
        super().__init__(whole.file, entry.tokens)
        self._whole, self._document, self._token, self._count = whole, document, token, entry.documents

    @property
    def count(self) -> int:
        return self._count

    def _starts(self, documents: Array) -> Array:
        return self._whole.starts(documents + self._document) - np.int64(self._token)


class _Content(Content):
    """Hashes the tables and the columns' names, so it does not depend on what is kept of them."""

    def __init__(self, files: list[File], summary: Callable[[], list[str]], names: str) -> None:
        self.files, self._summary, self._names = files, summary, names

    @cached_property
    def fingerprint(self) -> str:
        return digest(*self._summary(), self._names)
