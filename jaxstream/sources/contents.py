"""A record for each file, with the file's bytes."""

from collections.abc import Collection
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.sources.arrays import Files
from jaxstream.sources.fields import unstack
from jaxstream.sources.filelist import FileList
from jaxstream.sources.source import Planned, Source
from jaxstream.storage import job
from jaxstream.storage.addresses import is_remote, shown
from jaxstream.storage.client import Outdated, Store, client_of
from jaxstream.storage.files import DataError
from jaxstream.storage.listing import find_file
from jaxstream.storage.pool import Pending

_ONE_REQUEST = 1 << 30


class WholeFiles(Source):
    """The fields of `Files`, and `data`. Files are fetched on the store's threads, local ones too."""

    fetches_by_plan = True

    def __init__(self, files: FileList, store: Store) -> None:
        self._files, self._store, self.named = files, store, Files(files)

    def __len__(self) -> int:
        return len(self._files)

    def start(self, index: int) -> Pending[bytes]:
        address = self._files[index]
        return client_of(self._store).pool.submit(partial(_content, address, self._store), shown(address))

    def reading(self, indices: Array) -> tuple[Source, Array]:
        return _Reading(self, indices), np.arange(len(indices))

    def columns(self, indices: Array, fields: Collection[str] | None) -> dict[str, Array]:
        return _Reading(self, indices).columns(np.arange(len(indices)), fields)

    def items(self, indices: Array) -> list[Any]:
        return unstack(self.columns(indices, None))

    def file_of(self, index: int) -> str:
        return shown(self._files[index])

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.named.fingerprint, "read")


class _Reading(Planned):
    """Holds each file from when it is announced until it is read."""

    def __init__(self, source: WholeFiles, indices: Array) -> None:
        super().__init__(source, indices)
        self._whole_files = source
        self._pending: dict[int, Pending[bytes]] = {}

    def prefetch(self, indices: Array) -> None:
        for place in indices.tolist():
            if place not in self._pending:
                self._pending[place] = self._whole_files.start(self.indices.item(place))

    def columns(self, indices: Array, fields: Collection[str] | None) -> dict[str, Array]:
        columns = self._whole_files.named.columns(self.indices[indices], fields)
        if fields is None or "data" in fields:
            self.prefetch(indices)
            reads = {place: self._pending.pop(place) for place in dict.fromkeys(indices.tolist())}
            columns["data"] = np.fromiter((reads[place].result() for place in indices.tolist()), object, len(indices))
            job.current.get().bytes_read += sum(map(len, columns["data"]))
        else:
            self._pending.clear()
        return columns

    def items(self, indices: Array) -> list[Any]:
        return unstack(self.columns(indices, None))


def _content(address: str, store: Store) -> bytes:
    try:
        if not is_remote(address):
            with open(address, "rb", buffering=0) as stream:
                return stream.read()
        if store.cache_dir is None and (data := _in_one_request(address, store)) is not None:
            return data
        if file := find_file(address, store):
            return file.read(0, file.size)
    except (FileNotFoundError, IsADirectoryError):
        pass
    raise DataError(f"{shown(address)} is missing, or is not a file; restore it, or list the files again")


def _in_one_request(address: str, store: Store) -> bytes | None:
    """Asks for more than the file can have, which saves asking for its size. None if that did not give all of it."""
    try:
        reply = client_of(store).request(address, lambda backend: backend.read(address, 0, _ONE_REQUEST, None))
    except Outdated:  # An empty file has no first byte.
        return None
    return reply.data if len(reply.data) == reply.size else None
