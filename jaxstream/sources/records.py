"""From whatever a user gives `records` to a source."""

import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from types import ModuleType
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.sources import frames, hdf5
from jaxstream.sources.arrays import Arrays, Files
from jaxstream.sources.fields import leaves_of
from jaxstream.sources.filelist import FileList
from jaxstream.sources.formats import record_formats
from jaxstream.sources.objects import Objects
from jaxstream.sources.source import Options, Source
from jaxstream.storage.addresses import as_urls, name_order, shown
from jaxstream.storage.files import HEAD, File
from jaxstream.storage.kinds import kind_of, without_clutter
from jaxstream.storage.listing import list_files

log = logging.getLogger("jaxstream")


def open_source(source: Any, options: Options) -> Source:
    listed = isinstance(source, list | tuple | FileList) and len(source) > 0
    if isinstance(source, str | os.PathLike) or (listed and all(map(_format_of, source))):
        return _open_files(source, options)
    if _is_a(source, "pandas", "DataFrame"):
        return frames.from_pandas(source, options)
    if _is_a(source, "pyarrow", "Table"):
        return frames.from_arrow(source, options)
    if _is_a(source, "h5py", "Group") and not options.fills:
        leaves = leaves_of(source)
        source = {name: leaves[name] for name in options.chosen(list(leaves), "the group")}
    else:
        options.refuse_columns()
    if isinstance(source, FileList):
        return Files(source)
    if isinstance(source, Mapping):
        return Arrays({name: _readable(value) for name, value in leaves_of(source).items()})
    if isinstance(source, np.ndarray):
        return Arrays(source)
    if _looks_like_fields(source):
        raise TypeError(f'this tuple would be {len(source)} records; give fields as a dict, such as {{"x": x, "y": y}}')
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise TypeError(f"records need __len__ and __getitem__, which {type(source).__name__} lacks")
    if len(source) > checks.LIMIT:
        raise ValueError("the source is endless; give it without its repeat, and repeat the rows")
    return Objects(source.reset_index(drop=True) if _is_a(source, "pandas", "Series") else _readable(source))


def _is_a(value: Any, library: str, name: str) -> bool:
    """Imports nothing: whoever has such a value has imported its library."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def _readable(value: Any) -> Any:
    return hdf5.in_place(value) if _is_a(value, "h5py", "Dataset") else value


def _format_of(path: Any) -> ModuleType | None:
    if not isinstance(path, str | os.PathLike):
        return None
    return next((module for module in record_formats() if module.NAMES.search(str(path))), None)


def _open_files(paths: Any, options: Options) -> Source:
    entries = list_files(paths, options.store)
    found = [file for root, files in entries for file in without_clutter(root, files)]
    files = [file for file in found if _format_of(file.url)]
    formats = [module for module in {_format_of(file.url) for file in files} if module]
    if len(formats) != 1:
        raise _not_records(paths, [] if formats else found)
    if passed := [file.url for file in found if not _format_of(file.url)]:
        log.warning("passed over %d file(s) not named %s, such as %r", len(passed), formats[0].SUFFIX, passed[0])
    levels = zip(*(name_order(root) for root, _ in entries), strict=False)
    root = "/".join(level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels))
    return formats[0].open_records(files, replace(options, root=root))


def _not_records(paths: Any, files: list[File]) -> ValueError:
    suffixes = " or ".join(module.SUFFIX for module in reversed(record_formats()))
    kind = kind_of(files[0].read(0, min(HEAD, files[0].size))) if files else None
    found = f", but {files[0].url} is {kind}" if kind else ""
    return ValueError(
        f"{shown(as_urls(paths)[0])} must hold either {suffixes} files{found}; for a record for each file, pass "
        "FileList.find(path)"
    )


def _looks_like_fields(source: Any) -> bool:
    """Whether this is (images, labels) or the like: arrays of one length that cannot be stacked."""
    if not isinstance(source, tuple) or not all(isinstance(part, np.ndarray) for part in source):
        return False
    return len({part.shape[:1] for part in source}) == 1 < len({(part.shape, part.dtype) for part in source})
