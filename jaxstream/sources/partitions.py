"""Columns that are kept in the names of folders, as Hive, Spark and pyarrow write them: `label=3/part-0.parquet`."""

import re
from collections.abc import Collection, Sequence
from typing import Any
from urllib.parse import unquote

from jaxstream.sources.tables import arrow
from jaxstream.storage.addresses import is_http, split_query

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions(urls: Sequence[str], root: str, named: Collection[str]) -> list[dict[str, Any]]:
    """For each file, an Arrow scalar for each `key=value` folder below `root`, and for those above that are `named`.

    A key's values are integers if all of them can be, and otherwise strings.
    """
    depth, found = len(root.split("/")), []
    for url in urls:
        names = (unquote(part) if is_http(url) else part for part in split_query(url)[0].split("/")[:-1])
        folders = (unquote(name).partition("=") for name in names)
        found.append(
            {
                key: None if value == _NULL else value
                for level, (key, sign, value) in enumerate(folders)
                if key and sign and (level >= depth or key in named)
            }
        )
    pa = arrow()
    for key in {key for values in found for key in values}:
        texts = {values.get(key) for values in found} - {None}
        kind = pa.string()
        # `01` is the month 1, unless a folder `1` shows that the zero matters.
        if all(re.fullmatch(r"-?[0-9]{1,18}", text or "") for text in texts):
            numbers = {int(text or "") for text in texts}
            if texts and len(numbers) == len(texts):
                kind = pa.int32() if max(map(abs, numbers)) < 2**31 else pa.int64()
        for values in found:
            if key in values:
                values[key] = pa.scalar(values[key], pa.string()).cast(kind)
    return found
