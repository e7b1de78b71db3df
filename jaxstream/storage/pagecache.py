"""A capped cache of remote pages on a local disk, shared by the processes of a host."""

import contextlib
import fcntl
import logging
import os
import shutil
import threading
import zlib
from pathlib import Path

from jaxstream.order.arrays import digest

PAGE = 256 << 10
_WAYS = 32
_ENTRY = PAGE + 4

log = logging.getLogger("jaxstream")


class PageCache:
    """Pages hash to sets, each a folder with room for a fixed number of pages, least recently used out first.

    So the cap holds by construction: there is no running total for processes to keep in step or to lose in a
    crash. A page's name covers its object's version, and a checksum covers its name and bytes.
    """

    def __init__(self, folder: str | os.PathLike[str], cap: int) -> None:
        self._ways = min(_WAYS, cap // _ENTRY)
        self._sets = cap // _ENTRY // self._ways
        self._root = Path(folder).absolute() / "jaxstream-pages-1"
        self._unwarned = threading.Lock()  # The thread that takes it gives the one warning.
        with contextlib.suppress(OSError):  # The folder is made by the first `put`, which warns if it cannot be.
            for entry in self._root.iterdir():  # The cap may be lower than last time.
                if entry.name.isdigit() and int(entry.name) >= self._sets:
                    shutil.rmtree(entry, ignore_errors=True)

    def _path(self, version: str, page: int) -> Path:
        # Consecutive pages go to consecutive sets, which fills the sets evenly.
        return self._root / str((int(digest(version), 16) + page) % self._sets) / digest(version, str(page))

    @staticmethod
    def _seal(path: Path, data: bytes) -> bytes:
        return zlib.crc32(data, zlib.crc32(path.name.encode())).to_bytes(4, "little")

    def get(self, version: str, page: int) -> bytes | None:
        path = self._path(version, page)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # A cache that cannot be written still serves the pages that it has.
            os.utime(path)
        return stored[4:] if stored[:4] == self._seal(path, stored[4:]) else None

    def put(self, version: str, page: int, data: bytes) -> None:
        path = self._path(version, page)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = os.open(path.parent, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
                held = sorted(path.parent.iterdir(), key=os.path.getmtime, reverse=True)
                for old in held[self._ways - 1 :]:
                    old.unlink()
                path.write_bytes(self._seal(path, data) + data)  # A reader of half of it fails the checksum.
            finally:
                os.close(lock)
        except OSError as error:
            with contextlib.suppress(OSError):
                path.unlink()
            if self._unwarned.acquire(blocking=False):
                message = "cannot write to the cache in %s (%s); reading on without adding to it"
                log.warning(message, self._root, error.strerror, extra={"once": True})
