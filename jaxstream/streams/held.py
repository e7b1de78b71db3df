"""The documents or records of one block, as a source in memory that the ordinary layouts can arrange."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.formats.native import CorpusFolder
from jaxstream.corpus.offsets import Offsets
from jaxstream.corpus.shard import Shard
from jaxstream.corpus.tokens import Tokens
from jaxstream.order.arrays import digest, offsets_of
from jaxstream.sources.fields import detached
from jaxstream.sources.hashing import content_of
from jaxstream.sources.loaded import Items
from jaxstream.sources.source import Source
from jaxstream.sources.tables.block import Fields
from jaxstream.sources.tables.choosing import chosen_of
from jaxstream.storage.column import ArrayColumn
from jaxstream.storage.indexcache import UNKEPT
from jaxstream.streams.units import Units
from jaxstream.streams.walk import RECORDS_IN_A_UNIT, where_is


class _FromStream:
    """Knows the record that each of a block's entries came from."""

    transient = True

    def __init__(self, units: Units, fields: Fields, numbers: Sequence[int]) -> None:
        self._units = units
        self._fields = fields
        self._numbers = np.array(numbers, np.int64)

    def numbered(self, documents: Array) -> Array:
        return self._numbers[documents]

    def file_of(self, index: int) -> str:
        return self._units.url(self._numbers.item(index) // RECORDS_IN_A_UNIT)

    def where(self, index: int) -> str:
        return where_is(self._units, self._fields, self._numbers.item(index))

    @property
    def fingerprint(self) -> str:
        return self._units.fingerprint


class _OffsetsInMemory(Offsets):
    def __init__(self, lengths: list[int]) -> None:
        self._starts = offsets_of(lengths)
        self.tokens = int(self._starts[-1])

    @property
    def count(self) -> int:
        return len(self._starts) - 1

    def starts(self, documents: Array) -> Array:
        return self._starts[documents]

    def locate(self, tokens: Array) -> Array:
        return np.minimum(self._starts.searchsorted(tokens, "right") - 1, self.count - 1)


class BlockTokens(_FromStream, Tokens):
    """`documents` has each one's ids and loss mask. `made_with` says which tokenizer gave them."""

    def __init__(
        self,
        name: str,
        units: Units,
        fields: Fields,
        numbers: Sequence[int],
        documents: Sequence[tuple[Array, Any]],
        made_with: CorpusFolder,
    ) -> None:
        _FromStream.__init__(self, units, fields, numbers)
        ids = np.concatenate([tokens for tokens, _ in documents])
        ids = ids.astype(np.uint16 if ids.max(initial=0) < 1 << 16 else np.int32, copy=False)
        loss_mask = None
        if documents[0][1] is not None:
            loss_mask = ArrayColumn(name, np.concatenate([trained for _, trained in documents]).astype(np.uint8))
        Tokens.__init__(
            self,
            name,
            [Shard("stream", ArrayColumn(name, ids), loss_mask=loss_mask)],
            {role: made_with.manifest[role] for role in ("eos_id", "bos_id", "pad_id")},
            UNKEPT,
            _OffsetsInMemory([len(tokens) for tokens, _ in documents]),
            folders=[made_with],
        )

    def files_between(self, start: int, stop: int) -> list[str]:
        return [self.file_of(self.documents.locate(np.array([start])).item())]

    def digest(self) -> str:
        """Ids count by their values, since their dtype may go by the version of the tokenizer's library."""
        whole = np.array([0]), np.array([self.count])
        starts = self.documents.starts(np.arange(len(self)))
        return digest(self._numbers, starts, self.read(*whole).astype(np.int64), self.trained(*whole))

    @property
    def key(self) -> str:
        return digest(*(file.url for file in self._units.files))

    def __repr__(self) -> str:
        return self.name


class BlockRecords(_FromStream, Source):
    def __init__(self, units: Units, fields: Fields, numbers: Sequence[int], records: Sequence[Any]) -> None:
        super().__init__(units, fields, numbers)
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Items:
        return Items([detached(self._records[index]) for index in indices.tolist()])

    def with_columns(self, columns: Sequence[Any] | None, fills: Mapping[Any, Any]) -> "BlockRecords":
        """Returns the records as `js.records` gives them under these options."""
        listed = enumerate(self._records)
        records = [chosen_of(record, columns, fills, partial(self.where, index)) for index, record in listed]
        return BlockRecords(self._units, self._fields, self._numbers.tolist(), records)

    def digest(self) -> str:
        return digest(self._numbers, *content_of(list(self._records)))
