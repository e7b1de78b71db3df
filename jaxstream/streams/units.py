"""The units of a stream's files, and the endless sequence of those units. All of it is part of the data order."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jaxstream.order.arrays import digest, offsets_of
from jaxstream.order.permutation import shuffled
from jaxstream.sources.hashing import sampled
from jaxstream.sources.tables.block import Fields
from jaxstream.sources.tables.table import FileTable
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError
from jaxstream.storage.pool import each

_SMALLEST = 1 << 8
_LARGEST = 1 << 24
_FOR_EACH_STREAM = 16  # Where the sizes allow it, a stream gets at least so many units in an epoch.


class Units:
    """A file that can be read from the middle is cut into equal shares, and any other is one unit.

    Each epoch permutes the units. A **place** counts through those permutations, one after another.
    """

    def __init__(self, tables: Sequence[FileTable], fields: Fields, seed: int, streams: int, store: Store) -> None:
        self._tables = tables
        self._seed = seed
        self.files = [table.file for table in tables]
        self.store = store
        for table in tables:
            if not table.size:
                list(table.blocks(fields))  # This raises, unless an empty file is a sound one of its format.
        size = min(max(sum(table.size for table in tables) // (streams * _FOR_EACH_STREAM), _SMALLEST), _LARGEST)
        grains = _grains(tables, streams)
        counts = [max(round(table.size / max(size, grains[table])), 1) if table.size else 0 for table in tables]
        self._firsts = offsets_of(counts)
        self.count = int(self._firsts[-1])
        if not self.count:
            raise DataError(f"{self.files[0].url} is empty, and so is every other file of the stream")
        if self.count < streams:  # Several streams would read the same records at once, each in another epoch.
            raise ValueError(
                f"these {len(self.files)} files make only {self.count} units, fewer than the {streams} streams. A "
                "Parquet file is cut between its row groups, plain lines and JSON Lines between lines, and other files "
                "not at all; use fewer streams or more files, or tokenize them with js.prepare. The streams must "
                f"be at most {self.count}, must divide the batch size or be a multiple of it, and must be the same "
                "throughout a mixture"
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
        first, stop = self._firsts[number : number + 2].tolist()
        return table.share(unit - first, stop - first)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the files' sizes and of samples, which stays the same when they move. Saved states hold it."""
        return digest(*sampled(self.files, self.store), *self.read_as)

    @property
    def read_as(self) -> list[str]:
        """Each file's size and format, and the fields that it gets from its folders."""
        return [f"{table.size} {table.format} {sorted(table.folders.items())}" for table in self._tables]


def _grains(tables: Sequence[FileTable], streams: int) -> dict[FileTable, float]:
    """Returns the fewest bytes that a unit of each file should have, so that few units are empty.

    A stream that met only empty ones would run on into the next epoch. Where the files are many, the largest of each
    format stands for the others, so that nothing is read of those.
    """
    divisible = [table for table in tables if table.is_divisible and table.size]
    largest = {table.format: table for table in sorted(divisible, key=lambda table: table.size)}
    stand_ins = {table: table if len(tables) < streams else largest[table.format] for table in divisible}
    measured = list(dict.fromkeys(stand_ins.values()))
    remote = any(table.file.remote for table in measured)
    grains = dict(zip(measured, each(lambda table: table.grain(), measured, concurrent=remote), strict=True))
    return {table: grains[stand_ins[table]] if table in stand_ins else math.inf for table in tables}
