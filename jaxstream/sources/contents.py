"""A record for each file, with the file's bytes."""

from collections.abc import Collection, Iterator
from functools import cached_property, partial

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.sources.arrays import Files
from jaxstream.sources.fields import Spec
from jaxstream.sources.filelist import FileList
from jaxstream.sources.loaded import Columns, Loaded
from jaxstream.sources.source import BlockSource
from jaxstream.storage import job
from jaxstream.storage.addresses import is_remote, shown
from jaxstream.storage.blocks import Blocks
from jaxstream.storage.client import Outdated, Store, client_of
from jaxstream.storage.files import DataError
from jaxstream.storage.listing import find_file
from jaxstream.storage.pool import Pending

_ONE_REQUEST = 1 << 30


class WholeFiles(BlockSource):
    """The fields of `Files`, and `data`."""

    fetches_by_plan = True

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
        return _Contents(self._files, indices, self._store), np.arange(len(indices))

    def take(self, indices: Array, parts: Iterator[tuple[bytes, Array]], fields: Collection[str] | None) -> Loaded:
        columns = self._named.columns(indices, fields)
        if fields is None or "data" in fields:
            columns["data"] = np.empty(len(indices), object)
            for data, places in parts:
                columns["data"][places] = np.array(data, object)
                job.current.get().bytes_read += len(data)
        return Columns(columns)

    def file_of(self, index: int) -> str:
        return shown(self._files[index])

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._named.fingerprint, "read")


class _Contents(Blocks[bytes]):
    """Block i is all of the file `files[indices[i]]`. Files are fetched on the store's threads, local ones too."""

    concurrent = True

    def __init__(self, files: FileList, indices: Array, store: Store) -> None:
        self._files = files
        self._indices = indices
        self._store = store

    def load(self, number: int) -> bytes:
        return _content(self._files[self._indices.item(number)], self._store)

    def describe(self, number: int) -> str:
        return shown(self._files[self._indices.item(number)])

    def start(self, number: int) -> Pending[bytes]:
        return client_of(self._store).pool.submit(partial(self.load, number), self.describe(number))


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
