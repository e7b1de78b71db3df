"""The fields of tables that declare no types, such as CSV files. One pass finds each column's type from its values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec
from jaxstream.sources.scanning import Progress
from jaxstream.sources.source import Options
from jaxstream.sources.tables.block import Fields, RecordBlock
from jaxstream.sources.tables.groups import GroupBlocks, Offer, common_columns, group_array, has_nulls, surveyed
from jaxstream.sources.tables.paths import Missing, Name
from jaxstream.sources.tables.table import FileTable, Table, groups_of
from jaxstream.storage import job
from jaxstream.storage.files import DataError

# A column's kind is one of these, or "null" if it has no value, "nested" if it has a list or a dict, or else "object".
_DTYPES = {"bool": np.dtype(bool), "int": np.dtype(np.int64), "float": np.dtype(np.float64)}
_KINDS = {bool: "bool", int: "int", float: "float", type(None): "null", list: "nested", dict: "nested"}


def _widest(kinds: Iterable[str]) -> str:
    present = set(kinds) - {"null"}
    if len(present) < 2:
        return present.pop() if present else "null"
    if present == {"int", "float"}:
        return "float"
    return "nested" if "nested" in present else "object"


def _kind_of(values: list[Any]) -> str:
    kind = _widest(_KINDS.get(each, "object") for each in set(map(type, values)))
    if kind == "int" and not all(-(2**63) <= value < 2**63 for value in values if value is not None):
        return "object"
    return kind


def _columns(block: RecordBlock) -> dict[Name, list[Any]]:
    """Returns the columns that some record of the block has, with None where another lacks one."""
    if block.records is None:
        present = {name: values for name, values in block.columns.items() if set(map(type, values)) != {Missing}}
        return {name: [None if isinstance(v, Missing) else v for v in values] for name, values in present.items()}
    records = [record if isinstance(record, dict) else {"data": record} for record in block.records]
    names = dict.fromkeys(name for record in records for name in record)
    return {name: [record.get(name) for record in records] for name in names}


def _survey(fields: Fields, table: Table, progress: Progress) -> dict[str, Any]:
    """Returns a table's groups, and the kind of each of its columns."""
    kinds: dict[str, str] = {}

    def counts() -> Iterator[tuple[int, int | None]]:
        done = 0
        for block in table.read(table.stored(fields)):
            for name, values in _columns(block).items():
                kind = _kind_of(block.parse(values) if block.parse else values)
                kinds[str(name)] = _widest([kind, kinds.get(str(name), "null")])
            yield len(block), block.stop
            done += block.size
            progress(min(done, table.size))

    return {"groups": groups_of(counts()), "kinds": kinds}


class InferredGroups(GroupBlocks):
    """A column of flags, integers or other numbers becomes bool, int64 or float64, and any other stays as it is."""

    def __init__(self, tables: Sequence[FileTable], options: Options) -> None:
        columns = tuple(options.columns or ())
        required = tuple(name for name in columns if name not in options.fills)
        self._fields = Fields(required, columns, whole=not columns)
        for table in tables:
            table.check_fields(table.stored(self._fields))
        surveys = surveyed(tables, repr(self._fields), partial(_survey, self._fields), options.store)
        self.stored = {name for survey in surveys for name in survey["kinds"]}
        offers = []
        for table, survey in zip(tables, surveys, strict=True):
            kinds = {key: _kind_of([value]) for key, value in table.folders.items()} | survey["kinds"]
            if survey["groups"]:
                offers.append(Offer(table.name, list(kinds), partial(_kind_among, kinds)))
        self._kinds = {}
        for name, found in common_columns(offers, options.columns, options.fills).items():
            self._kinds[name] = _with_fill(name, _widest(kind for _, kind in found), options.fills.get(name))
        self.specs = {str(name): Spec((), _DTYPES.get(kind, np.dtype(object))) for name, kind in self._kinds.items()}
        self.nested = {str(name) for name, kind in self._kinds.items() if kind == "nested"}
        super().__init__(tables, [group_array(survey["groups"]) for survey in surveys], options)

    def decode(self, part: Table, count: int) -> dict[str, Array]:
        pieces: dict[Name, list[Array]] = {name: [] for name in self._kinds if str(name) in self.specs}
        read = 0
        for block in part.read(part.stored(self._fields)):
            job.current.get().bytes_read += block.size
            read += len(block)
            columns = _columns(block)
            for name, arrays in pieces.items():
                if name in columns:
                    arrays.append(self._array(name, columns[name], block))
                else:
                    arrays.append(
                        self._array(name, [part.folders.get(str(name))] * len(block), replace(block, parse=None))
                    )
        if read != count:
            raise DataError(f"{part.name} has changed since it was opened")
        return {str(name): np.concatenate(arrays) for name, arrays in pieces.items()}

    def _array(self, name: Name, values: list[Any], block: RecordBlock) -> Array:
        dtype = self.specs[str(name)].dtype
        fill = self.options.fills.get(name)
        if block.parse and not dtype.hasobject:
            values = block.parse(values)
        elif block.parse and fill is not None:
            values = [value or None for value in values]
        if fill is not None:
            values = [fill if value is None else value for value in values]
        elif not dtype.hasobject and None in values:
            raise has_nulls(name, block.where(values.index(None)).rstrip(","), dtype)
        return np.fromiter(values, dtype, len(values))


def _kind_among(kinds: dict[str, str], name: Name) -> str | None:
    return kinds.get(str(name))


def _with_fill(name: Name, kind: str, fill: Any) -> str:
    """Returns the kind of a column once its nulls are filled. Integers with NaN for their nulls are floats."""
    own = _kind_of([fill.item() if isinstance(fill, np.generic) else fill])
    if kind == "bool" and fill in (0, 1):
        return kind
    wider = _widest([kind, own])
    if kind in _DTYPES and wider not in _DTYPES:
        raise ValueError(
            f"fill_nulls has {fill!r} for column {name!r}, which holds {_DTYPES[kind]}; give a value that it can hold"
        )
    return wider
