"""The one reader of users' text files."""

import contextlib
import gzip
import itertools
import os
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxstream import checks
from jaxstream.storage.files import DataError, File
from jaxstream.storage.listing import Paths, as_url, find_file, list_files, name_order
from jaxstream.storage.remote import Store

MAX_DOCUMENT = 1 << 30
COMPRESSED = (".gz", ".zst", ".zstd")

_BLOCK = 1 << 20


def text_files(paths: Paths, store: Store) -> list[File]:
    """All the files at these paths, each once, in sorted order."""
    files = {file.url: file for _, found in list_files(paths, store) for file in found}
    if not files:
        raise FileNotFoundError(f"there are no files in {paths}")
    return [files[url] for url in sorted(files, key=name_order)]


def ending(file: File) -> str:
    """The name as it decides the format: in lower case, and without a URL's query."""
    return (file.url.partition("?")[0] if file.remote else file.url).lower()


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Any]:
    name = ending(file)
    library: Any = gzip if name.endswith(".gz") else None
    if name.endswith((".zst", ".zstd")):
        library = checks.extra("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd")
    try:
        with file.open(4 << 20 if file.remote else 1 << 16) as stream:
            yield stream if library is None else library.open(stream)
    except (EOFError, zlib.error, gzip.BadGzipFile, getattr(library, "ZstdError", EOFError)) as error:
        raise DataError(f"{file.url} is truncated or damaged: {error}") from error


@dataclass(frozen=True)
class Lines:
    """Lines that start at byte `offset` of a file's text."""

    file: File
    offset: int
    texts: list[str]

    def where(self, line: int) -> str:
        """Counts the lines before these only now, so that a reader can start in the middle of a file."""
        before, left = 0, self.offset
        with _opened(self.file) as stream:
            while left and (data := stream.read(min(left, _BLOCK))):
                before, left = before + data.count(b"\n"), left - len(data)
        return f"{self.file.url}, line {before + line + 1}"


def _decoded(file: File, offset: int, data: bytes) -> str:
    if len(data) > MAX_DOCUMENT:
        raise DataError(f"{Lines(file, offset, []).where(0)} starts a document of over {MAX_DOCUMENT} bytes")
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


def read_lines(file: File, start: int = 0, stop: int | None = None) -> Iterator[Lines]:
    """The lines that begin in bytes [start, stop), a block at a time.

    Only LF and CRLF end a line. Other breaks (a stray CR, U+2028) are text, or parallel files would fall out
    of step.
    """
    with _opened(file) as stream:
        offset = start
        if start:
            stream.seek(start - 1)
            offset += len(stream.readline(MAX_DOCUMENT)) - 1
        while (stop is None or offset < stop) and (data := stream.read(min(_BLOCK, (stop or 2**63) - offset))):
            if not data.endswith(b"\n"):
                data += stream.readline(MAX_DOCUMENT)
            if text := _decoded(file, offset, data):
                yield Lines(file, offset, text.removesuffix("\n").split("\n"))
            offset += len(data)


def read_whole(file: File) -> str:
    """The file's text, with LF line ends, and with one at the end."""
    with _opened(file) as stream:
        data = b"".join(itertools.islice(iter(partial(stream.read, _BLOCK), b""), MAX_DOCUMENT // _BLOCK + 1))
    text = _decoded(file, 0, data)
    return text if not text or text.endswith("\n") else text + "\n"


def numbered_lines(path: str | os.PathLike[str], store: Store | None = None) -> Iterator[tuple[str, str]]:
    """("FILE, line N", text) for each line of one file."""
    if (file := find_file(as_url(path), store or Store())) is None:
        raise FileNotFoundError(f"there is no file {path}")
    texts = (text for lines in read_lines(file) for text in lines.texts)
    return ((f"{file.url}, line {number}", text) for number, text in enumerate(texts, 1))
