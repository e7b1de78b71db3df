"""The units of a stream's files, which their listing alone decides, and the endless sequence of those units.

All that is here is part of the data order.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jaxstream.order.arrays import digest, offsets_of
from jaxstream.order.permutation import shuffled
from jaxstream.sources.hashing import sampled
from jaxstream.sources.tables.table import FileTable
from jaxstream.storage.client import Store
from jaxstream.storage.pool import each

_SMALLEST = 1 << 8
_LARGEST = 1 << 24
_FOR_EACH_STREAM = 16  # Where the sizes allow it, a stream gets at least so many units in an epoch.


class Units:
    """A file that can be read from the middle is cut into ranges of `size` bytes, and any other is one unit.

    Each epoch permutes the units. A **place** counts through those permutations, one after another.
    """

    def __init__(self, tables: Sequence[FileTable], seed: int, streams: int, store: Store) -> None:
        self._tables = tables
        self._seed = seed
        self.files = [table.file for table in tables]
        self.store = store
        share = sum(table.size for table in tables) // (streams * _FOR_EACH_STREAM)
        self._size = min(max(1 << share.bit_length() >> 1, _SMALLEST), _LARGEST)
        counts = [-(-table.size // self._size) if table.is_divisible else min(table.size, 1) for table in tables]
        self._firsts = offsets_of(counts)
        self.count = int(self._firsts[-1])
        self._check_enough(streams)

    def _check_enough(self, streams: int) -> None:
        """With fewer units than streams, several would read the same records at once, each in another epoch."""
        filled = [table for table in self._tables if table.size]
        if len(filled) >= streams:
            return
        remote = any(file.remote for file in self.files)
        count = sum(each(lambda table: table.count_ranges(self._size), filled, concurrent=remote))
        if count < streams:
            raise ValueError(
                f"these {len(self.files)} files make only {count} units, fewer than the {streams} streams. A Parquet "
                "file is cut between its row groups, plain lines and JSON Lines anywhere, and other files not at all; "
                "use fewer streams or more files, or tokenize them with js.prepare"
            )

    def at(self, place: int) -> int:
        """Returns the unit at this place."""
        epoch, position = divmod(place, self.count)
        return shuffled(np.array([position]), self.count, self._seed, "stream units", np.array([epoch])).item()

    def _file_of(self, unit: int) -> int:
        return int(self._firsts.searchsorted(unit, "right")) - 1

    def url(self, unit: int) -> str:
        return self.files[self._file_of(unit)].url

    def table(self, unit: int) -> FileTable:
        """Returns the unit's records. It is a new object, so that what it reads is not kept with the listing."""
        number = self._file_of(unit)
        table = self._tables[number]
        table.check_kind()
        if not table.is_divisible:
            return table.part(0, None, table.size)
        start = (unit - self._firsts.item(number)) * self._size
        return table.within(start, start + self._size)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' sizes and of samples, which stays the same when they move. Saved states hold it."""
        return digest(*sampled(self.files, self.store), *self.read_as)

    @property
    def read_as(self) -> list[str]:
        """Each file's size and format, and the fields that it gets from its folders."""
        return [f"{table.size} {table.format} {sorted(table.folders.items())}" for table in self._tables]
