"""What the name of a field means. `a.b` and `a/b` name a member of `a`, and `a.0` names its first element."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Name = str | int
"""A field's path or, in a file that has no header, the number of its column."""


@dataclass(frozen=True)
class Missing:
    """Stands for a field that a record lacks. `holder` is what was there to look in."""

    holder: Any

    def __str__(self) -> str:
        if isinstance(self.holder, dict):
            return f"the fields {list(self.holder)!s:.300}"
        return "null" if self.holder is None else f"a {type(self.holder).__name__}"


@functools.lru_cache(1024)
def splits(name: str) -> list[tuple[str, str]]:
    """Returns each way to cut a name into a key and the path below that key, with the shortest key first."""
    return [(name[: mark.start()], name[mark.end() :]) for mark in re.finditer("[./]", name)]


def resolve(tree: Any, name: str, member: Callable[[Any, str], Any]) -> tuple[list[str], Any]:
    """Follows a name through a tree, and returns the keys that it took and what they lead to, which may be `Missing`.

    `member(tree, key)` gives a child, or `Missing`. A key that itself holds a dot or a slash goes before a path.
    """
    found = member(tree, name)
    if not isinstance(found, Missing):
        return [name], found
    for key, rest in splits(name):
        child = member(tree, key)
        if not isinstance(child, Missing):
            keys, found = resolve(child, rest, member)
            if keys:
                return [key, *keys], found
    return [], found


def position(key: str) -> int | None:
    """Returns the place in a list that a key names, if it names one."""
    return int(key) if key.isdecimal() and len(key) < 19 else None


def _member(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return value[key] if key in value else Missing(value)
    place = position(key)
    if isinstance(value, list) and place is not None and place < len(value):
        return value[place]
    return Missing(value)


def value_at(record: Any, name: Name) -> Any:
    """Returns a field of a record that is made of dicts and lists, or `Missing`.

    >>> value_at({"turns": [{"text": "hi"}]}, "turns.0/text"), str(value_at({"a": 1}, "b"))
    ('hi', "the fields ['a']")
    """
    if isinstance(record, dict) and name in record:
        return record[name]
    return resolve(record, str(name), _member)[1]


def column_of(records: list[Any], name: Name) -> list[Any]:
    """Returns `value_at` of each record. It is several times as quick where all of them have the name as a key."""
    try:
        return [record[name] for record in records]
    except (LookupError, TypeError):
        return [value_at(record, name) for record in records]
