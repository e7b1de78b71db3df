"""What `prepare` reads, cut into tasks. The tasks depend on the inputs alone, never on the number of workers."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

from jaxstream.order.arrays import digest
from jaxstream.preparing.tasks import Task
from jaxstream.sources.tables.block import Fields
from jaxstream.sources.tables.datasets import DatasetTable
from jaxstream.sources.tables.extents import cut, open_tables
from jaxstream.sources.tables.table import Table
from jaxstream.storage.files import File
from jaxstream.storage.pool import each

SMALLEST_TASK = 16 << 20

_HASHED = 64 << 20
_AT_ONCE = 512


class Inputs(ABC):
    """Records in order.

    Attributes:
        size: About how many bytes they have, if that is known.
        shard_bytes: About how many bytes go to each task.
        formats: The name of each file's format.
        given_places: Each file's place in the user's list, in the order in which they are read.
    """

    size: int | None = None
    shard_bytes: int
    formats: Sequence[str] = ()
    given_places: Sequence[int] = ()

    @abstractmethod
    def tasks(self) -> Iterator[Task]: ...

    @abstractmethod
    def identity(self) -> str:
        """Returns a hash that changes whenever the records do."""

    def tasks_at_once(self, workers: int) -> int:
        """Returns how many tasks may be in an executor at one time."""
        return _AT_ONCE

    def records_of_files(self, of_parts: list[int]) -> list[int]:
        """Returns how many records each file has, given that for each part of each task."""
        return []


class _Tables(Inputs):
    """Tables whose size is known, and that can be read any number of times."""

    def __init__(self, tables: Sequence[Table], shard_bytes: int | None, max_lines: int | None) -> None:
        self._tables = tables
        self._max_lines = max_lines
        self.size = sum(table.size for table in tables)
        # By default there are enough tasks to keep a large machine busy, and few enough files to map them all.
        self.shard_bytes = shard_bytes or min(max(1 << (self.size // 512).bit_length(), SMALLEST_TASK), 1 << 30)

    @cached_property
    def _parts(self) -> list[Table]:
        return cut(self._tables, self.shard_bytes)

    def tasks(self) -> Iterator[Task]:
        groups = [self._parts] if self._max_lines else _grouped(self._parts, self.shard_bytes)
        return (Task(number, parts, self.identity(), self._max_lines) for number, parts in enumerate(groups))


def _grouped(parts: list[Table], size: int) -> list[list[Table]]:
    """Returns runs of parts, each of about `size` bytes."""
    groups: list[list[Table]] = []
    held = size
    for part in parts:
        if held + part.size // 2 >= size:
            groups.append([])
            held = 0
        groups[-1].append(part)
        held += part.size
    return groups


class FileInputs(_Tables):
    """`files` are in the order to read them, each with its place in the user's list."""

    def __init__(
        self, files: dict[File, int], format: str | None, fields: Fields, shard_bytes: int | None, max_lines: int | None
    ) -> None:
        self._files = list(files)
        tables = open_tables(self._files, format, fields)
        super().__init__(tables, shard_bytes, max_lines)
        self.formats = [table.format for table in tables]
        self.given_places = list(files.values())

    def identity(self) -> str:
        return self._identity

    @cached_property
    def _identity(self) -> str:
        """Small inputs are known by their content, and large ones by their paths, sizes and versions."""
        files = self._files
        if sum(file.size for file in files) <= _HASHED:
            hashes = each(_content, files, concurrent=any(file.remote for file in files))
        else:
            hashes = list(map(_version, files))
        folders = [table.folders for table in self._tables]
        return digest(*hashes, repr(folders)) if any(folders) else digest(*hashes)

    def records_of_files(self, of_parts: list[int]) -> list[int]:
        records = {table.name: 0 for table in self._tables}
        for part, count in zip(self._parts, of_parts, strict=True):
            records[part.name] += count
        return list(records.values())


def _content(file: File) -> str:
    with file.open(4 << 20 if file.remote else 1 << 16) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def _version(file: File) -> str:
    """A signed URL is new each time, so its query counts only if the server gives no version."""
    return f"{file.url.partition('?')[0] if file.remote and file.version else file.url} {file.size} {file.version}"


class DatasetInputs(_Tables):
    """A `datasets.Dataset`, whose rows the workers read for themselves."""

    def __init__(self, table: DatasetTable, fields: Fields, shard_bytes: int | None, max_lines: int | None) -> None:
        self._table = table.part(0, min(max_lines, len(table.dataset))) if max_lines else table
        self._fields = fields
        super().__init__([table], shard_bytes, max_lines)

    def identity(self) -> str:
        return self._identity

    @cached_property
    def _identity(self) -> str:
        return self._table.identity(self._fields)

    def tasks_at_once(self, workers: int) -> int:
        return _AT_ONCE if self._table.dataset.cache_files else 2 * workers  # Rows in memory travel with their task.
