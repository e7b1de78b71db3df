"""The items of a file that is one JSON array, of any size."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from jaxstream.sources.text.lines import MAX_DOCUMENT, opened
from jaxstream.storage.files import DataError, File

_READ = 1 << 20
_NEAR_END = 16  # An item that ends or fails this near the end of what is held may go on in what comes next.
_NOT_SPACE = re.compile(r"[^ \t\r\n]")


def array_items(file: File) -> Iterator[tuple[Any, int]]:
    """Gives each item with its size, and holds little more than one item of the file at a time."""
    with opened(file) as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
        yield from _ArrayReader(file, text)


class _ArrayReader:
    def __init__(self, file: File, stream: io.TextIOBase) -> None:
        self._file = file
        self._stream = stream
        self._decode = json.JSONDecoder().raw_decode
        self._text = ""
        self._at = 0
        self._line = 1  # The line on which `_text` starts.

    def _error(self, at: int, reason: str) -> DataError:
        line = self._line + self._text.count("\n", 0, at)
        return DataError(f"{self._file.url}, line {line} is not JSON ({reason}); the file must be one whole array")

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_DOCUMENT:
            raise self._error(self._at, f"an item has over {MAX_DOCUMENT} characters")
        try:
            more = self._stream.read(max(_READ, held))  # Doubling keeps the cost of a long item linear.
        except UnicodeDecodeError as error:
            raise DataError(f"{self._file.url} is not UTF-8 ({error.reason}); save the file as UTF-8") from None
        if more:
            self._line += self._text.count("\n", 0, self._at)
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def _peek(self) -> str:
        """Returns the next character that is not a space, or "" at the end."""
        while True:
            found = _NOT_SPACE.search(self._text, self._at)
            self._at = found.start() if found else len(self._text)
            if found or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _pass(self, marks: str) -> str:
        mark = self._peek()
        if not mark or mark not in marks:
            raise self._error(self._at, f"Expecting {' or '.join(map(repr, marks))}")
        self._at += 1
        return mark

    def _item(self) -> tuple[Any, int]:
        self._peek()
        while True:
            try:
                item, end = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.pos > len(self._text) - _NEAR_END or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    raise self._error(error.pos, error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._error(self._at, str(error)) from None
            else:
                if end < len(self._text) - _NEAR_END or not self._read_more():
                    size = end - self._at
                    self._at = end
                    return item, size

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        mark = self._pass("[")
        if self._peek() == "]":
            mark = self._pass("]")
        while mark != "]":
            yield self._item()
            mark = self._pass(",]")
        if self._peek():
            raise self._error(self._at, "Extra data")
