"""Numbered buffers that are costly to get, and the cache that keeps them within a budget of bytes.

A block is whatever is read or made in one go: a merged range of a file, a whole file, a decoded row group, or the
packing of a stretch of tokens. Memory-mapped files have no blocks, since the kernel is their cache.
"""

import threading
import uuid
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from jaxstream.checks import Array
from jaxstream.perprocess import per_process
from jaxstream.storage.footprint import footprint
from jaxstream.storage.pool import Pending, Pool, each

Block = TypeVar("Block")

_Key = tuple[Hashable, int]
_THREADS = 8


class Blocks(ABC, Generic[Block]):
    """Buffers that are numbered from 0 and never change. A subclass gives `load`, and the rest is optional.

    Examples:
        >>> class Squares(Blocks):
        ...     cache = Cache(1 << 20)
        ...
        ...     def load(self, number):
        ...         print("loading", number)
        ...         return np.full(2, number**2)
        >>> squares = Squares()
        >>> squares[3], squares[3]
        loading 3
        (array([9, 9]), array([9, 9]))
    """

    cache: "Cache | None" = None
    """Where blocks are kept for later. With None they serve one plan, whose `ReadAhead` holds them until read."""
    concurrent = False
    """Whether blocks that are needed together are loaded at once, which suits loads that wait for a store."""
    sizes: Array | None = None
    """Each block's bytes, if those are known beforehand and the blocks are numbered in the order of need."""

    @abstractmethod
    def load(self, number: int) -> Block:
        """Reads or makes a block, which is never None. Any thread may call this."""

    def load_many(self, numbers: list[int]) -> Mapping[int, Block]:
        """Returns these blocks by number, and perhaps others. Override it where loads can share work."""
        return dict(zip(numbers, each(self.load, numbers, concurrent=self.concurrent), strict=True))

    def describe(self, number: int) -> str:
        """Returns what a loader that is kept waiting for this block says that it waits for, such as a file's name."""
        return "the data"

    def start(self, number: int) -> Pending[Block] | None:
        """Starts to load a block in the background, if that helps. Only blocks with no cache are asked to."""
        return None

    def __getitem__(self, number: int) -> Block:
        """Returns the block, from the cache if it is there or on its way."""
        return self.load(number) if self.cache is None else self.cache.get(self, number)

    def many(self, numbers: list[int]) -> list[Block]:
        """Returns these distinct blocks, of which those that the cache lacks are loaded together."""
        found = self.load_many(numbers) if self.cache is None else self.cache.many(self, numbers)
        return [found[number] for number in numbers]

    @cached_property
    def identity(self) -> Hashable:
        """The name of these blocks in a cache. Copies that are pickled later have it too, and so share blocks."""
        return uuid.uuid4().hex


class Loading:
    """A block that is on its way to a cache. The load is skipped if nobody holds this when its turn comes.

    `pending` is cleared once the block has arrived, so that holding this does not keep the block in memory.
    """

    def __init__(self, pending: Pending[Any]) -> None:
        self.pending: Pending[Any] | None = pending


class _CacheContents:
    """What a cache has in one process. `kept` has each block with its bytes, the least recently used first."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pool = Pool(_THREADS)
        self.kept: OrderedDict[_Key, tuple[Any, int]] = OrderedDict()
        self.used = 0
        self.coming: weakref.WeakValueDictionary[_Key, Loading] = weakref.WeakValueDictionary()

    def find(self, key: _Key) -> Any:
        """Returns the block, or None. The caller holds the lock."""
        entry = self.kept.get(key)
        if entry is None:
            return None
        self.kept.move_to_end(key)
        return entry[0]

    def forget_load(self, key: _Key) -> None:
        """Notes that the block is no longer on its way. The caller holds the lock."""
        loading = self.coming.pop(key, None)
        if loading is not None:
            loading.pending = None


class Cache:
    """Keeps the most recently used blocks, of any number of `Blocks`, in `budget` bytes of each process's memory.

    A block that is larger than the whole budget is kept alone.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget

    @per_process
    def _contents(self) -> _CacheContents:
        return _CacheContents()

    def __len__(self) -> int:
        """Returns how many blocks are kept now."""
        return len(self._contents.kept)

    def get(self, blocks: Blocks[Block], number: int) -> Block:
        contents = self._contents
        key = blocks.identity, number
        with contents.lock:
            block = contents.find(key)
            if block is not None:
                return block
            pending = _under_way(contents.coming.get(key))
        if pending is None:
            return self._load(blocks, number)
        try:
            return pending.result()
        finally:
            with contents.lock:
                contents.forget_load(key)  # One that has failed is tried anew by the next to ask.

    def many(self, blocks: Blocks[Block], numbers: list[int]) -> Mapping[int, Block]:
        contents = self._contents
        with contents.lock:
            found = {number: contents.find((blocks.identity, number)) for number in numbers}
        missing = [number for number, block in found.items() if block is None]
        if missing:
            loaded = blocks.load_many(missing)
            self._keep(blocks, loaded)
            found.update(loaded)
        return found

    def start(self, blocks: Blocks[Any], numbers: Iterable[int]) -> dict[int, Loading]:
        """Starts to load those of these blocks that are not here, and returns what the caller must hold for each."""
        contents = self._contents
        started = {}
        with contents.lock:
            for number in numbers:
                key = blocks.identity, number
                if key in contents.kept:
                    continue
                loading = contents.coming.get(key)
                if loading is None or _under_way(loading) is None:
                    loading = Loading(
                        contents.pool.submit(partial(self._load, blocks, number), blocks.describe(number))
                    )
                    contents.coming[key] = loading
                started[number] = loading
        return started

    def _load(self, blocks: Blocks[Block], number: int) -> Block:
        block = blocks.load(number)
        self._keep(blocks, {number: block})
        return block

    def _keep(self, blocks: Blocks[Block], loaded: Mapping[int, Block]) -> None:
        contents = self._contents
        entries = {(blocks.identity, number): (block, footprint(block)) for number, block in loaded.items()}
        with contents.lock:
            for key, entry in entries.items():
                if key not in contents.kept:
                    contents.kept[key] = entry
                    contents.used += entry[1]
                contents.forget_load(key)
            while contents.used > self.budget and len(contents.kept) > 1:
                _, (_, size) = contents.kept.popitem(last=False)
                contents.used -= size


def _under_way(loading: Loading | None) -> Pending[Any] | None:
    """Returns the load if it can be waited for. One that another loader started ends when that loader closes."""
    pending = loading and loading.pending
    return pending if pending and pending.is_own else None
