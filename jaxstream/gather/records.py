"""Pieces that are whole records: those of a source, and those that a user's function makes."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.origins import described
from jaxstream.gather.pieces import Frame, Pieces
from jaxstream.sources.fields import Spec
from jaxstream.sources.source import Source

Call = Callable[[], Any]
"""Makes one row, from data that has been read already."""


class Failed(Exception):
    """Carries a function's error through any later ones, to the batch, which masks the row and calls `report`."""

    def __init__(self, error: Exception, report: Callable[[Exception, str], None]) -> None:
        self.error, self.report = error, report


def made(call: Call) -> Any:
    """The row, where there is no batch to mask it in."""
    try:
        return call()
    except Failed as failed:
        error = failed.error
    raise error


class Computed(Source):
    """Records that users' functions make from the pieces of another table."""

    runs_code = True
    vacant: Array = np.empty(0, np.int64)
    """The records that are made from a row with no document."""

    @property
    def shows_masks(self) -> bool:
        """Whether the records show which of their slots `hiding` has masked. If not, they are masked whole."""
        return False

    def hiding(self, records: Array, columns: Array, slots: Array) -> "Computed":
        """Returns these results as they are when those slots of those records are masked before the function."""
        return self

    def calls(self, indices: Array) -> list[Call]:
        """One for each record. Where it can, it reads what they are made from, and runs no function yet."""
        return ready(self.items(indices))

    @abstractmethod
    def rows(self, indices: Array, frame: Frame, name: Callable[[int], str]) -> dict[str, Array]:
        """New arrays of these records, for that frame. `name(i)` says which record indices[i] is.

        Unless all the rows are real, the field `frame.mask` says which are, whether or not the frame asks for it.
        """


def ready(items: list[Any]) -> list[Call]:
    return [partial(_itself, item) for item in items]


def _itself(item: Any) -> Any:
    return item


class RecordGroup:
    """The pieces of one track of whole records. `edges[place]` is the first of a place's."""

    def __init__(self, pieces: Pieces, lines: Array, edges: Array) -> None:
        self._pieces = pieces
        self._source = pieces.tracks[pieces.track[0]].source
        self._reading = self._source.reading(pieces.record)
        self.lines, self.edges = lines, edges.tolist()

    @property
    def spec(self) -> dict[str, Spec]:
        return self._source.spec

    def fetch(self, first: int, stop: int) -> None:
        self._reading.fetch(self.edges[first], self.edges[stop])

    def read(self, place: int, spec: dict[str, Spec]) -> dict[str, Array]:
        first = self.edges[place]
        records = self._reading.records(np.arange(first, self.edges[place + 1]), spec)
        return records.stacked(self._source.spec, spec, partial(self._name, first))

    def items(self, rows: Array) -> list[Any]:
        return self._reading.records(rows).items()

    def calls(self, rows: Array) -> list[Call]:
        return ready(self.items(rows))

    def _name(self, first: int, row: int) -> str:
        return described(self._pieces[first + row : first + row + 1])


class ComputedGroup(RecordGroup):
    """Only reading tells which rows are filler. It then says so in the gather's `real` and `source_ids`, by line."""

    _source: Computed

    def __init__(self, pieces: Pieces, lines: Array, edges: Array, real: Array, source_ids: Array) -> None:
        super().__init__(pieces, lines, edges)
        self._real, self._source_ids = real, source_ids

    def read(self, place: int, spec: dict[str, Spec]) -> dict[str, Array]:
        first, stop, pieces = self.edges[place], self.edges[place + 1], self._pieces
        columns = self._source.rows(pieces.record[first:stop], pieces.frames[place], partial(self._name, first))
        if (real := columns.pop(pieces.frames[place].mask, None)) is not None:
            lost = self.lines[first:stop][~real]
            self._real[lost], self._source_ids[lost] = False, -1
        if pieces.tracks[pieces.track[0]].source_id >= 0:
            columns.pop("source_id", None)  # An inner mixture's, which the outer one's replaces.
        return columns

    def calls(self, rows: Array) -> list[Call]:
        return self._source.calls(self._pieces.record[rows])
