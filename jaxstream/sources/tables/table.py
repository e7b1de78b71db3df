"""`Table`, which is all that a format of records has to provide."""

import copy
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from jaxstream.sources.scanning import Progress
from jaxstream.sources.tables.arrowtypes import arrow
from jaxstream.sources.tables.block import Fields, RecordBlock
from jaxstream.sources.tables.paths import Missing, Name
from jaxstream.storage.files import DataError, File


class ArrowBlock(NamedTuple):
    """Some consecutive records, as an Arrow array for each field that the table has.

    `place(buffer)` is the byte of the file at which one of the arrays' buffers lies, or None if it was decoded.
    """

    columns: dict[Name, Any]
    place: Callable[[Any], int | None] = lambda buffer: None


class Group(NamedTuple):
    """The `rows` records that are decoded together, as the part [start, stop) of a table."""

    start: int
    stop: int | None
    rows: int


def groups_of(blocks: Iterable[tuple[int, int | None]]) -> list[Group]:
    """Returns a table's groups, from each block's count of records and its `stop`. None of them is empty."""
    groups = []
    start = 0
    held = 0
    for count, stop in blocks:
        held += count
        if stop is not None and held:
            groups.append(Group(start, stop, held))
            start = stop
            held = 0
    return [*groups, Group(start, None, held)] if held else groups


class Table(ABC):
    """Records that can be read in order, a block at a time. A part of a table is a table too, and can be pickled.

    Attributes:
        name: What messages call it.
        size: About how many bytes it has.
        start: Where this part starts, in a unit that is the format's own, such as bytes or row groups.
        stop: Where this part stops, or None if it goes on to the end.
        folders: The fields that its records get from folders such as `lang=en`, unless they have their own.
    """

    declares_types = False
    """Whether it is an `ArrowTable`, whose columns' types are known without reading them."""

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.start = 0
        self.stop: int | None = None
        self.folders: Mapping[str, Any] = {}

    @abstractmethod
    def read(self, fields: Fields) -> Iterator[RecordBlock]:
        """Gives the records in blocks of about a megabyte, and raises `DataError` if they cannot be read."""

    def check_fields(self, fields: Fields) -> None:  # noqa: B027
        """Raises if it is known, with no reading, that the table cannot have the required fields."""

    def has_field(self, name: Name) -> bool:
        """Returns whether the table has a field. Where it declares none, its first record tells."""
        for block in filter(len, self.read(Fields((), (name,)))):
            return not isinstance(block.columns[name][0], Missing)
        return False

    def cut(self, size: int) -> list[Self]:
        """Returns parts of about `size` bytes that workers can read apart. By default a table cannot be cut."""
        return [self]

    def part(self, start: int, stop: int | None, size: int = 0) -> Self:
        part = copy.copy(self)
        part.start = start
        part.stop = stop
        part.size = size
        return part

    def stored(self, fields: Fields) -> Fields:
        """Returns the fields as `read` is asked for them: the file need not have those that its folders give."""
        required = tuple(name for name in fields.required if name not in self.folders)
        return replace(fields, required=required, optional=tuple(name for name in fields.all if name not in required))

    def blocks(self, fields: Fields) -> Iterator[RecordBlock]:
        """Gives the blocks of `read`, with the fields of the table's folders."""
        for block in self.read(self.stored(fields)):
            yield self._with_folders(block) if self.folders else block

    def _with_folders(self, block: RecordBlock) -> RecordBlock:
        columns = dict(block.columns)
        for name in self.folders.keys() & columns.keys():
            columns[name] = [self.folders[name] if isinstance(value, Missing) else value for value in columns[name]]
        records = block.records and [with_folders(record, self.folders) for record in block.records]
        return replace(block, columns=columns, records=records)

    def arrow_blocks(self, fields: Fields, progress: Progress) -> Iterator[ArrowBlock]:
        """Gives the records in Arrow's types, a bounded number at a time. `progress` is told how many bytes are done.

        Where the values are all text, a cell such as `[1, 2]` is the list that it spells.
        """
        done = 0
        for block in filter(len, self.read(fields)):
            columns = {}
            for name in fields.all:
                try:
                    columns[name] = _as_arrow(block, name)
                except DataError:
                    if name in fields.required:
                        raise
            yield ArrowBlock(columns)
            done += block.size
            progress(min(done, self.size))

    def no_column(self, name: Name, names: Sequence[Name]) -> DataError:
        return DataError(f"{self.name} has no column {name!r}; it has {names!s:.500}")


class FileTable(Table):
    """The records of one file, which is read as the format of that name."""

    def __init__(self, file: File, format: str) -> None:
        super().__init__(file.url, file.size)
        self.file = file
        self.format = format

    @property
    def is_divisible(self) -> bool:
        """Whether a stream can read a `share` of the file without what comes before. The file is not read to tell."""
        return False

    def check_kind(self) -> None:
        """Refuses a file that is plainly of another kind, if reading it would not."""

    def grain(self) -> float:
        """Returns about how many bytes lie between the places at which a share can begin. It reads little."""
        return self.size

    def share(self, number: int, count: int) -> Self:
        """Returns one of `count` equal parts, which is read in little memory however large it is."""
        start, stop = (self.size * edge // count for edge in (number, number + 1))
        return self.part(start, stop, stop - start)


def with_folders(record: Any, folders: Mapping[str, Any]) -> Any:
    """Returns the record with those of its folders' fields that it lacks. Only a dict has room for them."""
    if not isinstance(record, dict):
        return record
    return record | {name: value for name, value in folders.items() if name not in record}


def _as_arrow(block: RecordBlock, name: Name) -> Any:
    values = block.columns[name]
    if isinstance(values[0], Missing):
        raise DataError(f"{block.where(0)} has no field {name!r}; it has {values[0]}")
    values = [None if isinstance(value, Missing) else value for value in values]
    try:
        if block.parse is not None and values[0].lstrip().startswith("["):
            values = [json.loads(value) if value else None for value in values]
        return arrow().chunked_array([arrow().array(values)])
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(f"the values of {name!r} from {block.where(0)} on are not of one type: {error}") from None
