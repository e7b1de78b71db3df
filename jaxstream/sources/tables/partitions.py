"""Fields that are kept in the names of folders, as Hive, Spark and pyarrow write them: `label=3/part-0.parquet`."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

from jaxstream.order.arrays import digest
from jaxstream.saved.states import FOLDERS
from jaxstream.sources.tables.paths import Name
from jaxstream.storage.addresses import is_http, split_query

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions(urls: Sequence[str], root: str | None, named: Collection[Name]) -> list[dict[str, Any]]:
    """Returns each file's fields: one for each `key=value` folder that is below `root`, or whose key is `named`.

    A key's values are integers if all of them can be, and otherwise strings. With no `root`, only named keys count.
    """
    found = [_folders(url, root, named) for url in urls]
    for key in {key for values in found for key in values}:
        texts = {values[key] for values in found if values.get(key) is not None}
        numeric = all(re.fullmatch(r"-?[0-9]{1,18}", text) for text in texts)
        # `01` is the month 1, unless a folder `1` shows that the zero matters.
        if numeric and len({int(text) for text in texts}) == len(texts):
            for values in found:
                if values.get(key) is not None:
                    values[key] = int(values[key])
    return found


def _folders(url: str, root: str | None, named: Collection[Name]) -> dict[str, Any]:
    names = split_query(url)[0].split("/")[:-1]
    depth = len(names) if root is None else len(root.split("/"))
    values = {}
    for level, name in enumerate(names):
        key, sign, value = unquote(unquote(name) if is_http(url) else name).partition("=")
        if key and sign and (level >= depth or key in named):
            values[key] = None if value == _NULL else value
    return values


def with_folder_values(fingerprint: str, folders: Sequence[Mapping[str, Any]]) -> str:
    """Adds to a fingerprint the fields that each file gets from its folders, if there are any.

    They stand apart from the rest, so that a restore can do without them where the saved state has none.
    """
    if not any(folders):
        return fingerprint
    return f"{fingerprint}{FOLDERS}{digest(*(repr(sorted(values.items())) for values in folders))}"
