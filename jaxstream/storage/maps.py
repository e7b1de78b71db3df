"""Memory maps that hold no file descriptor, so that thousands of shards stay mapped under `ulimit -n 1024`.

Python's `mmap` keeps a copy of the descriptor until 3.13, so these come from the C library.
"""

import contextlib
import ctypes
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from jaxstream.perprocess import NotPickled

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

BUDGET = 32_765
"""Half of the maps that the kernel allows a process. The rest are left to JAX, the allocator and the user."""
with contextlib.suppress(OSError):
    BUDGET = int(Path("/proc/sys/vm/max_map_count").read_text()) // 2


class Map(NotPickled):
    """A whole file, read-only, at `address`. `np.asarray(map)` gives its bytes, and keeps it mapped."""

    def __init__(self, address: int, size: int, status: os.stat_result) -> None:
        self.address = address
        self.status = status
        self.trusted_until = 0.0  # The time, by `time.monotonic`, until which its file is taken to be unchanged.
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        # Not at exit, when a prefetch thread may still be reading it.
        weakref.finalize(self, _libc.munmap, address, size).atexit = False

    def advise(self, start: int, stop: int) -> None:
        start -= start % mmap.PAGESIZE
        _libc.madvise(self.address + start, stop - start, mmap.MADV_WILLNEED)

    def view(self, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
        return np.asarray(self)[start:stop].view(dtype)


_live: weakref.WeakSet[Map] = weakref.WeakSet()


def has_room() -> bool:
    return len(_live) < BUDGET


def map_file(descriptor: int, size: int) -> Map | None:
    """Returns a map of the whole file, or None if the kernel or the file system refuses."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        return None
    mapped = Map(address, size, os.fstat(descriptor))
    _live.add(mapped)
    return mapped
