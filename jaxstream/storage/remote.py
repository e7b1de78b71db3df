"""Files in object stores and on web servers, each read at the version that was opened."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from jaxstream.order.arrays import digest
from jaxstream.storage import job
from jaxstream.storage.addresses import shown
from jaxstream.storage.backends.base import Backend, Entry, Reply, gzipped, ignores_ranges
from jaxstream.storage.client import Store, client_of
from jaxstream.storage.failures import Outdated
from jaxstream.storage.files import HEAD, Checksums, DataError, File
from jaxstream.storage.pagecache import PAGE
from jaxstream.storage.pool import Pending

T = TypeVar("T")


class RemoteFile(File):
    """The file at `address`. That may hold credentials, so everything else knows it by `url`, which does not."""

    remote = True

    def __init__(
        self, store: Store, address: str, size: int, version: str | None, checksums: Checksums | None = None
    ) -> None:
        super().__init__(shown(address), size, version, checksums)
        self.store = store
        self.address = address
        self._gzipped = False
        self._check_begun = False

    @classmethod
    def found(cls, store: Store, address: str, entry: Entry) -> "RemoteFile":
        file = cls(store, address, entry.size or 0, entry.version)
        file._gzipped = entry.gzipped
        if entry.size is None:
            raise _unsized(address, entry)
        return file

    def _stat(self) -> tuple[int, str]:
        entry = client_of(self.store).stat(self.address)
        if entry.folder:
            raise FileNotFoundError(self.url)
        if entry.size is None or entry.gzipped:
            raise _unsized(self.address, entry)
        return entry.size, entry.version

    def _compare(self, size: int, version: str) -> None:
        if self.version not in (None, version):
            raise DataError(f"{self.url} has changed since it was opened")
        super()._compare(size, version)

    def open(self, buffer: int = 1 << 16) -> BinaryIO:
        return io.BufferedReader(_RemoteReader(self), buffer)

    def prefetch(self, start: int, stop: int, read: Callable[[], T]) -> Pending[T]:
        """Begins the read in the background, and beside it the file's first check, if that is still to come."""
        pool = client_of(self.store).pool
        checking = None
        if not (self._check_begun or _near_head(start, stop)) and self._unchecked:
            self._check_begun = True
            checking = pool.submit(self.check, self.url)
        # The call holds the check, which would be skipped if nothing did.
        return pool.submit(lambda kept=checking: read(), self.url)  # type: ignore[misc]

    @property
    def _unchecked(self) -> bool:
        return self.checksums is not None and not self._checked

    def check(self) -> None:
        self._checked_head(0)

    def read(self, start: int, stop: int) -> bytes:
        if self._gzipped:
            raise gzipped(self.address)
        if start >= stop:
            return b""
        remembered = self.remembered
        if remembered is not None:
            span = f"{start} {stop}"
            if span not in remembered:
                remembered[span] = self._read(start, stop)
            return remembered[span]
        if not self._unchecked:
            return self._read(start, stop)
        head = self._checked_head(stop) if _near_head(start, stop) else None
        if head:
            return head[start:stop]
        if client_of(self.store).cache is not None:
            self.check()  # It learns the version, by which pages are known.
        data = self._read(start, stop)
        self.check()
        return data

    def _checked_head(self, stop: int) -> bytes | None:
        """Checks the first bytes of a file that a manifest lists, once. The reply also gives its size and version.

        The call that makes the check gets the bytes up to `stop`, from the same request.
        """
        client = client_of(self.store)
        with job.holding(client.lock(self.address)):  # A batch's many requests would otherwise each make the check.
            if self.checksums is None or self._checked:
                return None
            if client.cache is not None:
                self.check_size()
            data = self._read(0, min(max(HEAD, stop), self.size))
            if digest(data[:HEAD]) != self.checksums.head:
                raise self._replaced()
            self._checked = True
            return data

    def _fetch(self, start: int, stop: int) -> Reply:
        def attempt(backend: Backend) -> Reply:
            reply = backend.read(self.address, start, stop, self.version)
            if len(reply.data) > stop - start:
                raise ignores_ranges(self.address)
            if len(reply.data) < stop - start:
                self.check_size()
                raise OSError(f"short read: {len(reply.data)} of {stop - start} bytes")
            return reply

        try:
            reply = client_of(self.store).fetch(self.address, attempt)
        except FileNotFoundError:
            raise DataError(f"{self.url} is missing") from None
        except Outdated as error:
            self.check_size()
            raise DataError(str(error)) from None
        if self.version is None and (reply.size is None or reply.version is None):
            self.check_size()
        known = self.version if self.version == "" else reply.version or self.version
        self._compare(self.size if reply.size is None else reply.size, known or "")
        return reply

    def _read(self, start: int, stop: int) -> bytes:
        cache = client_of(self.store).cache
        if cache is None or not self.version:  # With no version, a stale page could not be told from a good one.
            return self._fetch(start, stop).data
        name = f"{self.url} {self.size} {self.version}"
        first = start // PAGE
        pages = [cache.get(name, page) for page in range(first, -(-stop // PAGE))]
        missing = [first + i for i, page in enumerate(pages) if page is None]
        if missing:
            reply = self._fetch(missing[0] * PAGE, min((missing[-1] + 1) * PAGE, self.size))
            if reply.version is None:
                self.check_size()  # The bytes belong to this version only if the object still has it.
            for page in missing:
                offset = (page - missing[0]) * PAGE
                pages[page - first] = fresh = reply.data[offset : offset + PAGE]
                cache.put(name, page, fresh)
        return b"".join(filter(None, pages))[start - first * PAGE : stop - first * PAGE]


def _near_head(start: int, stop: int) -> bool:
    """Returns whether the bytes before a range are few enough to come with it."""
    return start <= max(HEAD, stop - start)


def _unsized(address: str, entry: Entry) -> DataError:
    return gzipped(address) if entry.gzipped else DataError(f"the server does not give the size of {shown(address)}")


class _RemoteReader(io.RawIOBase):
    """A remote file as a stream, so that readers of streams get the same retries and cache."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, min(self._position + len(buffer), self._file.size))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
