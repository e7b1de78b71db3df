"""From whatever a user gives `records` to a source."""

import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.sources import frames, hdf5
from jaxstream.sources.arrays import Arrays, Files
from jaxstream.sources.contents import WholeFiles
from jaxstream.sources.fields import leaves_of
from jaxstream.sources.filelist import FileList
from jaxstream.sources.formats import record_formats
from jaxstream.sources.objects import Objects
from jaxstream.sources.source import Options, Source
from jaxstream.storage.addresses import as_urls, shared_folder, shown, split_query
from jaxstream.storage.files import File
from jaxstream.storage.kinds import kind_of, without_clutter
from jaxstream.storage.listing import list_files

log = logging.getLogger("jaxstream")


def open_source(source: Any, options: Options, format: str | None, read: bool) -> Source:
    formats = {module.SUFFIX[1:]: module for module in record_formats()}
    named = formats[checks.choice("format", format, formats)] if format is not None else None
    lone, listed = isinstance(source, str | os.PathLike), isinstance(source, list | tuple | FileList)
    if read or named:
        if not (lone or (listed and all(isinstance(path, str | os.PathLike) for path in source))):
            raise TypeError(f"read= and format= are for paths or a FileList, not for a {type(source).__name__}")
        if read and named:
            raise ValueError("read=True makes a record of each whole file, so leave format out")
    if read:
        options.refuse_columns()
        return WholeFiles(FileList.find(source, store=options.store) if lone else _as_listed(source), options.store)
    if lone or named:
        return _open_files(source, options, named)
    if listed and len(source) and all(map(_format_of, source)):
        if all(hasattr(_format_of(path), "LISTED") for path in source):
            return _open_files(source, options, None)
        if not isinstance(source, FileList) or source.labels is None:
            suffix = next(module.SUFFIX for module in map(_format_of, source) if module)
            remedy = f"to read the records in those files, pass format={suffix[1:]!r}"
            if options.columns is not None or options.fills:
                raise ValueError(f"a list of paths has no columns; {remedy}")
            log.warning("each record is one of these paths, such as %r; %s", shown(os.fspath(source[0])), remedy)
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


def _as_listed(paths: Any) -> FileList:
    """In their own order."""
    if isinstance(paths, FileList):
        return paths
    urls = as_urls(paths)
    root = shared_folder([split_query(url)[0].rpartition("/")[0] for url in urls])
    if stray := [url for url in urls if not url.startswith(f"{root}/")]:
        raise ValueError(f"{shown(stray[0])} is not in the store of the other files; list the files of one store")
    return FileList(root, tuple(url[len(root) + 1 :] for url in urls))


def _open_files(paths: Any, options: Options, named: ModuleType | None) -> Source:
    entries = [(root, without_clutter(root, files)) for root, files in list_files(paths, options.store)]
    found = [file for _, files in entries for file in files]
    module = named or _format_among(paths, found)
    files = []
    for _, listed in entries:
        usual = [file for file in listed if _format_of(file.url) is module]
        files += usual or (listed if named else [])
    if not files:
        raise ValueError(f"{shown(as_urls(paths)[0])} holds no file")
    if passed := sorted({file.url for file in found} - {file.url for file in files}):
        other = None if named else next(filter(None, map(_format_of, passed)), None)
        remedy = f"; to read the {other.SUFFIX} files instead, pass format={other.SUFFIX[1:]!r}" if other else ""
        log.warning("passed over %d file(s) not named %s, such as %r%s", len(passed), module.SUFFIX, passed[0], remedy)
    return module.open_records(files, replace(options, root=shared_folder([root for root, _ in entries])))


def _format_among(paths: Any, files: list[File]) -> ModuleType:
    """Parquet and ArrayRecord go before the others, which often lie beside them."""
    present = {module for file in files if (module := _format_of(file.url))}
    formats = {module for module in present if hasattr(module, "LISTED")} or present
    if len(formats) == 1:
        return formats.pop()
    suffixes = [module.SUFFIX for module in record_formats() if module in formats or not formats]
    where = shown(as_urls(paths)[0])
    if formats:
        raise ValueError(f"{where} holds {' and '.join(suffixes)} files; choose with format=, or with a glob")
    kind = kind_of(files[0].head()) if files else None
    raise ValueError(
        f"{where} must hold files named {' or '.join(suffixes)}{f', but {files[0].url} is {kind}' if kind else ''}. "
        "If they are named otherwise, give format=; for a record for each file, pass FileList.find(path) or read=True"
    )


def _looks_like_fields(source: Any) -> bool:
    """Whether this is (images, labels) or the like: arrays of one length that cannot be stacked."""
    if not isinstance(source, tuple) or not all(isinstance(part, np.ndarray) for part in source):
        return False
    return len({part.shape[:1] for part in source}) == 1 < len({(part.shape, part.dtype) for part in source})
