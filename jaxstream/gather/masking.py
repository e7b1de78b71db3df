"""Takes slots of a table out of the loss. Where a function makes a row, they are taken out before the function."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import DATA, FILLER, MASKED, Pieces
from jaxstream.order.arrays import groups
from jaxstream.sources.source import Source


class Masks(NamedTuple):
    """What to take out of the loss in some rows: a range of slots if the status is `MASKED`, and all if `FILLER`."""

    status: Array
    column: Array
    slots: Array

    @staticmethod
    def of_slots(first: Array, stop: Array) -> "Masks":
        return Masks(np.full(len(first), MASKED), first, stop - first)

    @staticmethod
    def of_every_slot(count: int) -> "Masks":
        """Returns masks that leave their rows real, but with no slot that counts."""
        return Masks.of_slots(np.zeros(count, np.int64), np.full(count, LIMIT))

    @staticmethod
    def of_rows(count: int) -> "Masks":
        return Masks(np.full(count, FILLER), np.zeros(count, np.int64), np.zeros(count, np.int64))

    def where(self, members: Array) -> "Masks":
        return Masks(self.status[members], self.column[members], self.slots[members])


class Computed(Source):
    """Records that are made from the rows of another table. They belong to one plan, which no state describes."""

    @property
    def fingerprint(self) -> str:
        return "computed"

    def hiding(self, records: Array, masks: Masks) -> "Computed":
        """Returns these records as they are when the masks act on what those among them are made from."""
        return self


def masked(pieces: Pieces, which: Array, masks: Masks, documents: Array | None = None) -> Pieces:
    """Returns the table with an entry for each of the masks, in the row of each of pieces[which].

    `documents` are the ones on whose account that is, which `explain` reports.
    """
    records = pieces.record[which]
    slots = masks.slots.copy()
    uses = list(pieces.uses)
    for number, members in groups(pieces.use[which]):
        use = uses[number]
        if use.inner is not None and use.shares_rows:
            results = cast(Computed, use.source).hiding(records[members], masks.where(members))
            uses[number] = replace(use, source=results)
            slots[members] = 0  # The function may move the slots within their row.
    record = records if documents is None else documents
    entries = replace(pieces[which], record=record, status=masks.status, column=masks.column, slots=slots)
    return replace(pieces, uses=tuple(uses)).with_entries([entries])


def first_pieces(lines: Array, pieces: Pieces, wanted: Array) -> tuple[Array, Array]:
    """Returns which of the `wanted` rows have data, and a piece of each of those. `lines` is each piece's row."""
    data = np.flatnonzero(pieces.status == DATA)
    rows, firsts = np.unique(lines[data], return_index=True)
    held = np.isin(wanted, rows)
    return held, data[firsts[rows.searchsorted(wanted[held])]]
