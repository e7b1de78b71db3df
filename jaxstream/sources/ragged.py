"""Fields whose first axis varies in length: how many of them are held, and how they are padded to one length."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of
from jaxstream.sources.fields import Spec, as_array, checked_leaves
from jaxstream.sources.listarray import ListArray
from jaxstream.storage.buffers import new_array

LENGTH = Spec((), np.dtype(np.int32))
"""The spec of a field `FIELD_lengths`."""

_BYTES_AT_ONCE = 1 << 18  # Padded rows are made in parts that stay in the processor's cache.
_MOST_SLACK = 3  # How many times the room of its rows' own values a copy may take.

log = logging.getLogger("jaxstream")


@dataclass(frozen=True, slots=True)
class Ragged:
    """Arrays of any lengths, with no Python object for each. Row i is `values[starts[i]:][:lengths[i]]`.

    Examples:
        >>> rows = Ragged(np.arange(1, 6), np.array([0, 2, 2]), np.array([2, 0, 3]))
        >>> rows[np.array([2, 0])].padded(4).tolist()
        [[3, 4, 5, 0], [1, 2, 0, 0]]
    """

    values: Array
    starts: Array
    lengths: Array

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Array | slice) -> "Ragged":
        """Returns these rows, which share their values with the others."""
        return Ragged(self.values, self.starts[rows], self.lengths[rows])

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.starts.nbytes + self.lengths.nbytes

    def compact(self) -> "Ragged":
        """Returns the same rows with a copy of their own values alone."""
        offsets = offsets_of(self.lengths)
        places = (self.starts - offsets[:-1]).repeat(self.lengths)
        places += np.arange(len(places))
        return Ragged(self.values.take(places, 0), offsets[:-1], self.lengths)

    def copy(self) -> "Ragged":
        """Returns the same rows, with new values that take at most a few times the room of their own."""
        width = int(self.lengths.max(initial=0))
        entry = self.values[:1].nbytes
        is_even = width * len(self) <= _MOST_SLACK * self.lengths.sum()
        if not (is_even and width * entry and self.values.flags.c_contiguous):
            return self.compact()
        # One move for each row, with whatever lies beside it, is several times as quick as one for each value.
        firsts = np.minimum(self.starts, len(self.values) - width)
        values = _windows(self.values, width * entry, entry)[firsts].view(self.values.dtype)
        starts = np.arange(len(self)) * width + (self.starts - firsts)
        return Ragged(values.reshape(-1, *self.values.shape[1:]), starts, self.lengths)

    @staticmethod
    def of_equal_rows(array: Array) -> "Ragged":
        count, length, *rest = array.shape
        return Ragged(array.reshape(count * length, *rest), np.arange(count) * length, np.full(count, length))

    @staticmethod
    def joined(parts: Sequence["Ragged"]) -> "Ragged":
        """Returns the rows of all the parts, in new arrays."""
        firsts = offsets_of([len(part.values) for part in parts])
        return Ragged(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.starts + first for part, first in zip(parts, firsts, strict=False)]),
            np.concatenate([part.lengths for part in parts]),
        )

    def objects(self) -> Array:
        """Returns an array of objects, each of which is a copy of a row."""
        bounds = zip(self.starts.tolist(), (self.starts + self.lengths).tolist(), strict=True)
        values = self.values.view(ListArray)
        return np.fromiter((values[start:stop].copy() for start, stop in bounds), object, len(self))

    def padded(self, width: int) -> Array:
        """Returns a new array [rows, width, ...] with zeros after each row's values. No row may be longer."""
        values = np.ascontiguousarray(self.values)
        out = new_array((len(self), width, *values.shape[1:]), values.dtype)
        if not out.size:
            return out
        # Each row is copied with whatever follows it, in one move, and that part is then cleared by a bitwise and.
        last = len(values) - width
        if last >= 0:
            entry = out.nbytes // len(self) // width
            word = np.dtype(f"u{np.gcd(entry, 8)}")
            windows = _windows(values, width * entry, entry)
            bits = _windows(np.repeat(np.array([255, 0], np.uint8), width * entry), width * entry, entry)
            words = out.reshape(len(self), -1).view(word)
            step = max(_BYTES_AT_ONCE // (width * entry), 1)
            for first in range(0, len(self), step):
                some = slice(first, first + step)
                copied = windows[np.minimum(self.starts[some], last)].view(word)
                kept = bits[width - self.lengths[some]].view(word)
                np.bitwise_and(copied, kept, out=words[some].reshape(-1))
        at_the_end = np.flatnonzero(self.starts > last)
        if len(at_the_end):
            rest = self[at_the_end]
            rows = np.zeros((len(rest), *out.shape[1:]), out.dtype)
            rows[np.arange(width) < rest.lengths[:, None]] = rest.compact().values
            out[at_the_end] = rows
        return out


def _windows(array: Array, size: int, step: int) -> Array:
    """Returns a view whose entry i is the `size` bytes of a contiguous array from byte i * step on."""
    data = array.reshape(-1).view(np.uint8)
    return np.ndarray(((len(data) - size) // step + 1,), f"V{size}", data, strides=(step,))


class FieldPadding:
    """Brings some fields of records to one length, and gives each one's own length in the field `FIELD_lengths`.

    Attributes:
        specs: The shape and dtype of each of those fields, once it is padded.
        overlong: What becomes of a longer one: `"error"`, `"truncate"` or `"keep_end"`.
    """

    def __init__(self, specs: Mapping[str, Spec], overlong: str) -> None:
        self.specs = specs
        self.overlong = overlong
        self._warned = False

    def spec_of(self, record: Mapping[str, Spec]) -> dict[str, Spec]:
        """Returns the spec of padded records, given that of one that is not."""
        return {**record, **self.specs, **{f"{field}_lengths": LENGTH for field in self.specs}}

    def record(self, record: Any, spec: Mapping[str, Spec], name: Callable[[], str]) -> dict[str, Any]:
        """Returns one record's fields, padded. `spec` is the first record's, and `name()` says which this is."""
        leaves = checked_leaves(record, spec, name)
        for field, (shape, dtype) in self.specs.items():
            array = ragged_value(leaves[field], field, self.specs[field], name)
            if len(array) > shape[0]:
                self._note_overlong(field, len(array), name)
                array = array[-shape[0] :] if self.overlong == "keep_end" else array[: shape[0]]
            padded = np.full(shape, "", object) if dtype.hasobject else np.zeros(shape, dtype)
            if len(array):
                padded[: len(array)] = array
            leaves[field] = padded
            leaves[f"{field}_lengths"] = np.int32(len(array))
        return leaves

    def column(self, field: str, rows: Ragged, name: Callable[[int], str]) -> dict[str, Array]:
        """Returns one field of many records, padded, and its lengths. `name(row)` says which record is in a row."""
        width = self.specs[field].shape[0]
        if rows.lengths.max(initial=0) > width:
            row = int((rows.lengths > width).argmax())
            self._note_overlong(field, int(rows.lengths[row]), lambda: name(row))
            lengths = np.minimum(rows.lengths, width)
            starts = rows.starts + rows.lengths - lengths if self.overlong == "keep_end" else rows.starts
            rows = Ragged(rows.values, starts, lengths)
        return {field: rows.padded(width), f"{field}_lengths": rows.lengths.astype(LENGTH.dtype)}

    def _note_overlong(self, field: str, length: int, name: Callable[[], str]) -> None:
        width = self.specs[field].shape[0]
        if self.overlong == "error":
            raise ValueError(
                f"field {field!r} of {name()} has the length {length}, and pad gives it {width}; raise that, cut such "
                "rows with overlong='truncate' or 'keep_end', or leave them out with filter"
            )
        if not self._warned:
            self._warned = True
            log.warning(
                "overlong=%r cuts field %r of %s from %d entries to %d. Other such cuts are not reported",
                *(self.overlong, field, name(), length, width),
            )


def ragged_value(value: Any, field: str, spec: Spec, record: Callable[[], str]) -> Array:
    """Returns a field's value as an array, if it is like `spec` but for its first axis. An empty list always is."""
    if value is None:
        raise ValueError(
            f"field {field!r} of {record()} is null; say what stands for it, as in fill_nulls={{{field!r}: []}}"
        )
    array = as_array(value, field, record)
    if array.dtype.hasobject and not spec.dtype.hasobject and any(entry is None for entry in array.flat):
        raise ValueError(f"field {field!r} of {record()} has a null among its entries; fill it or drop it with map")
    if array.shape != (0,) and (not array.ndim or (array.shape[1:], array.dtype) != (spec.shape[1:], spec.dtype)):
        raise ValueError(
            f"field {field!r} of {record()} is {array.dtype}{list(array.shape)}, but the first record's is "
            f"{spec.dtype}[{', '.join(map(str, ('n', *spec.shape[1:])))}]; only the first axis may be ragged"
        )
    return array
