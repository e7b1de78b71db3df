"""What every source is: records that can be read by number."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec, spec_of


class Source(ABC):
    group_edges: Array | None = None
    """Where the groups of records that are decoded together start, if there are such groups."""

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
        return spec_of(self.items(np.zeros(1, np.int64))[0]) if len(self) else {}

    def prefetch(self, indices: Array) -> None:  # noqa: B027
        """Says that these records are needed soon. It must not wait for them."""

    def file_of(self, index: int) -> str | None:
        return None


@dataclass(frozen=True)
class Options:
    """What a format of records is told beside its files: the arguments of `records`."""

    columns: Sequence[str] | None
    cache_bytes: int

    def refuse_columns(self) -> None:
        if self.columns is not None:
            raise ValueError("columns= is for Parquet files; choose other sources' fields with batches.select")
