"""Arrow's IPC files and streams, which include Feather files and those of a Hugging Face data set."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from jaxstream.sources.formats import Format
from jaxstream.sources.scanning import Progress, unwatched
from jaxstream.sources.source import check_kind
from jaxstream.sources.tables.arrowtable import ArrowTable, Batch
from jaxstream.sources.tables.arrowtypes import arrow, readable
from jaxstream.sources.tables.arrowvalues import values_at
from jaxstream.sources.tables.table import FileTable
from jaxstream.storage.files import File

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class _TracedStream:
    """A stream for Arrow's readers, which use its buffers without a copy. So an address tells a place in the file."""

    closed = False

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0
        self._latest: deque[tuple[Any, int]] = deque(maxlen=2)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> None:
        self._position = offset + (0, self._position, self._file.size)[whence]

    def read(self, count: int) -> bytes:
        return bytes(self.read_buffer(count))

    def read_buffer(self, count: int) -> Any:
        start = min(self._position, self._file.size)
        stop = min(self._position + count, self._file.size)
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


class ArrowFile(ArrowTable, FileTable):
    """A part's `start` and `stop` count record batches in a file that lists them, and bytes in a stream."""

    @cached_property
    def _lists_batches(self) -> bool:
        check_kind(self.file, "an Arrow file")
        return self.file.head().startswith(b"ARROW1")

    def _open(self, traced: _TracedStream) -> Any:
        pa = arrow()
        opener = pa.ipc.open_file if self._lists_batches else pa.ipc.open_stream
        return opener(pa.PythonFile(traced, "r"), options=pa.ipc.IpcReadOptions(use_threads=False))

    @cached_property
    def schema(self) -> Any:
        with self.reading(lambda: 0):
            return readable(self._open(_TracedStream(self.file)).schema)

    def cut(self, size: int) -> list[Self]:
        """Cuts only a local file, since finding the batches of a remote one would download it."""
        if not self.schema.names or self.file.remote or self.size <= size:
            return [self]
        parts = [self.part(0, None)]
        row = 0
        for rows, stop, _ in self.batches([], unwatched):
            row += len(rows)
            parts[-1].size += rows.nbytes
            if stop is not None and parts[-1].size >= size:
                parts[-1].stop = stop
                parts.append(self.part(stop, None))
                parts[-1].first_row = row
        return parts

    def batches(self, paths: Sequence[Sequence[str]], progress: Progress) -> Iterator[Batch]:
        traced = _TracedStream(self.file)
        row = self.first_row
        with self.reading(lambda: row):
            reader = self._open(traced)
            for rows, stop in self._listed(reader) if self._lists_batches else self._streamed(reader, traced):
                # Arrow takes the sizes and offsets in a file on trust, and would read past the end of a buffer.
                rows.validate()
                for keys in paths:
                    values_at(rows, keys[:1]).validate(full=True)
                yield Batch(rows, stop, traced.place)
                row += len(rows)
                progress(traced.tell())

    def _listed(self, reader: Any) -> Iterator[tuple[Any, int | None]]:
        for number in range(self.start, reader.num_record_batches if self.stop is None else self.stop):
            yield reader.get_batch(number), number + 1

    def _streamed(self, reader: Any, traced: _TracedStream) -> Iterator[tuple[Any, int | None]]:
        # A batch with a dictionary depends on the messages before it, so no reading can start there.
        separable = "dictionary<" not in str(reader.schema.types)
        if self.start:
            traced.seek(self.start)
        for rows in reader:
            yield rows, traced.tell() if separable else None
            if traced.tell() == self.stop:
                return
        # Arrow's reader would take a stream that was cut between two batches for a whole one.
        size = self.file.size
        if traced.tell() < size or self.file.read(size - 8, size) != _END_OF_STREAM:
            raise ValueError("the end of its stream is not marked at the end of the file")


FORMATS = [Format("arrow", r"\.(arrows?|feather|ipc)$", ArrowFile)]
