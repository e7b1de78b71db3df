"""TFRecord files. A record is a u64 length, the length's checksum, the bytes, and their checksum."""

import functools
import struct
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.sources.formats import Format
from jaxstream.sources.scanning import Progress
from jaxstream.sources.source import Options
from jaxstream.sources.spans import Spans, buffer_for
from jaxstream.sources.tables.block import Fields, RecordBlock, batched, numbered
from jaxstream.sources.tables.table import FileTable
from jaxstream.sources.text.lines import MAX_DOCUMENT, ending, opened
from jaxstream.storage.files import DataError, File

_HEADER = struct.Struct("<QI")
_FOOTER = 4


def _checksum(data: bytes) -> int:
    crc = _crc()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def _crc() -> Callable[[bytes], int]:
    return checks.extra("google_crc32c", "tfrecord").value


class TFRecordsInOrder(FileTable):
    """Reads a file from its start, with no index. The file may be compressed."""

    def read(self, fields: Fields) -> Iterator[RecordBlock]:
        first = 0
        for records, size in batched(self._records()):
            yield RecordBlock.of(records, fields, numbered(self.name, "record", first), size)
            first += len(records)

    def _records(self) -> Iterator[tuple[dict[str, bytes], int]]:
        if ending(self.file).endswith((".z", ".zz", ".zlib")):
            raise DataError(f"{self.name} is compressed with zlib, which cannot be read; use gzip, or unpack it")
        with opened(self.file) as stream:
            for number, header in enumerate(iter(functools.partial(stream.read, _HEADER.size), b"")):
                length, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
                is_sound = checksum == _checksum(header[:8]) and length <= MAX_DOCUMENT
                data = stream.read(length) if is_sound else b""
                if not is_sound or stream.read(_FOOTER) != _checksum(data).to_bytes(_FOOTER, "little"):
                    raise DataError(
                        f"{self.name} is truncated, damaged or no TFRecord file: record {number} fails its checksum"
                    )
                yield {"data": data}, _HEADER.size + length + _FOOTER


class TFRecords(Spans):
    """The pass checks each length's checksum, and a read checks the record's."""

    KIND = "a TFRecord file"

    def __init__(self, files: list[File], options: Options) -> None:
        options.refuse_columns()
        checks.extra("google_crc32c", "tfrecord")
        super().__init__(files, options)

    def scan(self, file: File, progress: Progress) -> tuple[Array, dict[str, Any]]:
        edges = array("q", [0])
        at = 0
        with file.open(buffer_for(file)) as stream:
            while at < file.size:
                stream.seek(at)
                header = stream.read(_HEADER.size)
                if len(header) < _HEADER.size:
                    raise self.broken(file, len(edges) - 1, at, "it ends within a header")
                length, checksum = _HEADER.unpack(header)
                if checksum != _checksum(header[:8]):
                    raise self.broken(file, len(edges) - 1, at, "a TFRecord's length fails its checksum")
                left = file.size - at - _HEADER.size
                if length + _FOOTER > left:
                    raise self.broken(file, len(edges) - 1, at, f"it claims {length} bytes, and {left} are left")
                at += _HEADER.size + length + _FOOTER
                edges.append(at)
                if not len(edges) % 64:
                    progress(at)
        return np.array(edges), {}

    def decode(self, data: memoryview, index: int) -> dict[str, bytes]:
        record = bytes(data[_HEADER.size : -_FOOTER])
        if _checksum(record) != int.from_bytes(data[-_FOOTER:], "little"):
            raise ValueError("its bytes fail their checksum")
        return {"data": record}


_NAMES = r"\.tfrec(ords?)?([-.]\d+-of-\d+)?(\.(gz|gzip|z|zz|zlib|zst))?$"
FORMATS = [Format("tfrecord", _NAMES, open_records=TFRecords, in_order=TFRecordsInOrder)]
