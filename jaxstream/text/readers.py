"""Chosen fields of the records in JSON, CSV and Parquet files, about a megabyte at a time."""

import bisect
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson

from jaxstream.sources.formats.parquet import read_footer, read_group
from jaxstream.storage.files import DataError, File
from jaxstream.text.lines import MAX_DOCUMENT, Lines, opened, read_blocks, read_lines, split_lines

BATCH = 1 << 20

_SPACE = re.compile(r"[ \t\r\n]*")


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


def _batched(items: Iterator[tuple[Any, int]]) -> Iterator[tuple[list[Any], int]]:
    held, size = [], 0
    for item, more in items:
        held.append(item)
        if (size := size + more) >= BATCH:
            yield held, size
            held, size = [], 0
    if held:
        yield held, size


def _numbered(template: str, url: str, numbers: Sequence[int], i: int) -> str:
    return template.format(url, numbers[i])


def json_array(file: File, fields: Sequence[str]) -> Iterator[Records]:
    first = 0
    with opened(file) as stream, io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
        for records, size in _batched(iter(_Array(file, text))):
            where = partial(_numbered, "{}, item {},", file.url, range(first, first := first + len(records)))
            yield _encodable(_from_json(records, fields, where, size))


def _require(file: File, required: Sequence[str], present: Callable[[str], Any], names: list[str]) -> None:
    for field in required:
        if not present(field):
            raise DataError(f"{file.url} has no column {field!r}; it has {names!s:.500}")


def _rows(file: File, separator: str, quoted: bool) -> Iterator[tuple[tuple[int, list[str]], int]]:
    """((line, cells), size) for each row, less blank lines and the rows of bare delimiters that spreadsheets add."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT))
    latest = ""
    lines = (latest := f"{text}\n" for block in read_lines(file) for text in block.texts)
    delimiter, spaced = separator[0], separator.endswith(" ")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True) if quoted else None
    for count in itertools.count(1):
        line = reader.line_num + 1 if reader else count
        try:
            cells = next(reader) if reader else next(lines)[:-1].split(delimiter)
        except StopIteration:
            return
        except csv.Error as error:
            plain = "; if its quotes are ordinary text, give format='plain-tsv'" * (delimiter == "\t")
            raise DataError(f"{file.url}, line {line} is not a well-quoted row ({error}){plain}") from None
        if "".join(cells).strip() or (quoted and len(cells) == 1 and latest.startswith('"')):  # One empty cell.
            yield (line, cells), sum(map(len, cells)) + len(cells)


def _separator(file: File, format: str, field: str) -> str:
    """Spreadsheets in much of the world write semicolons. The header settles it, by holding `field`."""
    first = next((text for block in read_lines(file) for text in block.texts if text.strip(",;\t ")), "").lower()
    marks = ",;\t" if format == "csv" else "\t,;"
    mark = next((m for m in marks if field.lower() in [name.strip(' "') for name in first.split(m)]), marks[0])
    return f"{mark} " if 0 < first.count(mark) == first.count(f"{mark} ") else mark


def _place(file: File, header: list[str], field: str) -> int | None:
    """The column of this name, or else of this name in another letter case."""
    exact = [at for at, name in enumerate(header) if name == field]
    places = exact or [at for at, name in enumerate(header) if name.lower() == field.lower()]
    if len(places) > 1:
        raise DataError(f"{file.url} has two columns named {field!r}; rename one")
    return places[0] if places else None


def table(file: File, format: str, fields: Sequence[str], required: Sequence[str]) -> Iterator[Records]:
    rows = _rows(file, _separator(file, format, required[0]), quoted=format != "plain-tsv")
    if (first := next(rows, None)) is None:
        return
    header = [name.strip() for name in first[0][1]]
    places = {field: _place(file, header, field) for field in fields}
    _require(file, required, lambda field: places[field] is not None, header)
    for held, size in _batched(rows):
        for line, cells in held:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise DataError(f"{file.url}, line {line} has {len(cells)} cells, and the header has {len(header)}")
        columns = {field: [None if at is None else cells[at] for _, cells in held] for field, at in places.items()}
        yield Records(columns, partial(_numbered, "{}, line {}", file.url, [line for line, _ in held]), size)


def _without_nulls(value: Any) -> Any:
    """A Parquet struct has every key that any row has, so a null there is a key that this row never had."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def parquet(file: File, groups: range, fields: Sequence[str], required: Sequence[str]) -> Iterator[Records]:
    footer = read_footer(file)
    names = footer.schema.to_arrow_schema().names
    tops = {field: top for field in fields if (top := field if field in names else field.partition(".")[0]) in names}
    _require(file, required, tops.get, names)
    first = sum(footer.row_group(earlier).num_rows for earlier in range(groups.start))
    for group in groups:
        whole = read_group(file, footer, group, list(dict.fromkeys(tops.values())))
        step = max(len(whole) * BATCH // max(whole.nbytes, 1), 1)
        for part in (whole.slice(start, step) for start in range(0, len(whole), step)):
            values = {}
            for top in part.column_names:
                listed = part[top].to_pylist()
                values[top] = _without_nulls(listed) if part[top].type.num_fields else listed
            columns = {field: values.get(field, [None] * len(part)) for field in fields}
            for field, top in tops.items():
                if field != top:
                    columns[field] = [dig(value, field[len(top) + 1 :]) for value in values[top]]
            where = partial(_numbered, "{}, row {},", file.url, range(first, first := first + len(part)))
            yield Records(columns, where, whole.nbytes * len(part) // len(whole))
