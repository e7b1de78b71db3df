"""Formats of record files. Each module here lists its own in `FORMATS`, so adding one changes no other file."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from jaxstream.sources.source import Options, Source
from jaxstream.sources.tables.table import FileTable
from jaxstream.storage.addresses import split_query
from jaxstream.storage.files import File

COMPRESSION = r"(\.(gz|bz2|xz|zstd?|lz4))?$"
"""The end of a `Format.pattern`, for files that may be compressed as a whole."""


@dataclass(frozen=True)
class Format:
    """A format of records. With a `table`, it works in `prepare`, `records` and `open_tokens(column=)`.

    Attributes:
        name: What `format=` calls it.
        pattern: What its files' names match, in any letter case. With None, it is used only where it is asked for.
        table: Reads one file's records in order.
        open_records: Makes the source for `records`. A format needs it only if it has no `table`, since its records
            are bare bytes, or if it can read a single record more cheaply than a group of them.
        in_order: Reads one file's records in order for a stream, if they hold bare bytes and so have no `table`.
        companion: Whether such files often lie beside data of another format, as labels and notes do. They are then
            not taken for the data.
        one_record: Whether such a file is most often a single record, so that a list of them is a list of paths.
    """

    name: str
    pattern: str | None
    table: type[FileTable] | None = None
    open_records: Callable[[list[File], Options], Source] | None = None
    companion: bool = False
    one_record: bool = False
    in_order: type[FileTable] | None = None

    def matches(self, url: str) -> bool:
        name = split_query(url)[0].rpartition("/")[2]
        return self.pattern is not None and re.search(self.pattern, name, re.IGNORECASE) is not None

    def open_table(self, file: File) -> FileTable:
        table = self.table or self.in_order
        assert table is not None
        return table(file, self.name)


@functools.cache
def modules_defining(package: str, name: str) -> list[ModuleType]:
    """Imports the modules of a package, and returns those that define `name`."""
    listed = pkgutil.iter_modules(importlib.import_module(package).__path__)
    modules = (importlib.import_module(f"{package}.{module.name}") for module in listed)
    return [module for module in modules if hasattr(module, name)]


def record_formats() -> dict[str, Format]:
    """Returns every format by its name."""
    return {format.name: format for module in modules_defining(__name__, "FORMATS") for format in module.FORMATS}


def table_formats() -> dict[str, Format]:
    """Returns the formats that have a `table`, by their names."""
    return {name: format for name, format in record_formats().items() if format.table is not None}


def stream_formats() -> dict[str, Format]:
    """Returns the formats that can be read in order, by their names."""
    return {name: format for name, format in record_formats().items() if format.table or format.in_order}


def format_by_name(url: str, formats: dict[str, Format]) -> Format | None:
    """Returns the one of these formats that a file's name stands for, if there is one."""
    return next((format for format in formats.values() if format.matches(url)), None)


def formats_among(files: list[File], formats: dict[str, Format]) -> list[Format]:
    """Returns those of the formats that these files' names stand for, less any that only lie beside the data."""
    present = [format for format in formats.values() if any(format.matches(file.url) for file in files)]
    for is_data in (lambda format: not format.companion, lambda format: not format.one_record):
        present = list(filter(is_data, present)) or present
    return present
