"""Reads a whole corpus to find what is damaged."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from jaxstream.checks import MAX_ID
from jaxstream.corpus.shard import Shard
from jaxstream.storage.files import DataError

_SLICE = 1 << 23


def problems(shard: Shard) -> Iterator[str]:
    """Yields a message for each damaged file of the shard: its size, checksum, offsets or ids."""
    for file in shard.files:
        tests: list[Callable[[], None]] = [file.check_size, file.check_content]
        if shard.index is not None and file is shard.index.file:
            tests.append(shard.index.check_all)
        if file is shard.files[0] and file.checksums is None:
            tests.append(partial(_check_ids, shard))
        try:
            for test in tests:
                test()
        except (DataError, OSError) as error:
            yield str(error)


def _check_ids(shard: Shard) -> None:
    tokens = shard.tokens
    for start in range(0, tokens.count, _SLICE):
        ids = tokens[start : min(start + _SLICE, tokens.count)]
        if int(ids.min()) < 0 or int(ids.max()) > MAX_ID:
            place = int(np.argmax((ids < 0) | (ids > MAX_ID)))
            raise DataError(f"{tokens.url} holds the id {ids[place]} at token {start + place}")
