"""A store's connections, threads and cache in one process, and the attempts at each request."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from jaxstream import checks
from jaxstream.perprocess import PerProcess, per_process
from jaxstream.storage import job
from jaxstream.storage.addresses import names_version, shown
from jaxstream.storage.backends.base import Backend, Entry
from jaxstream.storage.backends.gcs import GcsBackend
from jaxstream.storage.backends.http import HttpBackend
from jaxstream.storage.backends.hub import HubBackend
from jaxstream.storage.backends.s3 import S3Backend
from jaxstream.storage.failures import Failure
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

_ATTEMPTS = 6  # For a failure that is no outage.
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_WARN_AFTER = 2.0
_CALM = 60.0  # An outage is over when no request has waited long for this many seconds, and one time-out.

_jitter = random.Random()  # Its own generator: the user's seeded one must not move.
# For each host that has had an outage, when the last long wait for it ends.
_last_waits: PerProcess[tuple[threading.Lock, dict[str, float]]] = PerProcess()

log = logging.getLogger("jaxstream")


@dataclass(frozen=True, eq=False, kw_only=True)
class Store:
    """How to reach files at `gs://`, `s3://`, `hf://` and `https://` addresses, and where to cache what is read.

    Pass it as `store=` to any call that takes paths. Without one, these defaults hold, and each client finds its
    credentials in its usual places. No setting changes the batches, and making a store makes no connection.

    Keys in `options` are the only ones that are sent. Requests follow `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`. The
    disk cache keeps pages of 256 KiB, each with a checksum and its object's version, so it does not keep objects that
    have none.

    An entry of the index cache is named for its files' sizes and versions, and a damaged one is built again. Nothing is
    ever removed from it. If hosts start together, one builds an entry on a shared disk, but each does in a bucket. A
    host that may not write there warns, and goes on.

    Args:
        options: Keyword arguments for the fsspec file system, such as `endpoint_url`, `anon` or credentials.
        concurrency: The most reads that are in flight at once, from 1 to 1,024.
        timeout: The seconds that one request may take.
        attempts: How many times a request is made before its failure is an error, from 1 to 100. By default a
            request waits up to 10 minutes for a store that is busy or down, and any other failure gets 6 attempts.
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
    attempts: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int = 10 << 30
    index_dir: str | os.PathLike[str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        checks.integer("concurrency", self.concurrency, 1, 1024)
        if self.attempts is not None:
            checks.integer("attempts", self.attempts, 1, 100)
        checks.integer("cache_bytes", self.cache_bytes, 1 << 20)
        if not self.timeout > 0:
            raise ValueError(f"timeout is {self.timeout}; it must be a positive number of seconds")

    @per_process
    def _client(self) -> "Client":
        return Client(self, self._answered)

    @cached_property
    def _answered(self) -> set[str]:
        """The hosts and buckets that are known to exist. It is pickled, so that a worker knows them too."""
        return set()


def client_of(store: Store) -> "Client":
    """Returns the store's client in this process."""
    return store._client


class Client:
    """A store's threads, connections and disk cache in one process."""

    def __init__(self, store: Store, answered: set[str]) -> None:
        self.pool = Pool(store.concurrency, linger=0.25)
        self._store = store
        self._answered = answered
        self._backends: dict[str, Backend] = {}
        self._locks: dict[str, threading.Lock] = {}

    @per_process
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
        """Makes a request, and repeats it with growing pauses if it fails for a passing reason.

        Ctrl-C, or cancelling the caller's job, ends a pause at once.
        """
        store = self._store
        began = time.monotonic()
        left = store.attempts or _ATTEMPTS
        longest = _FIRST_PAUSE
        attempts = 0
        while True:
            attempts += 1
            try:
                return attempt(self._backend(address))
            except (DataError, ImportError):
                raise
            except Exception as error:
                failure = Failure(error, address, store.options)
            # Out here, an error has no context, which would hold the request's headers.
            refusal = failure.refusal(attempts)
            if refusal is not None:
                raise refusal
            patience = 0 if store.attempts else failure.patience(answered=_host(address) in self._answered)
            if not patience:
                left -= 1
            deadline = began + (patience or store.timeout * (attempts + left))
            now = time.monotonic()
            if not left or now >= deadline:
                raise failure.last(attempts)
            pause = min(failure.retry_after + longest * _jitter.uniform(0.5, 1), deadline - now)
            longest = min(2 * longest, _LONGEST_PAUSE)
            caller = job.current.get()
            caller.check()
            if patience and now + pause > began + _WARN_AFTER:
                self._warn_once(address, failure, patience, now + pause)
            caller.cancelled.wait(pause)
            caller.check()

    def _warn_once(self, address: str, failure: Failure, patience: float, until: float) -> None:
        """Tells of an outage once, however many requests wait for it, and through however many equal stores."""
        name = f"{_host(address)} {self._store.options}"
        lock, waits = _last_waits.get(lambda: (threading.Lock(), {}))
        with lock:
            is_new = name not in waits or time.monotonic() > waits[name] + self._store.timeout + _CALM
            waits[name] = max(waits.get(name, until), until)
        if is_new:
            message = "%s is failing (%s); waiting up to %.0f s for it"
            log.warning(message, _host(address), failure, patience, extra={"once": True})

    def fetch(self, address: str, attempt: Callable[[Backend], T]) -> T:
        """Makes a request that the store itself must answer. After that, a failure to reach it is an outage."""
        reply = self.request(address, attempt)
        self._answered.add(_host(address))
        return reply

    def stat(self, address: str) -> Entry:
        return self.fetch(address, lambda backend: backend.stat(address))

    def entries(
        self, folder: str, stem: str = "", *, deep: bool = False, pages: int = checks.LIMIT
    ) -> list[Entry] | None:
        """Returns all of a folder's entries whose names start with `stem`, or None if they need more `pages`.

        The objects that consoles make to stand for empty folders are left out.
        """
        if names_version(folder):
            return []
        found: list[Entry] = []
        cursor = None
        for _ in range(pages):
            try:
                entries, cursor = self.fetch(folder, lambda backend, at=cursor: backend.page(folder, stem, deep, at))  # type: ignore[misc]
            except FileNotFoundError:
                if cursor is None:
                    return []
                raise OSError(f"{shown(folder)} vanished while it was being listed") from None
            found += (entry for entry in entries if entry.name.startswith(stem) and entry.name[-1:] not in ("", "/"))
            if cursor is None:
                return found
        return None


def _host(address: str) -> str:
    """Returns the address up to its host or bucket, without any login."""
    return shown("/".join(address.partition("?")[0].split("/", 3)[:3]))
