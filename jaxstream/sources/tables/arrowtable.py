"""Tables whose columns have declared types, and which Arrow reads."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxstream.sources.scanning import Progress, unwatched
from jaxstream.sources.tables.arrowtypes import arrow, type_at
from jaxstream.sources.tables.arrowvalues import json_values, typed_values, values_at
from jaxstream.sources.tables.block import BATCH, Fields, RecordBlock, numbered
from jaxstream.sources.tables.paths import Missing, Name, column_of, splits
from jaxstream.sources.tables.table import ArrowBlock, Group, Table
from jaxstream.storage.files import DataError


class Batch(NamedTuple):
    """Some rows as an Arrow table or record batch. `stop` is as in `RecordBlock`, and `place` as in `ArrowBlock`."""

    rows: Any
    stop: int | None = None
    place: Callable[[Any], int | None] = lambda buffer: None


class ArrowTable(Table):
    """A format gives `schema` and `batches`. `first_row` is the number that this part's first row has in the whole."""

    declares_types = True
    first_row = 0

    @property
    @abstractmethod
    def schema(self) -> Any: ...

    @abstractmethod
    def batches(self, paths: Sequence[Sequence[str]], progress: Progress) -> Iterator[Batch]:
        """Gives the rows as they are stored, with at least the columns or members that these keys lead to."""

    def listed_groups(self) -> list[Group] | None:
        """Returns the groups of rows that can be read apart, if the table lists them, so that no pass is needed."""
        return None

    def even_batches(self, paths: Sequence[Sequence[str]], progress: Progress) -> Iterator[Batch]:
        """Gives the same rows in batches of a few million values, where the format can choose their size."""
        return self.batches(paths, progress)

    @contextlib.contextmanager
    def reading(self, row: Callable[[], int]) -> Iterator[None]:
        """Turns what Arrow raises for a damaged file into an error that names it, and the row that `row` gives."""
        errors = ValueError, OSError, arrow().ArrowException
        try:
            yield
        except errors as error:
            if isinstance(error, DataError | PermissionError) or getattr(error, "errno", None):
                raise
            raise DataError(
                f"cannot read {self.name} from row {row()}: {error}. If it is truncated or damaged, copy it again"
            ) from error

    def has_field(self, name: Name) -> bool:
        return bool(type_at(self.schema, name)[0])

    def arrow_blocks(self, fields: Fields, progress: Progress) -> Iterator[ArrowBlock]:
        schema = self.schema
        paths = {name: type_at(schema, name)[0] for name in fields.all}
        for name in fields.required:
            if not paths[name]:
                raise self.no_column(name, schema.names)
        paths = {name: keys for name, keys in paths.items() if keys}
        for rows, _, place in self.even_batches(list(paths.values()), progress):
            if len(rows):
                yield ArrowBlock({name: values_at(rows, keys) for name, keys in paths.items()}, place)

    def read(self, fields: Fields) -> Iterator[RecordBlock]:
        names = self.schema.names
        holders = {name: _holders(str(name), names) for name in fields.all}
        for name in fields.required:
            if not holders[name]:
                raise self.no_column(name, names)
        needed = names if fields.whole else [column for columns in holders.values() for column in columns]
        needed = list(dict.fromkeys(needed))
        first = self.first_row
        for rows, _, _ in self.batches([[column] for column in needed], unwatched):
            size = sum(values_at(rows, [column]).nbytes for column in needed)
            step = max(len(rows) * BATCH // max(size, 1), 1)
            for start in range(0, len(rows), step):
                some = rows.slice(
                    start, min(step, len(rows) - start)
                )  # With no columns, Arrow does not stop at the end.
                yield self._block(some, needed, fields, first, size * len(some) // len(rows))
                first += len(some)

    def _block(self, rows: Any, needed: list[str], fields: Fields, first: int, size: int) -> RecordBlock:
        with self.reading(lambda: first):
            lists = {name: _listed(values_at(rows, [name]), fields.typed) for name in needed}
        records: list[Any] = []
        if fields.whole or any(_holders(str(name), needed) not in ([], [name]) for name in fields.all):
            records = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        absent = [Missing(dict.fromkeys(self.schema.names))] * len(rows)
        columns: dict[Name, list[Any]] = {}
        for name in fields.all:
            if name in lists:
                columns[name] = lists[str(name)]
            else:
                columns[name] = column_of(records, name) if _holders(str(name), needed) else absent
        return RecordBlock(columns, numbered(self.name, "row", first), size, records if fields.whole else None)


def _holders(name: str, columns: list[str]) -> list[str]:
    """Returns the column of this name or, if there is none, the columns in which the name may be a path."""
    return [name] if name in columns else [key for key, _ in splits(name) if key in columns]


def _listed(column: Any, typed: bool) -> list[Any]:
    chunks = (typed_values(chunk, chunk.type) if typed else json_values(chunk) for chunk in column.chunks)
    return [value for chunk in chunks for value in chunk]
