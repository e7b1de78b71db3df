"""llm.c and modded-nanogpt: a 1 KiB header, then tokens, with a delimiter before each document."""

import struct

import numpy as np

from jaxstream.corpus.shard import Delimiter, Hints, Shard, whole_column
from jaxstream.storage.files import DataError, File

RANK = 1
SUFFIXES = (".bin",)
COMPANIONS = ()

_HEADER = 1024
_KINDS = {20240520: (1, "<u2", 50256), 20240801: (7, "<u4", 128000)}  # Magic: version, dtype, delimiter.


def open_shard(file: File, head: bytes, hints: Hints) -> Shard | None:
    magic, version, count = struct.unpack("<iii", head[:12].ljust(12, b"\0"))
    if magic not in _KINDS:
        return None
    expected, dtype, delimiter = _KINDS[magic]
    if version != expected or count < 0:
        raise DataError(f"{file.url} has a damaged llm.c header: version {version}, {count} tokens")
    tokens = whole_column(file, _HEADER, np.dtype(dtype), count)
    return Shard("llm.c", tokens, None, Delimiter(hints.delimiter.id if hints.delimiter else delimiter, leads=True))
