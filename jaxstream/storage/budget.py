"""A budget of memory, and the choice of the blocks that stay in it.

Two things decide, and both count time in reads. A `Shelf` has one cache's blocks. It learns how long they wait
between uses, and gives up those that have waited far longer, so memory follows what is in use. A `Budget` spans
shelves. When it is full, it drops the block that is likely to be needed last. In a cycle that is the one that was
just used, so a cycle that is a tenth too large loads about a tenth of its blocks again.

Whoever calls a method here holds the budget's lock. Ctrl-C may end one halfway, so none relies on a note being there.
"""

import itertools
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from jaxstream.storage import hostmemory

_SPARE = 64 << 20  # Blocks that seem to be out of use may take this much, so that small data is loaded only once.
_BOOKKEEPING = 400  # The bytes that the notes on one block take.
_CANDIDATES = 8  # The block to drop is one of so many that were used last, or of so many that were used first.
_REMEMBERED = 4096  # A shelf keeps its notes on so many blocks that have gone.
_MOST_PATIENCE = 64  # A block of which little has been read waits up to so many reads for its next use.
_IN_A_ROW = 4  # If so many blocks in a row are ones that had been given up, the data is going round.
_EVIDENCE = 32  # So many dropped blocks are enough to judge whether reading them was a waste.


@dataclass(eq=False, slots=True)
class Usage:
    """The notes on one block. They outlive it, so that its return shows that it should have stayed."""

    shelf: "weakref.ref[Shelf]"
    key: Hashable
    rows: int
    """How many rows the block has."""
    size: int = 0
    rows_read: int = 0
    rows_read_earlier: int = 0
    """Those of `rows_read` that were read before the block was last loaded."""
    last: int = 0
    """The time of its last use, by the budget's clock."""
    last_on_shelf: int = 0
    """The same time, by its shelf's clock."""
    gap: float | None = None
    """The usual time between its uses, by the budget's clock."""
    loaded_before: int = 0
    """How many bytes the budget had loaded in all at its last use."""

    @property
    def is_unread(self) -> bool:
        """Whether it has been loaded ahead of need, and still waits for that need."""
        return self.rows_read == self.rows_read_earlier

    @property
    def is_finished(self) -> bool:
        """Whether all its rows have been read equally often, as when a stream has gone on to its next block."""
        return not self.is_unread and self.rows > 1 and self.rows_read % self.rows == 0

    @property
    def share_read(self) -> float:
        """How much of the block has been read since it was loaded, if the other workers have read as much."""
        return min((self.rows_read - self.rows_read_earlier) * hostmemory.workers / self.rows, 1.0)


class Budget:
    """The blocks of some shelves, within `limit` bytes, or by default this process's share of the host's memory.

    A block that is larger than the whole budget is kept alone.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.lock = threading.Lock()
        self.clock = 0
        self.loaded = 0
        self.abandoned: deque[dict[Hashable, Usage]] = deque()  # The notes of shelves that no longer exist.
        self._limit = limit
        self._used = 0
        self._spare_bytes = 0
        self._active: OrderedDict[Usage, None] = OrderedDict()  # The least recently used comes first.
        self._spare: OrderedDict[Usage, None] = OrderedDict()

    @property
    def limit(self) -> int:
        return hostmemory.for_blocks() if self._limit is None else self._limit

    def add(self, usage: Usage) -> None:
        """Takes in a block that has just been loaded, and drops others until it fits."""
        while self.abandoned:
            for other in self.abandoned.pop().values():
                self._remove(other)
        self._used += usage.size
        self.loaded += usage.size
        while self._used > self.limit and (self._spare or self._active):
            victim = self._victim()
            self._drop(victim, early=not self._is_done_with(victim))
        self._active[usage] = None

    def renew(self, usage: Usage) -> None:
        """Makes a block the most recently used."""
        if usage in self._spare:
            del self._spare[usage]
            self._spare_bytes -= usage.size
        self._active[usage] = None
        self._active.move_to_end(usage)

    def set_aside(self, usage: Usage) -> None:
        """Keeps a block that seems to be out of use only while there are few such."""
        self._active.pop(usage, None)
        self._spare[usage] = None
        self._spare_bytes += usage.size
        while self._spare_bytes > _SPARE:
            self._drop(next(iter(self._spare)), early=False)

    def has_room_for(self, size: int) -> bool:
        """Returns whether a block can come in without pushing out one that is still in use."""
        free = self.limit - self._used + self._spare_bytes
        return size <= free or not self._active or self._is_done_with(self._victim())

    def _victim(self) -> Usage:
        if self._spare:
            return next(reversed(self._spare))  # If the data goes round, the oldest is needed first.
        ends = (itertools.islice(order, _CANDIDATES) for order in (reversed(self._active), self._active))
        return max(itertools.chain(*ends), key=self._wait)

    def _wait(self, usage: Usage) -> tuple[bool, float]:
        """Returns a key that is greatest for the block that is likely to be needed last."""
        idle = self.clock - usage.last
        if usage.is_finished:
            return True, -idle
        if usage.is_unread:
            return False, idle - _MOST_PATIENCE
        return False, abs(idle - self._expected_gap(usage))

    def _expected_gap(self, usage: Usage) -> float:
        """A block that has been used only once is expected to wait as long as others of its shelf did after that."""
        shelf = usage.shelf()
        return usage.gap or (shelf and shelf.first_gap) or self.clock

    def _is_done_with(self, usage: Usage) -> bool:
        overdue = not usage.is_unread and self.clock - usage.last > 4 * self._expected_gap(usage)
        return overdue or usage.is_finished or usage in self._spare

    def _remove(self, usage: Usage) -> None:
        if usage in self._spare or usage in self._active:
            self._used -= usage.size
            self._spare_bytes -= usage.size * (usage in self._spare)
            self._spare.pop(usage, None)
            self._active.pop(usage, None)

    def _drop(self, usage: Usage, *, early: bool) -> None:
        self._remove(usage)
        shelf = usage.shelf()
        if shelf is not None:
            shelf.drop(usage, early=early)


class Shelf:
    """One cache's blocks in one process. They are freed with the shelf, whatever becomes of the budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.blocks: dict[Hashable, Any] = {}
        self.first_gap = 0.0  # The usual time between a block's first two uses, by the budget's clock.
        self.latest_size = 0
        self._clock = 0
        self._reached = 0  # The highest number among the blocks of the last read.
        self._usages: dict[Hashable, Usage] = {}
        self._active: OrderedDict[Usage, None] = OrderedDict()  # The least recently used comes first.
        self._finished: set[Usage] = set()  # Those that have been read through since the last load.
        self._gone: OrderedDict[Hashable, Usage] = OrderedDict()
        self._longest_gap = 1  # By this shelf's clock, so that a source which is seldom read loses nothing by it.
        self._longest_lately = 1
        self._lately = 0  # When "lately" began.
        self._returns = 0  # How many blocks in a row have been ones that were given up before.
        self._dropped_early: deque[float] = deque(maxlen=_EVIDENCE)  # How much had been read of each.
        weakref.finalize(self, budget.abandoned.append, self._usages)

    @property
    def is_wasteful(self) -> bool:
        """Whether blocks keep being dropped for want of room when less than a quarter of each has been read."""
        return len(self._dropped_early) == _EVIDENCE and sum(self._dropped_early) < _EVIDENCE / 4

    def begin_read(self, first: int, last: int) -> None:
        """Notes a read of some blocks, whose numbers go from `first` to `last`."""
        if 0 <= first - self._reached <= 1:  # No other order would do better than front to back.
            self._dropped_early.clear()
        self._reached = last
        self.budget.clock += 1
        self._clock += 1
        if self._clock - self._lately > max(4 * self._longest_gap, _MOST_PATIENCE):
            self._longest_gap = self._longest_lately
            self._longest_lately = 1
            self._lately = self._clock

    def add(self, key: Hashable, block: Any, size: int, rows: int) -> None:
        """Keeps a block that has just been loaded."""
        if key in self.blocks:
            return
        usage = self._gone.pop(key, None)
        if usage is None:
            usage = Usage(weakref.ref(self), key, max(rows, 1))
            self._returns = 0
        else:
            self._note_gap(usage)
        self._give_up_idle()
        usage.size = size + _BOOKKEEPING
        usage.rows_read_earlier = usage.rows_read
        self.latest_size = usage.size
        self.blocks[key] = block
        self._usages[key] = usage
        self.budget.add(usage)
        self._stamp(usage)

    def use(self, key: Hashable, rows: int) -> Any:
        """Returns a block of which so many rows are to be read, or None if it is not here."""
        usage = self._usages.get(key)
        if usage is None:
            return None
        if not usage.is_unread:
            self._note_gap(usage)
        usage.rows_read += rows
        self.budget.renew(usage)
        self._stamp(usage)
        if usage.is_finished:
            self._finished.add(usage)
        return self.blocks[key]

    def drop(self, usage: Usage, *, early: bool) -> None:
        """Lets a block go. It is `early` if the block was still in use."""
        self._finished.discard(usage)
        self._active.pop(usage, None)
        self._usages.pop(usage.key, None)
        self.blocks.pop(usage.key, None)
        self._gone[usage.key] = usage
        if len(self._gone) > _REMEMBERED:
            self._gone.popitem(last=False)
        if early or usage.is_finished:
            self._dropped_early.append(usage.share_read)

    def _stamp(self, usage: Usage) -> None:
        usage.last = self.budget.clock
        usage.last_on_shelf = self._clock
        usage.loaded_before = self.budget.loaded
        self._active[usage] = None
        self._active.move_to_end(usage)

    def _note_gap(self, usage: Usage) -> None:
        """Learns from the time for which a block has waited since its last use."""
        returning = usage not in self._active
        read_through = returning and usage.share_read >= 0.5  # Its next reader will go at the pace of the last.
        gap = self.budget.clock - usage.last
        if gap and not read_through:
            if usage.gap is None:
                self.first_gap = (15 * self.first_gap + gap) / 16 if self.first_gap else gap
            usage.gap = gap if usage.gap is None else (3 * usage.gap + gap) / 4
        if returning:
            if self.budget.loaded - usage.loaded_before > 2 * self.budget.limit:  # It could hardly have been kept.
                return
            self._returns += 1
            # A block that was read through may come again in a new epoch by chance, which says nothing of the others.
            if read_through and self._returns < _IN_A_ROW:
                return
        self._longest_lately = max(self._longest_lately, self._clock - usage.last_on_shelf)
        self._longest_gap = max(self._longest_gap, self._longest_lately)

    def _give_up_idle(self) -> None:
        """Sets aside the blocks that have waited twice as long as any has lately, or longer if little was read.

        Those that have been read through do not wait at all, unless the data is going round.
        """
        idle = [usage for usage in self._finished if usage.is_finished and self._returns < _IN_A_ROW]
        idle.sort(key=lambda usage: usage.last)
        self._finished.clear()
        for usage in self._active:
            waited = self._clock - usage.last_on_shelf
            if waited <= 2 * self._longest_gap:
                break
            if waited * usage.share_read > 1 or waited > _MOST_PATIENCE:
                idle.append(usage)
        for usage in dict.fromkeys(idle):
            self._active.pop(usage, None)
            self.budget.set_aside(usage)
