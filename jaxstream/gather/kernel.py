"""`plain.fill`, compiled by Numba: one pass over the pieces, without the GIL, reading tokens where they are mapped."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from jaxstream.checks import Array


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True)
    except RuntimeError:  # There is no folder in which to keep it, so each process compiles it.
        return numba.njit(function, nogil=True)


def _as_pointer(context: Any, address: Any) -> Any:
    def convert(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], target.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), convert


_pointer: Any = intrinsic(_as_pointer)


@numba.njit
def _widen(values: Array, out: Array) -> bool:
    bits = np.int64(0)
    for i in range(len(values)):
        out[i] = values[i]
        bits |= np.int64(values[i])
    return bits >> 31 == 0


@numba.njit
def _load(runs: Array, out: Array) -> bool:
    """Copies runs of (address, count, bytes a value, negative if signed) end to end. False if one does not fit."""
    at, fits = 0, True
    for run in range(len(runs)):
        data, count, kind, rest = _pointer(runs[run, 0]), runs[run, 1], runs[run, 2], out[at:]
        if kind == 1:
            _widen(numba.carray(data, count, np.uint8), rest)
        elif kind == 2:
            _widen(numba.carray(data, count, np.uint16), rest)
        elif kind == -1:
            fits &= _widen(numba.carray(data, count, np.int8), rest)
        elif kind == -2:
            fits &= _widen(numba.carray(data, count, np.int16), rest)
        elif abs(kind) == 4:  # An unsigned id that is too large is negative when it is read as signed.
            fits &= _widen(numba.carray(data, count, np.int32), rest)
        else:
            fits &= _widen(numba.carray(data, count, np.int64), rest)
        at += count
    return fits


@numba.njit
def _copy(values: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = values[i]


@numba.njit
def _next(values: Array, wanted: int) -> int:
    """Where `wanted` first occurs, or the length. It is rare, so whole blocks are ruled out at a time."""
    at = 0
    while at + 64 <= len(values):
        block, found = values[at : at + 64], False
        for i in range(64):
            found |= block[i] == np.int32(wanted)
        if found:
            break
        at += 64
    while at < len(values) and values[at] != wanted:
        at += 1
    return at


@numba.njit
def _touch(runs: Array) -> int:
    """Has the processor look for all the runs' pages at once. Copying run after run, it would wait for each."""
    total = 0
    for run in range(len(runs)):
        data = numba.carray(_pointer(runs[run, 0]), runs[run, 1] * abs(runs[run, 2]), np.uint8)
        total += data[0] + data[-1]
    return total


@_compiled
def fill(
    matrix: Array,
    cuts: Array,
    tokens: Array,
    masks: Array,
    pad_id: int,
    bos_id: int,
    eos_id: int,
    width: int,
    inputs: Array,
    targets: Array,
    weights: Array,
    segment_ids: Array,
    positions: Array,
) -> bool:
    # An array that is not wanted is empty, and so is every slice of it.
    inputs, targets, weights = inputs.reshape(-1), targets.reshape(-1), weights.reshape(-1)
    segment_ids, positions = segment_ids.reshape(-1), positions.reshape(-1)
    ids, flags = np.empty(width + 2, np.int32), np.empty(width + 2, np.int32)
    lead, run, cut, done, segment, fits = int(bos_id >= 0), 0, 0, 0, 0, _touch(tokens) >= 0
    for piece in range(len(matrix)):
        row, column, slots, count, unscored, delimiter, lag, runs, own_cuts = matrix[piece]
        length = lead + count + (eos_id >= 0)
        pairs, at = max(length - 1, 0), (row - matrix[0, 0]) * width + column
        if piece and row != matrix[piece - 1, 0]:
            segment = 0
        ids[0], ids[lead + count], flags[lead + count] = bos_id, eos_id, 1
        fits &= _load(tokens[run : run + runs], ids[lead:])
        _load(masks[run : run + runs], flags[lead:])
        run += runs

        stop = (matrix[-1, 0] - matrix[0, 0] + 1) * width
        if piece + 1 < len(matrix):
            stop = (matrix[piece + 1, 0] - matrix[0, 0]) * width + matrix[piece + 1, 1]
        inputs[done:at], targets[done:at], weights[done:at] = pad_id, pad_id, 0
        segment_ids[done:at], positions[done:at], done = 0, 0, stop
        _copy(ids, inputs[at : at + slots])
        inputs[at + slots : stop] = pad_id
        _copy(ids[1:], targets[at : at + pairs])
        targets[at + pairs : stop] = pad_id
        scored = weights[at : at + pairs]
        if len(masks):
            for i in range(len(scored)):
                scored[i] = flags[i + 1] != 0
        else:
            scored[:] = 1
        scored[:unscored], weights[at + pairs : stop] = 0, 0

        start, last_cut = 0, cut + own_cuts
        while start < slots and (len(segment_ids) or len(positions)):
            while cut < last_cut and cuts[cut] <= start:
                cut += 1
            end = cuts[cut] if cut < last_cut else slots
            if delimiter >= 0:
                end = start + 1 + _next(ids[start + 1 - lag : end - lag], delimiter)
            segment += 1
            segment_ids[at + start : at + end] = segment
            ramp = positions[at + start : at + end]
            for i in range(len(ramp)):
                ramp[i] = i
            start = end
        cut = last_cut
        segment_ids[at + slots : stop], positions[at + slots : stop] = 0, 0
    return fits
