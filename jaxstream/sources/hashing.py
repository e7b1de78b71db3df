"""What fingerprints hash of users' records. Saved states depend on every choice here."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from enum import Enum
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.storage.files import File, sample_pieces
from jaxstream.storage.pool import each
from jaxstream.storage.recording import recorded
from jaxstream.storage.remote import Store

HASHED_RECORDS = 1024


def evenly(size: int, count: int) -> Array:
    return np.arange(size) if size <= count else np.array([(size - 1) * i // (count - 1) for i in range(count)])


def sampled(files: list[File], store: Store) -> list[str]:
    """A hash of samples of each file."""
    pieces, remote = sample_pieces(len(files)), any(file.remote for file in files)
    return recorded("samples", files, store, lambda _: each(lambda file: file.sample(pieces), files, concurrent=remote))


def content_of(value: Any) -> Iterable[Array | bytes | str]:
    """What to hash of a value: the same in every process, so never an address or a set's order."""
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
        yield from content_of(array.tolist()) if array.dtype.kind in "OSTU" else [array]
    else:
        yield type(value).__name__
