"""Pieces that are whole records: those of a source, and those that a user's function makes."""

from functools import partial
from typing import Any

from jaxstream.checks import Array
from jaxstream.gather.helpers import Helpers
from jaxstream.gather.origins import described
from jaxstream.gather.pieces import Pieces
from jaxstream.sources.fields import Spec, leaves_like
from jaxstream.sources.loaded import Call, Stacked


class RecordGroup:
    """Pieces that are one source's whole records, in the order of their `lines`. `edges[place]` is a place's first."""

    def __init__(self, pieces: Pieces, lines: Array, edges: Array) -> None:
        use = pieces.uses[pieces.use[0]]
        self.lines = lines
        self.edges: list[int] = edges.tolist()
        self._pieces = pieces
        self._source = use.source
        self._reading = use.source.reading(pieces.record)
        self._in_mixture = use.source_id >= 0

    def fetch(self, first: int, stop: int) -> None:
        self._reading.fetch(self.edges[first], self.edges[stop])

    def begin(self, place: int, spec: dict[str, Spec], helpers: Helpers) -> bool:
        """Returns false, because a source of records is only ever read on one thread."""
        return False

    def read(self, first: int, stop: int, spec: dict[str, Spec]) -> Stacked:
        """Returns the rows of the places [first, stop)."""
        records = self._reading.records(slice(self.edges[first], self.edges[stop]), spec)
        stacked = records.stacked(self._source.spec, spec, partial(self._name, self.edges[first]))
        if self._in_mixture:
            stacked.arrays.pop("source_id", None)  # It is an inner mixture's, which the outer one's replaces.
        return stacked

    def calls(self, rows: Array) -> list[Call]:
        return self._reading.records(rows).calls()

    def leaves(self, row: Any) -> dict[str, Any]:
        """Returns the fields of what one of the calls has given."""
        return leaves_like(row, self._source.spec)

    def _name(self, first: int, row: int) -> str:
        return described(self._pieces[first + row : first + row + 1])
