"""The record batches of a Parquet file, an Arrow file or a Hugging Face data set."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstream import checks
from jaxstream.sources.formats.parquet import read_footer
from jaxstream.sources.scanning import Progress
from jaxstream.sources.source import check_kind
from jaxstream.sources.tables import arrow, located
from jaxstream.storage.files import File

_BATCH_TOKENS = 1 << 22
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class RecordBatches(NamedTuple):
    """`place(buffer)` is where in the file a buffer of the latest batch lies, or None if it was decoded."""

    schema: Any
    batches: Iterator[Any]
    place: Callable[[Any], int | None] = lambda buffer: None


def of_file(file: File, names: Sequence[str], progress: Progress) -> RecordBatches:
    """Batches that hold at least those of the columns in `names` that the file has."""
    if file.head().startswith(b"PAR1") or file.url.lower().endswith(".parquet"):
        return _of_parquet(file, names, progress)
    check_kind(file, "an Arrow file")
    return _of_arrow(file, progress)


def _outermost(schema: Any, names: Sequence[str]) -> list[str]:
    """The columns that are, or hold, those of the `names` that the schema has."""
    return list(dict.fromkeys(place[0][0] for name in names if (place := located(schema, name))))


def _of_parquet(file: File, names: Sequence[str], progress: Progress) -> RecordBatches:
    footer, parquet = read_footer(file), checks.extra("pyarrow.parquet", "parquet")
    schema = footer.schema.to_arrow_schema()
    read = _outermost(schema, names)
    groups = map(footer.row_group, range(footer.num_row_groups))
    values = sum(max(group.column(i).num_values for i in range(group.num_columns)) for group in groups)
    rows = max(_BATCH_TOKENS * footer.num_rows // max(values, 1), 1)

    def batches() -> Iterator[Any]:
        with file.open(4096) as stream:
            options = {"buffer_size": 4 << 20, "pre_buffer": False, "page_checksum_verification": True}
            reader, done = parquet.ParquetFile(stream, metadata=footer, **options), 0
            for batch in reader.iter_batches(rows, columns=read, use_threads=False):
                yield batch
                progress(file.size * (done := done + len(batch)) // max(footer.num_rows, 1))

    return RecordBatches(schema, batches())


class _Traced:
    """A file for Arrow's readers, which use its buffers without a copy. So an address tells a place in the file."""

    closed = False

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0
        self._latest: deque[tuple[Any, int]] = deque(maxlen=2)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> None:
        self._position = offset + (0, self._position, self._file.size)[whence]

    def read(self, count: int) -> bytes:
        return bytes(self.read_buffer(count))

    def read_buffer(self, count: int) -> Any:
        start, stop = (min(place, self._file.size) for place in (self._position, self._position + count))
        mapped = self._file.mapped()
        buffer = arrow().py_buffer(mapped.view(start, stop, np.dtype("u1")) if mapped else self._file.read(start, stop))
        self._latest.append((buffer, start))
        self._position = stop
        return buffer

    def place(self, buffer: Any) -> int | None:
        for read, start in self._latest:
            if read.address <= buffer.address <= read.address + read.size - buffer.size:
                return start + buffer.address - read.address
        return None


def _of_arrow(file: File, progress: Progress) -> RecordBatches:
    pa, traced = arrow(), _Traced(file)
    stream, options = pa.PythonFile(traced, "r"), pa.ipc.IpcReadOptions(use_threads=False)
    if file.head().startswith(b"ARROW1"):
        reader = pa.ipc.open_file(stream, options=options)
        listed = map(reader.get_batch, range(reader.num_record_batches))
    else:
        listed = reader = pa.ipc.open_stream(stream, options=options)

    def batches() -> Iterator[Any]:
        for batch in listed:
            batch.validate()  # Now, since a table made of it takes the buffers' sizes from its lengths, on trust.
            yield batch
            progress(traced.tell())
        # Arrow's reader would take a stream that was cut between two batches for a whole one.
        if listed is reader and (traced.tell() < file.size or file.read(file.size - 8, file.size) != _END_OF_STREAM):
            raise ValueError("the end of its stream is not marked at the end of the file")

    return RecordBatches(reader.schema, batches(), traced.place)


def of_dataset(dataset: Any, names: Sequence[str], progress: Progress) -> RecordBatches:
    """The rows as the data set shows them, after any `select`, `filter` or `shuffle`."""
    schema = dataset.data.schema
    read = _outermost(schema, names)
    rows = max(4 * _BATCH_TOKENS * len(dataset.data) // max(dataset.data.nbytes, 1), 1)

    def batches() -> Iterator[Any]:
        done = 0
        for table in dataset.with_format("arrow").select_columns(read).iter(min(rows, 1 << 16)):
            yield table
            progress(dataset.data.nbytes * (done := done + len(table)) // len(dataset))

    return RecordBatches(schema, batches())
