"""A record for each file, with the file's bytes."""

import contextlib
import os
from collections.abc import Collection, Iterator
from functools import cached_property, partial

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.perprocess import per_process
from jaxstream.sources.arrays import Files
from jaxstream.sources.fields import Spec
from jaxstream.sources.filelist import FileList, as_listed
from jaxstream.sources.loaded import Columns, Loaded
from jaxstream.sources.source import BlockSource
from jaxstream.storage import job
from jaxstream.storage.addresses import is_remote, shown
from jaxstream.storage.backends.base import Reply
from jaxstream.storage.blocks import Blocks
from jaxstream.storage.client import Store, client_of
from jaxstream.storage.failures import Outdated
from jaxstream.storage.files import DataError, LocalFile, local_stat
from jaxstream.storage.listing import find_file
from jaxstream.storage.pool import Pending
from jaxstream.storage.remote import RemoteFile

_ONE_REQUEST = 1 << 30


class WholeFiles(BlockSource):
    """The fields of `Files`, and `data`."""

    def __init__(self, files: FileList, store: Store) -> None:
        self._files = files
        self._store = store
        self._named = Files(files)

    def __len__(self) -> int:
        return len(self._files)

    @property
    def spec(self) -> dict[str, Spec]:
        return {**self._named.spec, "data": Spec((), np.dtype(object))}

    def blocks_of(self, indices: Array) -> tuple[Blocks[bytes], Array]:
        return _Contents(self, indices, self._store), np.arange(len(indices))

    def take(self, indices: Array, parts: Iterator[tuple[bytes, Array]], fields: Collection[str] | None) -> Loaded:
        columns = self._named.columns(indices, fields)
        if fields is None or "data" in fields:
            columns["data"] = np.empty(len(indices), object)
            for data, places in parts:
                columns["data"][places.item()] = data  # Each need has a block of its own.
                job.current.get().bytes_read += len(data)
        return Columns(columns)

    def content(self, index: int) -> bytes:
        """Returns a file's bytes. Raises `DataError` if it is not as it was when it was listed or first read."""
        address = self._files[index]
        listed = as_listed(self._files, index)
        if listed is not None:
            return RemoteFile(self._store, address, *listed).read(0, listed[0])
        reply = _remote_content(address, self._store) if is_remote(address) else _local_content(address)
        if reply is None:
            raise DataError(f"{shown(address)} is missing, or is not a file; restore it, or list the files again")
        stamp = _stamp(len(reply.data), reply.version)
        if self._stamps[index] not in (0, stamp):
            raise DataError(f"{shown(address)} has changed since it was opened; restore it, or list the files again")
        self._stamps[index] = stamp
        return reply.data

    @per_process
    def _stamps(self) -> Array:
        """The stamp that each file had when this process first read it, or 0."""
        return np.zeros(len(self), np.int64)

    def file_of(self, index: int) -> str:
        return shown(self._files[index])

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._named.fingerprint, "read")


class _Contents(Blocks[bytes]):
    """Block i is all of the source's file `indices[i]`. Files are fetched on the store's threads, local ones too."""

    concurrent = True

    def __init__(self, source: WholeFiles, indices: Array, store: Store) -> None:
        self._source = source
        self._indices = indices
        self._store = store

    def load(self, number: int) -> bytes:
        return self._source.content(self._indices.item(number))

    def describe(self, number: int) -> str:
        return self._source.file_of(self._indices.item(number))

    def start(self, number: int) -> Pending[bytes]:
        return client_of(self._store).pool.submit(partial(self.load, number), self.describe(number))


def _stamp(size: int, version: str | None) -> int:
    """Returns a number other than 0 that changes when a file does. A proxy may weaken an ETag, which is no change."""
    return hash((size, (version or "").removeprefix("W/"))) or 1


def _local_content(path: str) -> Reply | None:
    try:
        size, version = local_stat(os.stat(path))
        return Reply(LocalFile(path, size, version).read(0, size), size, version)
    except (FileNotFoundError, IsADirectoryError):
        return None


def _remote_content(address: str, store: Store) -> Reply | None:
    """Asks for more than the file can have, which saves asking for its size, unless that does not give all."""
    try:
        if store.cache_dir is None:
            with contextlib.suppress(Outdated):  # An empty file has no first byte.
                reply = client_of(store).fetch(address, lambda backend: backend.read(address, 0, _ONE_REQUEST, None))
                if len(reply.data) == reply.size:
                    return reply
        file = find_file(address, store)
    except (FileNotFoundError, IsADirectoryError):
        return None
    return None if file is None else Reply(file.read(0, file.size), file.size, file.version)
