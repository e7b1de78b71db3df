"""An index's copy in a bucket, from which hosts that start empty fill in their own."""

import logging
import os
from typing import BinaryIO

from jaxstream.storage.addresses import is_http, shown
from jaxstream.storage.client import Store, client_of
from jaxstream.storage.column import runs_of
from jaxstream.storage.files import DataError, File
from jaxstream.storage.listing import find_file
from jaxstream.storage.sealed import BLOCK, values_size

_FETCHED_WHOLE = 16 << 20
_PIECE, _LONGEST = 4, 512  # In blocks: the least and the most that one request asks for.

log = logging.getLogger("jaxstream")


class SharedCopy:
    """Nothing here is trusted, or needed: what comes is checked like any index, and a failure costs only time."""

    def __init__(self, address: str, store: Store) -> None:
        self._address, self._store = address, store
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

    def _copy(self, out: BinaryIO, ranges: list[tuple[int, int]]) -> bool:
        for _ in range(2):  # Hosts that started together may each have uploaded it, the last one just now.
            if self._file is None and not self.exists():
                return False
            assert self._file is not None
            try:
                for first in range(0, len(ranges), 32):
                    reads = [(start, self._file.start(start, stop)) for start, stop in ranges[first : first + 32]]
                    for start, read in reads:
                        os.pwrite(out.fileno(), read.result(), start)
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
        starts = range(values_size(size) if size > _FETCHED_WHOLE else 0, size, _LONGEST * BLOCK)
        return self._copy(out, [(start, min(start + _LONGEST * BLOCK, size)) for start in starts])

    def fill(self, out: BinaryIO, blocks: list[int]) -> bool:
        """Writes these blocks, which ascend, and their neighbours, into their places."""
        runs = runs_of(dict.fromkeys(block // _PIECE for block in blocks), _LONGEST // _PIECE)
        size, piece = values_size(os.fstat(out.fileno()).st_size), _PIECE * BLOCK
        return self._copy(out, [(first * piece, min(stop * piece, size)) for first, stop in runs])

    def upload(self, path: str) -> None:
        if not is_http(self._address):
            try:
                client_of(self._store).request(self._address, lambda backend: backend.put(path, self._address))
            except OSError as error:
                self._warn(error)
