"""Memory for batches. A block is used again once nothing refers to it, JAX included.

The C allocator hands large freed blocks back to the kernel, so each batch would fault its pages in anew, which
takes several times longer than filling them. Its settings belong to the whole process, so they are left alone.
"""

import contextlib
import math
import mmap
from collections import deque
from typing import Any

import numpy as np

from jaxstream.checks import Array

_SMALLEST = 1 << 16
_HUGE_PAGE = 2 << 20
_MOST_IDLE = 256 << 20

Block = tuple[Array, dict[str, Any]]
"""Some bytes, and their `__array_interface__`."""

# By size. There is no lock, because a loan can end inside any other code. Each call on a deque is atomic.
_idle: dict[int, deque[Block]] = {}


class _Loan:
    """The base of one array and of all its views, so it ends when the last of them has gone."""

    __slots__ = ("__array_interface__", "_block", "_home")

    def __init__(self, block: Block, home: deque[Block]) -> None:
        self._block, self._home, self.__array_interface__ = block, home, block[1]

    def __del__(self) -> None:
        self._home.append(self._block)


def _new_blocks(size: int) -> list[Block]:
    """As many as fit a huge page, or one. Batches on huge pages are written a fifth faster."""
    stride = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    count = max(_HUGE_PAGE // stride, 1)
    mapped = mmap.mmap(-1, max(stride, _HUGE_PAGE) + _HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        mapped.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapped, np.uint8)
    blocks = memory[-memory.ctypes.data % _HUGE_PAGE :][: count * stride].reshape(count, stride)
    return [(block, block.__array_interface__) for block in blocks]


def _make_room() -> None:
    """Forgets the sizes that have been known longest, so that idle blocks stay within their bound."""
    held = 0
    for size, blocks in list(_idle.items())[::-1]:
        if (held := held + len(blocks) * size) > _MOST_IDLE:
            _idle.pop(size, None)


def new_array(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """An uninitialised array. A large one starts on a page, so JAX's CPU backend takes it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST or dtype.hasobject:
        return np.empty(shape, dtype)
    if (home := _idle.get(size)) is None:
        home = _idle[size] = deque(maxlen=_MOST_IDLE // size)
    try:
        block = home.pop()
    except IndexError:
        _make_room()
        block, *spare = _new_blocks(size)
        home.extend(spare)
    return np.ndarray(shape, dtype, np.asarray(_Loan(block, home)))
