"""Chosen fields of the records in a text file, about a megabyte at a time."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

BATCH = 1 << 20


@dataclass(frozen=True)
class Missing:
    """Stands for a field that a record lacks. `holder` is what was there to look in."""

    holder: Any

    def __str__(self) -> str:
        if isinstance(self.holder, dict):
            return f"the fields {list(self.holder)!s:.300}"
        return "null" if self.holder is None else f"a {type(self.holder).__name__}"


@dataclass(frozen=True)
class Records:
    """A list of values for each field. `where(i)` names record i's file and line, and `size` is about their bytes."""

    columns: dict[str, list[Any]]
    where: Callable[[int], str]
    size: int

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take(self, kept: Sequence[int]) -> "Records":
        columns = {name: [column[i] for i in kept] for name, column in self.columns.items()}
        return Records(columns, lambda i: self.where(kept[i]), self.size)

    @staticmethod
    def joined(parts: list["Records"]) -> "Records":
        if len(parts) == 1:
            return parts[0]
        starts, wheres = [0, *itertools.accumulate(map(len, parts))], [part.where for part in parts]

        def where(i: int) -> str:
            part = bisect.bisect_right(starts, i) - 1
            return wheres[part](i - starts[part])

        columns = {name: [value for part in parts for value in part.columns[name]] for name in parts[0].columns}
        return Records(columns, where, sum(part.size for part in parts))


def dig(record: Any, field: str) -> Any:
    """`record[field]`, or where there is no such key, `a.b` as `record["a"]["b"]` and `a.0` as `record["a"][0]`."""
    if isinstance(record, dict) and field in record:
        return record[field]
    key, dot, rest = field.partition(".")
    if isinstance(record, dict) and key in record:
        inner = record[key]
    elif isinstance(record, list) and key.isdecimal() and int(key) < len(record):
        inner = record[int(key)]
    else:
        return Missing(record)
    return dig(inner, rest) if dot else inner


def batched(items: Iterator[tuple[Any, int]]) -> Iterator[tuple[list[Any], int]]:
    held, size = [], 0
    for item, more in items:
        held.append(item)
        if (size := size + more) >= BATCH:
            yield held, size
            held, size = [], 0
    if held:
        yield held, size


def numbered(template: str, url: str, numbers: Sequence[int], i: int) -> str:
    return template.format(url, numbers[i])
