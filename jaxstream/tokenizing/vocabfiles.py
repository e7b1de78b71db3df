"""The files in which other tools keep a vocabulary."""

import itertools
import os
import re
from typing import NamedTuple

from jaxstream.sources.text.lines import numbered_lines
from jaxstream.storage.addresses import as_url, shown
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError
from jaxstream.storage.listing import find_file
from jaxstream.tokenizing.filekinds import other_tokenizer_file

MAX_VOCABULARY = 2**26
NUMBERS = ("ids", "counts")

_FAIRSEQ = ("<s>", "<pad>", "</s>", "<unk>")
_OVERWRITE = " #fairseq:overwrite"
_BERT = {"bos": "[CLS]", "eos": "[SEP]"}

_ROLES = re.compile(r"(?<=[0-9])\t((?:pad|bos|eos|unk)(?: (?:pad|bos|eos|unk))*)[ \t]*$")

Line = tuple[str, str]
"""A line is given by where it stands, and by its text."""


class _Listed(NamedTuple):
    """A line with a token and a number, which is an id or a count."""

    where: str
    token: str
    number: int
    roles: list[str]
    overwrites: bool


def read_vocabulary(
    path: str | os.PathLike[str], numbers: str | None, store: Store | None
) -> tuple[dict[str, int], dict[str, str]]:
    """Returns the ids, and the special tokens that the file names or implies. The first line decides its kind."""
    file = find_file(as_url(path), store or Store())
    kind = other_tokenizer_file(file.head()) if file else None
    if kind:
        raise DataError(f"{shown(os.fspath(path))} is {kind}")
    every = list(numbered_lines(path, store))
    lines = [(where, line) for where, line in every if line.strip()]
    if not lines:
        raise DataError(f"{shown(os.fspath(path))} lists no tokens")
    first = lines[0][1].strip(" \t")  # Any other space, such as U+2028, may be the token.
    if first.startswith('{"') or (first == "{" and len(lines) > 1 and '":' in lines[1][1]):
        raise DataError(
            f"{lines[0][0]} starts JSON or CSV; give a tokenizer.json as the tokenizer, or write token<TAB>id lines"
        )
    separator = "\t" if "\t" in first else " " if " " in first else None
    if separator is None and numbers is None:
        ids = _by_line(every)
        return ids, {role: token for role, token in _BERT.items() if token in ids}
    entries = [_entry(where, line, separator or "\t") for where, line in lines]
    if (numbers or _meaning(entries, separator)) == "ids":
        return _as_ids(entries), {role: entry.token for entry in entries for role in entry.roles}
    return _as_fairseq(entries), {}


def _entry(where: str, line: str, separator: str) -> _Listed:
    roles = _ROLES.search(line)
    rest = line[: roles.start()] if roles else line.rstrip()
    token, _, number = (part.strip(" ") for part in rest.removesuffix(_OVERWRITE).rpartition(separator))
    if not (token and "\t" not in token and number.isascii() and number.isdigit() and len(number) < 19):
        rule = "a token, a tab and an id" if separator == "\t" else "a token, a space and a count"
        raise DataError(f"{where} is {line[:60]!r}; each line must be {rule}")
    return _Listed(where, token, int(number), roles[1].split() if roles else [], rest.endswith(_OVERWRITE))


def _meaning(entries: list[_Listed], separator: str | None) -> str:
    """Returns what the numbers are when the user has not said: ids after a tab, and counts after a space."""
    first = entries[0]
    values = [entry.number for entry in entries]
    count = len(values)
    if separator == " ":
        counts_up = values == list(range(first.number, first.number + count)) or sorted(values) == list(range(count))
        if count > 1 and counts_up:
            raise DataError(f"{first.where} starts numbers that look like ids; give numbers='ids', or numbers='counts'")
        return "counts"
    rising = count > 1 and all(a < b for a, b in itertools.pairwise(values))  # So is every file that `save` writes.
    falling = all(a > b for a, b in itertools.pairwise(values)) and first.number > count > 1
    sparse = max(values) > 4 * count + 100
    if min(values) > 0 and not rising and (falling or sparse):
        raise DataError(
            f"{first.where} gives {first.token!r} the number {first.number}, and the file's numbers look like counts; "
            "if they are, give numbers='counts' (--vocabulary-numbers counts), and if not, numbers='ids'"
        )
    return "ids"


def _add(ids: dict[str, int], where: str, token: str, id: int) -> None:
    if token in ids:
        raise DataError(f"{where} lists {token!r} a second time")
    ids[token] = id


def _as_ids(entries: list[_Listed]) -> dict[str, int]:
    ids: dict[str, int] = {}
    owners: dict[int, str] = {}
    for where, token, number, _, _ in entries:
        _add(ids, where, token, number)
        if owners.setdefault(number, token) != token:
            raise DataError(
                f"{where} gives {token!r} the id of {owners[number]!r}; if these are counts, give numbers='counts'"
            )
        if number > MAX_VOCABULARY:
            raise DataError(
                f"{where} gives {token!r} the id {number}, and the largest is {MAX_VOCABULARY}; if these are counts, "
                "give numbers='counts'"
            )
    return ids


def _as_fairseq(entries: list[_Listed]) -> dict[str, int]:
    """Its four special tokens come first, and then the file's. One that is marked to overwrite takes the new id."""
    ids = {token: id for id, token in enumerate(_FAIRSEQ)}
    for id, (where, token, _, _, overwrites) in enumerate(entries, len(ids)):
        if overwrites:
            ids.pop(token, None)
        elif token in _FAIRSEQ:
            raise DataError(f"{where} lists {token!r}, which a file of counts gets as id {ids[token]}; remove the line")
        _add(ids, where, token, id)
    return ids


def _by_line(lines: list[Line]) -> dict[str, int]:
    """The ids count from 0, as BERT's do. Its files hold tokens such as U+2028, so only ASCII spaces are stripped."""
    tokens = [(where, line.strip(" \t")) for where, line in lines]
    while not tokens[-1][1]:
        tokens.pop()
    if all(re.fullmatch(r".+[,;]\d+", token) for _, token in tokens):
        raise DataError(f"{tokens[0][0]} is {tokens[0][1][:60]!r}, which is JSON or CSV; write token<TAB>id lines")
    ids: dict[str, int] = {}
    for id, (where, token) in enumerate(tokens):
        if not token:
            raise DataError(f"{where} is empty, which would shift every later id; remove it, or put a token there")
        if " " in token or "\t" in token:
            raise DataError(f"{where} is {token[:60]!r}; each line must be one token, as the first is")
        _add(ids, where, token, id)
    return ids
