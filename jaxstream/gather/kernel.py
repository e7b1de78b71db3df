"""`plain.fill` for Numba to compile: one pass over the pieces, without the GIL, reading tokens where they lie."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from jaxstream.checks import Array


def _as_pointer(context: Any, address: Any) -> Any:
    def code(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _BYTES)

    return numba.types.voidptr(address), code


def _as_prefetch(context: Any, address: Any) -> Any:
    def code(target: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, number, number, number])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], kind)
        builder.call(prefetch, [builder.inttoptr(arguments[0], _BYTES), number(0), number(2), number(1)])

    return numba.types.void(address), code


_BYTES = ir.IntType(8).as_pointer()
_pointer: Any = intrinsic(_as_pointer)
_prefetch: Any = intrinsic(_as_prefetch)


@numba.njit
def _flat(array: Array) -> Array:
    """Returns the same memory with no reference count, which each slice would raise and lower atomically."""
    return numba.carray(_pointer(array.ctypes.data), array.size, array.dtype)


# Plain loops from 0 become vector instructions. Numba's assignment to a slice does not.


@numba.njit
def _copy(out: Array, values: Array) -> None:
    for i in range(len(out)):
        out[i] = values[i]


@numba.njit
def _set(out: Array, value: int) -> None:
    for i in range(len(out)):
        out[i] = value


@numba.njit
def _checked_copy(out: Array, values: Array) -> bool:
    bits = np.int64(0)
    for i in range(len(out)):
        out[i] = values[i]
        bits |= np.int64(values[i])
    return bits >> 31 == 0


@numba.njit
def _load(out: Array, runs: Array, first: int, stop: int) -> bool:
    """Copies runs of (address, count, bytes a value, negative if signed) end to end. Returns whether all ids fit."""
    at = 0
    fits = True
    for run in range(first, min(stop, len(runs))):
        data = _pointer(runs[run, 0])
        count = runs[run, 1]
        kind = runs[run, 2]
        part = out[at : at + count]
        at += count
        if kind == 1:
            _copy(part, numba.carray(data, count, np.uint8))
        elif kind == 2:
            _copy(part, numba.carray(data, count, np.uint16))
        elif kind == -1:
            fits &= _checked_copy(part, numba.carray(data, count, np.int8))
        elif kind == -2:
            fits &= _checked_copy(part, numba.carray(data, count, np.int16))
        elif abs(kind) == 4:  # An unsigned id that is too large is negative when it is read as signed.
            fits &= _checked_copy(part, numba.carray(data, count, np.int32))
        else:
            fits &= _checked_copy(part, numba.carray(data, count, np.int64))
    return fits


@numba.njit
def _ahead(runs: Array, run: int, quarter: int) -> None:
    """Asks for a quarter of a coming run. Spread among the writes, that hides the wait for main memory."""
    if run < len(runs):
        size = min(runs[run, 1] * abs(runs[run, 2]), 1 << 15)
        for offset in range(size * quarter // 4, size * (quarter + 1) // 4, 64):
            _prefetch(runs[run, 0] + offset)


@numba.njit
def _next(values: Array, wanted: int) -> int:
    """Returns where `wanted` first occurs, or the length. It is rare, so whole blocks are ruled out at a time."""
    at = 0
    for size in (256, 32, 1):
        while at < len(values):
            block = values[at : at + size]
            found = np.int32(0)
            for i in range(len(block)):
                found = np.int32(found | np.int32(block[i] == np.int32(wanted)))
            if found:
                break
            at += len(block)
    return at


def fill(
    matrix: Array,
    cuts: Array,
    tokens: Array,
    loss_mask: Array,
    pad_id: int,
    bos_id: int,
    eos_id: int,
    width: int,
    inputs: Array,
    targets: Array,
    weights: Array,
    segment_ids: Array,
    positions: Array,
    scratch: Array,
) -> bool:
    """Does what `plain.fill` does, with `tokens` and `loss_mask` as `Reads.addresses` gives them.

    `scratch` has room for two sequences. An array that is not wanted is empty, and so is every slice of it.
    """
    inputs = _flat(inputs)
    targets = _flat(targets)
    weights = _flat(weights)
    segment_ids = _flat(segment_ids)
    positions = _flat(positions)
    ids = _flat(scratch)[: width + 2]
    flags = _flat(scratch)[width + 2 :]
    tokens = _flat(tokens).reshape(-1, 3)
    loss_mask = _flat(loss_mask).reshape(-1, 3)
    for run in range(len(tokens)):  # The processor looks for all the pages at once, and need not wait for each.
        _prefetch(tokens[run, 0])
        _prefetch(tokens[run, 0] + tokens[run, 1] * abs(tokens[run, 2]) - 1)
    lead = int(bos_id >= 0)  # How many ids come before a piece's tokens.
    run = 0  # The piece's first run.
    cut = 0  # Its first cut.
    done = 0  # Where the inputs that have been written end.
    ended = 0  # Where the targets do.
    segment = 0
    fits = True
    for piece in range(len(matrix) + 1):
        at = (matrix[-1, 0] - matrix[0, 0] + 1) * width
        if piece < len(matrix):
            at = (matrix[piece, 0] - matrix[0, 0]) * width + matrix[piece, 1]
        if ended < at:  # Padding lies between the last piece and this one, or the end.
            _set(inputs[done:at], pad_id)
            _set(targets[ended:at], pad_id)
            _set(weights[ended:at], 0)
            _set(segment_ids[done:at], 0)
            _set(positions[done:at], 0)
        if piece == len(matrix):
            break
        row = matrix[piece, 0]  # The columns are those of `plain.PieceColumns`.
        slots = matrix[piece, 2]
        count = matrix[piece, 3]
        unscored = matrix[piece, 4]
        delimiter = matrix[piece, 5]
        lag = matrix[piece, 6]
        runs = matrix[piece, 7]
        last_cut = cut + matrix[piece, 8]
        done = at + slots
        ended = at + max(lead + count + (eos_id >= 0) - 1, 0)

        ids[0] = bos_id
        ids[lead + count] = eos_id
        flags[lead + count] = 1
        fits &= _load(ids[lead:], tokens, run, run + runs)
        coming = run + runs + 1
        _ahead(tokens, coming, 0)
        _copy(inputs[at:done], ids)
        _ahead(tokens, coming, 1)
        _copy(targets[at:ended], ids[1:])
        _ahead(tokens, coming, 2)
        scored = weights[at:ended]
        if len(loss_mask):
            _load(flags[lead:], loss_mask, run, run + runs)
            for i in range(len(scored)):
                scored[i] = flags[i + 1] != 0
        else:
            _set(scored, 1)
        _set(scored[:unscored], 0)
        _ahead(tokens, coming, 3)

        if not piece or row != matrix[piece - 1, 0]:
            segment = 0
        start = 0
        while start < slots and (len(segment_ids) or len(positions)):
            while cut < last_cut and cuts[cut] <= start:
                cut += 1
            end = cuts[cut] if cut < last_cut else slots
            if delimiter >= 0:
                end = start + 1 + _next(ids[start + 1 - lag : end - lag], delimiter)
            segment += 1
            _set(segment_ids[at + start : at + end], segment)
            ramp = positions[at + start : at + end]
            for i in range(len(ramp)):
                ramp[i] = i
            start = end
        run += runs
        cut = last_cut
    return fits
