"""The lines of users' text files, which are UTF-8 and may be compressed."""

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
from jaxstream.storage.addresses import as_url, shown
from jaxstream.storage.client import Store
from jaxstream.storage.files import HEAD, DataError, File
from jaxstream.storage.kinds import kind_of
from jaxstream.storage.listing import find_file

MAX_DOCUMENT = 1 << 30
COMPRESSED = (".gz", ".zst", ".zstd", ".xz", ".bz2")

_BLOCK = 1 << 20
_PACKED = {"a gzip file": ".gz", "a zstd file": ".zst", "an xz file": ".xz", "a bz2 file": ".bz2"}
_REMEDIES = {
    "a Git LFS pointer": "fetch the file itself with `git lfs pull`",
    "a tar archive": "unpack it first",
    "a zip archive": "unpack it first",
    "a Parquet file": "end its name with .parquet, or give format='parquet'",
    "an Arrow file": "end its name with .arrow, or give format='arrow'",
    **{kind: f"end its name with {suffix}" for kind, suffix in _PACKED.items()},
}


def ending(file: File) -> str:
    """Returns the file's name in lower case, and without a URL's query."""
    return (file.url.partition("?")[0] if file.remote else file.url).lower()


def is_compressed(file: File) -> bool:
    return ending(file).endswith(COMPRESSED)


def byte_ranges(file: File, size: int) -> list[tuple[int, int | None, int]]:
    """Returns the start, stop and size of each part of a file of lines. A compressed file cannot be cut."""
    if is_compressed(file):
        return [(0, None, file.size)]
    return [(at, at + size, min(size, file.size - at)) for at in range(0, file.size, size)]


def bytes_a_line(file: File) -> float:
    """Returns the mean length of a file's first lines. If they end in CR alone, the file can only be read whole."""
    sample = file.read(0, min(file.size, _BLOCK))
    return file.size if ends_lines_in_cr(sample) else len(sample) / max(sample.count(b"\n"), 1)


@contextlib.contextmanager
def opened(file: File, buffer: int | None = None) -> Iterator[Any]:
    """Gives a stream of the file's bytes, unpacked if its name says so."""
    suffix = ending(file).rpartition(".")[2]
    unpack: Any = {"gz": gzip.open, "tgz": gzip.open, "gzip": gzip.open, "xz": lzma.open, "bz2": bz2.open}.get(suffix)
    damage: tuple[type[Exception], ...] = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError)
    if suffix in ("zst", "zstd"):
        zstd = checks.extra("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd")
        window = zstd.DecompressionParameter.window_log_max  # `zstd --long=31` writes past the default.
        unpack = partial(zstd.open, options={window: window.bounds()[1]})
        damage += (zstd.ZstdError,)
    try:
        with file.open(buffer or (4 << 20 if file.remote else 1 << 16)) as stream:
            yield stream if unpack is None else unpack(stream)
    except Exception as error:
        if not isinstance(error, damage) and error.args != ("Invalid data stream",):  # bz2 has no error of its own.
            raise
        raise DataError(f"{file.url} is truncated or damaged: {error}") from error


def refuse_kind(file: File, head: bytes, wanted: str) -> None:
    """Raises if the first bytes plainly show a file that is not `wanted`."""
    kind = kind_of(head)
    if kind is None or kind == wanted:
        return
    if kind.startswith("UTF-"):
        raise DataError(f"{file.url}, line 1 is not UTF-8: the file is {kind}; save it as UTF-8")
    raise DataError("; ".join(filter(None, [f"{file.url} is {kind}, not {wanted}", _REMEDIES.get(kind)])))


def text_head(file: File) -> bytes:
    """Returns the first bytes of a file's text, and refuses a file that is plainly something else."""
    try:
        with opened(file, 1 << 14) as stream:
            head = stream.read(HEAD)
    except DataError:
        if is_compressed(file) and kind_of(file.head()) not in _PACKED:
            refuse_kind(file, file.head(), "compressed text")
        raise
    refuse_kind(file, head, "text")
    return head


@dataclass(frozen=True)
class Lines:
    """Lines that start at byte `offset` of a file's text."""

    file: File
    offset: int
    texts: list[str]

    def number(self, line: int) -> int:
        """Returns a line's number in the file. Earlier lines are counted only now, so a reader can start anywhere."""
        feeds = 0
        returns = 0
        with opened(self.file) as stream:
            for start in range(0, self.offset, _BLOCK):
                data = stream.read(min(self.offset - start, _BLOCK))
                feeds += data.count(b"\n")
                returns += data.count(b"\r")
        return (feeds or returns) + line + 1

    def where(self, line: int) -> str:
        return f"{self.file.url}, line {self.number(line)}"


def ends_lines_in_cr(whole: bytes) -> bool:
    """Returns whether a whole file's lines end in CR alone. Beside any LF, a bare CR is text."""
    return b"\n" not in whole and b"\r" in whole


def not_utf8(where: str, byte: int) -> DataError:
    return DataError(f"{where} is not UTF-8 (byte {byte:#04x}); save the file as UTF-8")


def too_long(file: File, offset: int) -> DataError:
    return DataError(f"{Lines(file, offset, []).where(0)} starts a document of over {MAX_DOCUMENT} bytes")


def _decoded(file: File, offset: int, data: bytes) -> str:
    try:
        text = data.decode("utf-8")
    except UnicodeDecodeError as error:
        where = Lines(file, offset, []).where(data.count(b"\n", 0, error.start))
        raise not_utf8(where, data[error.start]) from None
    text = text.removeprefix("\ufeff") if offset == 0 else text
    if "\r" not in text:
        return text
    if offset == 0 and ends_lines_in_cr(data):
        return text.replace("\r", "\n")
    return text.replace("\r\n", "\n").removesuffix("\r")


def read_blocks(file: File, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, bytes]]:
    """Gives the lines that begin in bytes [start, stop), about a megabyte at a time, and where each block starts."""
    buffer = min(stop - start + (1 << 16), 4 * _BLOCK) if stop and file.remote else None
    with opened(file, buffer) as stream:
        offset = start
        if start:
            stream.seek(start - 1)
            offset += len(stream.readline(MAX_DOCUMENT)) - 1
        while stop is None or offset < stop:
            data = stream.read(_BLOCK if stop is None else min(_BLOCK, stop - offset))
            if not data:
                return
            if not data.endswith(b"\n"):
                data += stream.readline(MAX_DOCUMENT)
            if len(data) > MAX_DOCUMENT:
                raise too_long(file, offset)
            yield offset, data
            offset += len(data)


def split_lines(file: File, offset: int, data: bytes) -> Lines:
    """Returns a block's lines. A stray CR or U+2028 is text and ends none, or parallel files would slip."""
    text = _decoded(file, offset, data)
    return Lines(file, offset, text.removesuffix("\n").split("\n") if text else [])


def read_lines(file: File) -> Iterator[Lines]:
    return (split_lines(file, offset, data) for offset, data in read_blocks(file))


def read_whole(file: File) -> str:
    """Returns the file's text, with LF line ends, and with one at the end."""
    with opened(file) as stream:
        data = b"".join(itertools.islice(iter(partial(stream.read, _BLOCK), b""), MAX_DOCUMENT // _BLOCK + 1))
    if len(data) > MAX_DOCUMENT:
        raise too_long(file, 0)
    text = _decoded(file, 0, data)
    return text if not text or text.endswith("\n") else text + "\n"


def numbered_lines(path: str | os.PathLike[str], store: Store | None = None) -> Iterator[tuple[str, str]]:
    """Gives ("FILE, line N", text) for each line of one file."""
    file = find_file(as_url(path), store or Store())
    if file is None:
        raise FileNotFoundError(f"there is no file {shown(os.fspath(path))}")
    text_head(file)
    texts = (text for lines in read_lines(file) for text in lines.texts)
    return ((f"{file.url}, line {number}", text) for number, text in enumerate(texts, 1))
