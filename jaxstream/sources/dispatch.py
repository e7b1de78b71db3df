"""From whatever a user gives `records` to a source."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.sources import hdf5
from jaxstream.sources.arrays import Arrays, Files
from jaxstream.sources.arraystores import arrays_of, chunked_array, is_a, is_loaded, variables_of
from jaxstream.sources.contents import WholeFiles
from jaxstream.sources.fields import leaves_of
from jaxstream.sources.filelist import FileList
from jaxstream.sources.formats import Format, format_by_name, formats_among, record_formats
from jaxstream.sources.objects import Objects
from jaxstream.sources.source import Options, Source
from jaxstream.sources.tables import frames
from jaxstream.sources.tables.datasets import is_dataset, with_declared_types
from jaxstream.sources.tables.declared import DeclaredGroups
from jaxstream.sources.tables.inferred import InferredGroups
from jaxstream.sources.tables.partitions import partitions
from jaxstream.sources.tables.tablerecords import TableRecords
from jaxstream.storage.addresses import as_urls, shared_folder, shown, split_query
from jaxstream.storage.blocks import Cache
from jaxstream.storage.finder import Finder, check_found
from jaxstream.storage.kinds import kind_of

_PATHS = "paths"
"""The `format` in which each path is itself a record."""


def open_source(source: Any, options: Options, format: str | None, read: bool) -> Source:
    """Returns the source for the arguments of `records`."""
    formats = record_formats()
    if format is not None:
        checks.choice("format", format, [*formats, _PATHS])
    lone = isinstance(source, str | os.PathLike)
    if (read or format) and not (lone or _is_list_of_paths(source)):
        raise TypeError(f"read= and format= are for paths or a FileList, not for a {type(source).__name__}")
    if read and format:
        raise ValueError("read=True makes a record of each whole file, so leave format out")
    if lone and (read or format == _PATHS):
        source = FileList.find(source, store=options.store)
    check_found(source)
    if read:
        options.refuse_columns()
        return WholeFiles(_as_listed(source), options.store)
    if format != _PATHS and (lone or format or _lists_record_files(source, options)):
        return _open_files(source, options, formats.get(format or ""))
    return _open_object(source, options)


def _is_list_of_paths(source: Any) -> bool:
    return isinstance(source, list | tuple | FileList) and all(isinstance(path, str | os.PathLike) for path in source)


def _lists_record_files(source: Any, options: Options) -> bool:
    """Returns whether this is a list of files to open. Files with labels are each a record, as images are."""
    if not (isinstance(source, list | tuple | FileList) and len(source)):
        return False
    if getattr(source, "labels", None) is not None and options.columns is None and not options.fills:
        return False
    formats = {name: format for name, format in record_formats().items() if not format.one_record}
    return all(isinstance(path, str | os.PathLike) and format_by_name(os.fspath(path), formats) for path in source)


def _open_object(source: Any, options: Options) -> Source:
    if is_a(source, "pandas", "DataFrame"):
        return frames.from_pandas(source, options)
    if is_a(source, "pyarrow", "Table") or is_a(source, "pyarrow", "RecordBatch"):
        return frames.from_arrow(source, options)
    source = _with_chosen_columns(source, options)
    cache = Cache(options.cache_bytes)
    if is_dataset(source):
        return Objects(with_declared_types(source))
    if isinstance(source, FileList):
        return Files(source)
    if isinstance(source, Mapping):
        return Arrays({name: _readable(value, name, cache) for name, value in leaves_of(source).items()})
    if isinstance(source, np.ndarray):
        return Arrays(source)
    chunked = chunked_array(source, "data", cache)
    if chunked is not None:
        return Arrays(chunked)
    if is_a(source, "h5py", "Dataset") and source.shape:
        dataset = hdf5.in_place(source, cache)
        return Objects(dataset, getattr(dataset, "group_edges", None))
    if _looks_like_fields(source):
        raise TypeError(f'this tuple would be {len(source)} records; give fields as a dict, such as {{"x": x, "y": y}}')
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
        raise TypeError(f"records need __len__ and __getitem__, which {type(source).__name__} lacks")
    if len(source) > checks.LIMIT:
        raise ValueError("the source is endless; give it without its repeat, and repeat the rows")
    return Objects(source.reset_index(drop=True) if is_a(source, "pandas", "Series") else source)


def _with_chosen_columns(source: Any, options: Options) -> Any:
    """Returns a group of arrays as a dict of those that are to be read, and any other source as it is."""
    if not options.fills:
        if is_a(source, "xarray", "Dataset"):
            return variables_of(source, options)
        if is_a(source, "h5py", "Group") or is_a(source, "zarr", "Group"):
            arrays = leaves_of(source) if is_a(source, "h5py", "Group") else arrays_of(source)
            return {name: arrays[name] for name in options.chosen(list(arrays), "the group")}
    options.refuse_columns()
    return source


def _readable(value: Any, field: str, cache: Cache) -> Any:
    """Returns a field's value, as a lazy array if it lies in a store."""
    if is_a(value, "h5py", "Dataset"):
        return hdf5.in_place(value, cache)
    chunked = None if is_loaded(value) else chunked_array(value, field, cache)
    return value if chunked is None else chunked


def _looks_like_fields(source: Any) -> bool:
    """Returns whether this is (images, labels) or the like: arrays of one length that cannot be stacked."""
    if not isinstance(source, tuple) or not all(isinstance(part, np.ndarray) for part in source):
        return False
    return len({part.shape[:1] for part in source}) == 1 < len({(part.shape, part.dtype) for part in source})


def _as_listed(paths: Any) -> FileList:
    """Returns the paths as a file list, in their own order."""
    if isinstance(paths, FileList):
        return paths
    urls = as_urls(paths)
    root = shared_folder([split_query(url)[0].rpartition("/")[0] for url in urls])
    for url in urls:
        if not url.startswith(f"{root}/"):
            raise ValueError(f"{shown(url)} is not in the store of the other files; list the files of one store")
    return FileList(root, tuple(url[len(root) + 1 :] for url in urls))


def _open_files(paths: Any, options: Options, named: Format | None) -> Source:
    finder = Finder(paths, options.store)
    format = named or _only_format(finder)
    files = finder.files(format.matches, f".{format.name}", any_name=named is not None)
    options = replace(options, root=finder.root)
    if format.open_records is not None:
        return format.open_records(files, options)
    tables = [format.open_table(file) for file in files]
    folders = partitions([file.url for file in files], options.root, options.columns or ())
    for table, values in zip(tables, folders, strict=True):
        table.folders = values
    return TableRecords((DeclaredGroups if tables[0].declares_types else InferredGroups)(tables, options))


def _only_format(finder: Finder) -> Format:
    files = finder.candidates
    formats = formats_among(files, record_formats())
    if len(formats) == 1:
        return formats[0]
    if formats:
        endings = " and ".join(f".{format.name}" for format in formats)
        raise ValueError(f"{finder.name} holds {endings} files; choose with format=, or with a glob")
    endings = ", ".join(f".{name}" for name, format in record_formats().items() if format.pattern)
    kind = kind_of(files[0].head()) if files else None
    but = f", but {files[0].url} is {kind}" if kind else ""
    raise ValueError(
        f"{finder.name} must hold files with one of the endings {endings}{but}. If they are named otherwise, give "
        "format=; for a record for each file, pass FileList.find(path) or read=True"
    )
