"""Reading has two stages. Planning finds where many rows lie, in integers; reading fetches a few of them."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.corpus import Corpus
from jaxstream.sources.records import RecordSource, unstack

Fields = Collection[str] | None
"""The fields wanted; None means all."""


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Origins:
    """What some rows hold of one source: an entry for each document, or part of one, in each row.

    `tokens` is the range within the document. `slots` is the range of the row's columns that involve it.
    """

    data: Corpus | RecordSource
    row: Array
    epoch: Array
    document: Array
    tokens: tuple[Array, Array] | None = None
    slots: tuple[Array, Array] | None = None
    source: str = ""
    masked: Array | None = None


class Plan(ABC):
    """A run of rows whose whereabouts are known. Its methods take a range [first, stop) of those rows."""

    @abstractmethod
    def read(self, first: int, stop: int, fields: Fields) -> dict[str, Array]:
        """New arrays, with the rows on the first axis. The range is not empty."""

    @abstractmethod
    def fetch(self, first: int, stop: int) -> None:
        """Starts to bring these rows near, without waiting for them."""

    @abstractmethod
    def origins(self, first: int, stop: int) -> list[Origins]:
        """Where these rows come from, numbered from `first`. No token is read."""

    def items(self, first: int, stop: int) -> list[Any]:
        """The rows one by one, as a user's function gets them."""
        return unstack(self.read(first, stop, None))

    def name(self, row: int) -> str:
        """The row, for an error message."""
        for origins in self.origins(row, row + 1):
            kind = "record" if origins.tokens is None else "the row that starts in document"
            return f"{kind} {origins.document[0]}" + (f" of source {origins.source!r}" if origins.source else "")
        return "an empty row"


def wanted(name: str, fields: Fields) -> bool:
    return fields is None or name in fields


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """An uninitialised array on a 64-byte boundary, which JAX's CPU backend takes without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < 1 << 16 or np.dtype(dtype).hasobject:
        return np.empty(shape, dtype)
    raw = np.empty(size + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % 64)


# glibc hands each freed block of over 128 KiB back to the kernel, so every batch would fault its pages in anew,
# which takes several times longer than filling them. Freeing one large block raises that threshold to the
# block's size, for good. This one is never touched, so it costs no memory.
np.empty(31 << 20, np.uint8)
