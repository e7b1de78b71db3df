"""From whatever a user gives `records` to a source."""

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.sources.arrays import Arrays, Files
from jaxstream.sources.fields import leaves_of
from jaxstream.sources.filelist import FileList
from jaxstream.sources.formats import record_formats
from jaxstream.sources.objects import Objects
from jaxstream.sources.source import Options, Source
from jaxstream.storage.listing import list_files
from jaxstream.storage.remote import Store


def open_source(source: Any, options: Options, store: Store) -> Source:
    listed = isinstance(source, list | tuple | FileList) and len(source) > 0
    if isinstance(source, str | os.PathLike) or (listed and all(map(_format_of, source))):
        return _open_files(source, options, store)
    options.refuse_columns()
    if isinstance(source, FileList):
        return Files(source)
    if isinstance(source, Mapping | np.ndarray):
        return Arrays(leaves_of(source) if isinstance(source, Mapping) else source)
    if _looks_like_fields(source):
        raise TypeError(f'this tuple would be {len(source)} records; give fields as a dict, such as {{"x": x, "y": y}}')
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise TypeError(f"records need __len__ and __getitem__, which {type(source).__name__} lacks")
    if len(source) > checks.LIMIT:
        raise ValueError("the source is endless; give it without its repeat, and repeat the rows")
    return Objects(source)


def _format_of(path: Any) -> ModuleType | None:
    if not isinstance(path, str | os.PathLike):
        return None
    return next((module for module in record_formats() if module.NAMES.search(str(path))), None)


def _open_files(paths: Any, options: Options, store: Store) -> Source:
    files = [file for _, found in list_files(paths, store) for file in found if _format_of(file.url)]
    formats = [module for module in {_format_of(file.url) for file in files} if module]
    if len(formats) != 1:
        suffixes = " or ".join(module.SUFFIX for module in reversed(record_formats()))
        raise ValueError(
            f"{paths} must hold either {suffixes} files; for a record for each file, pass FileList.find(path)"
        )
    return formats[0].open_records(files, options)


def _looks_like_fields(source: Any) -> bool:
    """Whether this is (images, labels) or the like: arrays of one length that cannot be stacked."""
    if not isinstance(source, tuple) or not all(isinstance(part, np.ndarray) for part in source):
        return False
    return len({part.shape[:1] for part in source}) == 1 < len({(part.shape, part.dtype) for part in source})
