"""Reads tables' records by number, for `records`. Each group of them is decoded once, and kept in a cache."""

import copy
import json
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of
from jaxstream.sources.fields import Spec
from jaxstream.sources.scanning import Progress, key_of, scan_each
from jaxstream.sources.source import Options
from jaxstream.sources.tables.columns import Column
from jaxstream.sources.tables.paths import Name
from jaxstream.sources.tables.table import FileTable
from jaxstream.storage.blocks import Blocks, Cache
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError
from jaxstream.storage.indexcache import cached_bytes

_VERSION = "table groups 1"
_END = -1
_BYTES_FOR_A_PASS = 64 << 20
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")  # pandas adds it to those files whose rows were filtered.


def group_array(groups: Sequence[Sequence[Any]]) -> Array:
    """Returns a table's `Group`s as the rows of an array, in which a great many take little memory."""
    rows = [(start, _END if stop is None else stop, count) for start, stop, count in groups]
    return np.array(rows, np.int64).reshape(-1, 3)


class GroupBlocks(Blocks[Mapping[str, Column]]):
    """The groups of some tables, each as a column for each field. A subclass says what the fields are.

    Attributes:
        specs: The shape and dtype of each field in those arrays.
        lists: The fields that hold lists of numbers, which a group keeps as values and offsets where it can.
        nested: The other fields that hold lists or dicts. Only a record can tell the shapes of either kind.
        stored: The columns that some file itself has, and not only its folders.
    """

    cache: Cache
    specs: dict[str, Spec]
    lists: Collection[str] = ()
    nested: Collection[str]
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

    def narrowed(self, fields: Collection[str]) -> "GroupBlocks":
        """Returns the same groups with only the columns that hold these fields, in a small cache of their own."""
        narrow = copy.copy(self)
        vars(narrow).pop("identity", None)
        narrow.specs = {
            name: spec for name, spec in self.specs.items() if any(f"{each}/".startswith(f"{name}/") for each in fields)
        }
        narrow.lists = narrow.specs.keys() & self.lists
        narrow.nested = narrow.specs.keys() & self.nested
        narrow.cache = Cache(min(self.cache.budget, _BYTES_FOR_A_PASS))
        return narrow

    def describe(self, number: int) -> str:
        return self.tables[self._table_numbers[number]].name

    def load(self, number: int) -> Mapping[str, Column]:
        start, stop, rows = self._groups[number].tolist()
        return self.decode(self.tables[self._table_numbers[number]].part(start, None if stop == _END else stop), rows)

    @abstractmethod
    def decode(self, part: Any, count: int) -> Mapping[str, Column]:
        """Returns a column for each field of `specs`, from a part of a table that has `count` records."""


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
