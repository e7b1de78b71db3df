"""Object stores, through fsspec."""

import io
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any, BinaryIO, TypeVar

from jaxstream import checks
from jaxstream.storage import job
from jaxstream.storage.files import Checksums, DataError, File
from jaxstream.storage.pagecache import PAGE, PageCache
from jaxstream.storage.pool import Pending, Pool

T = TypeVar("T")

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "hf": "hf"}
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "Last-Modified", "LastModified", "mtime", "created")


@dataclass(frozen=True, eq=False, kw_only=True)
class Store:
    """How to reach `gs://`, `s3://`, `hf://` and `https://` files. None of this changes the batches.

    `options` go to the fsspec file system (endpoint, credentials). A request has `timeout` seconds and is
    made up to `attempts` times. With `cache_dir`, what is read is kept on disk, up to `cache_bytes`.
    """

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    concurrency: int = 64
    timeout: float = 60.0
    attempts: int = 6
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int = 10 << 30

    def __post_init__(self) -> None:
        checks.integer("concurrency", self.concurrency, 1, 1024)
        checks.integer("attempts", self.attempts, 1, 100)
        checks.integer("cache_bytes", self.cache_bytes, 1 << 20)
        if not self.timeout > 0:
            raise ValueError(f"timeout is {self.timeout}; it must be a positive number of seconds")

    @cached_property
    def _client(self) -> "Client":
        return Client(self)

    def __getstate__(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self)}


def client_of(store: Store) -> "Client":
    return store._client


class Client:
    """A store's connections, threads and cache in this process."""

    def __init__(self, store: Store) -> None:
        self._store, self.pool = store, Pool(store.concurrency)
        self._systems: dict[str, Any] = {}

    @cached_property
    def cache(self) -> PageCache | None:
        return None if self._store.cache_dir is None else PageCache(self._store.cache_dir, self._store.cache_bytes)

    def _system(self, url: str) -> Any:
        protocol = url.partition("://")[0]
        if protocol not in self._systems:
            needed = _EXTRAS.get(protocol, "remote")
            options = {"use_listings_cache": False, **self._store.options}
            if needed == "s3":  # The client's default of 10 connections would cap the concurrency.
                given = self._store.options.get("config_kwargs", {})
                options["config_kwargs"] = {"max_pool_connections": self._store.concurrency, **given}
            try:
                self._systems[protocol] = checks.extra("fsspec", needed).filesystem(protocol, **options)
            except ImportError as error:
                raise checks.missing_extra(f"the client for {protocol}://", needed) from error
        return self._systems[protocol]

    def call(self, url: str, method: str, *args: Any, **options: Any) -> Any:
        system = self._system(url)
        if system.async_impl and method in ("cat_file", "info"):
            options["timeout"] = self._store.timeout
        return getattr(system, method)(*args, **options)

    def retried(self, url: str, request: Callable[[], T]) -> T:
        """Repeats a request that failed for a passing reason.

        The S3 and GCS clients retry time-outs, resets, 429 and 5xx themselves, so no new attempt starts once
        `timeout` x `attempts` has passed, and theirs count towards it.
        """
        deadline, watcher = time.monotonic() + self._store.timeout * self._store.attempts, job.current.get()
        attempt = 1
        while True:
            try:
                return request()
            except (DataError, ImportError):
                raise
            except Exception as error:
                # fsspec's HTTP client reports any failed look-up as FileNotFoundError, with the cause attached.
                cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
                status = _status(cause or error)
                if isinstance(error, FileNotFoundError) and (status == 404 or not (cause and is_http(url))):
                    raise FileNotFoundError(f"{url} does not exist") from error
                if isinstance(error, PermissionError) or status in (401, 403):
                    raise PermissionError(f"access to {url} is denied: {cause or error}") from error
                if status in (400, 405, 410, 416) or attempt == self._store.attempts or time.monotonic() > deadline:
                    reason = repr(cause or error)
                    raise OSError(f"a request for {url} failed ({attempt} attempts): {reason}") from error
            watcher.cancelled.wait(min(0.05 * 2**attempt, 5) * _jitter.uniform(0.5, 1))
            watcher.check()
            attempt += 1

    def request(self, url: str, method: str, *args: Any, **options: Any) -> Any:
        return self.retried(url, lambda: self.call(url, method, *args, **options))


_first_use = [threading.Lock() for _ in range(256)]
_jitter = random.Random()  # Its own generator: the user's seeded one must not move.


def _status(error: BaseException) -> int | None:
    """The HTTP status, where aiohttp or the Hugging Face client keeps it."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def remote_stat(url: str, info: Mapping[str, Any]) -> tuple[int, str]:
    """The size and version in an fsspec listing. The version is "" if the store gives none."""
    if info.get("size") is None:
        raise DataError(f"the server does not give the size of {url}")
    return int(info["size"]), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


class RemoteFile(File):
    remote = True

    def __init__(
        self, store: Store, url: str, size: int, version: str | None, checksums: Checksums | None = None
    ) -> None:
        super().__init__(url, size, version, checksums)
        self.store = store

    def check(self) -> None:
        if not self._checked:
            # A batch's many requests would otherwise each make the first-use check.
            with _first_use[hash(self.url) % len(_first_use)]:
                super().check()

    def _stat(self) -> tuple[int, str]:
        return remote_stat(self.url, client_of(self.store).request(self.url, "info", self.url))

    def open(self, buffer: int = 1 << 16) -> BinaryIO:
        return io.BufferedReader(_Stream(self), buffer)

    def start(self, start: int, stop: int) -> Pending[bytes]:
        """Begins a read in the background."""
        return client_of(self.store).pool.submit(partial(self.read, start, stop), self.url)

    def _fetch(self, start: int, stop: int) -> bytes:
        def request() -> bytes:
            data = client_of(self.store).call(self.url, "cat_file", self.url, start=start, end=stop)
            if len(data) > stop - start:
                raise DataError(f"the server of {self.url} ignores byte ranges; copy the file to one that does not")
            if len(data) < stop - start:
                self.check_size()
                raise OSError(f"short read: {len(data)} of {stop - start} bytes")
            return data

        try:
            return client_of(self.store).retried(self.url, request)
        except FileNotFoundError:
            raise DataError(f"{self.url} is missing") from None

    def _read(self, start: int, stop: int) -> bytes:
        cache = client_of(self.store).cache
        if cache is None or not self.version:  # With no version, a stale page could not be told from a good one.
            return self._fetch(start, stop)
        name = f"{self.url} {self.size} {self.version}"
        first = start // PAGE
        pages = [cache.get(name, page) for page in range(first, -(-stop // PAGE))]
        missing = [first + i for i, page in enumerate(pages) if page is None]
        if missing:
            data = self._fetch(missing[0] * PAGE, min((missing[-1] + 1) * PAGE, self.size))
            self.check_size()  # The bytes belong to this version only if the object still has it.
            for page in missing:
                offset = (page - missing[0]) * PAGE
                pages[page - first] = fresh = data[offset : offset + PAGE]
                cache.put(name, page, fresh)
        return b"".join(filter(None, pages))[start - first * PAGE : stop - first * PAGE]


class _Stream(io.RawIOBase):
    """A remote file as a stream, so that readers of streams get the same retries and cache."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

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
