"""Pieces of tokens that share a canvas: where their tokens lie in the files, and where they go."""

import functools
import os
from dataclasses import replace
from typing import Any

import numpy as np

from jaxstream.checks import MAX_ID, Array
from jaxstream.gather import plain
from jaxstream.gather.pieces import ROLES, Pieces
from jaxstream.order.arrays import groups, offsets_of, stable_order
from jaxstream.sources.fields import Spec, unstack
from jaxstream.sources.tokens import Tokens
from jaxstream.storage.buffers import new_array
from jaxstream.storage.column import Column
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


class TokenGroup:
    """The pieces come in the order of their `lines`. `edges[place]` is the first of a place's rows."""

    def __init__(self, pieces: Pieces, lines: Array, first_pieces: Array) -> None:
        canvas = pieces.tracks[pieces.track[0]].canvas
        assert canvas is not None
        self._canvas, self._pieces = canvas, pieces
        self._ids = canvas.pad_id, *(-1 if token is None else token for token in (canvas.bos_id, canvas.eos_id))
        opens = np.append(True, lines[1:] != lines[:-1])
        self._table = table = np.empty((len(pieces), len(plain.Table._fields)), np.int64)
        columns = plain.Table(*table.T)
        columns.row[:], columns.column[:], columns.slots[:] = np.cumsum(opens) - 1, pieces.column, pieces.slots
        columns.tokens[:], columns.unscored[:] = pieces.count, pieces.unscored
        first_run, first_cut = self._locate(columns)
        self.lines, edges = lines[opens], np.append(columns.row, columns.row[-1] + 1)[first_pieces]
        self.edges: list[int] = edges.tolist()
        self._firsts = np.column_stack([edges, first_pieces, first_run[first_pieces], first_cut[first_pieces]]).tolist()
        scalars = {"record": pieces.record, "length": pieces.slots}
        self._scalars = {role: values[opens].astype(np.int32) for role, values in scalars.items()}

    def _locate(self, table: plain.Table) -> tuple[Array, Array]:
        """Finds each piece's runs in the files, and the documents that start inside it."""
        pieces, runs, cuts = self._pieces, [], []
        tokens: list[Column] = []
        masks: list[Column] = []
        table.delimiter[:], table.lag[:], self._delimited = -1, 0, False
        for number, members in groups(pieces.track):
            track, starts = pieces.tracks[number], pieces.start[members]
            source = track.source
            assert isinstance(source, Tokens)
            which, shards, run_starts, counts = source.runs(starts, pieces.count[members])
            used = np.bincount(shards) > 0
            runs.append((members[which], (np.cumsum(used) + (len(tokens) - 1))[shards], run_starts, counts))
            for columns, tape in ((tokens, source.tape), (masks, source.loss_mask)):
                columns += [tape.columns[shard] for shard in np.flatnonzero(used).tolist()] if tape else []
            if track.continuous and source.delimiter is not None:
                table.delimiter[members], table.lag[members] = source.delimiter.id, not source.delimiter.leads
                self._delimited = True
            elif track.continuous:
                which, inside = source.documents.cuts(starts, starts + pieces.slots[members])
                cuts.append((members[which], inside - starts[which]))
        run_pieces, *where = _in_order(*map(list, zip(*runs, strict=True)))
        cut_pieces, self._cuts = _in_order([part for part, _ in cuts], [part for _, part in cuts])
        self._tokens, self._masks = Reads(tokens, *where), Reads(masks, *where) if masks else None
        table.runs[:], table.cuts[:] = (np.bincount(each, minlength=len(pieces)) for each in (run_pieces, cut_pieces))
        return offsets_of(table.runs), offsets_of(table.cuts)

    def fetch(self, first: int, stop: int) -> None:
        for reads in filter(None, (self._tokens, self._masks)):
            reads.fetch(self._firsts[first][2], self._firsts[stop][2])

    def read(self, place: int, spec: dict[str, Spec]) -> dict[str, Array]:
        width = self._canvas.width or next((each.shape[0] for each in spec.values() if each.shape), 0)
        return self._read(place, place + 1, spec, width)

    def items(self, rows: Array) -> list[Any]:
        assert self._canvas.width is not None
        first, stop, width = int(self.lines[rows[0]]), int(self.lines[rows[-1]]) + 1, self._canvas.width
        arrays = self._read(first, stop, self._canvas.spec(width), width)
        return unstack({name: array[rows - rows[0]] for name, array in arrays.items()})

    def _read(self, first: int, stop: int, spec: dict[str, Spec], width: int) -> dict[str, Array]:
        low, high, canvas = self._firsts[first], self._firsts[stop], self._canvas
        names = {role: name for role, name in canvas.names if name in spec}
        extras = [extra for extra in canvas.extras if not spec.keys().isdisjoint(extra.spec(width))]
        arrays, shape = {}, (high[0] - low[0], width)
        for role in (*ROLES, *self._scalars) if extras else names:
            arrays[role] = (
                new_array(shape, ROLES[role]) if role in ROLES else self._scalars[role][low[0] : high[0]].copy()
            )
        if not arrays.keys().isdisjoint(ROLES):
            self._fill(low, high, width, _UNWANTED | arrays)
        out = {name: arrays[role] for role, name in names.items()}
        for extra in extras:
            pieces = replace(self._pieces[low[1] : high[1]], row=self._table[low[1] : high[1], 0] - low[0])
            out.update((name, array) for name, array in extra(pieces, arrays).items() if name in spec)
        return out

    def _fill(self, low: list[int], high: list[int], width: int, arrays: dict[str, Array]) -> None:
        inputs, targets, weights, segment_ids, positions, *_ = arrays.values()
        with_tokens = inputs.size or targets.size or (self._delimited and (segment_ids.size or positions.size))
        sources = self._tokens if with_tokens else None, self._masks if weights.size else None
        table, cuts, runs = self._table[low[1] : high[1]], self._cuts[low[3] : high[3]], (low[2], high[2])
        rest: tuple[Any, ...] = (*self._ids, width, inputs, targets, weights, segment_ids, positions)
        if os.environ.get("JAXSTREAM_KERNEL") != "0" and (kernel := _kernel()):
            # The addresses are good for as long as the arrays are held.
            (token_runs, tokens), (mask_runs, masks) = (
                reads.addresses(*runs) if reads else _NOTHING for reads in sources
            )
            in_range = kernel(table, cuts, token_runs, mask_runs, *rest)
        else:
            tokens, masks = (reads.arrays(*runs) if reads else [] for reads in sources)
            in_range = plain.fill(table, cuts, tokens, masks, *rest)
        for run, ids in enumerate(() if in_range else self._tokens.arrays(*runs), runs[0]):
            if bad := [token for token in ids.tolist() if not 0 <= token <= MAX_ID]:
                where = self._tokens.url(run)
                raise DataError(f"{where} holds the id {bad[0]}, outside 0 to {MAX_ID}; is its dtype right?")
