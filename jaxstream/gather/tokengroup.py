"""Pieces of tokens that give the same fields: where their tokens lie in the files, and where they go."""

import os
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather import compiling, plain
from jaxstream.gather.helpers import Helpers
from jaxstream.gather.pieces import ROLES, Extra, Pieces, TokenFields
from jaxstream.order.arrays import groups, offsets_of, stable_order
from jaxstream.sources.fields import Spec
from jaxstream.sources.loaded import Call, Columns, Stacked
from jaxstream.storage.buffers import new_array
from jaxstream.storage.column import BaseColumn
from jaxstream.storage.files import DataError
from jaxstream.storage.reads import Reads

_UNWANTED = {role: np.empty((0, 0), dtype) for role, dtype in ROLES.items()}
_NOTHING: tuple[Array, list[Array]] = np.empty((0, 3), np.int64), []
_WORTH_A_THREAD = 1 << 15  # Fewer slots than this are filled in less time than it takes to hand them over.
_WORTH_A_KERNEL = 0.02  # A process in which NumPy has worked for fewer seconds than this does not even import Numba.

_numpy_seconds = 0.0


def _in_order(found: list[Any], width: int) -> list[Array]:
    """Joins the `width` arrays that each use of a source found, in the order of the first: the pieces."""
    if len(found) == 1:
        return list(found[0])
    joined = [np.concatenate([np.empty(0, np.int64), *(arrays[at] for arrays in found)]) for at in range(width)]
    order = stable_order(joined[0])
    return [array[order] for array in joined]


def _joined(runs: list[Any], dtypes: Collection[np.dtype]) -> Array:
    if len(dtypes) == 1:
        return np.frombuffer(b"".join(runs), next(iter(dtypes)))  # Twice as quick as `concatenate` for short runs.
    return np.concatenate([np.empty(0, np.int64), *runs], dtype=np.int64, casting="unsafe")


class _Edge(NamedTuple):
    """How many rows, pieces, runs and cuts come before a place."""

    rows: int
    pieces: int
    runs: int
    cuts: int


class _Wanted(NamedTuple):
    """What has to be made of the tokens to give the fields in `spec`."""

    spec: dict[str, Spec]
    width: int
    names: list[tuple[str, str]]
    roles: list[tuple[str, np.dtype]]
    scalars: list[str]
    extras: list[Extra]

    @staticmethod
    def of(token_fields: TokenFields, spec: dict[str, Spec]) -> "_Wanted":
        own = (spec[name].shape for name in token_fields.spec(0) if name in spec)
        width = token_fields.width or next((shape[0] for shape in own if shape), 0)
        names = [(role, name) for role, name in token_fields.names if name in spec]
        extras = [extra for extra in token_fields.extras if not spec.keys().isdisjoint(extra.spec(width))]
        roles = [(role, dtype) for role, dtype in ROLES.items() if extras or role in dict(names)]
        return _Wanted(spec, width, names, roles, [role for role, _ in names if role not in ROLES], extras)


class _Filling(NamedTuple):
    """An array for each role, and the call that fills them and says whether every id fits. Any thread may make it."""

    arrays: dict[str, Array]
    fill: Callable[[], bool]


class TokenGroup:
    """Pieces of tokens with one `TokenFields`, in the order of their `lines`. `edges[place]` is a place's first row."""

    def __init__(self, pieces: Pieces, lines: Array, first_pieces: Array) -> None:
        token_fields = pieces.uses[pieces.use[0]].token_fields
        assert token_fields is not None
        self._token_fields = token_fields
        self._pieces = pieces
        self._kernel_setting = os.environ.get("JAXSTREAM_KERNEL")
        self._begun: dict[int, _Filling] = {}  # By place.
        self._wanted: dict[int, _Wanted] = {}
        self._ids = (
            token_fields.pad_id,
            *(-1 if token is None else token for token in (token_fields.bos_id, token_fields.eos_id)),
        )
        opens_row = np.append(True, lines[1:] != lines[:-1])
        self.lines = lines[opens_row]
        scalars = {"record": pieces.record, "length": pieces.slots}
        self._scalars = {role: values[opens_row].astype(np.int32) for role, values in scalars.items()}

        self._table = np.empty((len(pieces), len(plain.PieceColumns._fields)), np.int64)
        columns = plain.PieceColumns(*self._table.T)
        columns.row[:] = np.cumsum(opens_row) - 1
        columns.column[:] = pieces.column
        columns.slots[:] = pieces.slots
        columns.tokens[:] = pieces.count
        columns.unscored[:] = pieces.unscored
        self._by_use = [(pieces.uses[number], members) for number, members in groups(pieces.use)]
        self._find_runs(columns)
        self._find_segments(columns)

        edges = np.append(columns.row, columns.row[-1] + 1)[first_pieces]
        self.edges: list[int] = edges.tolist()
        before = edges, first_pieces, offsets_of(columns.runs)[first_pieces], offsets_of(columns.cuts)[first_pieces]
        self._before = [_Edge(*counts) for counts in np.column_stack(before).tolist()]

    def _find_runs(self, table: plain.PieceColumns) -> None:
        """Finds where each piece's tokens lie, as runs of columns."""
        pieces = self._pieces
        tokens: list[BaseColumn] = []
        loss_masks: list[BaseColumn] = []
        found = []
        for use, members in self._by_use:
            corpus = cast(Tokens, use.source)
            held = use.held_tokens or corpus
            on_tape = (use.held_tokens or corpus.documents).on_tape
            which, starts, counts = on_tape(pieces.start[members], pieces.count[members])
            stretch, shards, starts, counts = held.tape.runs(starts, counts)
            used = np.bincount(shards) > 0
            numbers = np.cumsum(used) + (len(tokens) - 1)
            found.append((members[which[stretch]], numbers[shards], starts, counts))
            listed = np.flatnonzero(used).tolist()
            tokens += [held.tape.columns[shard] for shard in listed]
            loss_masks += [held.loss_mask.columns[shard] for shard in listed] if held.loss_mask else []
        run_pieces, *runs = _in_order(found, 4)
        table.runs[:] = np.bincount(run_pieces, minlength=len(pieces))
        self._tokens = Reads(tokens, *runs)
        self._loss_masks = Reads(loss_masks, *runs) if loss_masks else None
        self._is_remote = any(column.remote for column in tokens)
        self._dtypes = {column.kind: column.dtype for column in tokens}.values()

    def _find_segments(self, table: plain.PieceColumns) -> None:
        """Finds the documents that start inside pieces: by a delimiter if there is one, and otherwise as cuts."""
        pieces = self._pieces
        table.delimiter[:] = -1
        table.lag[:] = 0
        self._delimited = False
        found = []
        for use, members in self._by_use:
            source = cast(Tokens, use.source)
            if use.continuous and source.delimiter is not None:
                table.delimiter[members] = source.delimiter.id
                table.lag[members] = self._token_fields.shift - source.delimiter.leads
                self._delimited = True
            elif use.continuous:
                starts = pieces.start[members]
                which, inside = source.documents.cuts(starts, starts + pieces.slots[members])
                found.append((members[which], inside - starts[which]))
        cut_pieces, self._cuts = _in_order(found, 2)
        table.cuts[:] = np.bincount(cut_pieces, minlength=len(pieces))

    def fetch(self, first: int, stop: int) -> None:
        runs = self._before[first].runs, self._before[stop].runs
        self._tokens.fetch(*runs)
        if self._loss_masks is not None:
            self._loss_masks.fetch(*runs)

    def begin(self, place: int, spec: dict[str, Spec], helpers: Helpers) -> bool:
        """Hands a place's rows to the helpers, unless they are few or in a store. Returns whether it has."""
        wanted = self._wanted_for(spec)
        slots = (self.edges[place + 1] - self.edges[place]) * wanted.width
        if slots >= _WORTH_A_THREAD and not self._is_remote:
            arrays, fill = self._filling(place, place + 1, wanted)
            self._begun[place] = _Filling(arrays, helpers.submit(fill))
        return place in self._begun

    def read(self, first: int, stop: int, spec: dict[str, Spec]) -> Stacked:
        """Returns the rows of the places [first, stop). A place that has been begun is to be read alone."""
        return Stacked(self._read(first, stop, self._wanted_for(spec)))

    def _wanted_for(self, spec: dict[str, Spec]) -> _Wanted:
        if id(spec) not in self._wanted:  # What is kept for it keeps the spec alive.
            self._wanted[id(spec)] = _Wanted.of(self._token_fields, spec)
        return self._wanted[id(spec)]

    def calls(self, rows: Array) -> list[Call]:
        assert self._token_fields.width is not None
        wanted = _Wanted.of(self._token_fields, self._token_fields.spec(self._token_fields.width))
        arrays = self._read(int(self.lines[rows[0]]), int(self.lines[rows[-1]]) + 1, wanted)
        return Columns({name: array[rows - rows[0]] for name, array in arrays.items()}).calls()

    def leaves(self, row: Any) -> dict[str, Any]:
        """Returns the fields of what one of the calls has given."""
        return row

    def _read(self, first: int, stop: int, wanted: _Wanted) -> dict[str, Array]:
        low = self._before[first]
        high = self._before[stop]
        arrays, fill = self._begun.pop(first) if first in self._begun else self._filling(first, stop, wanted)
        if not fill():
            self._refuse(low.runs, high.runs)
        for role in wanted.scalars:
            arrays[role] = self._scalars[role][low.rows : high.rows].copy()
        out = {name: arrays[role] for role, name in wanted.names}
        for extra in wanted.extras:
            own = slice(low.pieces, high.pieces)
            pieces = replace(self._pieces[own], row=self._table[own, 0] - low.rows)
            out.update((name, array) for name, array in extra(pieces, arrays).items() if name in wanted.spec)
        return out

    def _filling(self, first: int, stop: int, wanted: _Wanted) -> _Filling:
        """Does all that has to be done on the reading thread to fill the places [first, stop)."""
        low = self._before[first]
        high = self._before[stop]
        arrays = dict(_UNWANTED)
        if not wanted.roles:
            return _Filling(arrays, lambda: True)
        shape = (high.rows - low.rows, wanted.width)
        for role, dtype in wanted.roles:
            arrays[role] = new_array(shape, dtype)
        inputs, targets, weights, segment_ids, positions = arrays.values()
        with_tokens = inputs.size or targets.size or (self._delimited and (segment_ids.size or positions.size))
        tokens = self._tokens if with_tokens else None
        loss_masks = self._loss_masks if weights.size else None
        pieces = (self._table[low.pieces : high.pieces], self._cuts[low.cuts : high.cuts])
        rest = (*self._ids, wanted.width, inputs, targets, weights, segment_ids, positions)
        if self._kernel_setting == "1" and compiling.kernel is None:
            compiling.settle()
        if self._kernel_setting == "0" or compiling.kernel is None:
            ids = tokens.arrays(low.runs, high.runs) if tokens else []
            flags = loss_masks.arrays(low.runs, high.runs) if loss_masks else []
            return _Filling(arrays, partial(self._fill_by_numpy, pieces, ids, flags, rest))
        id_runs = tokens.addresses(low.runs, high.runs) if tokens else _NOTHING
        flag_runs = loss_masks.addresses(low.runs, high.runs) if loss_masks else _NOTHING
        scratch = np.empty(2 * wanted.width + 4, np.int32)
        return _Filling(arrays, partial(self._fill_by_kernel, pieces, id_runs, flag_runs, (*rest, scratch)))

    def _fill_by_kernel(self, pieces: tuple[Array, Array], ids: Any, flags: Any, rest: tuple[Any, ...]) -> bool:
        """The addresses are good for as long as this group, and what came with them, is held."""
        assert compiling.kernel is not None
        return compiling.kernel(*pieces, ids[0], flags[0], *rest)

    def _fill_by_numpy(self, pieces: tuple[Array, Array], ids: Any, flags: Any, rest: tuple[Any, ...]) -> bool:
        global _numpy_seconds
        began = time.perf_counter()
        fits = plain.fill(*pieces, _joined(ids, self._dtypes), _joined(flags, {np.dtype(np.uint8)}), *rest)
        if self._kernel_setting != "0":
            _numpy_seconds += time.perf_counter() - began
            if _numpy_seconds > _WORTH_A_KERNEL:
                compiling.start()
        return fits

    def _refuse(self, first: int, stop: int) -> None:
        """Raises the error for an id that does not fit, with its file. `fill` says only that there is one."""
        for run, ids in enumerate(self._tokens.arrays(first, stop), first):
            bad = [token for token in np.asarray(ids).tolist() if not 0 <= token <= MAX_ID]
            if bad:
                where = self._tokens.url(run)
                raise DataError(f"{where} holds the id {bad[0]}, outside 0 to {MAX_ID}; is its dtype right?")
