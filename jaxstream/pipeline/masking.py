"""Takes slots of a table out of the loss. Where a function makes a row, they are taken out before the function."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces
from jaxstream.gather.records import Computed
from jaxstream.order.arrays import groups


def masked(pieces: Pieces, which: Array, columns: Array, slots: Array, documents: Array | None = None) -> Pieces:
    """Returns the table with an entry that masks some slots, or the `WHOLE_ROW`, in the row of each of pieces[which].

    `documents` are the ones on whose account that is, which `explain` reports.
    """
    records = pieces.record[which]
    own_slots = slots.copy()
    tracks = list(pieces.tracks)
    for number, members in groups(pieces.track[which]):
        track = tracks[number]
        if track.inner is not None and track.shares_rows:
            results = cast(Computed, track.source).hiding(records[members], columns[members], slots[members])
            tracks[number] = replace(track, source=results)
            own_slots[members] = np.minimum(slots[members], 0)  # The function may move the slots within their row.
    entries = replace(
        pieces[which],
        record=records if documents is None else documents,
        masked=np.ones(len(which), np.int64),
        column=columns,
        slots=own_slots,
    )
    return replace(pieces, tracks=tuple(tracks)).with_entries([entries])


def first_pieces(lines: Array, pieces: Pieces, wanted: Array) -> tuple[Array, Array]:
    """Returns which of the `wanted` rows have data, and a piece of each of those. `lines` is each piece's row."""
    data = np.flatnonzero(pieces.masked == 0)
    rows, firsts = np.unique(lines[data], return_index=True)
    held = np.isin(wanted, rows)
    return held, data[firsts[rows.searchsorted(wanted[held])]]


def marks_between(plain: Mapping[str, Array], hidden: Mapping[str, Array], weights: Collection[str]) -> frozenset[str]:
    """Returns the fields of a function's result that differ when all its slots have been masked beforehand.

    There are none if it gives `weights` that do not, since a loss would count those.
    """
    numbers = [name for name in plain if name in hidden and not plain[name].dtype.hasobject]
    marks = frozenset(name for name in numbers if plain[name].tobytes() != hidden[name].tobytes())
    return marks if marks.issuperset(name for name in weights if name in plain) else frozenset()
