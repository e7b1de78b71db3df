"""Records from JSON Lines, and from a JSON array of any size."""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import orjson

from jaxstream.sources.text.lines import MAX_DOCUMENT, Lines, opened, read_blocks, split_lines
from jaxstream.sources.text.records import BATCH, Records, batched, dig, numbered
from jaxstream.storage.files import DataError, File

_SPACE = re.compile(r"[ \t\r\n]*")


def _column(records: list[Any], field: str) -> list[Any]:
    try:
        return [record[field] for record in records]
    except (KeyError, TypeError):
        return [dig(record, field) for record in records]


def _from_json(records: list[Any], fields: Sequence[str], where: Callable[[int], str], size: int) -> Records:
    return Records({field: _column(records, field) for field in fields}, where, size)


def _encodable(records: Records) -> Records:
    """Python's JSON reader lets half of a surrogate pair through, and no tokenizer takes one."""
    for column in records.columns.values():
        for number, value in enumerate(column):
            try:
                (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)).encode()
            except UnicodeEncodeError:
                raise DataError(f"{records.where(number)} escapes half of a surrogate pair") from None
    return records


def json_lines(file: File, start: int, stop: int | None, fields: Sequence[str]) -> Iterator[Records]:
    for offset, data in read_blocks(file, start, stop):
        try:
            records = list(map(orjson.loads, io.BytesIO(data)))
        except orjson.JSONDecodeError:
            yield _unusual_lines(split_lines(file, offset, data), fields, len(data))
        else:
            yield _from_json(records, fields, Lines(file, offset, []).where, len(data))


def _unusual_lines(lines: Lines, fields: Sequence[str], size: int) -> Records:
    """Takes blank lines, a BOM, and the NaN that Python's own writer puts in its files, and names a bad line."""
    numbers = [number for number, line in enumerate(lines.texts) if line and not line.isspace()]
    records = []
    for number in numbers:
        try:
            records.append(json.loads(lines.texts[number]))
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{lines.where(number)} is not JSON ({getattr(error, 'msg', error)}); each line needs one whole "
                "object, unless the file is one array"
            ) from None
    return _encodable(_from_json(records, fields, lambda i: lines.where(numbers[i]), size))


class _Array:
    """Steps through a JSON array, and holds little more than one item of it."""

    def __init__(self, file: File, stream: io.TextIOBase) -> None:
        self._file, self._stream = file, stream
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at, self._lines = "", 0, 1

    def _error(self, at: int, reason: str) -> DataError:
        line = self._lines + self._text.count("\n", 0, at)
        return DataError(f"{self._file.url}, line {line} is not JSON ({reason}); the file must be one whole array")

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_DOCUMENT:
            raise self._error(self._at, f"an item has over {MAX_DOCUMENT} characters")
        try:
            more = self._stream.read(max(BATCH, held))  # Doubling keeps the cost of a long item linear.
        except UnicodeDecodeError as error:
            raise DataError(f"{self._file.url} is not UTF-8 ({error.reason}); save the file as UTF-8") from None
        if more:
            self._lines += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _pass(self, marks: str) -> str:
        if not (mark := self._peek()) or mark not in marks:
            raise self._error(self._at, f"Expecting {' or '.join(map(repr, marks))}")
        self._at += 1
        return mark

    def _item(self) -> tuple[Any, int]:
        self._peek()
        while True:
            try:
                item, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    raise self._error(error.pos, error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._error(self._at, str(error)) from None
            else:
                if end < len(self._text) - 16 or not self._read_more():  # A number may go on in the next block.
                    size, self._at = end - self._at, end
                    return item, size

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        """Each item, and its size."""
        mark = self._pass("[")
        if self._peek() == "]":
            mark = self._pass("]")
        while mark != "]":
            yield self._item()
            mark = self._pass(",]")
        if self._peek():
            raise self._error(self._at, "Extra data")


def json_array(file: File, fields: Sequence[str]) -> Iterator[Records]:
    first = 0
    with opened(file) as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
        for records, size in batched(iter(_Array(file, text))):
            where = partial(numbered, "{}, item {},", file.url, range(first, first := first + len(records)))
            yield _encodable(_from_json(records, fields, where, size))
