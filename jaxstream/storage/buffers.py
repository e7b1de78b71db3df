"""Memory for batches. A buffer is used again once nothing refers to it, JAX included.

The C allocator hands large freed buffers back to the kernel, so each batch would fault its pages in anew, which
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

_Buffer = tuple[Array, dict[str, Any]]
"""Some bytes, and their `__array_interface__`."""

# By size. There is no lock, because a loan can end inside any other code. Each call on a deque is atomic.
_idle: dict[int, deque[_Buffer]] = {}


class _Loan:
    """The base of one array and of all its views, so it ends when the last of them has gone."""

    __slots__ = ("__array_interface__", "_buffer", "_home")

    def __init__(self, buffer: _Buffer, home: deque[_Buffer]) -> None:
        self._buffer = buffer
        self._home = home
        self.__array_interface__ = buffer[1]

    def __del__(self) -> None:
        self._home.append(self._buffer)


def _new_buffers(size: int) -> list[_Buffer]:
    """Returns as many as fit a huge page, or one. Batches on huge pages are written a fifth faster."""
    stride = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    count = max(_HUGE_PAGE // stride, 1)
    mapped = mmap.mmap(-1, max(stride, _HUGE_PAGE) + _HUGE_PAGE, mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
        mapped.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapped, np.uint8)
    buffers = memory[-memory.ctypes.data % _HUGE_PAGE :][: count * stride].reshape(count, stride)
    return [(buffer, buffer.__array_interface__) for buffer in buffers]


def _make_room() -> None:
    """Forgets the sizes that have been known longest, so that idle buffers stay within their bound."""
    held = 0
    for size, buffers in list(_idle.items())[::-1]:
        held += len(buffers) * size
        if held > _MOST_IDLE:
            _idle.pop(size, None)


def new_array(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Returns an uninitialised array. A large one starts on a page, so JAX's CPU backend takes it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST or dtype.hasobject:
        return np.empty(shape, dtype)
    home = _idle.get(size)
    if home is None:
        home = _idle[size] = deque(maxlen=_MOST_IDLE // size)
    try:
        buffer = home.pop()
    except IndexError:
        _make_room()
        buffer, *spare = _new_buffers(size)
        home.extend(spare)
    return np.ndarray(shape, dtype, np.asarray(_Loan(buffer, home)))
