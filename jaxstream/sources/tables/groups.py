"""Reads tables' records by number, for `records`. Each group of them is decoded once, and kept in a cache."""

import json
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.order.arrays import digest, offsets_of
from jaxstream.sources.fields import Spec, unstack
from jaxstream.sources.hashing import content_of, sampled
from jaxstream.sources.loaded import Columns, Items, Loaded
from jaxstream.sources.scanning import Progress, key_of, scan_each
from jaxstream.sources.source import BlockSource, Options
from jaxstream.sources.tables.partitions import with_folder_values
from jaxstream.sources.tables.paths import Name
from jaxstream.sources.tables.table import FileTable
from jaxstream.storage.blocks import Blocks, Cache
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError
from jaxstream.storage.indexcache import cached_bytes

_VERSION = "table groups 1"
_END = -1
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")  # pandas adds it to those files whose rows were filtered.


def group_array(groups: Sequence[Sequence[Any]]) -> Array:
    """Returns a table's `Group`s as the rows of an array, in which a great many take little memory."""
    rows = [(start, _END if stop is None else stop, count) for start, stop, count in groups]
    return np.array(rows, np.int64).reshape(-1, 3)


class GroupBlocks(Blocks[dict[str, Array]]):
    """The groups of some tables, each as an array for each field. A subclass says what the fields are.

    Attributes:
        specs: The shape and dtype of each field in those arrays.
        nested: Whether some field holds lists or dicts, whose shapes only a record can tell.
        stored: The columns that some file itself has, and not only its folders.
    """

    specs: dict[str, Spec]
    nested: bool
    stored: Collection[str]

    def __init__(self, tables: Sequence[FileTable], groups: list[Array], options: Options) -> None:
        self.tables = tables
        self.options = options
        self.cache = Cache(options.cache_bytes)
        self._groups = np.concatenate(groups)
        self._table_numbers = np.repeat(np.arange(len(tables)), [len(each) for each in groups])
        self.edges = offsets_of(self._groups[:, 2])

    def rows(self, number: int) -> int:
        return self._groups.item(number, 2)

    def describe(self, number: int) -> str:
        return self.tables[self._table_numbers[number]].name

    def load(self, number: int) -> dict[str, Array]:
        start, stop, rows = self._groups[number].tolist()
        return self.decode(self.tables[self._table_numbers[number]].part(start, None if stop == _END else stop), rows)

    @abstractmethod
    def decode(self, part: Any, count: int) -> dict[str, Array]:
        """Returns an array for each field, from a part of a table that has `count` records."""


class TableRecords(BlockSource):
    def __init__(self, blocks: GroupBlocks) -> None:
        self._blocks = blocks
        self.group_edges = blocks.edges

    def __len__(self) -> int:
        return int(self._blocks.edges[-1])

    @cached_property
    def spec(self) -> dict[str, Spec]:
        return super().spec if self._blocks.nested else self._blocks.specs

    def blocks_of(self, indices: Array) -> tuple[GroupBlocks, Array]:
        return self._blocks, self._blocks.edges.searchsorted(indices, "right") - 1

    def take(self, indices: Array, parts: Iterator[tuple[Any, Array]], fields: Collection[str] | None) -> Loaded:
        blocks, numbers = self.blocks_of(indices)
        within = indices - blocks.edges[numbers]
        names = [name for name in blocks.specs if blocks.nested or fields is None or name in fields]
        out = {name: np.empty((len(indices), *blocks.specs[name].shape), blocks.specs[name].dtype) for name in names}
        for arrays, places in parts:
            rows = within[places]
            for name, array in out.items():
                array[places] = arrays[name][rows]
        return Items(unstack(out)) if blocks.nested else Columns(out)

    def file_of(self, index: int) -> str:
        return self._blocks.describe(self.blocks_of(np.array([index]))[1][0])

    @cached_property
    def fingerprint(self) -> str:
        """Saved states hold it, so a folder's field has its place in the hash only if `columns` names it."""
        blocks = self._blocks
        options = blocks.options
        folders = [{key: t.folders[key] for key in t.folders.keys() & blocks.specs.keys()} for t in blocks.tables]
        keys = sorted({key for values in folders for key in values if key not in blocks.stored})
        names = sorted(blocks.specs.keys() - (() if options.columns else keys))
        hashed = [key for key in keys if key in names]
        values = [str(each.get(key)) for key in hashed for each in folders]
        samples = sampled([table.file for table in blocks.tables], options.store)
        rest = [{key: value for key, value in each.items() if key not in hashed} for each in folders]
        return with_folder_values(digest(*samples, *names, *values, *content_of(options.fills)), rest)


def surveyed(tables: Sequence[Any], purpose: str, survey: Callable[[Any, Progress], Any], store: Store) -> list[Any]:
    """Returns what a pass over each table finds, which must be JSON. It is kept in the index cache."""
    allowed = sorted(rules.allowed())  # A pass that a lifted rule let through must not stand for one without it.

    def kept(table: FileTable, progress: Progress) -> Any:
        key = f"{_VERSION} {table.format} {purpose} {allowed} {key_of(table.file)}"
        return json.loads(cached_bytes(key, lambda: json.dumps(survey(table, progress)).encode(), store))

    return scan_each(kept, tables, [table.size for table in tables], any(table.file.remote for table in tables))


class Offer(NamedTuple):
    """The columns that one file has. `kind(name)` is a field's type there, or None if the file lacks the field."""

    url: str
    names: list[str]
    kind: Callable[[Name], Any]


def common_columns(
    offers: Sequence[Offer], columns: Sequence[Name] | None, fills: Mapping[Any, Any]
) -> dict[Name, list[tuple[str, Any]]]:
    """Returns the fields of the records, each with the files that have it and its type there.

    They are `columns`, or else all the columns. One that some files lack needs a value in `fills`.
    """
    names: list[Name] = list(dict.fromkeys(columns or (name for offer in offers for name in offer.names)))
    for name in fills:
        if name not in names:
            raise ValueError(f"fill_nulls names {name!r}, which is not among the columns that are read, {names}")
    found = {}
    left_out = {}
    for name in names:
        kinds = [(offer, offer.kind(name)) for offer in offers]
        having = [(offer.url, kind) for offer, kind in kinds if kind is not None]
        lacking = next((offer for offer, kind in kinds if kind is None), None)
        if lacking is None or (having and name in fills):
            found[name] = having
        elif columns:
            remedy = f". Other files have it: say what stands in, as in fill_nulls={{{name!r}: 0}}" if having else ""
            raise DataError(f"{lacking.url} has no column {name!r}; it has {lacking.names}{remedy}")
        elif not _PANDAS_INDEX.fullmatch(str(name)):
            left_out[name] = lacking.url
    if left_out:
        name, url = next(iter(left_out.items()))
        if not found:
            raise DataError(f"no column is in every file: {url} lacks {name!r}; open each kind of file apart")
        rules.refuse(
            "dropped-columns",
            f"some files lack the columns {list(left_out)}, as {url} lacks {name!r}. To read one, say what stands in, "
            f"as in fill_nulls={{{name!r}: 0}}; to do without them, give columns={list(found)!s:.500}",
        )
    return found


def has_nulls(name: Name, where: str, dtype: np.dtype) -> DataError:
    example = "np.nan" if dtype.kind == "f" else 0
    return DataError(
        f"column {name!r} has nulls in {where}; say what stands for them, as in fill_nulls={{{name!r}: {example}}}"
    )
