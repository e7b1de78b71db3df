"""The members of a tar archive, with the keys and fields that WebDataset gives them.

Headers are parsed here because `tarfile` takes a damaged one for the end of the archive, allocates what a header
claims, and is several times slower.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

_BLOCK = 512
_LONGEST_EXTENSION = _MOST_PADDING = 1 << 20
KEY = "__key__"

# The kinds of header. Extensions describe the member after them.
_FILES = (b"0", b"\0", b"7")
_LINKS = (b"1", b"2", b"S")
_WITHOUT_DATA = (b"3", b"4", b"5", b"6", b"D", b"V")  # Devices, folders, pipes and labels.
_PAX = (b"x", b"X")
_GLOBAL_PAX = b"g"
_LONG_NAME = b"L"
_LONG_LINK = b"K"
_EXTENSIONS = (*_PAX, _GLOBAL_PAX, _LONG_NAME, _LONG_LINK)
_NOT_PLAIN = {_LONG_LINK, b"GNU.sparse.major", b"GNU.sparse.size"}
_NO_MEMBER = "a header for a long name or the like has no member after it"


class Member(NamedTuple):
    """It takes the bytes from `start` to `stop`, headers and padding included. A `field` of "" is in no record."""

    key: str
    field: str
    start: int
    data: int
    size: int
    stop: int


class TarFault(ValueError):
    """The archive makes no sense from `byte` on."""

    def __init__(self, byte: int, cause: str) -> None:
        super().__init__(cause)
        self.byte = byte


def _number(field: bytes) -> int:
    """Returns a number that is in octal or, from 8 GiB on, in binary behind a high bit. It is -1 if it is neither."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return -1


def _extended(data: bytes, byte: int) -> dict[bytes, bytes]:
    """Returns a PAX header's entries, each of which is "LENGTH key=value" and a newline."""
    entries = {}
    at = 0
    while at < len(data):
        digits = data[at : at + 20].partition(b" ")[0]
        if not digits.isdigit() or not len(digits) + 3 <= int(digits) <= len(data) - at:
            raise TarFault(byte, "a PAX header is malformed")
        key, _, value = data[at + len(digits) + 1 : at + int(digits) - 1].partition(b"=")
        at += int(digits)
        if key == b"size" and not (value.isdigit() and len(value) < 30):
            raise TarFault(byte, f"a PAX header gives the size {value[:30]!r}")
        entries[key] = value
    return entries


def is_hidden(path: str) -> bool:
    """Returns whether WebDataset passes over this name: one that starts with a dot, or is like `__this__`."""
    return path.rpartition("/")[2].startswith(".") or re.match("__[^/]*__(/|$)", path) is not None


def _key_and_field(path: str) -> tuple[str, str]:
    """Splits a path at the first dot of its last part."""
    folder, slash, last = path.rpartition("/")
    stem, _, field = last.partition(".")
    if field.lower() == KEY or is_hidden(path):
        return path, ""
    return folder + slash + stem, field.lower()


def members_of_archive(read: Callable[[int, int], bytes], total: int, whole: bool) -> Iterator[Member]:
    """Yields the files among `total` bytes. A `whole` archive ends in empty blocks, and another may follow it."""
    start = at = zeros = 0
    extra: dict[bytes, bytes] = {}
    while at < total:
        header = read(at, _BLOCK)
        if not header:  # A compressed archive's `total` is not known.
            break
        if not header.strip(b"\0") and (len(header) == _BLOCK or zeros):
            if extra:
                raise TarFault(start, _NO_MEMBER)
            at += _BLOCK
            zeros += _BLOCK
            start = at
            if zeros > _MOST_PADDING:
                raise TarFault(at - zeros, "there is only a long run of zeros, as after an unfinished download")
            continue
        if len(header) < _BLOCK:
            raise TarFault(at, "it ends within a header")
        kind = header[156:157]
        size = _number(header[124:136])
        if zeros == _BLOCK or size < 0 or _number(header[148:156]) != sum(header) - sum(header[148:156]) + 256:
            raise TarFault(at, "a tar header fails its checksum")
        extension = kind in _EXTENSIONS
        if not extension and b"size" in extra:
            size = int(extra[b"size"])
        data = at + _BLOCK
        zeros = 0
        stop = data + (0 if kind == b"5" else -(-size // _BLOCK) * _BLOCK)
        name = header[:100].partition(b"\0")[0]
        if header[257:263] == b"ustar\0" and header[345]:
            name = header[345:500].partition(b"\0")[0] + b"/" + name
        path = extra.get(b"path", name).decode(errors="surrogateescape")
        if stop > total or (extension and size > _LONGEST_EXTENSION):
            raise TarFault(at, f"the header of {path!r} claims {size} bytes, and {total - data} are left")
        if kind in _PAX:
            extra |= _extended(read(data, size), at)
        elif kind == _LONG_NAME:
            if b"path" in extra:
                raise TarFault(start, _NO_MEMBER)
            extra[b"path"] = read(data, stop - data).partition(b"\0")[0]
        elif kind == _GLOBAL_PAX:
            _extended(read(data, size), at)  # Writers keep only comments and owners there.
        elif kind == _LONG_LINK:
            extra[kind] = b""
        else:
            if kind in _LINKS or not _NOT_PLAIN.isdisjoint(extra):
                remedy = "pack it with `tar --dereference --hard-dereference`, and without --sparse"
                raise TarFault(at, f"{path!r} is a link or a sparse file, and has no plain bytes of its own; {remedy}")
            if kind not in _WITHOUT_DATA and not path.endswith("/"):
                yield Member(*(_key_and_field(path) if kind in _FILES else (path, "")), start, data, size, stop)
            start = stop
            extra = {}
        at = stop
    if whole and not zeros:
        raise TarFault(at, "the empty blocks that end an archive are missing")


def members_in(data: memoryview) -> dict[str, Member]:
    """Returns the members of one record's bytes, by their fields."""
    listed = members_of_archive(lambda start, count: bytes(data[start : start + count]), len(data), whole=False)
    return {member.field: member for member in listed if member.field}
