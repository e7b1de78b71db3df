"""An index's copy in a bucket, from which hosts that start empty fill in their own."""

import logging
import os
from typing import BinaryIO

import numpy as np

from jaxstream.checks import Array
from jaxstream.storage.addresses import is_http, shown
from jaxstream.storage.client import Store, client_of
from jaxstream.storage.files import DataError, File
from jaxstream.storage.listing import find_file
from jaxstream.storage.ranges import Ranges, merge
from jaxstream.storage.sealed import BLOCK, values_size

_FETCHED_WHOLE = 16 << 20
_PIECE = 4 * BLOCK  # The least that one request asks for.
_AT_ONCE = 32  # Requests.

log = logging.getLogger("jaxstream")


class SharedCopy:
    """Nothing here is trusted, or needed: what comes is checked like any index, and a failure costs only time."""

    def __init__(self, address: str, store: Store) -> None:
        self._address = address
        self._store = store
        self._file: File | None = None
        self._warned = False

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            log.warning("cannot share the index %s (%s); this host goes on with its own", shown(self._address), error)

    def exists(self) -> bool:
        try:
            self._file = find_file(self._address, self._store, guess=True)
        except (OSError, DataError) as error:
            self._file = None
            self._warn(error)
        return self._file is not None

    def _copy(self, out: BinaryIO, starts: Array, size: int) -> bool:
        """Writes the pieces that begin at `starts`, up to byte `size`, into their places. Returns whether it could."""
        merged = merge(0 * starts, starts, np.minimum(starts + _PIECE, size))
        requests = list(range(len(merged.starts)))
        for _ in range(2):  # Hosts that started together may each have uploaded it, the last one just now.
            if self._file is None and not self.exists():
                return False
            assert self._file is not None
            try:
                ranges = Ranges([self._file], merged)
                for first in range(0, len(requests), _AT_ONCE):
                    for start, data in ranges.many(requests[first : first + _AT_ONCE]):
                        os.pwrite(out.fileno(), data, start)
                return True
            except DataError:
                self._file = None
            except OSError as error:
                self._warn(error)
                return False
        return False

    def begin(self, out: BinaryIO) -> bool:
        """Writes a small index whole. Of a large one it writes the checksums, and leaves a hole for the values."""
        if not self.exists() or self._file is None:
            return False
        size = self._file.size
        return self._copy(out, np.arange(values_size(size) if size > _FETCHED_WHOLE else 0, size, _PIECE), size)

    def fill(self, out: BinaryIO, blocks: list[int]) -> bool:
        """Writes these blocks of values, and their neighbours, into their places."""
        starts = np.unique(np.array(blocks) * BLOCK // _PIECE) * _PIECE
        return self._copy(out, starts, values_size(os.fstat(out.fileno()).st_size))

    def upload(self, path: str) -> None:
        if not is_http(self._address):
            try:
                client_of(self._store).request(self._address, lambda backend: backend.put(path, self._address))
            except OSError as error:
                self._warn(error)
