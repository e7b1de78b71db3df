"""What fingerprints hash of files and of users' records. Saved states depend on every choice here."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from enum import Enum
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.storage.client import Store
from jaxstream.storage.files import File
from jaxstream.storage.indexcache import cached_bytes
from jaxstream.storage.pool import each
from jaxstream.storage.recording import identity

HASHED_RECORDS = 1024
_PIECES = 256  # Of all the files together.


def evenly(size: int, count: int) -> Array:
    """Returns up to `count` evenly spaced numbers below `size`, with the first and the last among them."""
    return np.arange(size) if size <= count else np.array([(size - 1) * i // (count - 1) for i in range(count)])


def sampled(files: list[File], store: Store) -> list[str]:
    """Returns a hash of each file: a manifest's checksum, or else one of samples, which for remote files is kept."""
    unlisted = [file for file in files if not file.checksums]
    pieces = max(2, _PIECES // max(len(files), 1))
    remote = any(file.remote for file in unlisted)

    def sample() -> bytes:
        return " ".join(each(lambda file: file.sample(pieces), unlisted, concurrent=remote)).encode()

    name = identity(unlisted) if remote else None
    hashes = iter((cached_bytes(f"samples {pieces} {name}", sample, store) if name else sample()).decode().split())
    return [file.checksums.sha256 if file.checksums else next(hashes) for file in files]


def content_of(value: Any) -> Iterable[Array | bytes | str]:
    """Yields what to hash of a value. It is the same in every process, so never an address or a set's order."""
    if isinstance(value, str | bytes):
        yield value
    elif isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield str(name)
            yield from content_of(value[name])
    elif isinstance(value, list | tuple):
        for part in value:
            yield from content_of(part)
    elif isinstance(value, int | float):
        yield repr(value if type(value) in (int, bool) else float(value))
    elif isinstance(value, os.PathLike | date | Enum):
        yield str(value)
    elif is_dataclass(value):
        yield from content_of({field.name: getattr(value, field.name) for field in fields(value)})
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        yield from content_of(array.tolist()) if array.dtype.hasobject or array.dtype.kind in "STU" else [array]
    else:
        yield type(value).__name__
