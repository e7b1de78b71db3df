"""An array of integers that lies in a file."""

import threading
from collections import OrderedDict
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.storage.files import File, LocalFile
from jaxstream.storage.remote import RemoteFile

_PAGE = 512  # Small, because a remote index is searched, and each probe should cost far less than a row.
_MAX_PAGES = 1 << 16
_MAX_RUN = 1 << 14

_pages: OrderedDict[tuple[object, int], bytes] = OrderedDict()
_pages_lock = threading.Lock()


class Column:
    """`count` little-endian values of `dtype`, from byte `offset`, which need not be aligned."""

    def __init__(self, file: File, offset: int, dtype: Any, count: int) -> None:
        self.file, self.offset, self.dtype, self.count = file, offset, np.dtype(dtype), count
        self.view: memoryview | None = None
        self._identity = object()

    def byte(self, index: int) -> int:
        return self.offset + index * self.dtype.itemsize

    def typed(self, data: bytes | memoryview) -> memoryview:
        code: Any = self.dtype.char
        return memoryview(data).cast(code)

    def __getitem__(self, part: slice) -> memoryview:
        """Values [start, stop), as a memoryview, which slices and joins several times faster than an array."""
        if self.view is None and (whole := self.file.mapped()) is not None:
            self.view = self.typed(whole[self.offset : self.byte(self.count)])
        if self.view is not None:
            return self.view[part]
        return self.typed(self.file.read(self.byte(part.start), self.byte(part.stop)))

    def array(self, start: int, stop: int) -> Array:
        return np.frombuffer(self[start:stop], self.dtype)

    def local(self) -> Array | None:
        """All the values, memory-mapped, if the file is local."""
        if not isinstance(self.file, LocalFile) or not self.count:
            return None
        return self.file.map_briefly()[self.offset : self.byte(self.count)].view(self.dtype)

    def take(self, indices: Array) -> Array:
        """The values at scattered indices. Remote ones come in small pages, at once, and are remembered."""
        if (whole := self.local()) is not None:
            return whole[indices]
        per_page = _PAGE // self.dtype.itemsize
        pages, which = np.unique(indices // per_page, return_inverse=True)
        data = b"".join(page.ljust(_PAGE, b"\0") for page in self._fetch(pages.tolist()))
        return np.frombuffer(data, self.dtype)[which * per_page + indices % per_page]

    def _fetch(self, wanted: list[int]) -> list[bytes]:
        file = self.file
        with _pages_lock:
            known = {page: _pages.get((self._identity, page)) for page in wanted}
        runs: list[list[int]] = []
        for page in (page for page, data in known.items() if data is None):
            if runs and runs[-1][1] == page and page - runs[-1][0] < _MAX_RUN:
                runs[-1][1] += 1
            else:
                runs.append([page, page + 1])
        tasks = []
        for first, stop in runs:
            assert isinstance(file, RemoteFile)
            end = min(self.offset + stop * _PAGE, self.byte(self.count))
            tasks.append(file.start(self.offset + first * _PAGE, end))
        for (first, stop), task in zip(runs, tasks, strict=True):
            data = task.result()
            for page in range(first, stop):
                known[page] = data[(page - first) * _PAGE : (page - first + 1) * _PAGE]
        with _pages_lock:
            for page, content in known.items():
                _pages[self._identity, page] = content or b""
                _pages.move_to_end((self._identity, page))
            while len(_pages) > _MAX_PAGES:
                _pages.popitem(last=False)
        return [content or b"" for content in known.values()]

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, (self.file, self.offset, self.dtype, self.count)
