"""From the paths that a user gives to extents that workers can read apart, and from extents to records."""

import codecs
import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jaxstream import checks
from jaxstream.sources.formats.parquet import read_footer
from jaxstream.sources.text import jsonfiles, tables
from jaxstream.sources.text.lines import (
    COMPRESSED,
    ending,
    read_blocks,
    read_whole,
    refuse_kind,
    split_lines,
    text_head,
)
from jaxstream.sources.text.records import BATCH, Missing, Records
from jaxstream.storage.files import DataError, File
from jaxstream.storage.kinds import without_clutter
from jaxstream.storage.listing import Paths, list_files, name_order
from jaxstream.storage.pool import each
from jaxstream.storage.remote import Store, address_of

FORMATS = ("lines", "files", "jsonl", "json", "csv", "tsv", "plain-tsv", "parquet")
TEXT = "text"
"""The default field, and the only one that plain text has."""

SKIP_MISSING = "to skip and count such records, give skip_missing=True (--skip-missing)"

_BY_ENDING = {"jsonl": "jsonl", "ndjson": "jsonl", "json": "json", "csv": "csv", "tsv": "tsv", "parquet": "parquet"}

log = logging.getLogger("jaxstream")


@dataclass(frozen=True)
class Extent:
    """Part of a file: bytes [start, stop), or for Parquet, those row groups. `size` is about its bytes."""

    file: File
    format: str
    start: int
    stop: int | None
    size: int


@dataclass(frozen=True)
class Fields:
    """What to read of each record. A table must have the `required` columns; it may lack the `optional` ones."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def all(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.required + self.optional))


def text_files(paths: Paths, store: Store, output: str | None = None) -> list[File]:
    """The data files at these paths in the order given, each once, and none that lies in the folder `output`."""
    listed = list_files(paths, store)
    outside = [(root, [f for f in found if not (output and f.url.startswith(f"{output}/"))]) for root, found in listed]
    if not any(found for _, found in outside) and any(found for _, found in listed):
        raise ValueError(f"the inputs lie inside the output folder, {output}; write to a new folder")
    files = [file for root, found in outside for file in without_clutter(root, found)]
    if not files:
        raise FileNotFoundError(f"there are no files in {', '.join(root for root, _ in listed)}")
    once = {file.url: file for file in files}
    if len(once) < len(files):
        again = Counter(file.url for file in files).most_common(1)[0][0]
        log.warning(
            "%d repeats among the inputs, such as %s, are read once; to repeat data, mix or repeat its rows",
            len(files) - len(once),
            again,
        )
    return list(once.values())


def in_name_order(files: list[File]) -> list[File]:
    return sorted(files, key=lambda file: name_order(address_of(file)))


def formats_of(files: list[File], format: str | None, fields: Fields | None) -> dict[File, str]:
    """How each file is to be read, by its name alone. `fields` is None if the user named none."""
    format = format and checks.choice("format", format, FORMATS)
    formats = {file: format or _format_of(file) for file in files}
    tables = [file for file in files if formats[file] in ("csv", "tsv")]
    if tables and format is None and fields is None:
        log.warning(
            "%s is read as plain lines, header and all; give field to read a column, or format='lines' to confirm",
            tables[0].url,
        )
        formats.update(dict.fromkeys(tables, "lines"))
    for file in files:
        if fields and formats[file] in ("lines", "files") and (other := [f for f in fields.required if f != TEXT]):
            raise DataError(
                f"{file.url} is read as plain text, which has no field {other[0]!r}; "
                "give format if it is JSON, CSV or Parquet"
            )
    return formats


def cut(formats: dict[File, str], size: int) -> list[Extent]:
    """Extents of about `size` bytes, once each file is known to be of its kind."""
    files = list(formats)
    extents = each(lambda file: _extents_of(file, formats[file], size), files, concurrent=files[0].remote)
    return [extent for some in extents for extent in some]


def _format_of(file: File) -> str:
    name = ending(file)
    name = name.rpartition(".")[0] if name.endswith(COMPRESSED) else name
    return _BY_ENDING.get(name.rpartition(".")[2], "lines")


def _extents_of(file: File, format: str, size: int) -> list[Extent]:
    """Only Parquet and uncompressed lines can be cut: elsewhere, nothing shows where a record starts."""
    if format == "parquet":
        refuse_kind(file, file.head(), "a Parquet file")
        count = read_footer(file).num_row_groups
        step = max(size * count // file.size, 1)
        runs = (range(first, min(first + step, count)) for first in range(0, count, step))
        return [Extent(file, format, run.start, run.stop, file.size * len(run) // count) for run in runs]
    head = text_head(file)
    if format in ("json", "jsonl"):  # Both kinds go by both endings.
        format = "json" if head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[") else "jsonl"
    if format not in ("lines", "jsonl") or ending(file).endswith(COMPRESSED):
        return [Extent(file, format, 0, None, file.size)]
    return [Extent(file, format, at, at + size, min(size, file.size - at)) for at in range(0, file.size, size)]


def read_records(
    extents: list[Extent], fields: Fields, limit: int | None = None, batch: int = BATCH
) -> Iterator[Records]:
    """The first `limit` records of the extents, about `batch` bytes at a time, however small the files are."""
    held: list[Records] = []
    size, left = 0, limit or checks.LIMIT
    for records in (records for extent in extents for records in _read(extent, fields)):
        held.append(records if len(records) <= left else records.take(range(left)))
        size, left = size + records.size, left - len(held[-1])
        if not left:
            break
        if size >= batch - BATCH // 2:
            yield Records.joined(held)
            held, size = [], 0
    if held:
        yield Records.joined(held)


def _read(extent: Extent, fields: Fields) -> Iterator[Records]:
    file = extent.file
    if extent.format == "parquet":
        yield from tables.parquet(file, range(extent.start, extent.stop or 0), fields.all, fields.required)
    elif extent.format == "jsonl":
        yield from jsonfiles.json_lines(file, extent.start, extent.stop, fields.all)
    elif extent.format == "json":
        yield from jsonfiles.json_array(file, fields.all)
    elif extent.format == "files":
        yield Records({TEXT: [text := read_whole(file)]}, lambda _: file.url, len(text) + 1)
    elif extent.format == "lines":
        for offset, data in read_blocks(file, extent.start, extent.stop):
            lines = split_lines(file, offset, data)
            yield Records({TEXT: lines.texts}, lines.where, len(data))
    else:
        yield from tables.table(file, extent.format, fields.all, fields.required)


def lacks(where: str, what: str, field: str, value: Any) -> DataError:
    """The error for a record whose `field` holds `value` and not `what`."""
    found = value if isinstance(value, Missing) else f"{json.dumps(value, default=repr):.40} there"
    # A row is in a table, and so has columns.
    kind = "in column" if ", row " in where else "field"
    return DataError(f"{where} has no {what} {kind} {field!r}; it has {found}; {SKIP_MISSING}")


def with_text(records: Records, fields: tuple[str, ...], skip_missing: bool) -> Records:
    """The records that have a string in each of these fields. Any other is an error, unless it is to be skipped."""
    for field in fields:
        column = records.columns[field]
        if not set(map(type, column)) <= {str}:
            if not skip_missing:
                number = next(i for i, value in enumerate(column) if not isinstance(value, str))
                raise lacks(records.where(number), "string", field, column[number])
            records = records.take([i for i, value in enumerate(column) if isinstance(value, str)])
    return records
