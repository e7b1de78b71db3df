"""Documents out of text, JSON Lines and Parquet files, in extents that workers can read apart."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

from jaxstream.sources.formats.parquet import column_types, read_footer, read_group
from jaxstream.storage.files import DataError, File
from jaxstream.text.lines import COMPRESSED, Lines, ending, read_lines, read_whole

FORMATS = ("lines", "files", "jsonl", "parquet")

_BATCH = 1 << 20

Texts = list[list[str]]
"""Some documents, as a list of texts for each field: the text alone, or the prompts and then the completions."""


@dataclass(frozen=True)
class Extent:
    """Part of a file: bytes [start, stop), or for Parquet, those row groups. `size` is about its bytes."""

    file: File
    format: str
    start: int
    stop: int | None
    size: int


def format_of(file: File) -> str:
    name = ending(file)
    name = name.rpartition(".")[0] if name.endswith(COMPRESSED) else name
    if name.endswith((".jsonl", ".ndjson", ".json")):
        return "jsonl"
    return "parquet" if name.endswith(".parquet") else "lines"


def extents_of(file: File, format: str, size: int) -> list[Extent]:
    """Cuts a file into extents of about `size` bytes. A compressed stream cannot be cut."""
    if format == "parquet":
        count = read_footer(file).num_row_groups
        step = max(size * count // file.size, 1)
        runs = (range(first, min(first + step, count)) for first in range(0, count, step))
        return [Extent(file, format, run.start, run.stop, file.size * len(run) // count) for run in runs]
    if format == "files" or ending(file).endswith(COMPRESSED):
        return [Extent(file, format, 0, None, file.size)]
    return [Extent(file, format, at, at + size, min(size, file.size - at)) for at in range(0, file.size, size)]


def read_texts(extents: list[Extent], fields: tuple[str, ...]) -> Iterator[Texts]:
    """The extents' documents, about a megabyte at a time, however small the files are."""
    held: Texts = [[] for _ in fields]
    size = 0
    for extent in extents:
        for texts in _read(extent, fields):
            for column, more in zip(held, texts, strict=True):
                column += more
                size += sum(map(len, more)) + len(more)
            if size >= _BATCH // 2:
                yield held
                held, size = [[] for _ in fields], 0
    if held[0]:
        yield held


def _read(extent: Extent, fields: tuple[str, ...]) -> Iterator[Texts]:
    if extent.format == "parquet":
        yield from _parquet(extent, fields)
    elif extent.format == "jsonl":
        yield from (_json(lines, fields) for lines in read_lines(extent.file, extent.start, extent.stop))
    elif len(fields) > 1:
        raise DataError(f"{extent.file.url} is plain text, which has no field {fields[0]!r}")
    elif extent.format == "files":
        yield [[read_whole(extent.file)]]
    else:
        yield from ([lines.texts] for lines in read_lines(extent.file, extent.start, extent.stop))


def _parsed(line: str) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        return json.loads(line)  # Python's own writer puts NaN in its files, and only its own reader takes that.


def _json(lines: Lines, fields: tuple[str, ...]) -> Texts:
    texts: Texts = [[] for _ in fields]
    for number, line in enumerate(lines.texts):
        if not line or line.isspace():
            continue
        try:
            record = _parsed(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise DataError(f"{lines.where(number)} is not JSON ({reason}); each line needs one whole object") from None
        for column, name in zip(texts, fields, strict=True):
            text = record.get(name) if isinstance(record, dict) else None
            if not isinstance(text, str):
                found = f"the fields {list(record)}" if isinstance(record, dict) else f"a {type(record).__name__}"
                if isinstance(record, dict) and name in record:
                    found = f"{json.dumps(text):.40} there"
                raise DataError(f"{lines.where(number)} has no string field {name!r}; it has {found}")
            if not text.isascii():
                try:
                    text.encode()
                except UnicodeEncodeError:
                    raise DataError(f"{lines.where(number)} escapes half of a surrogate pair") from None
            column.append(text)
    return texts


def _parquet(extent: Extent, fields: tuple[str, ...]) -> Iterator[Texts]:
    footer = read_footer(extent.file)
    column_types(extent.file, footer, fields)
    for group in range(extent.start, extent.stop or 0):
        table = read_group(extent.file, footer, group, fields)
        step = max(len(table) * _BATCH // max(table.nbytes, 1), 1)
        for first in range(0, len(table), step):
            texts = [table[name][first : first + step].to_pylist() for name in fields]
            for name, column in zip(fields, texts, strict=True):
                if set(map(type, column)) != {str}:
                    row = first + next(i for i, text in enumerate(column) if not isinstance(text, str))
                    row += sum(footer.row_group(earlier).num_rows for earlier in range(group))
                    raise DataError(f"{extent.file.url}, row {row}, has no string in column {name!r}")
            yield texts


def first_documents(batches: Iterator[Texts], limit: int | None) -> Iterator[Texts]:
    for texts in batches:
        if limit is not None and len(texts[0]) >= limit:
            yield [column[:limit] for column in texts]
            return
        limit = None if limit is None else limit - len(texts[0])
        yield texts
