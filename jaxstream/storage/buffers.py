"""Memory for batches. A block is used again once nothing refers to it, JAX included.

The C allocator hands large freed blocks back to the kernel, so each batch would fault its pages in anew, which
takes several times longer than filling them. Its settings belong to the whole process, so they are left alone.
"""

import math
import mmap
from collections import deque
from typing import Any

import numpy as np

from jaxstream.checks import Array

_SMALLEST = 1 << 16
_MOST_IDLE = 256 << 20


class _Block:
    def __init__(self, size: int) -> None:
        self.size, self._bytes = size, np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8)
        self.interface = self._bytes.__array_interface__


# The newest is last. There is no lock, because a loan can end inside any other code: each deque call is atomic.
_idle: deque[_Block] = deque(maxlen=64)


class _Loan:
    """The base of one array and of all its views, so it ends when the last of them has gone."""

    __slots__ = ("__array_interface__", "_block")

    def __init__(self, block: _Block) -> None:
        self._block, self.__array_interface__ = block, block.interface

    def __del__(self, idle: deque[_Block] = _idle) -> None:
        idle.append(self._block)
        held = 0
        for block in tuple(idle)[::-1]:
            if (held := held + block.size) > _MOST_IDLE:
                _claim(block)


def _claim(block: _Block) -> bool:
    try:
        _idle.remove(block)
    except ValueError:  # Another thread was first.
        return False
    return True


def new_array(shape: tuple[int, ...], dtype: Any) -> Array:
    """An uninitialised array. A large one starts on a page, so JAX's CPU backend takes it without a copy."""
    dtype = np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST or dtype.hasobject:
        return np.empty(shape, dtype)
    for block in tuple(_idle)[::-1]:
        if block.size == size and _claim(block):
            break
    else:
        block = _Block(size)
    return np.ndarray(shape, dtype, np.asarray(_Loan(block)))
