"""Plain text, in which each line or each whole file is a record with the one field `text`."""

from collections.abc import Iterator
from typing import Self

from jaxstream.sources.formats import Format
from jaxstream.sources.tables.block import TEXT, Fields, RecordBlock
from jaxstream.sources.tables.paths import Missing, Name
from jaxstream.sources.tables.table import FileTable
from jaxstream.sources.text.lines import (
    byte_ranges,
    bytes_a_line,
    is_compressed,
    read_blocks,
    read_whole,
    split_lines,
    text_head,
)
from jaxstream.storage.files import DataError


class PlainText(FileTable):
    def check_fields(self, fields: Fields) -> None:
        for name in fields.required:
            if name != TEXT:
                raise DataError(
                    f"{self.name} is read as plain text, which has no field {name!r}; "
                    "give format if it is JSON, CSV or Parquet"
                )

    def cut(self, size: int) -> list[Self]:
        text_head(self.file)
        ranges = byte_ranges(self.file, size) if self.format == "lines" else [(0, None, self.size)]
        return [self.part(*each) for each in ranges]

    @property
    def is_divisible(self) -> bool:
        return self.format == "lines" and not is_compressed(self.file)

    def grain(self) -> float:
        self.check_kind()
        return bytes_a_line(self.file)

    def check_kind(self) -> None:
        text_head(self.file)

    def read(self, fields: Fields) -> Iterator[RecordBlock]:
        if self.format == "files":
            text = read_whole(self.file)
            yield RecordBlock(_columns([text], fields), lambda _: self.name, len(text) + 1, _records([text], fields))
            return
        for offset, data in read_blocks(self.file, self.start, self.stop):
            lines = split_lines(self.file, offset, data)
            stop = None if is_compressed(self.file) else offset + len(data)
            yield RecordBlock(
                _columns(lines.texts, fields), lines.where, len(data), _records(lines.texts, fields), stop
            )


def _columns(texts: list[str], fields: Fields) -> dict[Name, list]:
    return {name: texts if name == TEXT else [Missing({TEXT: None})] * len(texts) for name in fields.all}


def _records(texts: list[str], fields: Fields) -> list[dict[str, str]] | None:
    return [{TEXT: text} for text in texts] if fields.whole else None


FORMATS = [Format("lines", None, PlainText), Format("files", None, PlainText)]
