"""Bare arrays (nanoGPT, OLMo, Dolma), with Dolma's STEM.csv.gz of document spans if there is one."""

import csv
import gzip
import io
import zlib
from array import array
from typing import BinaryIO

from jaxstream.checks import LIMIT, Array
from jaxstream.corpus.shard import Hints, Index, Shard, whole_column
from jaxstream.perprocess import per_process
from jaxstream.storage.files import DataError, File
from jaxstream.storage.indexcache import cached_integers
from jaxstream.storage.kinds import check_raw_tokens

RANK = 2
SUFFIXES = (".bin", ".npy")
COMPANIONS = (".csv.gz",)


def _span(row: list[str], line: int) -> tuple[int, int]:
    try:
        return int(row[0]), int(row[1])
    except (ValueError, IndexError):
        raise ValueError(f"line {line} starts {','.join(row)[:40]!r}, not with a document's start and end") from None


class _CsvIndex(Index):
    """The CSV can only be read from its start, so it is turned into a cached array on first use."""

    needs_pass = True

    @per_process
    def _offsets(self) -> Array:
        file = self.file
        offsets = cached_integers(f"spans {file.size} {file.version} {file.sample(2)}", self._convert)
        if offsets[-1] != self.tokens:
            raise self.damaged(f"its documents end at token {offsets[-1]}, and the token file has {self.tokens}")
        return offsets.copy()  # Perhaps 10,000 files would otherwise use up the maps that tokens need.

    def _convert(self, out: BinaryIO) -> None:
        offsets = array("q", [0])
        try:
            with self.file.open(8 << 20) as packed, gzip.open(packed) as raw:
                lines = csv.reader(io.TextIOWrapper(raw, "utf-8-sig", "replace", newline=""))
                for row in filter(None, lines):
                    start, stop = _span(row, lines.line_num)
                    if not offsets[-1] == start <= stop <= LIMIT:
                        raise ValueError(f"line {lines.line_num} does not carry on from token {offsets[-1]}")
                    offsets.append(stop)
        except (ValueError, EOFError, gzip.BadGzipFile, zlib.error, csv.Error) as error:
            raise self.damaged(str(error)) from error
        out.write(offsets)

    @property
    def count(self) -> int:
        return len(self._offsets) - 1

    def _starts(self, documents: Array) -> Array:
        return self._offsets[documents]


def open_shard(file: File, head: bytes, hints: Hints) -> Shard | None:
    check_raw_tokens(file, head, hints.dtype.itemsize if hints.dtype else 1)
    if hints.dtype is None:
        raise DataError(
            f"{file.url} has no header that gives its token type, and a guess could misread it; "
            "pass dtype='uint16' or dtype='uint32'"
        )
    tokens = whole_column(file, 0, hints.dtype)
    spans = None if hints.delimiter else hints.beside(f"{file.url.rpartition('.')[0]}.csv.gz")
    return Shard("headerless", tokens, _CsvIndex(spans, tokens.count) if spans else None, hints.delimiter)
