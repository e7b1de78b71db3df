"""What every source is: records that can be read by number."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec, from_first, spec_of
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError, File
from jaxstream.storage.kinds import kind_of


class Source(ABC):
    group_edges: Array | None = None
    """Where the groups of records that are decoded together start, if there are such groups."""
    fetches_by_plan = False
    """Whether what is fetched ahead is held by one plan, and so is of no use to another."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the content that stays the same when the files move. Saved states hold it."""

    @abstractmethod
    def items(self, indices: Array) -> list[Any]:
        """The records one by one, as a user's function gets them. They are the caller's to change."""

    def columns(self, indices: Array, fields: Collection[str] | None) -> dict[str, Array] | None:
        """Those fields (None means all) of the records, already stacked, if the source can do that in one read."""
        return None

    @cached_property
    def spec(self) -> dict[str, Spec]:
        """The shape and dtype of each field of a record."""
        columns = self.columns(np.empty(0, np.int64), None)
        if columns is not None:
            return {name: Spec(array.shape[1:], array.dtype) for name, array in columns.items()}
        return spec_of(from_first(len(self), lambda index: self.items(np.array([index]))[0])) if len(self) else {}

    def prefetch(self, indices: Array) -> None:  # noqa: B027
        """Says that these records are needed soon. It must not wait for them."""

    def reading(self, indices: Array) -> tuple["Source", Array]:
        """What to read a plan's records through, and their numbers there. They will be needed in this order."""
        return self, indices

    def file_of(self, index: int) -> str | None:
        return None


class Planned(Source):
    """Record i is a source's record indices[i]. It lives as long as a plan, so it can hold what it fetches ahead."""

    def __init__(self, source: Source, indices: Array) -> None:
        self._source, self.indices = source, indices

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def fingerprint(self) -> str:
        return self._source.fingerprint

    @property
    def spec(self) -> dict[str, Spec]:
        return self._source.spec


@dataclass(frozen=True)
class Options:
    """What a format of records is told beside its files: the arguments of `records`, and the folder that they named."""

    columns: Sequence[str] | None
    fills: Mapping[str, Any]
    cache_bytes: int
    store: Store
    root: str = ""

    def refuse_columns(self) -> None:
        if self.columns is not None:
            raise ValueError(
                "columns= is for Parquet files and other tables; choose other sources' fields with batches.select"
            )
        if self.fills:
            raise ValueError("fill_nulls= is for Parquet files and other tables; fill other sources' values with map")

    def chosen(self, names: list[str], owner: str) -> Sequence[str]:
        """The columns to read, of the `names` that `owner` has."""
        for name in (*(self.columns or ()), *self.fills):
            if name not in names:
                raise ValueError(f"{owner} has no column {name!r}; it has {names}")
        return self.columns or names


def check_kind(file: File, expected: str) -> None:
    """Refuses a file that is plainly something other than `expected`, which is in the words of `kind_of`."""
    kind = kind_of(file.head()) if file.size else "empty"
    if kind not in (None, expected):
        remedy = "fetch the file itself with `git lfs pull`" if "LFS" in str(kind) else "replace it, or leave it out"
        raise DataError(f"{file.url} is {kind}, not {expected}; {remedy}")
