"""The source of records that tables' groups of rows make."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.sources.fields import Spec
from jaxstream.sources.hashing import content_of, sampled
from jaxstream.sources.loaded import Columns, Items, Loaded
from jaxstream.sources.ragged import Ragged
from jaxstream.sources.source import Options, Reading, Source
from jaxstream.sources.tables.columns import TableRows, in_their_places
from jaxstream.sources.tables.groups import GroupBlocks
from jaxstream.sources.tables.partitions import with_folder_values
from jaxstream.storage.buffers import new_array
from jaxstream.storage.files import File
from jaxstream.storage.readahead import ReadAhead

_ROWS_AT_ONCE = 16384
_BYTES_AT_ONCE = 2 << 20


class TableRecords(Source):
    """The rows of some tables. Those that are needed together are taken from each group at once."""

    def __init__(self, blocks: GroupBlocks) -> None:
        self.blocks = blocks
        self.group_edges = blocks.edges

    def __len__(self) -> int:
        return int(self.blocks.edges[-1])

    @cached_property
    def spec(self) -> dict[str, Spec]:
        return super().spec if self.blocks.nested or self.blocks.lists else self.blocks.specs

    def groups_of(self, indices: Array) -> Array:
        """Returns the number of each record's group."""
        return self.blocks.edges[1:].searchsorted(indices, "right")

    def reading(self, indices: Array) -> Reading:
        return _GroupReading(self, indices)

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        return self.reading(indices).records(slice(0, len(indices)), fields)

    def loaded(self, columns: dict[str, Any]) -> Loaded:
        """Returns the records whose fields are what `columns` has given."""
        blocks = self.blocks
        if blocks.nested:
            return Items(TableRows(columns, blocks.lists).items())
        return TableRows(columns, blocks.lists) if columns.keys() & blocks.lists else Columns(columns)

    def columns(
        self, indices: Array, parts: Iterator[tuple[Any, Array]], fields: Collection[str] | None
    ) -> dict[str, Array | Ragged]:
        """Returns new columns of these records. `parts` yields each group, with the places of its records."""
        blocks = self.blocks
        specs = {name: s for name, s in blocks.specs.items() if blocks.nested or fields is None or name in fields}
        lists: dict[str, list[Array | Ragged]] = {name: [] for name in specs if name in blocks.lists}
        out = {name: new_array((len(indices), *s.shape), s.dtype) for name, s in specs.items() if name not in lists}
        all_places = []
        for group, places in parts:
            all_places.append(places)
            rows = indices[places]
            rows -= blocks.edges[blocks.edges.searchsorted(rows[0], "right") - 1]
            for name, array in out.items():
                array[places] = group[name][rows]
            for name, taken in lists.items():
                some = group[name][rows]
                taken.append(some.copy() if isinstance(some, Ragged) else some)  # So the group can be let go.
        return {name: out[name] if name in out else in_their_places(lists[name], all_places) for name in specs}

    def narrowed(self, fields: Collection[str]) -> Source:
        return TableRecords(self.blocks.narrowed(fields))

    @property
    def record_files(self) -> tuple[list[File], Options]:
        return [table.file for table in self.blocks.tables], self.blocks.options

    def file_of(self, index: int) -> str:
        return self.blocks.describe(self.groups_of(np.array([index]))[0])

    @cached_property
    def fingerprint(self) -> str:
        """Saved states hold it, so a folder's field has its place in the hash only if `columns` names it."""
        blocks = self.blocks
        options = blocks.options
        folders = [{key: t.folders[key] for key in t.folders.keys() & blocks.specs.keys()} for t in blocks.tables]
        keys = sorted({key for values in folders for key in values if key not in blocks.stored})
        names = sorted(blocks.specs.keys() - (() if options.columns else keys))
        hashed = [key for key in keys if key in names]
        values = [str(each.get(key)) for key in hashed for each in folders]
        samples = sampled([table.file for table in blocks.tables], options.store)
        rest = [{key: value for key, value in each.items() if key not in hashed} for each in folders]
        return with_folder_values(digest(*samples, *names, *values, *content_of(options.fills)), rest)


class _Taken(NamedTuple):
    """Those `fields` of the records of the needs [first, stop)."""

    first: int
    stop: int
    fields: Collection[str] | None
    columns: dict[str, Array | Ragged]


class _GroupReading(Reading):
    """Each visit to a group has a cost, so a small step also takes the next steps' rows of the same groups."""

    _source: TableRecords
    _fetched = range(0)
    _taken: _Taken | None = None
    _row_bytes = 0  # What a row took when some were last taken.

    @cached_property
    def _ahead(self) -> ReadAhead[Any]:
        return ReadAhead(self._source.blocks, self._source.groups_of(self._indices))

    def _same_groups_until(self, first: int, stop: int, most: int) -> int:
        """Returns how far the needs [first, stop) go on, up to `most` of them, before another group is needed."""
        numbers = self._ahead.numbers
        limit = min(first + most, len(numbers))
        if first == stop or limit < 2 * stop - first:
            return stop
        is_needed = np.zeros(len(self._source.blocks.edges), bool)
        is_needed[numbers[first:stop]] = True
        same = is_needed.take(numbers[stop:limit])
        return limit if same.all() else stop + int(same.argmin())

    def fetch(self, first: int, stop: int) -> None:
        if first not in self._fetched or stop > self._fetched.stop:
            self._ahead.fetch(first, stop)
            self._fetched = range(first, self._same_groups_until(first, stop, _ROWS_AT_ONCE))

    def _columns(self, needs: Array | slice, fields: Collection[str] | None) -> dict[str, Array | Ragged]:
        return self._source.columns(self._indices[needs], self._ahead.parts(needs), fields)

    def records(self, needs: Array | slice, fields: Collection[str] | None = None) -> Loaded:
        if not isinstance(needs, slice):
            return self._source.loaded(self._columns(needs, fields))
        first, stop, _ = needs.indices(len(self._indices))
        taken = self._taken
        if taken is None or first < taken.first or stop > taken.stop or fields != taken.fields:
            most = min(_BYTES_AT_ONCE // self._row_bytes, _ROWS_AT_ONCE) if self._row_bytes else 0
            end = self._same_groups_until(first, stop, most)
            taken = _Taken(first, end, fields, self._columns(slice(first, end), fields))
            self._row_bytes = sum(column.nbytes for column in taken.columns.values()) // max(end - first, 1) + 1
            self._taken = taken if end > stop else None
            if end == stop:
                return self._source.loaded(taken.columns)
        own = slice(first - taken.first, stop - taken.first)
        columns = {name: column[own] for name, column in taken.columns.items()}
        return self._source.loaded({name: c if isinstance(c, Ragged) else c.copy() for name, c in columns.items()})
