"""An array of integers that lies in a file, or that stands for a part of one."""

import math
import time
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.perprocess import NotPickled
from jaxstream.storage.blocks import Blocks, Cache
from jaxstream.storage.files import File
from jaxstream.storage.ranges import Ranges, merge

_PAGE = 512  # Small, because a remote index is searched, and each probe should cost far less than a row.
_READ_WHOLE = 16 << 10  # A column this small costs less in one request than in a few probes.


class InMemory(NotPickled):
    """All of a column's values, which start at `address`.

    Until the time `trusted_until`, by `time.monotonic`, nobody need ask whether their file has changed under them.
    """

    def __init__(self, values: Array, trusted_until: float) -> None:
        self.values = values
        self.address: int = values.ctypes.data
        self.trusted_until = trusted_until


class BaseColumn(ABC):
    """`count` little-endian values of `dtype`. `url` names where they come from, for messages."""

    remote = False
    """Whether the values are fetched from a store. If so, this is a `Column`."""
    file: File | None = None
    """The file that the values are in, from byte `offset`, or are made from, if there is one."""
    offset = 0
    memory: InMemory | None = None
    """The values, once `mapped` has given them."""

    def __init__(self, url: str, dtype: Any, count: int) -> None:
        self.url = url
        self.dtype = np.dtype(dtype)
        self.count = count
        self.kind = self.dtype.itemsize * (-1 if self.dtype.kind == "i" else 1)  # Bytes a value, negative if signed.

    @abstractmethod
    def mapped(self) -> Array | None:
        """Returns all the values, read-only, if they can stay in memory."""

    @abstractmethod
    def __getitem__(self, part: slice) -> Array:
        """Returns the values [start, stop), read-only."""

    @abstractmethod
    def take(self, indices: Array) -> Array:
        """Returns the values at scattered indices."""

    def advise(self, start: int, stop: int) -> None:  # noqa: B027
        """Says that the values [start, stop) are needed soon."""


class ArrayColumn(BaseColumn):
    """Values that have been copied into memory."""

    memory: InMemory

    def __init__(self, url: str, values: Array) -> None:
        super().__init__(url, values.dtype, len(values))
        self.memory = InMemory(values, math.inf)

    def mapped(self) -> Array:
        return self.memory.values

    def __getitem__(self, part: slice) -> Array:
        return self.memory.values[part]

    def take(self, indices: Array) -> Array:
        return self.memory.values[indices]


class Column(BaseColumn):
    """Values in a file, from byte `offset`, which need not be aligned. A local file is mapped on first use."""

    file: File

    def __init__(self, file: File, offset: int, dtype: Any, count: int) -> None:
        super().__init__(file.url, dtype, count)
        self.file = file
        self.offset = offset
        self.remote = file.remote
        self._pages = Cache()

    def byte(self, index: Any) -> Any:
        """Returns where in the file a value starts."""
        return self.offset + index * self.dtype.itemsize

    def _read(self, start: int, stop: int) -> Array:
        return np.frombuffer(self.file.read(self.byte(start), self.byte(stop)), self.dtype)

    def mapped(self) -> Array | None:
        """Returns all the values, if the file can be mapped. Raises `DataError` if it has changed under its map."""
        if self.memory is None:
            whole = self.file.mapped()
            if whole is None:
                return None
            fresh = InMemory(whole.view(self.offset, self.byte(self.count), self.dtype), 0.0)
            # Of two threads' values, the first stay: their address may be in use already.
            self.memory = self.memory or fresh
        now = time.monotonic()
        if now >= self.memory.trusted_until:
            self.memory.trusted_until = self.file.check_map(now)
        return self.memory.values

    def __getitem__(self, part: slice) -> Array:
        values = self.mapped()
        return self._read(part.start, part.stop) if values is None else values[part]

    def take(self, indices: Array) -> Array:
        """Returns the values at scattered indices. Those that are not mapped come in small pages, which are kept."""
        values = self.mapped()
        if values is not None:
            return values[indices]
        per_page = _PAGE // self.dtype.itemsize
        pages, which = np.unique(indices // per_page, return_inverse=True)
        data = b"".join(page.ljust(_PAGE, b"\0") for page in _Pages(self).many(pages.tolist()))
        return np.frombuffer(data, self.dtype)[which * per_page + indices % per_page]

    def advise(self, start: int, stop: int) -> None:
        self.file.advise(self.byte(start), self.byte(stop))


class _Pages(Blocks[bytes]):
    """A column's bytes in small pages."""

    together = 1 << 16

    def __init__(self, column: Column) -> None:
        self._column = column
        self.cache = column._pages
        self.identity = "pages"

    def load(self, number: int) -> bytes:
        return self.load_many([number])[number]

    def load_many(self, numbers: list[int]) -> dict[int, bytes]:
        column = self._column
        width = column.dtype.itemsize
        size = column.count * width
        starts = np.arange(0, size, _PAGE) if size <= _READ_WHOLE else np.array(numbers) * _PAGE
        merged = merge(0 * starts, column.offset + starts, column.offset + np.minimum(starts + _PAGE, size))
        spans = (np.column_stack([merged.starts, merged.stops]) - column.offset).tolist()
        if column.remote:
            parts = [block.data for block in Ranges([column.file], merged).many(list(range(len(spans))))]
        else:
            parts = [column._read(start // width, stop // width).tobytes() for start, stop in spans]
        pages = {}
        for (start, _), data in zip(spans, parts, strict=True):
            pages.update({(start + at) // _PAGE: data[at : at + _PAGE] for at in range(0, len(data), _PAGE)})
        return pages
