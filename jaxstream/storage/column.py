"""An array of integers that lies in a file."""

import os
import threading
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from cachetools import LRUCache

from jaxstream.checks import Array
from jaxstream.storage.files import File

_PAGE = 512  # Small, because a remote index is searched, and each probe should cost far less than a row.
_MAX_RUN = 1 << 14
_READ_WHOLE = 16 << 10  # A column this small costs less in one request than in a few probes.

_pages: LRUCache[tuple[object, int], bytes] = LRUCache(1 << 16)
_pages_lock = threading.Lock()


def _after_fork() -> None:
    """Another thread may have been halfway through a change."""
    global _pages, _pages_lock
    _pages, _pages_lock = LRUCache(_pages.maxsize), threading.Lock()


os.register_at_fork(after_in_child=_after_fork)


def runs_of(numbers: Iterable[int], longest: int) -> list[list[int]]:
    """[first, stop] for each run of consecutive numbers, which is cut at `longest`. The numbers ascend."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number and number - runs[-1][0] < longest:
            runs[-1][1] += 1
        else:
            runs.append([number, number + 1])
    return runs


class Column:
    """`count` little-endian values of `dtype`, from byte `offset`, which need not be aligned.

    Once the file is mapped, `values` is all of them and `address` is where they start. Until then it is 0.
    """

    def __init__(self, file: File, offset: int, dtype: Any, count: int) -> None:
        self.file, self.offset, self.dtype, self.count = file, offset, np.dtype(dtype), count
        self.kind = self.dtype.itemsize * (-1 if self.dtype.kind == "i" else 1)  # Bytes a value, negative if signed.
        self.values: Array | None = None
        self.address, self._identity = 0, object()

    def byte(self, index: int) -> int:
        return self.offset + index * self.dtype.itemsize

    def mapped(self) -> Array | None:
        """All the values, if the file can be mapped."""
        if self.values is None and (whole := self.file.mapped()) is not None:
            self.values = whole.view(self.offset, self.byte(self.count), self.dtype)
            self.address = whole.address + self.offset
        self.file.check_map(time.monotonic())
        return self.values

    def __getitem__(self, part: slice) -> Array:
        """Values [start, stop), read-only."""
        if (values := self.mapped()) is not None:
            return values[part]
        return np.frombuffer(self.file.read(self.byte(part.start), self.byte(part.stop)), self.dtype)

    def take(self, indices: Array) -> Array:
        """The values at scattered indices. Those that are not mapped come in small pages, and are remembered."""
        if (values := self.mapped()) is not None:
            return values[indices]
        per_page = _PAGE // self.dtype.itemsize
        pages, which = np.unique(indices // per_page, return_inverse=True)
        data = b"".join(page.ljust(_PAGE, b"\0") for page in self._fetch(pages.tolist()))
        return np.frombuffer(data, self.dtype)[which * per_page + indices % per_page]

    def _fetch(self, wanted: list[int]) -> list[bytes]:
        with _pages_lock:
            known = {page: _pages.get((self._identity, page), b"") for page in wanted}
        missing, size = [page for page, data in known.items() if not data], self.count * self.dtype.itemsize
        runs = runs_of(range(-(-size // _PAGE)) if missing and size <= _READ_WHOLE else missing, _MAX_RUN)
        end = self.byte(self.count)
        reads = [self.file.start(self.offset + a * _PAGE, min(self.offset + b * _PAGE, end)) for a, b in runs]
        for (first, stop), read in zip(runs, reads, strict=True):
            data = read.result()
            fresh = {page: data[(page - first) * _PAGE : (page - first + 1) * _PAGE] for page in range(first, stop)}
            known.update(fresh)
            with _pages_lock:
                _pages.update(((self._identity, page), content) for page, content in fresh.items())
        return [known[page] for page in wanted]

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.file, self.offset, self.dtype, self.count)
