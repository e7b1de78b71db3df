"""Parquet files, which are decoded a row group at a time."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Self

from jaxstream import checks
from jaxstream.sources.formats import Format
from jaxstream.sources.scanning import Progress
from jaxstream.sources.source import check_kind
from jaxstream.sources.tables.arrowtable import ArrowTable, Batch
from jaxstream.sources.tables.arrowtypes import arrow, readable
from jaxstream.sources.tables.block import BATCH
from jaxstream.sources.tables.table import FileTable, Group
from jaxstream.storage.blocks import Blocks, Cache
from jaxstream.storage.files import DataError, File

_BATCH_VALUES = 1 << 22
_GRADUAL_BUFFER = 2 << 20
_READING = {"pre_buffer": False, "page_checksum_verification": True}


def _parquet() -> Any:
    return checks.extra("pyarrow.parquet", "parquet")


def _read_footer(file: File) -> Any:
    parquet = _parquet()
    try:
        with file.open() as stream:
            footer = parquet.read_metadata(stream)
        counts = _counts(footer)
        if min(counts, default=0) < 0 or footer.num_rows not in (0, sum(counts)):  # Some writers leave the total at 0.
            raise ValueError(f"its row groups have {sum(counts)} rows, and its footer says {footer.num_rows}")
        return footer
    except (ValueError, OSError) as error:  # Arrow raises either for damage, and passes on the file's own errors.
        if isinstance(error, DataError) or getattr(error, "errno", None) or file.url in str(error):
            raise
        check_kind(file, "a Parquet file")
        raise DataError(f"{file.url} is not a whole Parquet file: {error}") from error


def _counts(footer: Any) -> list[int]:
    return [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]


class _ParsedFooter:
    def __init__(self, metadata: Any) -> None:
        self.metadata = metadata
        self.nbytes = 8 * metadata.serialized_size  # Arrow does not say how much it holds, but it is about this.


class _Footer(Blocks[_ParsedFooter]):
    """One file's footer, as block 0. Only the latest are kept, since a thousand can take most of a gigabyte."""

    cache = Cache(32 << 20)

    def __init__(self, file: File) -> None:
        self._file = file
        self.identity = uuid.uuid4().hex

    def load(self, number: int) -> _ParsedFooter:
        return _ParsedFooter(_read_footer(self._file))


class Parquet(ArrowTable, FileTable):
    """A part's `start` and `stop` count row groups."""

    def __init__(self, file: File, format: str) -> None:
        super().__init__(file, format)
        self._is_read_gradually = False
        self._footers = _Footer(file)

    @property
    def _footer(self) -> Any:
        return self._footers[0].metadata

    @property
    def schema(self) -> Any:
        # The footer's own `schema` would make a cycle with it, and keep it in memory after the cache has let it go.
        stored = _parquet().ParquetSchema(self._footer)
        with self.reading(lambda: 0):
            return readable(stored.to_arrow_schema())

    def listed_groups(self) -> list[Group]:
        return [Group(group, group + 1, count) for group, count in enumerate(_counts(self._footer)) if count]

    def cut(self, size: int) -> list[Self]:
        counts = _counts(self._footer)
        step = max(size * len(counts) // self.size, 1)
        parts = []
        first_row = 0
        for start in range(0, len(counts), step):
            stop = min(start + step, len(counts))
            parts.append(self.part(start, stop, self.size * (stop - start) // len(counts)))
            parts[-1].first_row = first_row
            first_row += sum(counts[start:stop])
        return parts

    @property
    def is_divisible(self) -> bool:
        return True

    def grain(self) -> float:
        return self.size / max(len(self.listed_groups()), 1)

    def share(self, number: int, count: int) -> Self:
        counts = _counts(self._footer)
        start, stop = (len(counts) * edge // count for edge in (number, number + 1))
        part = self.part(start, stop, self.size // count)
        part.first_row = sum(counts[:start])
        part._is_read_gradually = True
        return part

    def _groups(self) -> range:
        return range(self.start, self._footer.num_row_groups if self.stop is None else self.stop)

    def _columns(self, paths: Sequence[Sequence[str]]) -> list[str]:
        """Returns what to ask Arrow for. It can read a struct's member alone, but not a list's element."""
        schema = self.schema
        columns = []
        for keys in paths:
            holder = schema
            depth = 0
            while depth < len(keys) and (not depth or arrow().types.is_struct(holder)):
                holder = holder.field(holder.get_all_field_indices(keys[depth])[0]).type
                depth += 1
            columns.append(".".join(keys[:depth]))
        return list(dict.fromkeys(columns))

    def batches(self, paths: Sequence[Sequence[str]], progress: Progress) -> Iterator[Batch]:
        columns = self._columns(paths)
        footer = self._footer
        for group in self._groups():
            if self._is_read_gradually:
                yield from self._gradually(group, columns)
                continue
            listed = footer.row_group(group).num_rows
            try:
                with self.file.open(4096) as stream:
                    reader = _parquet().ParquetFile(stream, metadata=footer, **_READING)
                    rows = reader.read_row_group(group, columns, use_threads=False)
                if columns and len(rows) != listed:
                    raise ValueError(f"it has {len(rows)} rows, and the footer says {listed}")
            except (ValueError, OSError) as error:
                raise DataError(f"cannot read row group {group} of {self.name}: {error}") from error
            yield Batch(rows, group + 1)

    def _gradually(self, group: int, columns: list[str]) -> Iterator[Batch]:
        """Gives a row group in batches of about a megabyte, so that its size does not decide the memory."""
        footer = self._footer
        listed = footer.row_group(group)
        size = max(BATCH * listed.num_rows // max(listed.total_byte_size, 1), 1)
        done = 0
        with self.reading(lambda: sum(_counts(footer)[:group]) + done), self.file.open(4096) as stream:
            buffer = max(_GRADUAL_BUFFER // max(len(columns), 1), 1 << 16)  # Each column has its own.
            reader = _parquet().ParquetFile(stream, metadata=footer, buffer_size=buffer, **_READING)
            for rows in reader.iter_batches(size, [group], columns, use_threads=False):
                yield Batch(rows)
                done += len(rows)
            if columns and done != listed.num_rows:
                raise ValueError(f"row group {group} has {done} rows, and the footer says {listed.num_rows}")

    def even_batches(self, paths: Sequence[Sequence[str]], progress: Progress) -> Iterator[Batch]:
        footer = self._footer
        groups = [footer.row_group(group) for group in self._groups()]
        count = sum(group.num_rows for group in groups)
        values = sum(max(group.column(i).num_values for i in range(group.num_columns)) for group in groups)
        size = max(_BATCH_VALUES * count // max(values, 1), 1)
        done = 0
        with self.reading(lambda: done), self.file.open(4096) as stream:
            reader = _parquet().ParquetFile(stream, metadata=footer, buffer_size=4 << 20, **_READING)
            for rows in reader.iter_batches(size, self._groups(), self._columns(paths), use_threads=False):
                yield Batch(rows)
                done += len(rows)
                progress(self.size * done // max(count, 1))


FORMATS = [Format("parquet", r"\.parquet$", Parquet)]
