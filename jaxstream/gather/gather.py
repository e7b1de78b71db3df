"""From a table of pieces to arrays."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.origins import described
from jaxstream.gather.pieces import TAPE, WHOLE_ROW, Frame, Pieces, Track
from jaxstream.gather.records import Call, Computed, ComputedGroup, RecordGroup, made, ready
from jaxstream.gather.tokens import TokenGroup
from jaxstream.order.arrays import groups, offsets_of, stable_order
from jaxstream.sources.fields import as_array, leaves_like, unstack
from jaxstream.sources.objects import Objects
from jaxstream.sources.spans import Spans
from jaxstream.storage.buffers import new_array


def _kin(track: Track) -> Hashable:
    """Tracks with equal values of this are read together, so a mixture of corpora is as fast as one."""
    return (track.canvas, track.source.loss_mask is None) if isinstance(track.source, Tokens) else track


def _unread(pieces: Pieces) -> Array:
    """Which entries mask a row that users' code would give. It becomes filler, since that code may crash on it."""
    runs_code = np.array(
        [track.source.runs_code or isinstance(track.source, Objects | Spans) for track in pieces.tracks]
    )
    return (pieces.masked > 0) & (pieces.slots == WHOLE_ROW) & runs_code[pieces.track]


def _vacant(pieces: Pieces) -> Array:
    """Which entries stand for a row that got no document, or for what functions make of one."""
    vacant = (pieces.record == TAPE) & (pieces.count <= 0)
    for number, track in enumerate(pieces.tracks):
        if isinstance(track.source, Computed) and len(track.source.vacant):
            vacant |= (pieces.track == number) & np.isin(pieces.record, track.source.vacant)
    return vacant


class Gather:
    """Does the integer work for all of a table's places at once. Data is read only when a place is asked for.

    A line is a row's number among those of all the places.
    """

    def __init__(self, pieces: Pieces, places: int) -> None:
        self.pieces = pieces
        firsts = offsets_of([frame.count for frame in pieces.frames]) if pieces.frames else np.arange(places + 1)
        self._firsts, lines = firsts.tolist(), firsts[pieces.place] + pieces.row
        self._masks: dict[int, Pieces] = {}
        if pieces.masked.any():
            masks, data = pieces[pieces.masked > 0], (pieces.masked == 0) & ~np.isin(lines, lines[_unread(pieces)])
            self._masks = {place: masks[members] for place, members in groups(masks.place)}
            pieces, lines = pieces[data], lines[data]
        vacant = _vacant(pieces)
        self.vacant = lines[vacant]
        if len(self.vacant) and pieces.frames:  # In a batch they are filler. Alone, a row has to be given.
            pieces, lines = pieces[~vacant], lines[~vacant]
        self._real = np.zeros(firsts[-1], bool)
        self._real[lines] = True
        self._source_ids = np.full(firsts[-1], -1, np.int32)
        if any(track.source_id >= 0 for track in pieces.tracks):
            self._source_ids[lines] = np.array([track.source_id for track in pieces.tracks])[pieces.track]
        kins: dict[Hashable, int] = {}
        kin = np.array([kins.setdefault(_kin(track), len(kins)) for track in pieces.tracks], np.int64)
        self._groups: list[TokenGroup | RecordGroup] = []
        for _, members in groups(kin[pieces.track]):
            own = lines[members]
            if (own[1:] < own[:-1]).any():
                members = members[stable_order(own)]
            elif members[-1] - members[0] == len(members) - 1:
                members = slice(members[0], members[-1] + 1)  # type: ignore[assignment]
            table, own = pieces[members], lines[members]
            self._groups.append(self._group(table, own, own.searchsorted(firsts)))

    def _group(self, pieces: Pieces, lines: Array, edges: Array) -> TokenGroup | RecordGroup:
        track = pieces.tracks[pieces.track[0]]
        if isinstance(track.source, Computed):
            return ComputedGroup(pieces, lines, edges, self._real, self._source_ids)
        return (RecordGroup if track.canvas is None else TokenGroup)(pieces, lines, edges)

    def fetch(self, first: int, stop: int) -> None:
        """Starts to bring places [first, stop) near, without waiting for them."""
        for group in self._groups:
            if group.edges[first] < group.edges[stop]:
                group.fetch(first, stop)

    def batch(self, place: int) -> dict[str, Array]:
        """New arrays of a step's chosen rows."""
        frame, first, out = self.pieces.frames[place], self._firsts[place], {}
        for group in self._groups:
            low, high = group.edges[place], group.edges[place + 1]
            if high - low == frame.count > 0:
                out.update(group.read(place, frame.spec))
            elif low < high:
                rows = group.lines[low:high] - first
                for name, array in group.read(place, frame.spec).items():
                    if name not in out:
                        out[name] = filled(frame, name)
                    out[name][rows] = array
        if "source_id" in frame.spec and (ids := self._source_ids[first : first + frame.count]).max(initial=-1) >= 0:
            out["source_id"] = np.maximum(ids, frame.filler["source_id"])
        if frame.mask in frame.spec:
            out[frame.mask] = self._real[first : first + frame.count].copy()
        out = {name: out[name] if name in out else filled(frame, name) for name in frame.spec}
        if place in self._masks:
            _take_out(self._masks[place], out, frame.mask)
        return out

    def calls(self, places: Array) -> list[Call]:
        """Reads these rows. Each call then gives one, as a user's function gets it. The places ascend.

        Functions run only in the calls, so a row goes through all of its own before the next row starts.
        """
        calls: list[Any] = [None] * len(places)
        groups_of: list[Any] = [None] * len(places)
        for group in self._groups:
            rows = group.lines.searchsorted(places)
            held = np.flatnonzero(group.lines.take(rows, mode="clip") == places)
            for at, call in zip(held.tolist(), _calls(group, rows[held]) if len(held) else (), strict=True):
                calls[at] = call if calls[at] is None else partial(_merged, calls[at], call)
                groups_of[at] = group
        for at, place in enumerate(places.tolist()) if self._masks else ():
            if place in self._masks and self._masks[place].slots.any():
                calls[at] = partial(_masked, calls[at], self._masks[place])
        for at in np.flatnonzero(self._source_ids[places] >= 0).tolist():
            calls[at] = partial(self._labelled, calls[at], groups_of[at], places[at])
        return calls

    def items(self, places: Array) -> list[Any]:
        return [made(call) for call in self.calls(places)]

    def _labelled(self, call: Call, group: TokenGroup | RecordGroup, place: int) -> dict[str, Any]:
        """A row of a mixture is a flat dict of arrays, whatever its source gave."""
        item = call()
        leaves = (leaves_like(item, group.spec) if isinstance(group, RecordGroup) else item).items()
        columns = {name: as_array(value, name, lambda: self.describe(place))[None] for name, value in leaves}
        return unstack({**columns, "source_id": self._source_ids[place : place + 1]})[0]

    def describe(self, place: int) -> str:
        return described(self.pieces[self.pieces.place == place])


def _calls(group: TokenGroup | RecordGroup, rows: Array) -> list[Call]:
    return group.calls(rows) if isinstance(group, RecordGroup) else ready(group.items(rows))


def _masked(call: Call, masks: Pieces) -> dict[str, Any]:
    row = call()
    _take_out(masks, {name: np.asarray(value)[None] for name, value in row.items()}, "")
    return row


def _merged(one: Call, other: Call) -> dict[str, Any]:
    return one() | other()


def filled(frame: Frame, name: str) -> Array:
    """That field of the frame's rows, as filler."""
    shape, dtype = frame.spec[name]
    out = new_array((frame.count, *shape), dtype)
    if name in frame.filler and dtype.kind == "i":  # A user's function may have changed the dtype.
        out[...] = np.array(frame.filler[name]).astype(dtype)
    else:
        out[...] = "" if dtype.hasobject else np.zeros((), dtype)
    return out


def _take_out(masks: Pieces, arrays: dict[str, Array], mask: str) -> None:
    """Sets the weights of these entries' slots to 0, and marks a row as not real if all of it is masked."""
    named = {name for track in masks.tracks if track.canvas for role, name in track.canvas.names if role == "weights"}
    weights = [arrays[name] for name in {"weights", "subword_weights", *named} if name in arrays]
    for row, column, slots in zip(masks.row.tolist(), masks.column.tolist(), masks.slots.tolist(), strict=True):
        if slots == WHOLE_ROW and mask in arrays:
            arrays[mask][row] = False
        for array in weights if slots else ():
            array[row if slots == WHOLE_ROW else (row, slice(column, column + slots))] = 0
