"""From a table of pieces to arrays."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.calls import made
from jaxstream.gather.helpers import Helpers
from jaxstream.gather.origins import described
from jaxstream.gather.pieces import DATA, FILLER, MASKED, BatchForm, Pieces, SourceUse
from jaxstream.gather.recordgroup import RecordGroup
from jaxstream.gather.tokengroup import TokenGroup
from jaxstream.order.arrays import groups, offsets_of, stable_order
from jaxstream.sources.fields import Spec, as_array, unstack
from jaxstream.sources.loaded import Call
from jaxstream.storage.buffers import new_array


class Gather:
    """Does the integer work for all of a table's places at once. Data is read only when a place is asked for.

    A line is a row's number among those of all the places.
    """

    def __init__(self, pieces: Pieces, places: int) -> None:
        self.pieces = pieces
        firsts = offsets_of([form.count for form in pieces.forms]) if pieces.forms else np.arange(places + 1)
        self._firsts: list[int] = firsts.tolist()
        lines = firsts[pieces.place] + pieces.row
        self._masks: dict[int, Pieces] = {}
        self._real = np.zeros(firsts[-1], bool)
        self._real[lines] = True
        if pieces.status.any():
            self._real &= _has_data(pieces, lines, firsts[-1])
            read, masking = _read_and_masking(pieces, lines, self._real)
            self._real[lines[pieces.status == FILLER]] = False
            masks = pieces[masking]
            self._masks = {place: masks[members] for place, members in groups(masks.place)}
            pieces = pieces[read]
            lines = lines[read]
        self._read_alone = set(self._masks)  # The places that cannot be read in one call with others.
        self._source_ids = np.full(firsts[-1], -1, np.int32)
        if any(use.source_id >= 0 for use in pieces.uses):
            self._source_ids[lines] = np.array([use.source_id for use in pieces.uses])[pieces.use]
        self._groups = _grouped(pieces, lines, firsts)

    def fetch(self, first: int, stop: int) -> None:
        """Starts to bring places [first, stop) near, without waiting for them."""
        for group in self._groups:
            if group.edges[first] < group.edges[stop]:
                group.fetch(first, stop)

    def begin(self, place: int, helpers: Helpers) -> None:
        """Has the helpers start on a step's rows of tokens."""
        for group in self._groups:
            if group.begin(place, self.pieces.forms[place].spec, helpers):
                self._read_alone.add(place)

    def readable_together(self, place: int, most: int) -> int:
        """Returns how many steps from this one on, up to `most`, can be read in one call of `batch`.

        They have one form, and run no function, so reading them again after an error does no harm.
        """
        if self._runs_functions or place in self._read_alone:
            return 1
        forms = self.pieces.forms
        stop = min(place + most, len(forms))
        others = (at for at in range(place + 1, stop) if forms[at] is not forms[place] or at in self._read_alone)
        return next(others, stop) - place

    @cached_property
    def _runs_functions(self) -> bool:
        return any(use.source.runs_code or use.inner is not None for use in self.pieces.uses)

    def batch(self, place: int, steps: int = 1) -> dict[str, Array]:
        """Returns new arrays of a step's chosen rows, or of those of several steps, end to end."""
        form = self.pieces.forms[place]
        return self.rows(place, form.spec, form.mask_field, steps)[0]

    def rows(
        self, place: int, spec: dict[str, Spec], mask_field: str | None = None, steps: int = 1
    ) -> tuple[dict[str, Array], Array]:
        """Returns those fields of the steps' chosen rows, and which rows are real. A `mask_field` says that too."""
        form = self.pieces.forms[place]
        if steps > 1:
            form = replace(form, count=form.count * steps)
        first = self._firsts[place]
        real = self._real[first : first + form.count].copy()
        source_ids = self._source_ids[first : first + form.count]
        out: dict[str, Array] = {}
        for group in self._groups:
            low = group.edges[place]
            high = group.edges[place + steps]
            if low == high:
                continue
            arrays, status = group.read(place, place + steps, spec)
            if status is not None:  # Only reading has shown that some of these rows are not real.
                _fill_rows(arrays, status == FILLER, form)
                real[group.lines[low:high][status != DATA] - first] = False
                source_ids = source_ids.copy()
                source_ids[group.lines[low:high][status != DATA] - first] = -1
            if high - low == form.count:
                out.update(arrays)
                continue
            rows = group.lines[low:high] - first
            for name, array in arrays.items():
                if name not in out:
                    out[name] = filled(form, name)
                out[name][rows] = array
        if "source_id" in spec and source_ids.max(initial=-1) >= 0:
            out["source_id"] = np.maximum(source_ids, form.filler["source_id"])
        if mask_field is not None:
            out[mask_field] = real
        out = {name: out[name] if name in out else filled(form, name) for name in spec}
        if place in self._masks:
            _zero_weights(self._masks[place], out)
        return out, real

    def calls(self, places: Array) -> list[Call]:
        """Reads these rows, whose places ascend. Each call then gives one, as a user's function gets it.

        Functions run only in the calls, so a row goes through all of its own before the next row starts.
        """
        calls: list[Any] = [None] * len(places)
        groups_of: list[Any] = [None] * len(places)
        for group in self._groups:
            rows = group.lines.searchsorted(places)
            held = np.flatnonzero(group.lines.take(rows, mode="clip") == places)
            if not len(held):
                continue
            for at, call in zip(held.tolist(), group.calls(rows[held]), strict=True):
                calls[at] = call if calls[at] is None else partial(_merged, calls[at], call)
                groups_of[at] = group
        if self._masks:
            for at, place in enumerate(places.tolist()):
                if place in self._masks and self._masks[place].slots.any():
                    calls[at] = partial(_with_masks, calls[at], self._masks[place])
        for at in np.flatnonzero(self._source_ids[places] >= 0).tolist():
            calls[at] = partial(self._labelled, calls[at], groups_of[at], places[at])
        return calls

    def items(self, places: Array) -> list[Any]:
        """Returns these rows, as a user's function gets them."""
        return [made(call) for call in self.calls(places)]

    def _labelled(self, call: Call, group: TokenGroup | RecordGroup, place: int) -> dict[str, Any]:
        """Returns a row of a mixture, which is a flat dict of arrays, whatever its source gave."""
        leaves = group.leaves(call()).items()
        columns = {name: as_array(value, name, lambda: self.describe(place))[None] for name, value in leaves}
        return unstack({**columns, "source_id": self._source_ids[place : place + 1]})[0]

    def describe(self, place: int) -> str:
        """Returns the row at this place in words, for an error message."""
        return described(self.pieces[self.pieces.place == place])


def _has_data(pieces: Pieces, lines: Array, count: int) -> Array:
    """Returns whether each line has an entry of data."""
    has_data = np.zeros(count, bool)
    has_data[lines[pieces.status == DATA]] = True
    return has_data


def _read_and_masking(pieces: Pieces, lines: Array, has_data: Array) -> tuple[Array, Array]:
    """Returns which entries are read, and which take something of those out of the loss."""
    if not pieces.forms:  # Outside a batch, even a row with no document has to be given.
        return pieces.status != MASKED, pieces.status == MASKED
    # Code may crash on a record that is masked, so a row that does not count is not given to any.
    runs_code = np.array([use.source.runs_code for use in pieces.uses])
    unread = lines[(pieces.status == FILLER) & runs_code[pieces.use]]
    is_data = pieces.status == DATA
    return is_data & ~np.isin(lines, unread), ~is_data & has_data[lines]


def _read_with(use: SourceUse) -> Hashable:
    """Returns a value that is equal for uses that are read together. So a mixture of corpora is as fast as one."""
    return use if use.corpus is None else (use.token_fields, use.corpus.loss_mask is None)


def _grouped(pieces: Pieces, lines: Array, firsts: Array) -> list[TokenGroup | RecordGroup]:
    """Returns a group for each set of pieces that are read together. `firsts` has each place's first line."""
    numbers: dict[Hashable, int] = {}
    group_of = np.array([numbers.setdefault(_read_with(use), len(numbers)) for use in pieces.uses], np.int64)
    found: list[TokenGroup | RecordGroup] = []
    for _, members in groups(group_of[pieces.use]):
        chosen: Array | slice = members
        own = lines[members]
        if (own[1:] < own[:-1]).any():
            chosen = members[stable_order(own)]
        elif members[-1] - members[0] == len(members) - 1:
            chosen = slice(members[0], members[-1] + 1)  # A slice copies nothing.
        kind = RecordGroup if pieces.uses[pieces.use[members[0]]].corpus is None else TokenGroup
        found.append(kind(pieces[chosen], lines[chosen], lines[chosen].searchsorted(firsts)))
    return found


def _with_masks(call: Call, masks: Pieces) -> dict[str, Any]:
    row = call()
    _zero_weights(masks, {name: np.asarray(value)[None] for name, value in row.items()})
    return row


def _merged(one: Call, other: Call) -> dict[str, Any]:
    return one() | other()


def filled(form: BatchForm, name: str) -> Array:
    """Returns that field of the form's rows, as filler."""
    shape, dtype = form.spec[name]
    out = new_array((form.count, *shape), dtype)
    if name in form.filler and dtype.kind == "i":  # A user's function may have changed the dtype.
        out[...] = np.array(form.filler[name]).astype(dtype)
    else:
        out[...] = "" if dtype.hasobject else np.zeros((), dtype)
    return out


def _fill_rows(arrays: dict[str, Array], rows: Array, form: BatchForm) -> None:
    """Writes filler over the rows at which `rows` is true."""
    if rows.any():
        for name, array in arrays.items():
            array[rows] = filled(replace(form, count=1), name)


def _zero_weights(masks: Pieces, arrays: dict[str, Array]) -> None:
    """Sets the weights to 0 in the slots of each masked entry, and in all the row of each filler entry."""
    named = {
        name for use in masks.uses if use.token_fields for role, name in use.token_fields.names if role == "weights"
    }
    weights = [arrays[name] for name in {"weights", "subword_weights", *named} if name in arrays]
    for row, column, slots, status in np.column_stack([masks.row, masks.column, masks.slots, masks.status]).tolist():
        for array in weights:
            if status == FILLER:
                array[row] = 0
            elif slots:
                array[row, column : column + slots] = 0
