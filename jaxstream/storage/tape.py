"""Columns laid end to end, and the reading of many ranges of them, ahead of need."""

import resource
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import MAX_ID, Array
from jaxstream.order.arrays import Sliding, groups, offsets_of
from jaxstream.storage import job
from jaxstream.storage.column import Column
from jaxstream.storage.files import DataError
from jaxstream.storage.pool import Pending, each
from jaxstream.storage.remote import RemoteFile

_MERGED_GAP = 256  # Bytes between two ranges that are cheaper to fetch than to step over.
_MERGED_MOST = 8 << 20


class Tape:
    """One long array of ids, over many files."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = list(columns)
        self.starts = offsets_of([column.count for column in columns])
        self.count = int(self.starts[-1])
        self.remote = any(column.file.remote for column in columns)
        dtypes = {column.dtype for column in columns} or {np.dtype(np.uint8)}
        self.uniform = len(dtypes) == 1
        self.dtype = np.result_type(*dtypes)
        self.risky = self.dtype.kind != "u" or self.dtype.itemsize > 2  # May hold what int32 ids cannot.

    def column_of(self, places: Array) -> Array:
        return np.minimum(np.searchsorted(self.starts, places, "right"), len(self.columns)) - 1

    def array(self, start: int, stop: int) -> Array:
        first, last = self.column_of(np.array([start, max(start, stop - 1)])).tolist()
        parts = [np.empty(0, self.dtype)]
        for number in range(max(first, 0), last + 1):
            column, base = self.columns[number], int(self.starts[number])
            parts.append(column.array(max(start - base, 0), min(stop - base, column.count)))
        return np.concatenate(parts)

    def __getitem__(self, part: slice) -> memoryview:
        return self.array(part.start, part.stop).data

    def take(self, places: Array) -> Array:
        out = np.empty(len(places), self.dtype)

        def fill(group: tuple[int, Array]) -> None:
            number, members = group
            out[members] = self.columns[number].take(places[members] - self.starts[number])

        each(fill, groups(self.column_of(places)), concurrent=self.remote)
        return out

    def join(self, parts: Sequence[Any]) -> Array:
        """Views of this tape's values, end to end."""
        if self.uniform:
            return np.frombuffer(b"".join(parts), self.dtype)
        return np.concatenate([np.empty(0, self.dtype), *parts], dtype=self.dtype)

    def files_between(self, start: int, stop: int) -> list[str]:
        first, last = self.column_of(np.array([start, max(start, stop - 1)])).tolist()
        return [column.file.url for column in self.columns[max(first, 0) : last + 1] if column.count]


class _Request:
    """Neighbouring ranges of one remote column, fetched together."""

    def __init__(self, column: Column, start: int, stop: int) -> None:
        self.column, self.start, self.stop = column, start, stop
        self._task: Pending[bytes] | None = None

    def begin(self) -> Pending[bytes]:
        if self._task is None:
            assert isinstance(self.column.file, RemoteFile)
            self._task = self.column.file.start(self.column.byte(self.start), self.column.byte(self.stop))
        return self._task

    def __getitem__(self, part: slice) -> memoryview:
        return self.column.typed(self.begin().result())[part.start - self.start : part.stop - self.start]


class _DiskWatch:
    """Tells whether this process has been reading from disk lately.

    A read-ahead hint costs a system call a range, which is wasted on data that is already in memory.
    """

    def __init__(self) -> None:
        self._seen, self._patience, self._looked = 0, 0, 0.0

    def cold(self) -> bool:
        if (now := time.monotonic()) > self._looked + 0.002:
            usage = resource.getrusage(resource.RUSAGE_SELF)
            seen, self._seen, self._looked = self._seen, usage.ru_inblock + usage.ru_majflt, now
            self._patience = 8 if self._seen != seen else self._patience - 1
        return self._patience > 0


_disk = _DiskWatch()


class Ranges:
    """Ranges of a tape that will be read, in about this order. Nothing is read until it is asked for."""

    def __init__(self, tape: Tape, starts: Array, counts: Array) -> None:
        self.tape, self._starts, self._counts = tape, starts, counts
        self._bytes_before = offsets_of(counts) * tape.dtype.itemsize
        self._numbers = tape.column_of(starts)
        self._last_start = int(starts.max(initial=0))
        self._sliding: dict[int, Sliding] = {}
        self._merged = False

    @cached_property
    def _located(self) -> tuple[list[Any], list[int], list[int]]:
        """For each range: something to slice, and the slice's two ends. Python lists are fastest here."""
        tape, numbers = self.tape, self._numbers
        inside = (self._starts + self._counts <= tape.starts[numbers + 1]) & (self._counts > 0)
        starts = self._starts - tape.starts[numbers] * inside
        used, which = np.unique(np.where(inside, numbers, -1), return_inverse=True)
        columns = [tape.columns[number] if number >= 0 else None for number in used.tolist()]
        holders = np.fromiter((column.view or column if column else tape for column in columns), object, len(used))
        return holders[which].tolist(), starts.tolist(), (starts + self._counts).tolist()

    def _merge(self, first: int, stop: int) -> None:
        """Replaces remote columns by requests, one for each run of neighbouring ranges."""
        holders, starts, stops = self._located
        request = None
        for i in (first + np.argsort(self._starts[first:stop], kind="stable")).tolist():
            column = holders[i]
            if not isinstance(column, Column) or not column.file.remote:
                continue
            size = column.dtype.itemsize
            if (
                request is None
                or request.column is not column
                or (starts[i] - request.stop) * size > _MERGED_GAP
                or (stops[i] - request.start) * size > _MERGED_MOST
            ):
                request = _Request(column, starts[i], stops[i])
            request.stop = max(request.stop, stops[i])
            holders[i] = request

    def _begin(self, first: int, stop: int) -> None:
        for holder in self._located[0][first:stop]:
            if isinstance(holder, _Request):
                holder.begin()

    def fetch(self, first: int, stop: int) -> None:
        """Starts on ranges [first, stop) in the background, merged with any later ones that adjoin them."""
        if self.tape.remote:
            if not self._merged:
                self._merge(first, len(self._starts))
                self._merged = True
            self._begin(first, stop)
        elif _disk.cold():
            holders, starts, stops = self._located
            for i, number in enumerate(self._numbers[first:stop].tolist(), first):
                if holders[i] is not self.tape:
                    column = self.tape.columns[number]
                    column.file.advise(column.byte(starts[i]), column.byte(stops[i]))

    @cached_property
    def _ends(self) -> tuple[Array, Array] | None:
        """For long ranges of one mapped file: its values, and the places of each range's first and last."""
        long = self._bytes_before[-1] > 256 * len(self._starts)
        view = self.tape.columns[0].view if long and len(self.tape.columns) == 1 else None
        values = np.frombuffer(view or b"", self.tape.dtype)
        if not len(values) or not values.flags.aligned:  # `take` would copy all of an unaligned array.
            return None
        return values, np.column_stack([self._starts, self._starts + self._counts - 1])

    def _begin_read(self, first: int, stop: int) -> None:
        job.current.get().bytes_read += self._bytes_before.item(stop) - self._bytes_before.item(first)
        if self._ends is not None:
            # The processor finds all these pages at once. Copying range after range, it would wait for each.
            self._ends[0].take(self._ends[1][first:stop], mode="clip")

    def views(self, first: int, stop: int) -> list[memoryview]:
        if self.tape.remote:
            if not self._merged:
                self._merge(first, stop)
            self._begin(first, stop)
        self._begin_read(first, stop)
        holders, starts, stops = self._located
        part = slice(first, stop)
        return [holder[a:b] for holder, a, b in zip(holders[part], starts[part], stops[part], strict=True)]

    def grid(self, first: int, stop: int, width: int) -> Array:
        """[ranges, width], for ranges no longer than `width`. Past its range's end, a row holds anything."""
        tape, starts = self.tape, self._starts[first:stop]
        view = tape.columns[0].view if len(tape.columns) == 1 else None
        if view is not None and (self._last_start + width <= tape.count or starts.max() + width <= tape.count):
            self._begin_read(first, stop)  # One mapped file: a single gather, with no Python for each range.
            if width not in self._sliding:
                self._sliding[width] = Sliding(np.frombuffer(view, tape.dtype), width)
            return self._sliding[width][starts]
        values = tape.join(self.views(first, stop))
        if len(values) == (stop - first) * width:
            return values.reshape(-1, width)
        out = np.zeros((stop - first, width), tape.dtype)
        out[np.arange(width) < self._counts[first:stop, None]] = values
        return out

    def check_ids(self, ids: Array, first: int, stop: int) -> None:
        """Refuses `ids`, which came from these ranges, if one would wrap on its way to int32."""
        if self.tape.risky and ids.size and (ids.max() > MAX_ID or (ids.dtype.kind != "u" and ids.min() < 0)):
            for i, view in enumerate(self.views(first, stop), first):
                if bad := [value for value in view.tolist() if not 0 <= value <= MAX_ID]:
                    start = int(self._starts[i])
                    where = " or ".join(self.tape.files_between(start, start + len(view)))
                    raise DataError(f"{where} holds the id {bad[0]}, outside 0 to {MAX_ID}; is its dtype right?")
