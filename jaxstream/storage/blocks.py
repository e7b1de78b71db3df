"""Numbered buffers that are costly to get, and the cache that keeps them within a budget of bytes.

A block is whatever is read or made in one go: a merged range of a file, a whole file, a decoded row group, or the
packing of a stretch of tokens. Memory-mapped files have no blocks, since the kernel is their cache.
"""

import logging
import uuid
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, Generic, TypeVar

from jaxstream.checks import Array
from jaxstream.perprocess import PerProcess, per_process
from jaxstream.storage.budget import Budget, Shelf
from jaxstream.storage.footprint import footprint
from jaxstream.storage.pool import Pending, Pool, each

Block = TypeVar("Block")

_Key = tuple[Hashable, int]
_THREADS = 8
_ADVICE = (
    "most of what is fetched and decoded is dropped unread, because the blocks in use (row groups, chunks or packed "
    "blocks) do not fit in %s. Use shuffle_blocks in place of shuffle; if you do, give it fewer streams, or %s"
)

log = logging.getLogger("jaxstream")


class Blocks(ABC, Generic[Block]):
    """Buffers that are numbered from 0 and never change. A subclass gives `load`, and the rest is optional.

    Examples:
        >>> class Squares(Blocks):
        ...     cache = Cache()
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
    together = 1
    """How many blocks that a cache lacks are given to one call of `load_many`."""

    @abstractmethod
    def load(self, number: int) -> Block:
        """Reads or makes a block, which is never None. Any thread may call this."""

    def load_many(self, numbers: list[int]) -> Mapping[int, Block]:
        """Returns these blocks by number, and perhaps others. Override it where loads can share work."""
        return dict(zip(numbers, each(self.load, numbers, concurrent=self.concurrent), strict=True))

    def rows(self, number: int) -> int:
        """Returns how many rows a block has, by which a cache tells how much of it has been read."""
        return 1

    def describe(self, number: int) -> str:
        """Returns what a loader that is kept waiting for this block says that it waits for, such as a file's name."""
        return "the data"

    def start(self, number: int) -> Pending[Block] | None:
        """Starts to load a block in the background, if that helps. Only blocks with no cache are asked to."""
        return None

    def __getitem__(self, number: int) -> Block:
        """Returns the block, from the cache if it is there or on its way."""
        return self.load(number) if self.cache is None else self.many([number])[0]

    def many(self, numbers: list[int]) -> list[Block]:
        """Returns these distinct blocks, of which those that the cache lacks are loaded together."""
        if self.cache is None:
            found = self.load_many(numbers)
        else:
            found = dict(self.cache.read(self, dict.fromkeys(numbers, 1)))
        return [found[number] for number in numbers]

    @cached_property
    def identity(self) -> Hashable:
        """The name of these blocks in a cache, which may hold others too."""
        return uuid.uuid4().hex


class Loading:
    """A block that is on its way to a cache. The load is skipped if nobody holds this when its turn comes.

    `pending` is cleared once the block has arrived, so that holding this does not keep the block in memory.
    """

    def __init__(self, pending: Pending[Any]) -> None:
        self.pending: Pending[Any] | None = pending


class _Shared:
    """What all the caches of a process have in common. `advised` has each piece of advice, with who gave it."""

    def __init__(self) -> None:
        self.budget = Budget()
        self.advised: weakref.WeakValueDictionary[str, Shelf] = weakref.WeakValueDictionary()


_shared: PerProcess[_Shared] = PerProcess()


class _CacheContents(Shelf):
    """What a cache has in one process: its blocks, and the loads that are under way."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget)
        self.pool = Pool(_THREADS)
        self.coming: weakref.WeakValueDictionary[_Key, Loading] = weakref.WeakValueDictionary()

    def forget_load(self, key: _Key) -> None:
        """Notes that the block is no longer on its way. The caller holds the lock."""
        loading = self.coming.pop(key, None)
        if loading is not None:
            loading.pending = None


class Cache:
    """Keeps the blocks that are in use, of any number of `Blocks` that are read at one pace.

    All caches draw on one budget, which is the process's share of the host's memory, except that one with a `limit`
    has a budget of its own, of so many bytes. `budget.py` says which blocks stay.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit

    @per_process
    def _contents(self) -> _CacheContents:
        return _CacheContents(_shared.get(_Shared).budget if self._limit is None else Budget(self._limit))

    @property
    def budget(self) -> int:
        """The most bytes that the blocks may take."""
        return self._contents.budget.limit

    def read(self, blocks: Blocks[Block], rows: Mapping[int, int]) -> Iterator[tuple[int, Block]]:
        """Yields the number and the content of each block in `rows`, which says how many of its rows will be read.

        Those that are here come first, so that loading the others cannot push them out before their turn. The others
        are loaded as they are asked for, so a caller that keeps none of them stays within the budget.
        """
        contents = self._contents
        with contents.budget.lock:
            contents.begin_read(min(rows, default=0), max(rows, default=0))
        missing = []
        for number, count in rows.items():
            with contents.budget.lock:
                block = contents.use((blocks.identity, number), count)
            if block is None:
                missing.append(number)
            else:
                yield number, block
        together = blocks.together
        for first in range(0, len(missing), together):
            some = {number: rows[number] for number in missing[first : first + together]}
            yield from self._brought(blocks, some).items()
        if missing and contents.is_wasteful:
            self.advise(self._remedy_for_waste())

    def start(self, blocks: Blocks[Any], numbers: Iterable[int]) -> dict[int, Loading]:
        """Starts to load those of these blocks that are not here, and returns what the caller must hold for each."""
        contents = self._contents
        started = {}
        with contents.budget.lock:
            if not contents.budget.has_room_for(contents.latest_size):
                return {}
            for number in numbers:
                key = blocks.identity, number
                if key in contents.blocks:
                    continue
                loading = contents.coming.get(key)
                if loading is None or _under_way(loading) is None:
                    load = partial(self._load_ahead, blocks, number)
                    loading = Loading(contents.pool.submit(load, blocks.describe(number)))
                    contents.coming[key] = loading
                started[number] = loading
        return started

    def _load_ahead(self, blocks: Blocks[Block], number: int) -> Block | None:
        """Loads a block, unless it would push out one that is in use. Then it is left until it is needed."""
        contents = self._contents
        with contents.budget.lock:
            if not contents.budget.has_room_for(contents.latest_size):
                contents.forget_load((blocks.identity, number))
                return None
        block = blocks.load(number)
        self._keep(blocks, {number: block}, {})
        return block

    def _brought(self, blocks: Blocks[Block], rows: Mapping[int, int]) -> dict[int, Block]:
        """Returns blocks that were missing, from the loads that have been started or else from new ones."""
        found = {number: self._awaited((blocks.identity, number)) for number in rows}
        lacking = [number for number, block in found.items() if block is None]
        if lacking:
            found.update(blocks.load_many(lacking))
        self._keep(blocks, found, rows)
        return {number: found[number] for number in rows}

    def _awaited(self, key: _Key) -> Any:
        """Returns the block if it has arrived or is on its way, and otherwise None."""
        contents = self._contents
        with contents.budget.lock:
            block = contents.blocks.get(key)
            pending = _under_way(contents.coming.get(key))
        if block is not None or pending is None:
            return block
        try:
            return pending.result()
        finally:
            with contents.budget.lock:
                contents.forget_load(key)  # One that has failed is tried anew by the next to ask.

    def _keep(self, blocks: Blocks[Block], loaded: Mapping[int, Block], rows: Mapping[int, int]) -> None:
        """Keeps these blocks, and notes that so many rows of some of them are being read."""
        contents = self._contents
        for number, block in loaded.items():
            key = blocks.identity, number
            size = footprint(block)
            with contents.budget.lock:
                contents.add(key, block, size, blocks.rows(number))
                contents.forget_load(key)
                if number in rows:
                    contents.use(key, rows[number])

    def _remedy_for_waste(self) -> str:
        if self._limit is None:
            return _ADVICE % ("this process's share of the memory", "run fewer workers")
        return _ADVICE % (f"cache_bytes={self._limit}", "raise cache_bytes")

    def advise(self, advice: str) -> None:
        """Logs advice on speed, once for all the sources that are open, and for all of a loader's workers."""
        advised = _shared.get(_Shared).advised
        if advice not in advised:
            advised[advice] = self._contents
            log.warning("%s", advice, extra={"once": True})


def _under_way(loading: Loading | None) -> Pending[Any] | None:
    """Returns the load if it can be waited for. One that another loader started ends when that loader closes."""
    pending = loading and loading.pending
    return pending if pending and pending.is_own else None
