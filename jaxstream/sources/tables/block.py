"""Some consecutive records of a table, as a list of values for each field that was asked for."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from jaxstream.sources.tables.paths import Name, column_of

BATCH = 1 << 20
"""About how many bytes of a file make a block. The groups of `records` follow it, so it is part of the data order."""

TEXT = "text"
"""The default field, and the only one that plain text has."""

Item = TypeVar("Item")


@dataclass(frozen=True)
class Fields:
    """What to read of each record. A table must have the `required` columns, and may lack the `optional` ones.

    If `whole` is true, the blocks also hold their records whole. If `typed` is, a table that declares its types gives
    its numbers in NumPy's.
    """

    required: tuple[Name, ...]
    optional: tuple[Name, ...] = ()
    whole: bool = False
    typed: bool = False

    @property
    def all(self) -> tuple[Name, ...]:
        return tuple(dict.fromkeys(self.required + self.optional))


@dataclass(frozen=True)
class RecordBlock:
    """A list of Python values for each field, with `Missing` where a record lacks the field.

    Attributes:
        where: Names the file and the line or row of record i, for an error.
        size: About how many bytes the records take in their file.
        records: The whole records, if they were asked for.
        stop: The place in the table after the last record, if a later reading can start there.
        parse: If the values are all text, as a CSV file's are, it gives the numbers that a column's text stands for.
    """

    columns: dict[Name, list[Any]]
    where: Callable[[int], str]
    size: int
    records: list[Any] | None = None
    stop: int | None = None
    parse: Callable[[list[str]], list[Any]] | None = None

    @staticmethod
    def of(records: list[Any], fields: Fields, where: Callable[[int], str], size: int) -> "RecordBlock":
        """Returns the block of these records, which are made of dicts and lists."""
        columns = {name: column_of(records, name) for name in fields.all}
        return RecordBlock(columns, where, size, records if fields.whole else None)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())) if self.records is None else self.records)

    def take(self, kept: Sequence[int]) -> "RecordBlock":
        """Returns the block of the records with these numbers."""
        columns = {name: [column[i] for i in kept] for name, column in self.columns.items()}
        records = None if self.records is None else [self.records[i] for i in kept]
        return replace(self, columns=columns, where=lambda i: self.where(kept[i]), records=records)

    @staticmethod
    def joined(parts: list["RecordBlock"]) -> "RecordBlock":
        """Returns one block with the records of these, which have the same fields."""
        if len(parts) == 1:
            return parts[0]
        starts = [0, *itertools.accumulate(map(len, parts))]
        wheres = [part.where for part in parts]

        def where(i: int) -> str:
            part = bisect.bisect_right(starts, i) - 1
            return wheres[part](i - starts[part])

        columns = {name: [value for part in parts for value in part.columns[name]] for name in parts[0].columns}
        records = None if parts[0].records is None else [record for part in parts for record in part.records or ()]
        return RecordBlock(columns, where, sum(part.size for part in parts), records)


def batched(items: Iterable[tuple[Item, int]]) -> Iterator[tuple[list[Item], int]]:
    """Gathers (item, size) pairs into lists of about `BATCH` bytes, and gives each list with its size."""
    held = []
    total = 0
    for item, size in items:
        held.append(item)
        total += size
        if total >= BATCH:
            yield held, total
            held = []
            total = 0
    if held:
        yield held, total


def numbered(name: str, unit: str, first: int) -> Callable[[int], str]:
    """Returns a block's `where`, for records that are counted from `first`, as in "a.parquet, row 7,"."""
    return lambda i: f"{name}, {unit} {first + i},"
