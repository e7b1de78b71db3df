"""Reads many tables in order, in parts that workers can read apart. This is what `prepare` does with its inputs."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jaxstream import checks
from jaxstream.sources.formats import Format, format_by_name, table_formats
from jaxstream.sources.tables.block import BATCH, Fields, RecordBlock
from jaxstream.sources.tables.partitions import partitions
from jaxstream.sources.tables.paths import Missing, Name
from jaxstream.sources.tables.table import FileTable, Table
from jaxstream.storage.addresses import is_remote
from jaxstream.storage.files import DataError, File
from jaxstream.storage.pool import each

SKIP_MISSING = "to skip and count such records, give skip_missing=True (--skip-missing)"


def open_tables(
    files: list[File], format: str | None, fields: Fields, formats: dict[str, Format] | None = None
) -> list[FileTable]:
    """Returns a table for each file, and reads nothing. With no `format`, a file of an unknown ending is lines."""
    formats = formats or table_formats()
    named = None if format is None else formats[checks.choice("format", format, formats)]
    folders = partitions([file.url for file in files], "" if fields.whole else None, fields.all)
    tables = []
    for file, values in zip(files, folders, strict=True):
        table = (named or format_by_name(file.url, formats) or formats["lines"]).open_table(file)
        table.folders = values
        table.check_fields(table.stored(fields))
        tables.append(table)
    return tables


def cut(tables: Sequence[Table], size: int) -> list[Table]:
    """Returns the tables' parts, of about `size` bytes where they can be cut. It refuses a file of another kind."""
    remote = any(is_remote(table.name) for table in tables)
    return [part for parts in each(lambda table: table.cut(size), tables, concurrent=remote) for part in parts]


def read_records(
    tables: Iterable[Table], fields: Fields, limit: int | None = None, batch: int = BATCH
) -> Iterator[RecordBlock]:
    """Gives the first `limit` records of the tables, about `batch` bytes at a time, however small the files are."""
    held: list[RecordBlock] = []
    size = 0
    left = limit or checks.LIMIT
    for block in (block for table in tables for block in table.blocks(fields)):
        held.append(block if len(block) <= left else block.take(range(left)))
        size += block.size
        left -= len(held[-1])
        if not left:
            break
        if size >= batch - BATCH // 2:
            yield RecordBlock.joined(held)
            held = []
            size = 0
    if held:
        yield RecordBlock.joined(held)


def with_text(block: RecordBlock, fields: Sequence[Name], skip_missing: bool) -> RecordBlock:
    """Returns the records that have a string in each of these fields. Any other is an error, unless it is skipped."""
    for field in fields:
        column = block.columns[field]
        if not set(map(type, column)) <= {str}:
            if not skip_missing:
                number = next(i for i, value in enumerate(column) if not isinstance(value, str))
                raise _lacks_text(block.where(number), field, column[number])
            block = block.take([i for i, value in enumerate(column) if isinstance(value, str)])
    return block


def _lacks_text(where: str, field: Name, value: Any) -> DataError:
    found = value if isinstance(value, Missing) else f"{json.dumps(value, default=repr):.40} there"
    return DataError(f"{where} has no string field {field!r}; it has {found}; {SKIP_MISSING}")
