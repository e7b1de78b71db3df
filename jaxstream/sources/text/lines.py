"""The one reader of users' text files."""

import bz2
import contextlib
import gzip
import itertools
import lzma
import os
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxstream import checks
from jaxstream.storage.addresses import shown
from jaxstream.storage.files import HEAD, DataError, File
from jaxstream.storage.kinds import kind_of
from jaxstream.storage.listing import as_url, find_file
from jaxstream.storage.remote import Store

MAX_DOCUMENT = 1 << 30
COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2")

_BLOCK = 1 << 20
_PACKED = {"a gzip file": ".gz", "a zstd file": ".zst", "an xz file": ".xz", "a bz2 file": ".bz2"}
_REMEDIES = {
    "a Git LFS pointer": "fetch the file itself with `git lfs pull`",
    "a tar archive": "unpack it first",
    "a zip archive": "unpack it first",
    "a Parquet file": "end its name with .parquet, or give format='parquet'",
    **{kind: f"end its name with {suffix}" for kind, suffix in _PACKED.items()},
}


def ending(file: File) -> str:
    """The name as it decides the format: in lower case, and without a URL's query."""
    return (file.url.partition("?")[0] if file.remote else file.url).lower()


@contextlib.contextmanager
def opened(file: File, buffer: int | None = None) -> Iterator[Any]:
    """A stream of the file's bytes, unpacked if its name says so."""
    suffix = ending(file).rpartition(".")[2]
    unpack: Any = {"gz": gzip.open, "xz": lzma.open, "bz2": bz2.open}.get(suffix)
    damage: tuple[type[Exception], ...] = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError)
    if suffix in ("zst", "zstd"):
        zstd = checks.extra("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd")
        window = zstd.DecompressionParameter.window_log_max  # `zstd --long=31` writes past the default.
        unpack, damage = partial(zstd.open, options={window: window.bounds()[1]}), (*damage, zstd.ZstdError)
    try:
        with file.open(buffer or (4 << 20 if file.remote else 1 << 16)) as stream:
            yield stream if unpack is None else unpack(stream)
    except Exception as error:
        if not isinstance(error, damage) and error.args != ("Invalid data stream",):  # bz2 has no error of its own.
            raise
        raise DataError(f"{file.url} is truncated or damaged: {error}") from error


def refuse_kind(file: File, head: bytes, wanted: str) -> None:
    """Raises if the first bytes plainly show a file that is not `wanted`."""
    if (kind := kind_of(head)) in (None, wanted):
        return
    if kind.startswith("UTF-"):
        raise DataError(f"{file.url}, line 1 is not UTF-8: the file is {kind}; save it as UTF-8")
    raise DataError("; ".join(filter(None, [f"{file.url} is {kind}, not {wanted}", _REMEDIES.get(kind)])))


def text_head(file: File) -> bytes:
    """The first bytes of a file's text. Refuses a file that is plainly something else."""
    try:
        with opened(file, 1 << 14) as stream:
            head = stream.read(HEAD)
    except DataError:
        if ending(file).endswith(COMPRESSED) and kind_of(stored := file.head()) not in _PACKED:
            refuse_kind(file, stored, "compressed text")
        raise
    refuse_kind(file, head, "text")
    return head


@dataclass(frozen=True)
class Lines:
    """Lines that start at byte `offset` of a file's text."""

    file: File
    offset: int
    texts: list[str]

    def where(self, line: int) -> str:
        """Counts the lines before these only now, so that a reader can start in the middle of a file."""
        before, left = 0, self.offset
        with opened(self.file) as stream:
            while left and (data := stream.read(min(left, _BLOCK))):
                before, left = before + data.count(b"\n"), left - len(data)
        return f"{self.file.url}, line {before + line + 1}"


def _too_long(file: File, offset: int) -> DataError:
    return DataError(f"{Lines(file, offset, []).where(0)} starts a document of over {MAX_DOCUMENT} bytes")


def _decoded(file: File, offset: int, data: bytes) -> str:
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError as error:
        where = Lines(file, offset, []).where(data.count(b"\n", 0, error.start))
        raise DataError(f"{where} is not UTF-8 (byte {data[error.start]:#04x}); save the file as UTF-8") from None
    text = text.removeprefix("\ufeff") if offset == 0 else text
    if "\r" not in text:
        return text
    if offset == 0 and "\n" not in text and "\r" in text[:-1]:
        raise DataError(f"{file.url} ends its lines with CR alone; save it with LF or CRLF")
    return text.replace("\r\n", "\n").removesuffix("\r")


def read_blocks(file: File, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, bytes]]:
    """The lines that begin in bytes [start, stop), about a megabyte at a time, and where each block starts."""
    with opened(file) as stream:
        offset = start
        if start:
            stream.seek(start - 1)
            offset += len(stream.readline(MAX_DOCUMENT)) - 1
        while (stop is None or offset < stop) and (data := stream.read(min(_BLOCK, (stop or 2**63) - offset))):
            if not data.endswith(b"\n"):
                data += stream.readline(MAX_DOCUMENT)
            if len(data) > MAX_DOCUMENT:
                raise _too_long(file, offset)
            yield offset, data
            offset += len(data)


def split_lines(file: File, offset: int, data: bytes) -> Lines:
    """Only LF and CRLF end a line. Other breaks (a stray CR, U+2028) are text, or parallel files would slip."""
    text = _decoded(file, offset, data)
    return Lines(file, offset, text.removesuffix("\n").split("\n") if text else [])


def read_lines(file: File, start: int = 0, stop: int | None = None) -> Iterator[Lines]:
    return (split_lines(file, offset, data) for offset, data in read_blocks(file, start, stop))


def read_whole(file: File) -> str:
    """The file's text, with LF line ends, and with one at the end."""
    with opened(file) as stream:
        data = b"".join(itertools.islice(iter(partial(stream.read, _BLOCK), b""), MAX_DOCUMENT // _BLOCK + 1))
    if len(data) > MAX_DOCUMENT:
        raise _too_long(file, 0)
    text = _decoded(file, 0, data)
    return text if not text or text.endswith("\n") else text + "\n"


def numbered_lines(path: str | os.PathLike[str], store: Store | None = None) -> Iterator[tuple[str, str]]:
    """("FILE, line N", text) for each line of one file."""
    if (file := find_file(as_url(path), store or Store())) is None:
        raise FileNotFoundError(f"there is no file {shown(os.fspath(path))}")
    text_head(file)
    texts = (text for lines in read_lines(file) for text in lines.texts)
    return ((f"{file.url}, line {number}", text) for number, text in enumerate(texts, 1))
