"""The records of another source, with their ragged fields padded."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec
from jaxstream.sources.loaded import Loaded, Namer, Stacked
from jaxstream.sources.ragged import FieldPadding
from jaxstream.sources.source import Reading, Source


class PaddedSource(Source):
    """It reads as the other source does, and the records are padded when they are stacked."""

    def __init__(self, source: Source, padding: FieldPadding) -> None:
        self.source = source
        self.padding = padding
        self.runs_code = source.runs_code

    def __len__(self) -> int:
        return len(self.source)

    @property
    def fingerprint(self) -> str:
        return self.source.fingerprint

    @cached_property
    def spec(self) -> dict[str, Spec]:
        return self.padding.spec_of(self.source.spec)

    def records(self, indices: Array, fields: Collection[str] | None = None) -> Loaded:
        return self.reading(indices).records(slice(None), fields)

    def reading(self, indices: Array) -> Reading:
        return _PaddedReading(self, indices)

    def numbered(self, documents: Array) -> Array:
        return self.source.numbered(documents)

    def where(self, index: int) -> str:
        return self.source.where(index)

    def file_of(self, index: int) -> str | None:
        return self.source.file_of(index)


class _PaddedReading(Reading):
    _source: PaddedSource

    @cached_property
    def _unpadded(self) -> Reading:
        return self._source.source.reading(self._indices)

    def fetch(self, first: int, stop: int) -> None:
        self._unpadded.fetch(first, stop)

    def records(self, needs: Array | slice, fields: Collection[str] | None = None) -> Loaded:
        padding = self._source.padding
        needed = None if fields is None else {*fields, *padding.specs}
        return _PaddedRecords(self._unpadded.records(needs, needed), padding, self._source.source.spec)


@dataclass
class _PaddedRecords(Loaded):
    unpadded: Loaded
    padding: FieldPadding
    unpadded_spec: dict[str, Spec]

    def items(self) -> list[Any]:
        return [self.padding.record(item, self.unpadded_spec, lambda: "a record") for item in self.unpadded.items()]

    def stacked(self, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        return self.unpadded.padded(self.padding, self.unpadded_spec, fields, name)
