"""Pieces of tokens that share a canvas: where their tokens lie in the files, and where they go."""

import functools
import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather import plain
from jaxstream.gather.pieces import ROLES, Canvas, Extra, Pieces
from jaxstream.order.arrays import groups, offsets_of, stable_order
from jaxstream.sources.fields import Spec, unstack
from jaxstream.storage.buffers import new_array
from jaxstream.storage.column import BaseColumn
from jaxstream.storage.files import DataError
from jaxstream.storage.reads import Reads

_UNWANTED = {role: np.empty((0, 0), dtype) for role, dtype in ROLES.items()}
_NOTHING: tuple[Array, list[Array]] = np.empty((0, 3), np.int64), []


@functools.cache
def _kernel() -> Any:
    """The compiled twin of `plain.fill`, if the extra `fast` is installed."""
    try:
        from jaxstream.gather.kernel import fill
    except ImportError:
        return None
    return fill


def _in_order(pieces: list[Array], *columns: list[Array]) -> list[Array]:
    """Joins what each track found, and puts it in the order of the pieces, which come first."""
    if len(pieces) == 1:
        return [parts[0] for parts in (pieces, *columns)]
    joined = [np.concatenate([np.empty(0, np.int64), *parts]) for parts in (pieces, *columns)]
    order = stable_order(joined[0])
    return [column[order] for column in joined]


def _columns_of(source: Tokens) -> tuple[Sequence[BaseColumn], Sequence[BaseColumn]]:
    return source.tape.columns, source.loss_mask.columns if source.loss_mask else []


def _joined(runs: list[Any], dtypes: Collection[np.dtype]) -> Array:
    if len(dtypes) == 1:
        return np.frombuffer(b"".join(runs), next(iter(dtypes)))  # Twice as quick as `concatenate` for short runs.
    return np.concatenate([np.empty(0, np.int64), *runs], dtype=np.int64, casting="unsafe")


class _Edge(NamedTuple):
    """How many of each come before a place."""

    rows: int
    pieces: int
    runs: int
    cuts: int


class _Wanted(NamedTuple):
    """What has to be made of a canvas to give the fields in `spec`."""

    spec: dict[str, Spec]
    width: int
    names: list[tuple[str, str]]
    roles: list[tuple[str, np.dtype]]
    scalars: list[str]
    extras: list[Extra]

    @staticmethod
    def of(canvas: Canvas, spec: dict[str, Spec]) -> "_Wanted":
        own = (spec[name].shape for name in canvas.spec(0) if name in spec)
        width = canvas.width or next((shape[0] for shape in own if shape), 0)
        names = [(role, name) for role, name in canvas.names if name in spec]
        extras = [extra for extra in canvas.extras if not spec.keys().isdisjoint(extra.spec(width))]
        roles = [(role, dtype) for role, dtype in ROLES.items() if extras or role in dict(names)]
        return _Wanted(spec, width, names, roles, [role for role, _ in names if role not in ROLES], extras)


class TokenGroup:
    """The pieces come in the order of their `lines`. `edges[place]` is the first of a place's rows."""

    def __init__(self, pieces: Pieces, lines: Array, first_pieces: Array) -> None:
        canvas = pieces.tracks[pieces.track[0]].canvas
        assert canvas is not None
        self._canvas, self._pieces, self._compiled = canvas, pieces, os.environ.get("JAXSTREAM_KERNEL") != "0"
        self._wanted: dict[int, _Wanted] = {}
        self._ids = canvas.pad_id, *(-1 if token is None else token for token in (canvas.bos_id, canvas.eos_id))
        opens = np.append(True, lines[1:] != lines[:-1])
        self._table = table = np.empty((len(pieces), len(plain.Table._fields)), np.int64)
        columns = plain.Table(*table.T)
        columns.row[:], columns.column[:], columns.slots[:] = np.cumsum(opens) - 1, pieces.column, pieces.slots
        columns.tokens[:], columns.unscored[:] = pieces.count, pieces.unscored
        first_run, first_cut = self._locate(columns)
        self.lines, edges = lines[opens], np.append(columns.row, columns.row[-1] + 1)[first_pieces]
        self.edges: list[int] = edges.tolist()
        before = edges, first_pieces, first_run[first_pieces], first_cut[first_pieces]
        self._before = [_Edge(*counts) for counts in np.column_stack(before).tolist()]
        scalars = {"record": pieces.record, "length": pieces.slots}
        self._scalars = {role: values[opens].astype(np.int32) for role, values in scalars.items()}

    def _locate(self, table: plain.Table) -> tuple[Array, Array]:
        """Finds each piece's runs in the files, and the documents that start inside it."""
        pieces, runs, cuts = self._pieces, [], []
        tokens: list[BaseColumn] = []
        masks: list[BaseColumn] = []
        table.delimiter[:], table.lag[:], self._delimited = -1, 0, False
        for number, members in groups(pieces.track):
            track, starts = pieces.tracks[number], pieces.start[members]
            source = track.source
            assert isinstance(source, Tokens)
            held = track.stock or source
            which, shards, run_starts, counts = held.runs(starts, pieces.count[members])
            used = np.bincount(shards) > 0
            runs.append((members[which], (np.cumsum(used) + (len(tokens) - 1))[shards], run_starts, counts))
            token_columns, mask_columns = _columns_of(source) if track.stock is None else track.stock.columns
            tokens += [token_columns[shard] for shard in np.flatnonzero(used).tolist()]
            masks += [mask_columns[shard] for shard in np.flatnonzero(used).tolist()] if mask_columns else []
            if track.continuous and source.delimiter is not None:
                table.delimiter[members], table.lag[members] = source.delimiter.id, not source.delimiter.leads
                self._delimited = True
            elif track.continuous:
                which, inside = source.documents.cuts(starts, starts + pieces.slots[members])
                cuts.append((members[which], inside - starts[which]))
        run_pieces, *where = _in_order(*map(list, zip(*runs, strict=True)))
        cut_pieces, self._cuts = _in_order([part for part, _ in cuts], [part for _, part in cuts])
        self._tokens, self._masks = Reads(tokens, *where), Reads(masks, *where) if masks else None
        self._dtypes = {column.kind: column.dtype for column in tokens}.values()
        table.runs[:], table.cuts[:] = (np.bincount(each, minlength=len(pieces)) for each in (run_pieces, cut_pieces))
        return offsets_of(table.runs), offsets_of(table.cuts)

    def fetch(self, first: int, stop: int) -> None:
        runs = self._before[first].runs, self._before[stop].runs
        self._tokens.fetch(*runs)
        if self._masks is not None:
            self._masks.fetch(*runs)

    def read(self, place: int, spec: dict[str, Spec]) -> dict[str, Array]:
        if id(spec) not in self._wanted:  # The table's frames keep the spec alive.
            self._wanted[id(spec)] = _Wanted.of(self._canvas, spec)
        return self._read(place, place + 1, self._wanted[id(spec)])

    def items(self, rows: Array) -> list[Any]:
        assert self._canvas.width is not None
        wanted = _Wanted.of(self._canvas, self._canvas.spec(self._canvas.width))
        arrays = self._read(int(self.lines[rows[0]]), int(self.lines[rows[-1]]) + 1, wanted)
        return unstack({name: array[rows - rows[0]] for name, array in arrays.items()})

    def _read(self, first: int, stop: int, wanted: _Wanted) -> dict[str, Array]:
        low, high = self._before[first], self._before[stop]
        arrays, shape = dict(_UNWANTED), (high.rows - low.rows, wanted.width)
        for role, dtype in wanted.roles:
            arrays[role] = new_array(shape, dtype)
        if wanted.roles:
            self._fill(low, high, wanted.width, *arrays.values())
        for role in wanted.scalars:
            arrays[role] = self._scalars[role][low.rows : high.rows].copy()
        out = {name: arrays[role] for role, name in wanted.names}
        for extra in wanted.extras:
            own = slice(low.pieces, high.pieces)
            pieces = replace(self._pieces[own], row=self._table[own, 0] - low.rows)
            out.update((name, array) for name, array in extra(pieces, arrays).items() if name in wanted.spec)
        return out

    def _fill(self, low: _Edge, high: _Edge, width: int, *arrays: Array) -> None:
        inputs, targets, weights, segment_ids, positions = arrays
        with_tokens = inputs.size or targets.size or (self._delimited and (segment_ids.size or positions.size))
        tokens, masks = self._tokens if with_tokens else None, self._masks if weights.size else None
        table, cuts = self._table[low.pieces : high.pieces], self._cuts[low.cuts : high.cuts]
        runs = low.runs, high.runs
        rest: tuple[Any, ...] = (*self._ids, width, *arrays)
        if self._compiled and (kernel := _kernel()):
            # The addresses are good for as long as what comes with them is held.
            ids = tokens.addresses(*runs) if tokens else _NOTHING
            flags = masks.addresses(*runs) if masks else _NOTHING
            in_range = kernel(table, cuts, ids[0], flags[0], *rest, np.empty(2 * width + 4, np.int32))
        else:
            values = _joined(tokens.arrays(*runs) if tokens else [], self._dtypes)
            marks = _joined(masks.arrays(*runs) if masks else [], {np.dtype(np.uint8)})
            in_range = plain.fill(table, cuts, values, marks, *rest)
        if not in_range:
            self._refuse(*runs)

    def _refuse(self, first: int, stop: int) -> None:
        """The gather only says that some id does not fit. This finds it, and its file."""
        for run, ids in enumerate(self._tokens.arrays(first, stop), first):
            if bad := [token for token in ids.tolist() if not 0 <= token <= MAX_ID]:
                where = self._tokens.url(run)
                raise DataError(f"{where} holds the id {bad[0]}, outside 0 to {MAX_ID}; is its dtype right?")
