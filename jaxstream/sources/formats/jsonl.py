"""JSON Lines, in which a record is the value on a line and a blank line is none, and files of one JSON array."""

import codecs
import io
import json
import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, BinaryIO, Self

import numpy as np
import orjson

from jaxstream.checks import Array
from jaxstream.sources.formats import COMPRESSION, Format
from jaxstream.sources.scanning import Progress
from jaxstream.sources.source import Options
from jaxstream.sources.spans import Spans
from jaxstream.sources.tables.block import Fields, RecordBlock, batched, numbered
from jaxstream.sources.tables.choosing import chosen_of
from jaxstream.sources.tables.partitions import partitions, with_folder_values
from jaxstream.sources.tables.table import FileTable, with_folders
from jaxstream.sources.text.jsonarray import array_items
from jaxstream.sources.text.lines import (
    Lines,
    byte_ranges,
    bytes_a_line,
    ends_lines_in_cr,
    is_compressed,
    read_blocks,
    split_lines,
    text_head,
)
from jaxstream.storage.files import DataError, File

_LONGEST = 1 << 28
_CHUNK = 4 << 20
# Turns each digit or minus into a zero, keeps points, and turns all else into spaces.
_NUMERALS = bytes(ord("0" if chr(b) in "-0123456789" else "." if chr(b) == "." else " ") for b in range(256))


def _parsed(line: str) -> Any:
    """Returns the value on a line, or raises ValueError with the cause.

    This is Python's own parser, since orjson refuses the NaN that Python writes, and turns long integers into floats.
    """
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg}, at character {error.pos + 1}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:
        raise ValueError("it has a number of thousands of digits") from None


class JsonTable(FileTable):
    """Either kind of file, whatever its ending is."""

    @cached_property
    def _is_array(self) -> bool:
        return text_head(self.file).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")

    def cut(self, size: int) -> list[Self]:
        return [self] if self._is_array else [self.part(*each) for each in byte_ranges(self.file, size)]

    @property
    def is_divisible(self) -> bool:
        return self.format == "jsonl" and not is_compressed(self.file)

    def grain(self) -> float:
        return self.size if self._is_array else bytes_a_line(self.file)

    def read(self, fields: Fields) -> Iterator[RecordBlock]:
        if self._is_array:
            if self.start:  # The part that starts the file has all of its records.
                return
            first = 0
            for records, size in batched(array_items(self.file)):
                yield _encodable(RecordBlock.of(records, fields, numbered(self.name, "item", first), size))
                first += len(records)
            return
        for offset, data in read_blocks(self.file, self.start, self.stop):
            block = self._quickly(offset, data, fields)
            if block is None:
                block = self._exactly(offset, data, fields)
            yield block if is_compressed(self.file) else replace(block, stop=offset + len(data))

    def _quickly(self, offset: int, data: bytes, fields: Fields) -> RecordBlock | None:
        """Returns what orjson makes of the lines, or None if it refuses one or may have rounded an integer."""
        try:
            records = list(map(orjson.loads, io.BytesIO(data)))
        except orjson.JSONDecodeError:
            return None
        block = RecordBlock.of(records, fields, Lines(self.file, offset, []).where, len(data))
        kinds = {kind for column in block.columns.values() for kind in set(map(type, column))}
        may_be_rounded = fields.whole or not kinds.isdisjoint((float, list, dict))
        return None if may_be_rounded and b" " + b"0" * 20 in data.translate(_NUMERALS) else block

    def _exactly(self, offset: int, data: bytes, fields: Fields) -> RecordBlock:
        """Takes blank lines, a BOM, NaN and long integers, and names a bad line."""
        lines = split_lines(self.file, offset, data)
        texts = [text.removeprefix("\ufeff") for text in lines.texts]  # `cat` leaves a mark where each file began.
        numbers = [number for number, text in enumerate(texts) if text and not text.isspace()]
        records = []
        for number in numbers:
            try:
                records.append(_parsed(texts[number]))
            except ValueError as error:
                raise DataError(
                    f"{lines.where(number)} is not JSON ({error}); each line needs one whole object, unless the file "
                    "is one array"
                ) from None
        return _encodable(RecordBlock.of(records, fields, lambda i: lines.where(numbers[i]), len(data)))


def _encodable(block: RecordBlock) -> RecordBlock:
    """Returns the block, unless it has half of a surrogate pair, which `json` passes and no tokenizer takes."""
    for column in (*block.columns.values(), block.records or ()):
        for number, value in enumerate(column):
            try:
                (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)).encode()
            except UnicodeEncodeError:
                raise DataError(f"{block.where(number)} escapes half of a surrogate pair") from None
    return block


class JsonLines(Spans):
    """Reads each record by its range of bytes, so that a full shuffle costs no more than the records do.

    The pass parses each file's first and last record, which finds a file that is truncated or is something else.
    """

    KIND = "a JSON Lines file"

    def __init__(self, files: list[File], options: Options) -> None:
        columns = options.columns and [str(name) for name in options.columns]
        fills = {str(name): value for name, value in options.fills.items()}
        super().__init__(files, replace(options, columns=columns, fills=fills))
        folders = partitions([file.url for file in files], options.root, columns or ())
        self._folders = [{key: each[key] for key in each if not columns or key in columns} for each in folders]

    def scan(self, file: File, progress: Progress) -> tuple[Array, dict[str, Any]]:
        if file.size:
            self.check_kind(file)
        edges = array("q")
        at = 0
        stop = 0
        ends: dict[str, tuple[int, int, int, bytes]] = {}  # Each one's record, byte, line number and line.
        with file.open(_CHUNK) as stream:
            for number, line in enumerate(_lines(stream), 1):
                if len(line) > _LONGEST:
                    raise self.broken(file, len(edges), at, f"line {number} is longer than {_LONGEST >> 20} MiB")
                if line[0] == 0x7B or line.removeprefix(codecs.BOM_UTF8).strip():  # A "{" is far quicker to see.
                    ends["last" if edges else "first"] = len(edges), at, number, line
                    edges.append(at)
                    stop = at + len(line)
                at += len(line)
                if not number % 1024:
                    progress(at)
        for record, byte, number, line in ends.values():
            if not record and _opens_an_array(line, len(edges)):
                raise DataError(f"{file.url} is one JSON array, not JSON Lines; give format='json'")
            try:
                _record(line)
            except ValueError as error:
                raise self.broken(file, record, byte, f"on line {number}, {error}") from None
        return np.append(edges, stop), {}

    def decode(self, data: memoryview, index: int) -> Any:
        record = _record(bytes(data).partition(b"\n")[0])
        if self._has_folders:
            record = with_folders(record, self._folders[self.number_of(index)])
        return chosen_of(record, self.options.columns, self.options.fills, partial(self.describe, index))

    @cached_property
    def _has_folders(self) -> bool:
        return any(self._folders)

    def describe(self, index: int) -> str:
        """Names the record with its line, which takes a pass over what precedes it."""
        number, start, _ = (each.item() for each in self.spans(np.array([index])))
        return f"{super().describe(index)} (line {Lines(self.files[number], start, []).number(0)})"

    @cached_property
    def fingerprint(self) -> str:
        return with_folder_values(super().fingerprint, self._folders)


def _lines(stream: BinaryIO) -> Iterator[bytes]:
    """Gives each line with its end. One that is too long is cut just past the limit."""
    lines = iter(partial(stream.readline, _LONGEST + 1), b"")
    first = next(lines, b"")
    whole = len(first) <= _LONGEST
    yield from first.splitlines(keepends=True) if whole and ends_lines_in_cr(first) else filter(None, [first])
    yield from lines


def _record(line: bytes) -> Any:
    try:
        return _parsed(line.removeprefix(codecs.BOM_UTF8).decode())
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 (byte {error.start + 1})") from None
    except ValueError as error:
        raise ValueError(f"it is not one JSON value ({error})") from None


def _opens_an_array(line: bytes, records: int) -> bool:
    """Returns whether a file with this first line is one JSON array of objects, on one line or on many."""
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*\[\s*(\{|$)", line)) and (records == 1 or b"]" not in line)


FORMATS = [
    Format("jsonl", rf"\.(jsonl|ndjson){COMPRESSION}", JsonTable, JsonLines),
    Format("json", rf"\.json{COMPRESSION}", JsonTable, companion=True, one_record=True),
]
