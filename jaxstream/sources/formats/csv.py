"""CSV and TSV files, as spreadsheets and people write them."""

from collections.abc import Iterator
from functools import partial
from typing import Self

from jaxstream import rules
from jaxstream.sources.formats import COMPRESSION, Format
from jaxstream.sources.tables.block import Fields, RecordBlock, batched
from jaxstream.sources.tables.paths import Missing, Name
from jaxstream.sources.tables.table import FileTable
from jaxstream.sources.text.delimited import Dialect, Row, find_dialect, line_at, place_of, reach
from jaxstream.sources.text.lines import is_compressed, text_head
from jaxstream.sources.text.numerals import numbers_in
from jaxstream.storage.files import DataError, File


def _repeats(cells: list[str], header: list[str]) -> bool:
    """Returns whether a row is the header again, as where files were joined.

    In a single column it could as well be a value, unless a byte order mark shows that a file began there.
    """
    marked = cells[0].startswith("\ufeff")
    return cells[0].strip('\ufeff"') == header[0] and cells[1:] == header[1:] and (marked or reach(header) > 1)


class Delimited(FileTable):
    """A part's `start` and `stop` are bytes at which rows start. If a field is a number, there is no header."""

    def __init__(self, file: File, format: str) -> None:
        super().__init__(file, format)
        self._allowed = rules.allowed()
        self._dialects: dict[Name | None, Dialect] = {}  # Its parts share this, and so need not find theirs again.

    def cut(self, size: int) -> list[Self]:
        """Gives the whole file, since only a reading from its start can tell a row's end from a quoted line break."""
        text_head(self.file)
        return [self]

    def _dialect(self, fields: Fields) -> Dialect:
        name = next((name for name in fields.all if isinstance(name, int)), next(iter(fields.required), None))
        if name not in self._dialects:
            text_head(self.file)
            marks = ",;\t|" if self.format == "csv" else "\t,;|"
            self._dialects[name] = find_dialect(self.file, marks, self.format != "plain-tsv", name)
        return self._dialects[name]

    def read(self, fields: Fields) -> Iterator[RecordBlock]:
        dialect = self._dialect(fields)
        if dialect.first is None:
            return
        header = dialect.first.cells
        headed = not any(isinstance(name, int) and name < len(header) for name in fields.all)
        names: list[Name] = self._names(header, fields) if headed else list(range(len(header)))
        places = {name: self._place(names, name, name in fields.required) for name in fields.all}
        absent = Missing(dict.fromkeys(names))
        parse = partial(numbers_in, decimal_comma=dialect.mark == ";")
        for rows, size in batched(self._rows(dialect, dialect.first, headed)):
            columns = {name: [absent if at is None else row.cells[at] for row in rows] for name, at in places.items()}
            records = [dict(zip(names, row.cells, strict=False)) for row in rows] if fields.whole else None
            where = partial(self._where, [row.start for row in rows])
            stop = None if is_compressed(self.file) else rows[-1].stop
            yield RecordBlock(columns, where, size, records, stop, parse)

    def _where(self, starts: list[int], number: int) -> str:
        return line_at(self.file, starts[number])

    def _names(self, header: list[str], fields: Fields) -> list[Name]:
        """Returns the columns' names. One that has none, as pandas' index has not, goes by its number."""
        names = [cell.strip() or str(at) for at, cell in enumerate(header[: reach(header)])]
        if fields.whole:
            for name in names:
                self._place(list(names), name, required=True)
            numbers = numbers_in(names) is not names
            if numbers and not fields.required and names != [str(at) for at in range(len(names))]:
                raise DataError(
                    f"{self.name} has no header: its first row is {names!s:.200}. Name its columns by their numbers, "
                    "from 0, as in columns=[0, 1]"
                )
        return list(names)

    def _place(self, names: list[Name], name: Name, required: bool) -> int | None:
        places = place_of([str(each) for each in names], str(name))
        if len(places) > 1:
            raise DataError(f"{self.name} has two columns named {name!r}; rename one")
        if required and not places:
            remedy = "If it has no header, give the column's number, from 0, as in field=1"
            raise DataError(f"{self.no_column(name, names)}. {remedy}")
        return places[0] if places else None

    def _rows(self, dialect: Dialect, first: Row, headed: bool) -> Iterator[tuple[Row, int]]:
        """Gives each row of this part with a size, which does not depend on how the file quotes cells or ends lines."""
        width = len(first.cells)
        needed = reach(first.cells) if headed else width
        last = first.cells[-1]
        start = self.start or (first.stop if headed else first.start)
        for row in dialect.rows(self.file, start, None if self.stop is None else 1 << 20):
            cells = row.cells
            if headed and (width == 1 or cells[-1] == last) and _repeats(cells, first.cells):
                continue
            if len(cells) != width and (len(cells) < needed or any(cells[width:])):
                other = "the header" if headed else "the first row"
                raise DataError(f"{line_at(self.file, row.start)} has {len(cells)} cells, and {other} has {width}")
            if len(row.lines) > 1 and self.format == "tsv" and width > 1:
                self._check_quotes(row, width)
            yield row, sum(map(len, cells)) + needed
            if row.stop == self.stop:
                return

    @rules.remembering
    def _check_quotes(self, row: Row, width: int) -> None:
        """Refuses a row of several lines, if each of them would be a whole row with no regard to quotes."""
        lines = [line for line in row.lines if line.strip()]
        if len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines):
            rules.refuse(
                "stray-quotes",
                f"{line_at(self.file, row.start)} opens a quote that would join {len(lines)} whole rows into one; "
                "if the file's quotes are ordinary text, give format='plain-tsv'",
            )


FORMATS = [
    Format("csv", rf"\.csv{COMPRESSION}", Delimited, companion=True),
    Format("tsv", rf"\.tsv{COMPRESSION}", Delimited, companion=True),
    Format("plain-tsv", None, Delimited),
]
