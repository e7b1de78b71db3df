"""What is asked of every store, and the answers for one that is known only as an fsspec file system."""

import datetime
import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxstream import checks
from jaxstream.storage.addresses import shown
from jaxstream.storage.files import TRUSTED_SECONDS, DataError

_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "xet_hash", "LastModified", "mtime", "created")

# fsspec shares a file system among equal options, and drops them all in a forked child. Closing a connection
# there would take it out of the parent's event loop too, so they are held for good.
_shared_systems: dict[int, Any] = {}


class Entry(NamedTuple):
    """A file or folder in a store. `version` is "" if the store gives none, and `size` None if it is unknown."""

    name: str
    size: int | None = None
    version: str = ""
    folder: bool = False
    gzipped: bool = False


class Reply(NamedTuple):
    """Bytes of a file, and its size and version if the reply told them."""

    data: bytes
    size: int | None = None
    version: str | None = None


class Status(Exception):
    """An HTTP reply that is not a success."""

    def __init__(self, status: int, reason: str, headers: Mapping[str, str]) -> None:
        super().__init__(f"{status} {reason}".strip())
        self.status = status
        self.headers = headers


class Backend:
    """Each call is one attempt. A failure is raised as it comes, and `Client` decides what it means."""

    extra = "remote"
    complete_listings = True
    """Whether a name that a listing lacks is sure not to exist."""

    def __init__(self, protocol: str, options: Mapping[str, Any], timeout: float, concurrency: int) -> None:
        self.timeout = timeout
        self.concurrency = concurrency
        self._trusted_until: dict[str, float] = {}
        try:
            fsspec = checks.extra("fsspec", self.extra)
            self.system = fsspec.filesystem(protocol, **self._options({"use_listings_cache": False, **options}))
        except ImportError as error:
            raise checks.missing_extra(f"the client for {protocol}://", self.extra) from error
        if self.system.async_impl and not options.get("skip_instance_cache"):
            _shared_systems[id(self.system)] = self.system

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        return given

    def _limit(self) -> dict[str, float]:
        return {"timeout": self.timeout} if self.system.async_impl else {}

    def _wait(self, call: Any, *args: Any, timeouts: int = 1) -> Any:
        """Runs a coroutine function on the file system's event loop, for at most that many times the time-out."""
        import asyncio  # Slow to import, and local files do without it.

        future = asyncio.run_coroutine_threadsafe(call(*args), self.system.loop)
        try:
            return future.result(self.timeout * timeouts)
        finally:
            future.cancel()

    def pin(self, address: str, pins: dict[str, str]) -> str:
        """Returns an address that means today's content for good, if there is one. `pins` keeps a set in step."""
        return address

    def stat(self, address: str) -> Entry:
        """Returns what the store knows of an address. Raises FileNotFoundError."""
        return entry_of("", self.system.info(address, **self._limit()))

    def page(self, folder: str, stem: str, deep: bool, cursor: Any) -> tuple[list[Entry], Any]:
        """Returns some of a folder's entries, and the cursor for the next page or None.

        Names that do not start with `stem` may be left out. With `deep`, a subfolder's files may stand for it.
        """
        return self._inside(folder, self.system.ls(folder, detail=True)), None

    def _inside(self, folder: str, infos: list[dict[str, Any]]) -> list[Entry]:
        from fsspec.core import strip_protocol

        prefix = f"{strip_protocol(folder).strip('/')}/".lstrip("/")
        named = ((info["name"].strip("/"), info) for info in infos)
        return [entry_of(name[len(prefix) :], info) for name, info in named if name.startswith(prefix) and name]

    def read(self, address: str, start: int, stop: int, version: str | None) -> Reply:
        """Returns the bytes [start, stop), of that `version` only if the store can be told so.

        fsspec's reads do not say which version they read. So that is asked for afterwards, at most once a second.
        """
        data = self.system.cat_file(address, start=start, end=stop, **self._limit())
        now = time.monotonic()
        if version is not None and now < self._trusted_until.get(address, 0):
            return Reply(data)
        entry = self.stat(address)
        if version is not None and entry.version == version:
            self._trusted_until[address] = now + TRUSTED_SECONDS
        return Reply(data, entry.size, entry.version)

    def put(self, path: str, address: str) -> None:
        self.system.put_file(path, address)

    def put_over(self, path: str, address: str, version: str | None) -> None:
        """Uploads only in place of that `version`, or with None of nothing, if the store can be told so."""
        self.put(path, address)

    def remove(self, address: str) -> None:
        self.system.rm_file(address)


def entry_of(name: str, info: Mapping[str, Any]) -> Entry:
    key = next((key for key in _VERSION_KEYS if info.get(key)), None)
    version = "" if key is None else info[key]
    if key == "created" and isinstance(version, datetime.datetime):  # memory:// gives a number in its listings.
        version = version.timestamp()
    folder = info["type"] != "file" or info["name"].endswith("/")
    return Entry(name, None if info.get("size") is None else int(info["size"]), str(version), folder)


def range_header(start: int, stop: int) -> dict[str, str]:
    """Returns the headers that ask for a range. They forbid compression, which would make it one of other bytes."""
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def is_encoded(headers: Mapping[str, str]) -> bool:
    return headers.get("Content-Encoding", "").lower() not in ("", "identity")


def size_in_reply(address: str, start: int, stop: int, status: int, headers: Mapping[str, str]) -> int | None:
    """Returns the whole file's size, if the reply gives it. Refuses a reply that is not the range asked for."""
    if is_encoded(headers):
        raise gzipped(address)
    if status != 206:
        if start or int(headers.get("Content-Length", 0)) > stop:
            raise ignores_ranges(address)
        return None
    sent = headers.get("Content-Range")
    if sent is None:
        return None
    span = re.fullmatch(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", sent.strip())
    if not span or int(span[1]) != start or int(span[2]) >= stop:
        raise OSError(f"bytes {start}-{stop - 1} were asked for, and the reply's Content-Range is {sent!r}")
    return None if span[3] == "*" else int(span[3])


def ignores_ranges(address: str) -> DataError:
    return DataError(f"the server of {shown(address)} ignores byte ranges; copy the file to one that does not")


def gzipped(address: str) -> DataError:
    return DataError(
        f"{shown(address)} is stored or served with a Content-Encoding such as gzip, so it cannot be read by "
        "byte range; upload it again without one (with no -z, -Z or --gzip-local flag)"
    )
