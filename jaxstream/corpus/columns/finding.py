"""The files behind a path or a Hugging Face data set."""

import logging
import re
from typing import Any

from jaxstream import stored
from jaxstream.storage.addresses import Paths, split_query
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError, File
from jaxstream.storage.kinds import without_clutter
from jaxstream.storage.listing import list_files

_SUFFIXES = (".parquet", ".arrow", ".arrows", ".feather", ".ipc")
_KEEPS_ROWS = ("replace_schema_metadata", "drop", "select")  # Of a table's edits; `select` is of columns.

log = logging.getLogger("jaxstream")


def find_tables(paths: Paths, store: Store) -> list[File]:
    return [file for root, files in list_files(paths, store) for file in _tables(root, files)]


def _tables(root: str, files: list[File]) -> list[File]:
    named = {file.url.removeprefix(f"{root}/"): file for file in files}
    if "dataset_dict.json" in named:
        splits = sorted({name.partition("/")[0] for name in named if "/" in name})
        raise DataError(f"{root} holds the splits {splits}; open the folder of one")
    if "state.json" in named and (saved := _saved(root, named)) is not None:
        return saved
    if len(files) == 1:
        return files
    files = without_clutter(root, files)
    tables = [file for file in files if split_query(file.url)[0].lower().endswith(_SUFFIXES)]
    if not tables:
        raise DataError(f"{root} holds no .parquet or .arrow file; column= is for those")
    if len(tables) < len(files):
        passed = sorted({file.url for file in files} - {file.url for file in tables})
        log.warning("passed over %d file(s) not named .parquet or .arrow, such as %r", len(passed), passed[0])
    names = [file.url.removeprefix(root) for file in tables]
    splits = sorted({word for name in names for word in re.findall(r"\b(train|validation|test|cache)\b", name)[-1:]})
    if len(splits) > 1:
        log.warning("%r holds files named %s, and all are opened; a glob can keep them apart", root, splits)
    return tables


def _saved(root: str, named: dict[str, File]) -> list[File] | None:
    """The files that `save_to_disk` lists. Those that `map` has left beside them are other data sets."""
    state = named["state.json"]
    text = state.read(0, state.size)
    try:
        stored.check_shape(state.url, saved := stored.parse(state.url, text), {"_data_files": [{"filename": str}]})
    except ValueError:
        return None  # Another program's.
    names = [entry["filename"] for entry in saved["_data_files"]]
    if missing := [name for name in names if name not in named]:
        raise DataError(f"{root}/{missing[0]} is missing, though {state.url} lists it")
    return [named[name] for name in names]


def files_of(dataset: Any) -> list[str] | None:
    """The files whose rows, in order, are the data set's. None if it is in memory, or has been edited."""
    blocks = getattr(dataset.data, "blocks", [[dataset.data]])
    if getattr(dataset, "_indices", "unknown") is not None or any(len(row) != 1 for row in blocks):
        return None
    tables = [table for (table,) in blocks]
    untouched = (hasattr(t, "path") and all(edit[0] in _KEEPS_ROWS for edit in t.replays) for t in tables)
    return [table.path for table in tables] if all(untouched) else None
