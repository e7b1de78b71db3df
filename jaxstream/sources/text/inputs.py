"""The former names of what is now in `sources/tables` and `storage/finder.py`."""

import logging
from collections import Counter

from jaxstream.sources.tables import extents
from jaxstream.sources.tables.block import TEXT, Fields
from jaxstream.sources.tables.extents import SKIP_MISSING, read_records, with_text
from jaxstream.sources.tables.table import Table as Extent
from jaxstream.storage.files import File
from jaxstream.storage.finder import Finder
from jaxstream.storage.listing import Paths, name_order
from jaxstream.storage.remote import Store, address_of

__all__ = ["SKIP_MISSING", "TEXT", "Extent", "Fields", "read_records", "with_text"]
FORMATS = tuple(extents.table_formats())

log = logging.getLogger("jaxstream")


def text_files(paths: Paths, store: Store, output: str | None = None) -> list[File]:
    """The data files at these paths in the order given, each once, and none that lies in the folder `output`."""
    files = Finder(paths, store, outside=output or "").files()
    once = {file.url: file for file in files}
    if len(once) < len(files):
        again = Counter(file.url for file in files).most_common(1)[0][0]
        log.warning(
            "%d repeats among the inputs, such as %s, are read once; to repeat data, mix or repeat its rows",
            len(files) - len(once),
            again,
        )
    return list(once.values())


def in_name_order(files: list[File]) -> list[File]:
    return sorted(files, key=lambda file: name_order(address_of(file)))


class Formats(dict):
    tables: list


def formats_of(files: list[File], format: str | None, fields: Fields | None) -> Formats:
    tables = extents.open_tables(files, format, fields or Fields((TEXT,)))
    formats = Formats({table.file: table.format for table in tables})
    formats.tables = tables
    return formats


def cut(formats: Formats, size: int) -> list[Extent]:
    return extents.cut(formats.tables, size)
