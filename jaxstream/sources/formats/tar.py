"""WebDataset's tar shards. Neighbouring members that share a key are one record.

Headers are parsed here because `tarfile` takes a damaged one for the end of the archive, allocates what a header
claims, and is several times slower.
"""

import logging
import re
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.scanning import Progress
from jaxstream.sources.source import Options, Source
from jaxstream.sources.spans import Spans, buffer_for
from jaxstream.storage.files import DataError, File

NAMES, SUFFIX = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?|lz4))?|tgz)(\?|$)", re.IGNORECASE), ".tar"

_BLOCK = 512
_LONGEST_EXTENSION = _MOST_PADDING = 1 << 20
_KEY = "__key__"

# The kinds of header. Extensions describe the member after them, and folders and labels hold none of the user's data.
_FILES, _LINKS, _FOLDERS_AND_LABELS = (b"0", b"\0", b"7"), (b"1", b"2", b"S"), (b"5", b"D", b"V")
_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_LINK = (b"x", b"X"), b"g", b"L", b"K"
_EXTENSIONS = (*_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_LINK)
_NOT_PLAIN = {_LONG_LINK, b"GNU.sparse.major", b"GNU.sparse.size"}
_NO_MEMBER = "a header for a long name or the like has no member after it"

log = logging.getLogger("jaxstream")


def open_records(files: list[File], options: Options) -> Source:
    return Tar(files, options)


class _Member(NamedTuple):
    """It takes the bytes from `start` to `stop`, headers and padding included. A `field` of "" is in no record."""

    key: str
    field: str
    start: int
    data: int
    size: int
    stop: int


class _Fault(ValueError):
    def __init__(self, byte: int, cause: str) -> None:
        super().__init__(cause)
        self.byte = byte


def _number(field: bytes) -> int:
    """Octal, or for 8 GiB and more, binary behind a high bit. -1 if it is neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return -1


def _extended(data: bytes, byte: int) -> dict[bytes, bytes]:
    """A PAX header's entries, each of which is "LENGTH key=value" and a newline."""
    entries, at = {}, 0
    while at < len(data):
        digits = data[at : at + 20].partition(b" ")[0]
        if not digits.isdigit() or not len(digits) + 3 <= int(digits) <= len(data) - at:
            raise _Fault(byte, "a PAX header is malformed")
        key, _, value = data[at + len(digits) + 1 : (at := at + int(digits)) - 1].partition(b"=")
        if key == b"size" and not (value.isdigit() and len(value) < 30):
            raise _Fault(byte, f"a PAX header gives the size {value[:30]!r}")
        entries[key] = value
    return entries


def _key_and_field(path: str) -> tuple[str, str]:
    """Split at the first dot of the last part. WebDataset hides names that start with a dot or are like `__this__`."""
    folder, slash, last = path.rpartition("/")
    stem, _, field = last.partition(".")
    if not stem or field.lower() == _KEY or re.match("__[^/]*__(/|$)", path):
        return path, ""
    return folder + slash + stem, field.lower()


def _members(read: Callable[[int, int], bytes], total: int, whole: bool) -> Iterator[_Member]:
    """The files among `total` bytes. A `whole` archive ends in empty blocks, and `cat` may have put another after."""
    start = at = zeros = 0
    extra: dict[bytes, bytes] = {}
    while at < total:
        header = read(at, _BLOCK)
        if not header.strip(b"\0") and (len(header) == _BLOCK or zeros):
            if extra:
                raise _Fault(start, _NO_MEMBER)
            start, at, zeros = at + _BLOCK, at + _BLOCK, zeros + _BLOCK
            if zeros > _MOST_PADDING:
                raise _Fault(at - zeros, "there is only a long run of zeros, as after an unfinished download")
            continue
        if len(header) < _BLOCK:
            raise _Fault(at, "it ends within a header")
        kind, size = header[156:157], _number(header[124:136])
        if zeros == _BLOCK or size < 0 or _number(header[148:156]) != sum(header) - sum(header[148:156]) + 256:
            raise _Fault(at, "a tar header fails its checksum")
        extension = kind in _EXTENSIONS
        if not extension and b"size" in extra:
            size = int(extra[b"size"])
        data, zeros = at + _BLOCK, 0
        stop = data + (0 if kind == b"5" else -(-size // _BLOCK) * _BLOCK)
        name = header[:100].partition(b"\0")[0]
        if header[257:263] == b"ustar\0" and header[345]:
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        path = extra.get(b"path", name).decode(errors="surrogateescape")
        if stop > total or (extension and size > _LONGEST_EXTENSION):
            raise _Fault(at, f"the header of {path!r} claims {size} bytes, and {total - data} are left")
        if kind in _PAX:
            extra |= _extended(read(data, size), at)
        elif kind == _LONG_NAME:
            if b"path" in extra:
                raise _Fault(start, _NO_MEMBER)
            extra[b"path"] = read(data, stop - data).partition(b"\0")[0]
        elif kind == _GLOBAL_PAX:
            _extended(read(data, size), at)  # Writers keep only comments and owners there.
        elif kind == _LONG_LINK:
            extra[kind] = b""
        else:
            if kind in _LINKS or not _NOT_PLAIN.isdisjoint(extra):
                remedy = "pack it with `tar --dereference --hard-dereference`, and without --sparse"
                raise _Fault(at, f"{path!r} is a link or a sparse file, and has no plain bytes of its own; {remedy}")
            if kind not in _FOLDERS_AND_LABELS and not path.endswith("/"):
                yield _Member(*(_key_and_field(path) if kind in _FILES else (path, "")), start, data, size, stop)
            start, extra = stop, {}
        at = stop
    if whole and not zeros:
        raise _Fault(at, "the empty blocks that end an archive are missing")


class Tar(Spans):
    """Every record has the members in `columns`, or else all that any has. `fills` stands in for one that is absent."""

    KIND = "a tar archive"

    def __init__(self, files: list[File], options: Options) -> None:
        super().__init__(files, options)
        shapes = [
            (fields, self.firsts.item(number) + record, key)
            for number, about in enumerate(self.about)
            for fields, record, key in about["shapes"]
        ]
        present = list(dict.fromkeys(field for fields, _, _ in shapes for field in fields))
        self._fields = [field for field in options.chosen([*present, _KEY], "the archive") if field != _KEY]
        for fields, index, key in shapes:
            if lacking := [field for field in self._fields if field not in fields and field not in options.fills]:
                raise DataError(
                    f"{self.describe(index)}, with the key {key!r}, lacks the member {lacking[0]!r}; it has {fields}. "
                    f"Name the members to read in columns=, or say what stands in, as in fill_nulls={{{lacking[0]!r}: "
                    "b''}. If its members lie apart, pack them again with `tar --sort=name`"
                )
        if passed := [(file.url, about) for file, about in zip(files, self.about, strict=True) if about["passed"]]:
            log.warning(
                "passed over %d member(s) that are hidden, have no extension or are not files, such as %r in %r",
                *(sum(about["passed"] for _, about in passed), passed[0][1]["example"], passed[0][0]),
            )

    def scan(self, file: File, progress: Progress) -> tuple[Array, dict[str, Any]]:
        """Notes the first record that has each set of members, and the members that are in no record."""
        edges, key, stop, passed, example = array("q"), None, 0, 0, ""
        fields: dict[str, None] = {}
        shapes: dict[frozenset[str], tuple[list[str], int, str | None]] = {}

        def read(start: int, count: int) -> bytes:
            stream.seek(start)
            return stream.read(count)

        def end_record() -> None:
            if fields:
                shapes.setdefault(frozenset(fields), (list(fields), len(edges) - 1, key))
                fields.clear()

        with file.open(buffer_for(file)) as stream:
            try:
                for member in _members(read, file.size, whole=True):
                    if not member.field:
                        passed, example = passed + 1, example or member.key
                        continue
                    if member.key != key:
                        end_record()
                        key = member.key
                        edges.append(member.start)
                        progress(member.start)
                    if member.field in fields:
                        raise _Fault(member.start, f"the key {key!r} has the member {member.field!r} twice")
                    fields[member.field], stop = None, member.stop
            except _Fault as fault:
                near = "" if key is None else f" (the last key read is {key!r})"
                raise self.broken(file, max(len(edges) - 1, 0), fault.byte, f"{fault}{near}") from None
        end_record()
        return np.append(edges, stop), {"shapes": list(shapes.values()), "passed": passed, "example": example}

    def decode(self, data: memoryview, index: int) -> dict[str, Any]:
        listed = _members(lambda start, count: bytes(data[start : start + count]), len(data), whole=False)
        members, fills = {member.field: member for member in listed if member.field}, self.options.fills
        if not members or any(field not in members and field not in fills for field in self._fields):
            raise ValueError("its members are not those that were indexed")
        record: dict[str, Any] = {_KEY: next(iter(members.values())).key}
        for field in self._fields:
            member = members.get(field)
            record[field] = bytes(data[member.data : member.data + member.size]) if member else fills[field]
        return record
