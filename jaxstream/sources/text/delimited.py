"""The rows of a CSV or TSV file, and how the file is written: its separator, and where its header is."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from jaxstream.sources.tables.paths import Name
from jaxstream.sources.text.lines import MAX_DOCUMENT, Lines, not_utf8, opened, too_long
from jaxstream.storage.files import DataError, File

_SAMPLED_LINES = 200
_MOST_TITLES = 8
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)  # Excel's way to name the separator.


class Row(NamedTuple):
    """A row's cells, the lines of the file that it takes, and their bytes [start, stop)."""

    cells: list[str]
    lines: list[str]
    start: int
    stop: int


@dataclass(frozen=True)
class Dialect:
    """How a file is written.

    Attributes:
        mark: What separates the cells.
        quoted: Whether a cell may be in quotes. Otherwise they are ordinary text.
        in_cr: Whether the lines end in CR alone.
        spaced: Whether a space follows each mark.
        first: The header or, in a file with none, the first row. It is None if the file has no rows.
    """

    mark: str
    quoted: bool
    in_cr: bool
    spaced: bool = False
    first: Row | None = None

    def rows(self, file: File, start: int, buffer: int | None = None) -> Iterator[Row]:
        """Gives the rows from byte `start` on, less blank lines and the bare separators that spreadsheets add."""
        try:
            for row in self.parsed(_lines(file, start, self.in_cr, buffer), start, strict=True):
                if (row.cells and row.cells[0].strip()) or not self.is_blank(row):
                    yield row
        except csv.Error as error:
            cause, byte = error.args
            plain = "; if its quotes are ordinary text, give format='plain-tsv'" if self.mark == "\t" else ""
            raise DataError(f"{line_at(file, byte)} is not a well-quoted row ({cause}){plain}") from None

    def parsed(self, lines: Iterator[tuple[str, int]], start: int, strict: bool) -> Iterator[Row]:
        """Gives every row of these lines, each of which comes with the byte at which it stops."""
        held: list[str] = []
        stop = start

        def texts() -> Iterator[str]:
            nonlocal stop
            for line, end in lines:
                stop = end
                held.append(line)
                yield line

        csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT))
        reader: Iterator[list[str]] = (line[:-1].split(self.mark) for line in texts())
        if self.quoted:
            reader = csv.reader(texts(), delimiter=self.mark, skipinitialspace=self.spaced, strict=strict)
        try:
            for cells in reader:
                yield Row(cells, held, start, stop)
                held = []
                start = stop
        except csv.Error as error:
            raise csv.Error(str(error), start) from None

    def is_blank(self, row: Row) -> bool:
        one_empty_cell = self.quoted and len(row.cells) == 1 and row.lines[-1].startswith('"')
        return not ("".join(row.cells).strip() or one_empty_cell)


def line_at(file: File, byte: int) -> str:
    return Lines(file, byte, []).where(0)


def _lines(file: File, start: int, in_cr: bool, buffer: int | None) -> Iterator[tuple[str, int]]:
    """Gives each line, with LF as its end, and the byte at which it stops."""
    with opened(file, buffer) as stream:
        stream.seek(start)
        with io.TextIOWrapper(stream, "utf-8", "surrogateescape", "" if in_cr else "\n") as text:
            for line in iter(partial(text.readline, MAX_DOCUMENT), ""):
                try:
                    size = len(line if line.isascii() else line.encode())
                except UnicodeEncodeError as error:
                    raise not_utf8(line_at(file, start), ord(line[error.start]) & 0xFF) from None
                if size >= MAX_DOCUMENT:
                    raise too_long(file, start)
                if not start or line[-1] != "\n" or "\r" in line:
                    line = line.removeprefix("" if start else "\ufeff").removesuffix("\n").removesuffix("\r") + "\n"
                start += size
                yield line, start


def place_of(header: Sequence[str], name: str) -> list[int]:
    """Returns the columns of this name or, if there are none, of this name in another letter case."""
    names = [cell.strip() for cell in header]
    exact = [at for at, each in enumerate(names) if each == name]
    return exact or [at for at, each in enumerate(names) if each.lower() == name.lower()]


def reach(cells: Sequence[str]) -> int:
    """Returns how many cells there are up to the last that is not blank."""
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def find_dialect(file: File, marks: str, quoted: bool, name: Name | None) -> Dialect:
    """Works out a file's dialect from its first lines. Its mark is one of `marks`, by default the first.

    The header is the row that holds the column `name`, if there is one. Otherwise it is the first row below any
    title and comments, and the mark is the one that makes the rows most alike. If `name` is a number, the file has
    no header.
    """
    with opened(file, 1 << 16) as stream, io.TextIOWrapper(stream, "utf-8", "replace", "") as text:
        in_cr = text.readline(MAX_DOCUMENT).endswith("\r")
    lines = list(itertools.islice(_lines(file, 0, in_cr, 1 << 16), _SAMPLED_LINES))
    start = 0
    stated = _SEPARATOR_LINE.fullmatch(lines[0][0]) if lines else None
    if stated:
        marks = stated[1]
        start = lines.pop(0)[1]
    samples = [_Sample(Dialect(mark, quoted, in_cr), lines, start) for mark in marks]
    headers = [(sample, sample.header_with(name)) for sample in samples] if isinstance(name, str) else []
    named = [(sample, row) for sample, row in headers if row is not None]
    first: Row | None
    if named:
        sample, first = max(named, key=lambda pair: (len(pair[1].cells) == pair[0].width, len(pair[1].cells)))
    else:
        sample = min((each for each in samples if each.width > 1), key=_Sample.misfits, default=samples[0])
        first = sample.first_row() if isinstance(name, int) else sample.header()
    if first is None:
        return sample.dialect
    mark = sample.dialect.mark
    spaced = 0 < first.lines[0].count(mark) == first.lines[0].count(f"{mark} ")
    dialect = replace(sample.dialect, spaced=spaced)
    return replace(dialect, first=next(dialect.rows(file, first.start, 1 << 16), None))


class _Sample:
    """A file's first rows, as one dialect reads them. `width` is the number of cells that most of them have."""

    def __init__(self, dialect: Dialect, lines: list[tuple[str, int]], start: int) -> None:
        self.dialect = dialect
        self._rows: list[Row] = []
        self._last_gap: list[int] = []  # For each row, how many rows lie above the nearest blank line above it.
        gap = 0
        try:
            for row in replace(dialect, spaced=dialect.mark != " ").parsed(iter(lines), start, strict=False):
                if dialect.is_blank(row):
                    gap = len(self._rows)
                else:
                    self._rows.append(row)
                    self._last_gap.append(gap)
        except csv.Error:
            pass  # The reading of the whole file names the line.
        widths = Counter(len(row.cells) for row in self._rows if not _is_comment(row))
        self.width = max(widths, key=lambda width: (widths[width], width), default=0)

    def misfits(self) -> int:
        return sum(len(row.cells) != self.width for row in self._rows)

    def header_with(self, name: str) -> Row | None:
        """Returns the likeliest row that holds this name, of those that have only titles and comments above them."""
        found = []
        for number, row in enumerate(self._rows):
            if place_of(row.cells, name):
                set_apart = number <= _MOST_TITLES and not _has_number(row)
                above = self._rows[self._last_gap[number] if set_apart else 0 : number]
                if all(_is_comment(each) or _filled(each) < max(_filled(row), 2) for each in above):
                    found.append(row)
        return max(found, key=lambda row: (len(row.cells) == self.width, len(row.cells)), default=None)

    def header(self) -> Row | None:
        """Returns the first row that is not a comment, a title, or headings over groups of columns."""
        rows = self._rows
        reaches = Counter(reach(row.cells) for row in rows)
        usual = max(reaches, key=lambda count: (reaches[count], count), default=0)
        wide = next((number for number, row in enumerate(rows) if len(row.cells) == self.width), 0)
        for number, row in enumerate(rows):
            # A header that is one cell short, as R writes it, must not pass for a title.
            set_apart = self._last_gap[wide] > number or len(row.cells) < self.width - 1
            is_title = reach(row.cells) == 1 < usual or (len(row.cells) < self.width and set_apart)
            below = [_has_number(each) for each in rows[number + 1 : number + 3]]
            is_headings = below == [False, True] and _filled(row) < _filled(rows[number + 1]) == self.width
            if not (is_title or is_headings or _is_comment(row)):
                return row
        return None

    def first_row(self) -> Row | None:
        """Returns the first row of a file with no header. A row that has all its cells is data, whatever it holds."""
        for row in self._rows:
            if len(row.cells) >= self.width or not (len(row.cells) == 1 or _is_comment(row)):
                return row
        return None


def _filled(row: Row) -> int:
    """Returns how many cells are not blank. The first always counts, since pandas gives its index no name."""
    return 1 + sum(bool(cell.strip()) for cell in row.cells[1:])


def _has_number(row: Row) -> bool:
    return any(re.fullmatch(r"\s*[+-]?[0-9][0-9.,]*\s*", cell) for cell in row.cells)


def _is_comment(row: Row) -> bool:
    """Returns whether the row starts with "# " or "##". A column's name may start with "#", or be just that."""
    return row.lines[0].startswith(("# ", "##", "#\n"))
