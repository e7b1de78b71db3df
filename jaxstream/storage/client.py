"""A store's connections, threads and cache in one process, and what a failed request means."""

import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from jaxstream import checks
from jaxstream.perprocess import per_process
from jaxstream.storage import job
from jaxstream.storage.addresses import scrubbed, shown
from jaxstream.storage.backends.base import Backend, Entry
from jaxstream.storage.backends.gcs import GcsBackend
from jaxstream.storage.backends.http import HttpBackend
from jaxstream.storage.backends.hub import HubBackend
from jaxstream.storage.backends.s3 import S3Backend
from jaxstream.storage.files import DataError
from jaxstream.storage.pagecache import PageCache
from jaxstream.storage.pool import Pool

T = TypeVar("T")

_BACKENDS: dict[str, type[Backend]] = {
    "http": HttpBackend,
    "https": HttpBackend,
    "s3": S3Backend,
    "s3a": S3Backend,
    "gs": GcsBackend,
    "gcs": GcsBackend,
    "hf": HubBackend,
}

_jitter = random.Random()  # Its own generator: the user's seeded one must not move.


@dataclass(frozen=True, eq=False, kw_only=True)
class Store:
    """How to reach files at `gs://`, `s3://`, `hf://` and `https://` addresses, and where to cache what is read.

    Pass it as `store=` to any call that takes paths. Without one, these defaults hold, and each client finds its
    credentials in its usual places. No setting changes the batches, and making a store makes no connection.

    Args:
        options: Keyword arguments for the fsspec file system, such as `endpoint_url`, `anon` or credentials.
        concurrency: The most reads that are in flight at once, from 1 to 1,024.
        timeout: The seconds that one request may take.
        attempts: How many times a request is made before its failure is an error, from 1 to 100.
        cache_dir: A folder on a local disk in which the bytes that are read are kept, for later epochs and runs.
            By default they are not kept.
        cache_bytes: The most that `cache_dir` may hold, at least 1 MiB. Processes that share the folder must agree
            on it.
        index_dir: A folder, on a shared disk or in a bucket, for what a first start learns of the files: their
            headers, fingerprints and indexes. Later starts, on any host, read it from there. By default it is
            `$JAXSTREAM_CACHE`, or else `jaxstream` in the user's cache folder.

    Examples:
        >>> store = js.Store(options={"anon": True}, cache_dir=folder / "cache")
        >>> corpus = js.open_tokens("s3://my-bucket/web", store=store)  # doctest: +SKIP
    """

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    concurrency: int = 128
    timeout: float = 60.0
    attempts: int = 6
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int = 10 << 30
    index_dir: str | os.PathLike[str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        checks.integer("concurrency", self.concurrency, 1, 1024)
        checks.integer("attempts", self.attempts, 1, 100)
        checks.integer("cache_bytes", self.cache_bytes, 1 << 20)
        if not self.timeout > 0:
            raise ValueError(f"timeout is {self.timeout}; it must be a positive number of seconds")

    @per_process
    def _client(self) -> "Client":
        return Client(self)


def client_of(store: Store) -> "Client":
    """Returns the store's client in this process."""
    return store._client


class Outdated(OSError):
    """The store no longer has the version, or the range, that was asked for."""


class Client:
    """A store's threads, connections and disk cache in one process."""

    def __init__(self, store: Store) -> None:
        self.pool = Pool(store.concurrency, linger=0.25)
        self._store = store
        self._backends: dict[str, Backend] = {}
        self._locks: dict[str, threading.Lock] = {}

    @cached_property
    def cache(self) -> PageCache | None:
        return None if self._store.cache_dir is None else PageCache(self._store.cache_dir, self._store.cache_bytes)

    def lock(self, name: str) -> threading.Lock:
        return self._locks.setdefault(name, threading.Lock())

    def _backend(self, address: str) -> Backend:
        protocol = address.partition("://")[0]
        store = self._store
        if protocol not in self._backends:
            with self.lock(protocol):
                if protocol not in self._backends:
                    backend = _BACKENDS.get(protocol, Backend)
                    self._backends[protocol] = backend(protocol, store.options, store.timeout, store.concurrency)
        return self._backends[protocol]

    def request(self, address: str, attempt: Callable[[Backend], T]) -> T:
        """Makes a request, and repeats it if it fails for a passing reason.

        The S3 client retries time-outs, resets, 429 and 5xx itself, so no new attempt starts once `timeout` x
        `attempts` has passed, and its own count towards that.
        """
        store = self._store
        caller = job.current.get()
        deadline = time.monotonic() + store.timeout * store.attempts
        attempts = 1
        while True:
            try:
                return attempt(self._backend(address))
            except (DataError, ImportError):
                raise
            except Exception as error:
                last = attempts == store.attempts or time.monotonic() > deadline
                failure = self._failure(address, error, attempts, last)
            if failure is not None:
                raise failure  # Out here, it has no context: a client's own error holds the request's headers.
            caller.cancelled.wait(min(0.05 * 2**attempts, 5) * _jitter.uniform(0.5, 1))
            caller.check()
            attempts += 1

    def _failure(self, address: str, error: Exception, attempts: int, last: bool) -> OSError | None:
        """Returns the error to raise, or None to try again."""
        status = _status(error)
        url = shown(address)
        reason = scrubbed(" ".join(str(error).split()) or "no reply", address, self._store.options)[:600]
        if isinstance(error, FileNotFoundError) or status == 404:
            # The Hub says the same of a private repository, so it adds a hint to log in.
            hint = f": {reason}" if url.startswith("hf://") and error.__cause__ else ""
            return FileNotFoundError(f"{url} does not exist{hint}")
        if isinstance(error, PermissionError) or status in (401, 403):
            return PermissionError(f"access to {url} is denied: {reason}")
        if status in (412, 416):
            return Outdated(f"{url} has changed since it was opened")
        if last or status in (400, 405, 410):
            return OSError(f"a request for {url} failed ({attempts} attempts): {type(error).__name__}: {reason}")
        return None

    def stat(self, address: str) -> Entry:
        return self.request(address, lambda backend: backend.stat(address))

    def entries(
        self, folder: str, stem: str = "", *, deep: bool = False, pages: int = checks.LIMIT
    ) -> list[Entry] | None:
        """Returns all of a folder's entries whose names start with `stem`, or None if they need more `pages`.

        The objects that consoles make to stand for empty folders are left out.
        """
        found: list[Entry] = []
        cursor = None
        for _ in range(pages):
            try:
                entries, cursor = self.request(folder, lambda backend, at=cursor: backend.page(folder, stem, deep, at))  # type: ignore[misc]
            except FileNotFoundError:
                if cursor is None:
                    return []
                raise OSError(f"{shown(folder)} vanished while it was being listed") from None
            found += (entry for entry in entries if entry.name.startswith(stem) and entry.name[-1:] not in ("", "/"))
            if cursor is None:
                return found
        return None


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status, wherever each client keeps it."""
    if isinstance(error, OSError) and str(error).startswith("Forbidden"):  # gcsfs
        return 403
    if FileExistsError in (type(error), type(error.__cause__)):  # gcsfs
        return 412
    boto = getattr(error.__cause__, "response", None)
    places = (
        getattr(error, "status", None),
        vars(error).get("code"),
        getattr(getattr(error, "response", None), "status_code", None),
        boto.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(boto, dict) else None,
    )
    return next((status for status in places if isinstance(status, int)), None)
