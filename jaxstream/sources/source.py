"""What every source is: records that can be read by number."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec, from_first, spec_of
from jaxstream.sources.loaded import Loaded
from jaxstream.storage.blocks import Blocks
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError, File
from jaxstream.storage.kinds import kind_of
from jaxstream.storage.readahead import ReadAhead


class Source(ABC):
    """Records that can be read by number. A subclass gives `__len__`, `fingerprint` and `records`."""

    group_edges: Array | None = None
    """Where the groups of records that are decoded together start, if there are such groups."""
    at_hand = False
    """Whether the records are in memory or mapped, so that `prefetch` has nothing to do."""
    runs_code = False
    """Whether a record is made by code that may fail on it alone: a user's, or a decoder. A masked one is not read."""
    transient = False
    """Whether it holds one block of a stream, which reports once for all of its blocks."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the content that stays the same when the files move. Saved states hold it."""

    @property
    def former_fingerprint(self) -> str:
        """The fingerprint in the states of release 0.2.0, which read the arrays of Zarr and the like whole."""
        return self.fingerprint

    @abstractmethod
    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        """Reads these records. Only those `fields` are needed, or with None all, but it may give others too."""

    @cached_property
    def spec(self) -> dict[str, Spec]:
        """The shape and dtype of each field. They are the first record's, unless a source knows them without it."""
        if not len(self):
            return {}
        return spec_of(from_first(len(self), lambda index: self.records(np.array([index])).items()[0]))

    def prefetch(self, indices: Array) -> None:  # noqa: B027
        """Says that these records are needed soon. It must not wait for them."""

    def reading(self, indices: Array) -> "Reading":
        """Returns what a plan reads these records through. They will be needed in this order."""
        return Reading(self, indices)

    @property
    def fetches_by_plan(self) -> bool:
        """Whether what is fetched ahead is held by one plan, and so is of no use to another."""
        return False

    def stretches(self, length: int) -> "Source | None":
        """Returns a source whose record i is the records from i to i + length, if one copy can read such a record."""
        return None

    def numbered(self, documents: Array) -> Array:
        """Returns the numbers by which users know these records."""
        return documents

    def where(self, index: int) -> str:
        """Returns where a record is, in words. It may read the record's file."""
        file = self.file_of(index)
        return f"record {self.numbered(np.array([index])).item()}" + (f" (in {file})" if file else "")

    def part(self, fields: Collection[str]) -> "Source | None":
        """Returns a source of these fields, if it reads no others, and a record that comes twice costs only a copy."""
        return None

    def narrowed(self, fields: Collection[str]) -> "Source":
        """Returns a source of the same records that is quicker for one pass over only these fields, or this one."""
        return self

    @property
    def record_files(self) -> "tuple[Sequence[File], Options] | None":
        """The files and the options that alone decide the records, if some do. A pass over those can be cached."""
        return None

    def file_of(self, index: int) -> str | None:
        """Returns the name of the file that holds a record, if there is one."""
        return None


class Reading:
    """The records of one plan, in which need i is for the source's record `indices[i]`."""

    def __init__(self, source: Source, indices: Array) -> None:
        self._source = source
        self._indices = indices

    def fetch(self, first: int, stop: int) -> None:
        """Starts on the needs [first, stop), without waiting for them."""
        self._source.prefetch(self._indices[first:stop])

    def records(self, needs: Array | slice, fields: Collection[str] | None = None) -> Loaded:
        return self._source.records(self._indices[needs], fields)


class BlockSource(Source):
    """A source whose records lie in blocks. A subclass gives `blocks_of` and `take`, in place of `records`."""

    blocks_further = 0
    """How many blocks of known size are started beyond those that the next steps need."""

    @abstractmethod
    def blocks_of(self, indices: Array) -> tuple[Blocks[Any], Array]:
        """Returns the blocks that hold these records, and the number of each record's block. It reads no block."""

    @abstractmethod
    def take(self, indices: Array, parts: Iterator[tuple[Any, Array]], fields: Collection[str] | None) -> Loaded:
        """Returns these records, as `records` does.

        `parts` yields each block, with the places in `indices` of its records. It waits for a block only when it
        is asked for it, so a source that keeps none of them needs the memory of one at a time.
        """

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        return self.reading(indices).records(slice(None), fields)

    @property
    def fetches_by_plan(self) -> bool:
        return self.blocks_of(np.empty(0, np.int64))[0].cache is None

    def reading(self, indices: Array) -> Reading:
        return _BlockReading(self, indices)


class _BlockReading(Reading):
    _source: BlockSource

    @cached_property
    def _ahead(self) -> ReadAhead[Any]:
        return ReadAhead(*self._source.blocks_of(self._indices), self._source.blocks_further)

    def fetch(self, first: int, stop: int) -> None:
        self._ahead.fetch(first, stop)

    def records(self, needs: Array | slice, fields: Collection[str] | None = None) -> Loaded:
        records = self._source.take(self._indices[needs], self._ahead.parts(needs), fields)
        self._ahead.release(needs)
        return records


@dataclass(frozen=True)
class Options:
    """What a format of records is told beside its files: the arguments of `records`, and the folder that they named."""

    columns: Sequence[Any] | None
    fills: Mapping[Any, Any]
    cache_bytes: int | None
    store: Store
    root: str = ""

    def refuse_columns(self) -> None:
        if self.columns is not None:
            raise ValueError(
                "columns= is for Parquet files and other tables; keep other sources' fields with batches.select"
            )
        if self.fills:
            raise ValueError("fill_nulls= is for Parquet files and other tables; fill other sources' values with map")

    def chosen(self, names: list[str], owner: str) -> Sequence[str]:
        """Returns the columns to read, of the `names` that `owner` has."""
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
