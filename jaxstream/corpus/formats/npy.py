"""Real .npy files: a vector of tokens, or a matrix with a document in each row."""

import io
import math
import warnings

import numpy as np

from jaxstream.corpus.shard import Even, Hints, Shard, whole_column
from jaxstream.storage.files import DataError, File

RANK = 1
SUFFIXES = (".npy",)
COMPANIONS = ()


def open_shard(file: File, head: bytes, hints: Hints) -> Shard | None:
    if not head.startswith(b"\x93NUMPY"):
        return None
    stream = io.BytesIO(head)
    try:
        with warnings.catch_warnings(action="ignore"):
            first = np.lib.format.read_magic(stream) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
            shape, by_columns, dtype = read(stream)
    except Exception as error:  # NumPy's parser lets several kinds of error through.
        raise DataError(f"{file.url} has a damaged .npy header: {error}") from error
    if dtype.kind not in "iu" or not dtype.isnative:
        raise DataError(f"{file.url} holds {dtype} values; tokens must be little-endian integers")
    if len(shape) not in (1, 2) or min(shape) < 0 or (by_columns and len(shape) == 2):
        raise DataError(f"{file.url} has shape {shape}; tokens must be a vector or a matrix in C order")
    tokens = whole_column(file, stream.tell(), dtype, math.prod(shape))
    if len(shape) == 2 and hints.delimiter is None:
        return Shard("NumPy", tokens, Even(file, tokens.count, shape[0] if tokens.count else 0))
    return Shard("NumPy", tokens, None, hints.delimiter)
