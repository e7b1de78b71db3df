"""Records from CSV, TSV and Parquet."""

import csv
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from jaxstream.sources.formats.parquet import read_footer, read_group
from jaxstream.sources.text.lines import MAX_DOCUMENT, read_lines
from jaxstream.sources.text.records import BATCH, Records, batched, dig, numbered
from jaxstream.storage.files import DataError, File


def _require(file: File, required: Sequence[str], present: Callable[[str], Any], names: list[str]) -> None:
    for field in required:
        if not present(field):
            raise DataError(f"{file.url} has no column {field!r}; it has {names!s:.500}")


def _rows(file: File, separator: str, quoted: bool) -> Iterator[tuple[tuple[int, list[str]], int]]:
    """((line, cells), size) for each row, less blank lines and the rows of bare delimiters that spreadsheets add."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT))
    latest = ""
    lines = (latest := f"{text}\n" for block in read_lines(file) for text in block.texts)
    delimiter, spaced = separator[0], separator.endswith(" ")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True) if quoted else None
    for count in itertools.count(1):
        line = reader.line_num + 1 if reader else count
        try:
            cells = next(reader) if reader else next(lines)[:-1].split(delimiter)
        except StopIteration:
            return
        except csv.Error as error:
            plain = "; if its quotes are ordinary text, give format='plain-tsv'" * (delimiter == "\t")
            raise DataError(f"{file.url}, line {line} is not a well-quoted row ({error}){plain}") from None
        if "".join(cells).strip() or (quoted and len(cells) == 1 and latest.startswith('"')):  # One empty cell.
            yield (line, cells), sum(map(len, cells)) + len(cells)


def _separator(file: File, format: str, field: str) -> str:
    """Spreadsheets in much of the world write semicolons. The header settles it, by holding `field`."""
    first = next((text for block in read_lines(file) for text in block.texts if text.strip(",;\t ")), "").lower()
    marks = ",;\t" if format == "csv" else "\t,;"
    mark = next((m for m in marks if field.lower() in [name.strip(' "') for name in first.split(m)]), marks[0])
    return f"{mark} " if 0 < first.count(mark) == first.count(f"{mark} ") else mark


def _place(file: File, header: list[str], field: str) -> int | None:
    """The column of this name, or else of this name in another letter case."""
    exact = [at for at, name in enumerate(header) if name == field]
    places = exact or [at for at, name in enumerate(header) if name.lower() == field.lower()]
    if len(places) > 1:
        raise DataError(f"{file.url} has two columns named {field!r}; rename one")
    return places[0] if places else None


def table(file: File, format: str, fields: Sequence[str], required: Sequence[str]) -> Iterator[Records]:
    rows = _rows(file, _separator(file, format, required[0]), quoted=format != "plain-tsv")
    if (first := next(rows, None)) is None:
        return
    header = [name.strip() for name in first[0][1]]
    places = {field: _place(file, header, field) for field in fields}
    _require(file, required, lambda field: places[field] is not None, header)
    for held, size in batched(rows):
        for line, cells in held:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise DataError(f"{file.url}, line {line} has {len(cells)} cells, and the header has {len(header)}")
        columns = {field: [None if at is None else cells[at] for _, cells in held] for field, at in places.items()}
        yield Records(columns, partial(numbered, "{}, line {}", file.url, [line for line, _ in held]), size)


def _without_nulls(value: Any) -> Any:
    """A Parquet struct has every key that any row has, so a null there is a key that this row never had."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value


def parquet(file: File, groups: range, fields: Sequence[str], required: Sequence[str]) -> Iterator[Records]:
    footer = read_footer(file)
    names = footer.schema.to_arrow_schema().names
    tops = {field: top for field in fields if (top := field if field in names else field.partition(".")[0]) in names}
    _require(file, required, tops.get, names)
    first = sum(footer.row_group(earlier).num_rows for earlier in range(groups.start))
    for group in groups:
        whole = read_group(file, footer, group, list(dict.fromkeys(tops.values())))
        step = max(len(whole) * BATCH // max(whole.nbytes, 1), 1)
        for part in (whole.slice(start, step) for start in range(0, len(whole), step)):
            values = {}
            for top in part.column_names:
                listed = part[top].to_pylist()
                values[top] = _without_nulls(listed) if part[top].type.num_fields else listed
            columns = {field: values.get(field, [None] * len(part)) for field in fields}
            for field, top in tops.items():
                if field != top:
                    columns[field] = [dig(value, field[len(top) + 1 :]) for value in values[top]]
            where = partial(numbered, "{}, row {},", file.url, range(first, first := first + len(part)))
            yield Records(columns, where, whole.nbytes * len(part) // len(whole))
