"""Files that are read by byte range or, if they are local, through a memory map."""

import contextlib
import ctypes
import errno
import hashlib
import math
import mmap
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from jaxstream.order.arrays import digest
from jaxstream.perprocess import NotPickled
from jaxstream.storage.pool import Pending, each

T = TypeVar("T")

HEAD = 1024
"""How many of a file's first bytes tell what it is, and are covered by its `head` checksum."""

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

CHECKED_WHOLE = 4 << 20
"""A local file up to this size has its whole checksum checked on first use."""

TRUSTED_SECONDS = 1.0
"""How long a file is taken to be unchanged, where asking on every read would cost too much."""

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

_MOST_MAPS = 32_765
"""Half of the maps that the kernel allows a process. The rest are left to JAX, the allocator and the user."""
with contextlib.suppress(OSError):
    _MOST_MAPS = int(Path("/proc/sys/vm/max_map_count").read_text()) // 2


class DataError(ValueError):
    """A data file is missing, damaged, or not what it should be. The message names the file.

    It is a `ValueError`. It may come when a file is opened or later, when a batch first needs the damaged part.
    """


@dataclass(frozen=True)
class Checksums:
    """What a manifest says of a file."""

    head: str
    sha256: str


class Map(NotPickled):
    """A whole file, read-only, at `address`. `np.asarray(map)` gives its bytes, and keeps it mapped.

    It holds no file descriptor, so thousands of shards stay mapped under `ulimit -n 1024`. Python's `mmap` keeps a
    copy of the descriptor until 3.13, so it comes from the C library.
    """

    def __init__(self, address: int, size: int, status: os.stat_result) -> None:
        self.address = address
        self.status = status
        self.trusted_until = 0.0  # The time, by `time.monotonic`, until which its file is taken to be unchanged.
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        # Not at exit, when a prefetch thread may still be reading it.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def advise(self, start: int, stop: int) -> None:
        start -= start % mmap.PAGESIZE
        _libc.madvise(self.address + start, stop - start, mmap.MADV_WILLNEED)

    def view(self, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
        return np.asarray(self)[start:stop].view(dtype)


_live: weakref.WeakSet[Map] = weakref.WeakSet()


def has_room() -> bool:
    """Returns whether this process may map another data file."""
    return len(_live) < _MOST_MAPS


def map_file(descriptor: int, size: int) -> Map | None:
    """Returns a map of the whole file, or None if the kernel or the file system refuses."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        return None
    mapped = Map(address, size, os.fstat(descriptor))
    _live.add(mapped)
    return mapped


class File(ABC):
    """`size` bytes at `url`. `version` changes when the file is replaced; None means not looked up yet."""

    remote = False
    remembered: dict[str, bytes] | None = None
    """While this is set, a remote file puts each range that it reads here, and takes it from here the next time."""

    def __init__(self, url: str, size: int, version: str | None, checksums: Checksums | None = None) -> None:
        self.url = url
        self.address = url  # With any credentials: for finding its neighbours, never for showing.
        self.size = size
        self.version = version
        self.checksums = checksums
        self._checked = False

    @abstractmethod
    def _stat(self) -> tuple[int, str]:
        """Returns the size and version now. Raises FileNotFoundError."""

    @abstractmethod
    def _read(self, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def open(self, buffer: int = 1 << 16) -> BinaryIO:
        """Returns a seekable stream that reads at least `buffer` bytes at a time."""

    def read(self, start: int, stop: int) -> bytes:
        self.check()
        return self._read(start, stop) if start < stop else b""

    def head(self) -> bytes:
        return self.read(0, min(HEAD, self.size))

    def check_size(self) -> None:
        """Raises `DataError` unless the file still has its size and version."""
        try:
            self._compare(*self._stat())
        except FileNotFoundError:
            raise DataError(f"{self.url} is missing") from None

    def _compare(self, size: int, version: str) -> None:
        if size != self.size:
            cause = "truncated" if size < self.size else "too long"
            raise DataError(f"{self.url} is {cause}: it has {size} bytes and should have {self.size}")
        if self.version not in (None, version):
            raise DataError(f"{self.url} has changed since it was opened")
        self.version = version

    def check(self) -> None:
        """On first use, makes sure that this is the file that the manifest lists, without reading much."""
        if self._checked:
            return
        if self.version is None:
            self.check_size()
        if self.checksums is not None:
            if self.size <= CHECKED_WHOLE and not self.remote:
                self.check_content()
            elif digest(self._read(0, min(HEAD, self.size))) != self.checksums.head:
                raise self._replaced()
        self._checked = True

    def check_content(self) -> None:
        """Reads the whole file, and raises `DataError` unless it has the manifest's checksum."""
        if self.checksums is None:
            return
        state = hashlib.sha256()
        for start in range(0, self.size, 16 << 20):
            state.update(self._read(start, min(start + (16 << 20), self.size)))
        if state.hexdigest() != self.checksums.sha256:
            raise self._replaced()

    def _replaced(self) -> DataError:
        return DataError(f"{self.url} is damaged or was replaced: its checksum is not the manifest's")

    def sample(self, pieces: int) -> str:
        """Returns a hash of the size and of `pieces` evenly spaced 4 KiB pieces, or of all if they cover the file."""
        if self.size <= pieces * 4096:
            return digest(self.read(0, self.size))
        starts = [(self.size - 4096) * piece // (pieces - 1) for piece in range(pieces)]
        parts = each(lambda start: self.read(start, start + 4096), starts, concurrent=self.remote and pieces > 2)
        return digest(str(self.size), *parts)

    def prefetch(self, start: int, stop: int, read: Callable[[], T]) -> Pending[T] | None:
        """Says that `read` will soon read these bytes. Where that saves time, it is begun in the background."""
        self.advise(start, stop)
        return None

    def mapped(self) -> Map | None:
        """Returns the whole file in memory, where that is possible."""
        return None

    def check_map(self, now: float) -> float:
        """Raises if the file has changed under its map. Returns the time, by `time.monotonic`, to ask again."""
        return math.inf

    def advise(self, start: int, stop: int) -> None:  # noqa: B027
        """Says that these bytes are needed soon."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.url!r})"


def local_stat(status: os.stat_result) -> tuple[int, str]:
    return status.st_size, str(status.st_mtime_ns)


class LocalFile(File):
    _map: Map | None = None

    def _stat(self) -> tuple[int, str]:
        return local_stat(os.stat(self.url))

    def _descriptor(self) -> int:
        try:
            descriptor = os.open(self.url, os.O_RDONLY)
        except FileNotFoundError:
            raise DataError(f"{self.url} is missing") from None
        try:
            self._compare(*local_stat(os.fstat(descriptor)))
        except DataError:
            os.close(descriptor)
            raise
        return descriptor

    def _read(self, start: int, stop: int) -> bytes:
        descriptor = self._descriptor()
        try:
            data = os.pread(descriptor, stop - start, start)
        finally:
            os.close(descriptor)
        if len(data) < stop - start:  # Linux reads at most 2 GiB at a time.
            if not data:
                raise DataError(f"{self.url} is truncated: it ends before byte {stop}")
            data += self._read(start + len(data), stop)
        return data

    def open(self, buffer: int = 1 << 16) -> BinaryIO:
        return open(self._descriptor(), "rb", buffer)

    def mapped(self) -> Map | None:
        if self._map is None and self.size and has_room():
            self.check()
            with self.open() as stream:
                mapped = map_file(stream.fileno(), self.size)
            self._map = self._map or mapped  # Of two threads' maps, the first stays.
        return self._map

    def check_map(self, now: float) -> float:
        mapped = self._map
        if mapped is None:
            return now + TRUSTED_SECONDS
        if now >= mapped.trusted_until:
            # A file that was removed, or replaced by a rename, lives on unchanged for those that have it mapped.
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self.url)
                if os.path.samestat(status, mapped.status):
                    self._compare(*local_stat(status))
            mapped.trusted_until = now + TRUSTED_SECONDS
        return mapped.trusted_until

    def advise(self, start: int, stop: int) -> None:
        mapped = self.mapped()
        if mapped is not None:
            mapped.advise(start, stop)
