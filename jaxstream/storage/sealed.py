"""Files of int64 values in which each block has its own checksum, so that a reader checks only what it uses.

The values come first, then a uint32 for each block, then the number of values and its checksum, as two uint64.
Every checksum also covers the key that the file was made for, and a block's covers its place.
"""

import os
import zlib
from typing import Any, BinaryIO

import numpy as np

from jaxstream.checks import Array
from jaxstream.storage.files import map_file

BLOCK = 16 << 10
_PER_BLOCK = BLOCK // 8
_END = 16


def _checksum(data: Any, key: str, place: int) -> int:
    return zlib.crc32(data, zlib.crc32(f"{place} {key}".encode(errors="replace")))


def _ending(count: int, key: str) -> bytes:
    return np.array([count, _checksum(b"", key, -1 - count)], "<u8").tobytes()


def _blocks(count: int) -> int:
    return -(-count // _PER_BLOCK)


def seal(out: BinaryIO, key: str) -> None:
    """Adds the checksums to a file of values."""
    size = out.seek(0, os.SEEK_END)
    out.seek(0)
    checksums = [_checksum(out.read(BLOCK), key, block) for block in range(_blocks(size // 8))]
    out.write(np.array(checksums, "<u4").tobytes() + _ending(size // 8, key))
    out.flush()


def values_size(size: int) -> int:
    """Returns how many of a sealed file's `size` bytes are values."""
    return size - _END - 4 * -(-(size - _END) // (BLOCK + 4))


class Sealed:
    """A mapped file. Any of `values` may be wrong until `unsound` has passed its block."""

    def __init__(self, stored: BinaryIO, key: str) -> None:
        """Raises ValueError if the file is not a whole one for this key."""
        status = os.fstat(stored.fileno())
        mapped = map_file(stored.fileno(), status.st_size)  # It holds no descriptor.
        if mapped is None:
            raise ValueError("the index is empty, or cannot be mapped")
        self._data = np.asarray(mapped).data
        size = values_size(status.st_size)
        if size < 0 or size % 8 or self._data[-_END:] != _ending(size // 8, key):
            raise ValueError("not a sealed file")
        self._key = key
        self.inode = status.st_dev, status.st_ino
        self.values = np.frombuffer(self._data[:size], "<i8")
        self._checksums = self._data[size:-_END]
        self._sound = np.zeros(_blocks(size // 8), bool)
        self.all_sound = not size

    def _blocks_at(self, places: Array | slice) -> Array:
        if isinstance(places, slice):
            start, stop, _ = places.indices(len(self.values))
            return np.arange(start // _PER_BLOCK, _blocks(stop))
        return np.ravel(places) // _PER_BLOCK

    def unsound(self, places: Array | slice) -> list[int]:
        """Returns the blocks at these places that fail their checksums. One that has passed is not checked again."""
        blocks = self._blocks_at(places)
        if self._sound[blocks].all():
            return []
        failed = []
        for block in np.unique(blocks[~self._sound[blocks]]).tolist():
            found = _checksum(self.values[block * _PER_BLOCK : (block + 1) * _PER_BLOCK], self._key, block)
            self._sound[block] = found == int.from_bytes(self._checksums[4 * block : 4 * block + 4], "little")
            if not self._sound[block]:
                failed.append(block)
        self.all_sound = bool(self._sound.all())
        return failed
