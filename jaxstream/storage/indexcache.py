"""Per-document indexes: built once, kept on disk, and memory-mapped."""

import contextlib
import fcntl
import logging
import mmap
import os
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest, offsets_of, stable_order
from jaxstream.storage.files import NO_ROOM

_VERSION = "index-1"

log = logging.getLogger("jaxstream")

Builder = Callable[[BinaryIO], None]


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxstream")
    return Path(os.environ.get("JAXSTREAM_CACHE") or default)


def cached_integers(key: str, build: Builder) -> Array:
    """The int64 values that `build` writes. `key` names everything that they depend on.

    A checksum of the key and the values ends the file, so a damaged or half-written one is rebuilt.
    """
    path = cache_folder() / f"{digest(_VERSION, key)}.index"
    with contextlib.suppress(OSError), open(path, "rb") as stored:
        if (values := _load(stored, key)) is not None:
            return values
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(open(path.with_suffix(".lock"), "wb"))
        except OSError as error:
            log.warning("cannot keep an index in %s (%s); set JAXSTREAM_CACHE to keep it", path.parent, error)
            return _build(stack.enter_context(tempfile.TemporaryFile()), key, build, tempfile.gettempdir())
        # The lock only saves work, when hosts start together. Where there is none, the rename keeps it safe.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            with open(path, "rb") as stored:
                if (values := _load(stored, key)) is not None:
                    return values
        descriptor, scratch = tempfile.mkstemp(".tmp", path.stem, path.parent)
        stack.callback(Path(scratch).unlink, missing_ok=True)
        values = _build(stack.enter_context(open(descriptor, "w+b")), key, build, str(path.parent))
        os.chmod(scratch, 0o644)
        os.replace(scratch, path)
        path.with_suffix(".lock").unlink(missing_ok=True)
        return values


def _seal(data: Any, key: str) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode(errors="replace"))).to_bytes(8, "little")


def _load(stored: BinaryIO, key: str) -> Array | None:
    size = os.fstat(stored.fileno()).st_size
    if size < 8 or size % 8:
        return None
    data = memoryview(mmap.mmap(stored.fileno(), size, access=mmap.ACCESS_READ))
    return np.frombuffer(data[:-8], "<i8") if data[-8:] == _seal(data[:-8], key) else None


def _build(out: BinaryIO, key: str, build: Builder, folder: str) -> Array:
    try:
        build(out)
        size = out.seek(0, os.SEEK_END)
        out.flush()
        data = mmap.mmap(out.fileno(), size, access=mmap.ACCESS_READ) if size else b""
        out.write(_seal(data, key))
        out.flush()
    except OSError as error:
        if error.errno in NO_ROOM:
            error.add_note(f"jaxstream was writing an index in {folder}; free some space or set JAXSTREAM_CACHE")
        raise
    return np.frombuffer(data, "<i8")


class SortedIndex:
    """Values grouped by an integer key, such as pieces by length: a counting sort in bounded memory.

    `chunks()` yields (keys, values, tallies) and is run twice. Values keep their order within a key. `tallies`
    are counts that are summed over the chunks and stored too.
    """

    def __init__(self, key: str, chunks: Callable[[], Iterable[tuple[Array, Array, list[int]]]]) -> None:
        self._key, self._chunks = key, chunks
        stored = cached_integers(key, self._write)
        kinds, tallies = stored[:2].tolist()
        parts = np.split(stored[2:], np.cumsum([tallies, kinds, kinds]))
        self.tallies: list[int] = parts[0].tolist()
        self.keys, self.counts, self.values = parts[1].copy(), parts[2].copy(), parts[3]
        self.starts = offsets_of(self.counts)

    def _write(self, out: BinaryIO) -> None:
        totals: Counter[int] = Counter()
        tallies: Any = 0
        for keys, _, counted in self._chunks():
            totals.update(dict(zip(*_histogram(keys), strict=True)))
            tallies = tallies + np.array(counted, np.int64)
        kinds = sorted(totals)
        counts = [totals[kind] for kind in kinds]
        header = np.array([len(kinds), len(tallies), *tallies, *kinds, *counts], "<i8")
        out.write(header.data)
        cursor = dict(zip(kinds, (offsets_of(counts) + len(header)).tolist(), strict=False))
        for keys, values, _ in self._chunks():
            ordered, done = values[stable_order(keys)].astype("<i8", copy=False), 0
            for kind, count in zip(*_histogram(keys), strict=True):
                # Plain writes, not a writable map: on a full disk a map gets SIGBUS, not an error.
                out.seek(8 * cursor[kind])
                out.write(ordered[done : done + count].data)
                cursor[kind] += count
                done += count

    def rank(self, keys: Array, values: Array) -> Array:
        """Where each (key, value) lies, if each key's values ascend. Each must be present."""
        kind = np.searchsorted(self.keys, keys)
        low, high = self.starts[kind], self.starts[kind + 1] - 1
        while (low < high).any():
            middle = (low + high) // 2
            before = self.values[middle] < values
            low, high = np.where(before, middle + 1, low), np.where(before, high, middle)
        return low

    def __reduce__(self) -> tuple[Any, ...]:
        return SortedIndex, (self._key, self._chunks)


def _histogram(keys: Array) -> tuple[list[int], list[int]]:
    if len(keys) and keys.max() < 1 << 20:
        counts = np.bincount(keys)
        return np.flatnonzero(counts).tolist(), counts[counts > 0].tolist()
    kinds, counts = np.unique(keys, return_counts=True)
    return kinds.tolist(), counts.tolist()
