"""The files in which other tools keep a vocabulary."""

import itertools
import logging
import os
import re

from jaxstream.sources.text.lines import numbered_lines
from jaxstream.storage.addresses import shown
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError

MAX_VOCABULARY = 2**26
NUMBERS = ("ids", "counts")

_FAIRSEQ = ("<s>", "<pad>", "</s>", "<unk>")
_OVERWRITE = " #fairseq:overwrite"
_BERT = {"bos": "[CLS]", "eos": "[SEP]"}

Line = tuple[str, str]
"""Where it stands, and its text."""

Entry = tuple[str, str, int]
"""Where it stands, the token, and its number."""

log = logging.getLogger("jaxstream")


def read_vocabulary(
    path: str | os.PathLike[str], numbers: str | None, store: Store | None
) -> tuple[dict[str, int], dict[str, str]]:
    """The ids, and the special tokens that this kind of file implies. The first line decides the kind."""
    every = list(numbered_lines(path, store))
    lines = [(where, line) for where, line in every if line.strip()]
    if not lines:
        raise DataError(f"{shown(os.fspath(path))} lists no tokens")
    first = lines[0][1].strip(" \t")  # Any other space, such as U+2028, may be the token.
    separator = "\t" if "\t" in first else " " if " " in first else None
    if separator is None and numbers is None:
        ids = _by_line(every)
        return ids, {role: token for role, token in _BERT.items() if token in ids}
    entries = [_entry(where, line, separator or "\t") for where, line in lines]
    if (numbers or _meaning(entries, separator)) == "ids":
        return _as_ids(entries), {}
    return _as_fairseq(entries, [line.rstrip().endswith(_OVERWRITE) for _, line in lines]), {}


def _entry(where: str, line: str, separator: str) -> Entry:
    token, _, number = (part.strip(" ") for part in line.rstrip().removesuffix(_OVERWRITE).rpartition(separator))
    if not (token and "\t" not in token and number.isascii() and number.isdigit() and len(number) < 19):
        rule = "a token, a tab and an id" if separator == "\t" else "a token, a space and a count"
        raise DataError(f"{where} is {line[:60]!r}; each line must be {rule}")
    return where, token, int(number)


def _meaning(entries: list[Entry], separator: str | None) -> str:
    """What the numbers are when the user has not said: ids after a tab, and counts after a space."""
    values, (where, token, number) = [number for _, _, number in entries], entries[0]
    if separator == " ":
        if len(values) > 1 and (
            values == list(range(number, number + len(values))) or sorted(values) == list(range(len(values)))
        ):
            raise DataError(f"{where} starts numbers that look like ids; give numbers='ids', or numbers='counts'")
        return "counts"
    falling = all(a > b for a, b in itertools.pairwise(values)) and number > len(values) > 1
    if min(values) > 0 and (falling or max(values) > 4 * len(values) + 100) and len(set(values)) == len(values):
        log.warning(
            "%s gives %r the id %d, and the file's numbers look like counts; if they are, load it with "
            "numbers='counts' (--vocabulary-numbers counts), and if not, with numbers='ids'",
            *(where, token, number),
        )
    return "ids"


def _add(ids: dict[str, int], where: str, token: str, id: int) -> None:
    if token in ids:
        raise DataError(f"{where} lists {token!r} a second time")
    ids[token] = id


def _as_ids(entries: list[Entry]) -> dict[str, int]:
    ids: dict[str, int] = {}
    owners: dict[int, str] = {}
    for where, token, number in entries:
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


def _as_fairseq(entries: list[Entry], overwrites: list[bool]) -> dict[str, int]:
    """Its four special tokens, then the file's in their order. One that is marked to overwrite takes the new id."""
    ids = {token: id for id, token in enumerate(_FAIRSEQ)}
    for id, ((where, token, _), overwrite) in enumerate(zip(entries, overwrites, strict=True), len(ids)):
        if overwrite:
            ids.pop(token, None)
        elif token in _FAIRSEQ:
            raise DataError(f"{where} lists {token!r}, which a file of counts gets as id {ids[token]}; remove the line")
        _add(ids, where, token, id)
    return ids


def _by_line(lines: list[Line]) -> dict[str, int]:
    """As BERT does, from 0. Its files hold tokens such as U+2028, so only ASCII spaces are stripped."""
    tokens = [(where, line.strip(" \t")) for where, line in lines]
    while not tokens[-1][1]:
        tokens.pop()
    if tokens[0][1].startswith('{"') or all(re.fullmatch(r".+[,;]\d+", token) for _, token in tokens):
        raise DataError(f"{tokens[0][0]} is {tokens[0][1][:60]!r}, which is JSON or CSV; write token<TAB>id lines")
    ids: dict[str, int] = {}
    for id, (where, token) in enumerate(tokens):
        if not token:
            raise DataError(f"{where} is empty, which would shift every later id; remove it, or put a token there")
        if " " in token or "\t" in token:
            raise DataError(f"{where} is {token[:60]!r}; each line must be one token, as the first is")
        _add(ids, where, token, id)
    return ids
