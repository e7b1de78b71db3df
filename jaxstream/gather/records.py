"""Pieces that are whole records: those of a source, and those that a user's function makes."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxstream.checks import Array
from jaxstream.gather.origins import described
from jaxstream.gather.pieces import Frame, Pieces
from jaxstream.sources.fields import Spec, stack
from jaxstream.sources.source import Source

Call = Callable[[], Any]
"""Makes one row, from data that has been read already."""


class Computed(Source):
    """Records that users' functions make from the pieces of another table."""

    @abstractmethod
    def calls(self, indices: Array) -> list[Call]:
        """Reads what these records are made from, and runs no function yet."""

    @abstractmethod
    def rows(self, indices: Array, frame: Frame, name: Callable[[int], str]) -> dict[str, Array]:
        """New arrays of these records, for that frame. `name(i)` says which indices[i] is."""


class RecordGroup:
    """The pieces of one track of whole records. `edges[place]` is the first of a place's."""

    def __init__(self, pieces: Pieces, lines: Array, edges: Array) -> None:
        self._pieces, self._source = pieces, pieces.tracks[pieces.track[0]].source
        self.lines, self.edges = lines, edges.tolist()

    def fetch(self, first: int, stop: int) -> None:
        self._source.prefetch(self._pieces.record[self.edges[first] : self.edges[stop]])

    def read(self, place: int, spec: dict[str, Spec]) -> dict[str, Array]:
        first = self.edges[place]
        records = self._pieces.record[first : self.edges[place + 1]]
        columns = self._source.columns(records, spec)
        if columns is not None:
            return columns
        return stack(self._source.items(records), self._source.spec, spec, partial(self._name, first))

    def items(self, rows: Array) -> list[Any]:
        return self._source.items(self._pieces.record[rows])

    def _name(self, first: int, row: int) -> str:
        return described(self._pieces[first + row : first + row + 1])


class ComputedGroup(RecordGroup):
    _source: Computed

    def read(self, place: int, spec: dict[str, Spec]) -> dict[str, Array]:
        first = self.edges[place]
        records = self._pieces.record[first : self.edges[place + 1]]
        return self._source.rows(records, self._pieces.frames[place], partial(self._name, first))

    def calls(self, rows: Array) -> list[Call]:
        return self._source.calls(self._pieces.record[rows])
