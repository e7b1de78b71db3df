"""Per-document indexes: built once, kept on disk and perhaps in a bucket, and memory-mapped."""

import contextlib
import fcntl
import functools
import io
import logging
import os
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest, offsets_of, stable_order
from jaxstream.perprocess import per_process
from jaxstream.storage.addresses import as_url, is_remote
from jaxstream.storage.client import Store
from jaxstream.storage.files import NO_ROOM
from jaxstream.storage.sealed import Sealed, seal
from jaxstream.storage.sharing import SharedCopy

_VERSION = "index-2"
_ALL = slice(None)
_NONE = slice(0)
_ABANDONED_SECONDS = 24 * 3600

log = logging.getLogger("jaxstream")

Builder = Callable[[BinaryIO], None]

UNKEPT = Store(index_dir=os.devnull)
"""The store of data that is soon gone, such as a block of a stream. Its indexes are built in memory."""


def cache_folders(store: Store | None) -> tuple[Path, str | None]:
    """Returns the folder on a disk that holds indexes, and the one in a bucket, if there is one."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jaxstream")
    named = [as_url(path) for path in (store and store.index_dir, os.environ.get("JAXSTREAM_CACHE"), default) if path]
    return Path(next(path for path in named if not is_remote(path))), named[0] if is_remote(named[0]) else None


@functools.cache
def _sweep(folder: Path) -> None:
    """Removes what killed builds left, once a process. Only age shows that no other host is still writing it."""
    for scratch in folder.glob("[0-9a-f]" * 24 + "*.tmp"):
        with contextlib.suppress(OSError):
            if scratch.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                scratch.unlink()


def cached_integers(key: str, build: Builder, store: Store | None = None) -> Array:
    """Returns all the values of an `Integers`, checked at once."""
    if store == UNKEPT:
        out = io.BytesIO()
        build(out)
        return np.frombuffer(out.getvalue(), "<i8")
    return Integers(key, build, store, _ALL)[_ALL]


def cached_bytes(key: str, make: Callable[[], bytes], store: Store | None) -> bytes:
    """Returns what `make` does, which is kept like an index."""

    def build(out: BinaryIO) -> None:
        packed = zlib.compress(make(), 1)
        out.write(packed + bytes(-len(packed) % 8))

    return zlib.decompressobj().decompress(cached_integers(key, build, store).data)


class Integers:
    """The int64 values that `build` writes, as a read-only array. `key` names everything that they depend on.

    A block of values is checked when it is first used, and those at `places` at once. One that is damaged or
    not here yet is fetched from the store's `index_dir`; failing that, all are built again.
    """

    def __init__(self, key: str, build: Builder, store: Store | None, places: slice = _NONE) -> None:
        folder, bucket = cache_folders(store)
        self._key = key
        self._build = build
        self._path = folder / f"{digest(_VERSION, key)}.index"
        self._shared = SharedCopy(f"{bucket}/{self._path.name}", store) if bucket and store else None
        self._sealed = self._stored(places, None) or self._made(places)

    def __len__(self) -> int:
        return len(self._sealed.values)

    def __getitem__(self, places: Array | slice) -> Array:
        sealed = self._sealed
        if not sealed.all_sound and sealed.unsound(places):
            sealed = self._sealed = self._stored(places, sealed) or self._made(places)
        return sealed.values[places]

    def count_to(self, limits: Array) -> Array:
        """Returns how many values are at most each limit, if the values ascend."""
        if self._sealed.all_sound:
            return np.searchsorted(self._sealed.values, limits, "right")
        # A search among unchecked values gives a guess, which the two checked values around it can prove.
        low = np.searchsorted(self._sealed.values, limits, "right")
        proven = (low == 0) | (self[np.maximum(low - 1, 0)] <= limits)
        proven &= (low == len(self)) | (self[np.minimum(low, len(self) - 1)] > limits)
        high = np.where(proven, low, len(self))
        low = low * proven
        while (low < high).any():
            active = np.flatnonzero(low < high)
            middle = (low[active] + high[active]) // 2
            after = self[middle] <= limits[active]
            low[active[after]] = middle[after] + 1
            high[active[~after]] = middle[~after]
        return low

    def _checked(self, stored: BinaryIO, places: Array | slice, known: Sealed | None = None) -> Sealed | None:
        """Returns the file's values if those at `places` are sound, or can be mended from the shared copy."""
        try:
            sealed = Sealed(stored, self._key)
        except ValueError:
            return None
        sealed = known if known and known.inode == sealed.inode else sealed
        blocks = sealed.unsound(places)
        if blocks and self._shared and self._shared.fill(stored, blocks):
            blocks = sealed.unsound(places)
        return None if blocks else sealed

    def _stored(self, places: Array | slice, known: Sealed | None) -> Sealed | None:
        """Returns what this host has kept, if it will do. It is uploaded if the shared folder lacks it."""
        mode = "r+b" if self._shared and os.access(self._path, os.W_OK) else "rb"
        try:
            with open(self._path, mode) as stored:
                sealed = self._checked(stored, places, known)  # type: ignore[arg-type]
        except OSError:
            return None
        if sealed and not known and self._shared and not self._shared.exists() and not sealed.unsound(_ALL):
            self._shared.upload(str(self._path))
        return sealed

    def _made(self, places: Array | slice) -> Sealed:
        """Fetches or builds the values, and keeps them if it can."""
        path = self._path
        with contextlib.ExitStack() as stack:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(open(path.with_suffix(".lock"), "wb"))
            except OSError as error:
                log.warning("cannot keep an index in %s (%s); set JAXSTREAM_CACHE to keep it", path.parent, error)
                passing = stack.enter_context(tempfile.NamedTemporaryFile())
                return self._written(passing, passing.name, _ALL)  # type: ignore[arg-type]
            stack.callback(path.with_suffix(".lock").unlink, missing_ok=True)
            # The lock only saves work, when hosts start together. Where there is none, the rename keeps it safe.
            with contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            sealed = self._stored(places, None)
            if sealed:
                return sealed
            _sweep(path.parent)
            descriptor, scratch = tempfile.mkstemp(".tmp", path.stem, path.parent)
            stack.callback(Path(scratch).unlink, missing_ok=True)
            sealed = self._written(stack.enter_context(open(descriptor, "w+b")), scratch, places)
            os.chmod(scratch, 0o644)
            os.replace(scratch, path)
            return sealed

    def _written(self, out: BinaryIO, name: str, places: Array | slice) -> Sealed:
        offered = self._shared is not None and self._shared.begin(out)
        sealed = self._checked(out, places) if offered else None
        if sealed:
            return sealed
        try:
            out.truncate(0)
            self._build(out)
            seal(out, self._key)
        except OSError as error:
            if error.errno in NO_ROOM:
                folder = os.path.dirname(name)
                error.add_note(f"jaxstream was writing an index in {folder}; free some space or set JAXSTREAM_CACHE")
            raise
        if self._shared and (offered or not self._shared.exists()):
            self._shared.upload(name)
        return Sealed(out, self._key)


class _Tail:
    """The values of an `Integers` from `first` on."""

    def __init__(self, whole: Integers | Array, first: int) -> None:
        self._whole = whole
        self._first = first

    def __len__(self) -> int:
        return len(self._whole) - self._first

    def __getitem__(self, places: Array | slice) -> Array:
        if isinstance(places, slice):
            start, stop, step = places.indices(len(self))
            return self._whole[self._first + start : self._first + stop : step]
        return self._whole[places + self._first]


class SortedIndex:
    """Values grouped by an integer key, such as pieces by length: a counting sort in bounded memory.

    `chunks()` yields (keys, values, tallies) and is run twice. Values keep their order within a key. `tallies`
    are counts that are summed over the chunks and stored too.
    """

    def __init__(self, key: str, chunks: Callable[[], Iterable[tuple[Array, Array, list[int]]]], store: Store) -> None:
        self._key = key
        self._chunks = chunks
        self._store = store
        stored = self._stored
        kinds, tallies = stored[:2].tolist()
        self._header = 2 + tallies + 2 * kinds
        parts = np.split(stored[2 : self._header], [tallies, tallies + kinds])
        self.tallies: list[int] = parts[0].tolist()
        self.keys = parts[1].copy()
        self.counts = parts[2].copy()
        self.starts = offsets_of(self.counts)

    @per_process
    def _stored(self) -> Integers | Array:
        if self._store == UNKEPT:
            return cached_integers(self._key, self._write, UNKEPT)
        return Integers(self._key, self._write, self._store, slice(2))

    @property
    def values(self) -> _Tail:
        """The values, in the order of their keys."""
        return _Tail(self._stored, self._header)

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
            ordered = values[stable_order(keys)].astype("<i8", copy=False)
            done = 0
            for kind, count in zip(*_histogram(keys), strict=True):
                # Plain writes, not a writable map: on a full disk a map gets SIGBUS, not an error.
                out.seek(8 * cursor[kind])
                out.write(ordered[done : done + count].data)
                cursor[kind] += count
                done += count

    def rank(self, keys: Array, values: Array) -> Array:
        """Returns where each (key, value) lies, if each key's values ascend. Each must be present."""
        kind = np.searchsorted(self.keys, keys)
        low = self.starts[kind]
        high = self.starts[kind + 1] - 1
        while (low < high).any():
            middle = (low + high) // 2
            before = self.values[middle] < values
            low = np.where(before, middle + 1, low)
            high = np.where(before, high, middle)
        return low


def _histogram(keys: Array) -> tuple[list[int], list[int]]:
    if len(keys) and keys.max() < 1 << 20:
        counts = np.bincount(keys)
        return np.flatnonzero(counts).tolist(), counts[counts > 0].tolist()
    kinds, counts = np.unique(keys, return_counts=True)
    return kinds.tolist(), counts.tolist()
