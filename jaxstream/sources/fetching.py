"""Reads the records of a plan, which are ranges of files, in few requests and before they are needed."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.source import Planned, Source
from jaxstream.storage import job
from jaxstream.storage.files import File
from jaxstream.storage.merging import capped
from jaxstream.storage.pool import Pending

_WINDOW = 64 << 20  # Neighbours share a request if they are needed within one such stretch of the plan's bytes.


class _Requests:
    """`of[i]` is the request that holds the plan's record i. Requests are numbered in the order of need."""

    def __init__(self, numbers: Array, starts: Array, stops: Array) -> None:
        self.bytes_before = np.cumsum(stops - starts) - (stops - starts)
        order = np.lexsort((starts, numbers, window := self.bytes_before // _WINDOW))
        window, number, start, stop = window[order], numbers[order], starts[order], stops[order]
        opens = np.append(True, (window[1:] != window[:-1]) | (number[1:] != number[:-1]) | (start[1:] > stop[:-1]))
        opens = capped(opens, start)
        leaders = np.flatnonzero(opens)
        needed_at = np.minimum.reduceat(order, leaders)
        line = np.argsort(needed_at)
        self.needed_at, self.of = needed_at[line], np.empty(len(order), np.int64)
        self.of[order] = np.argsort(line)[np.cumsum(opens) - 1]
        ranges = number[leaders], start[leaders], np.maximum.reduceat(stop, leaders)
        self.ranges: list[list[int]] = np.column_stack(ranges)[line].tolist()
        self.starts, self.stops = starts, stops
        self.unread: list[int] = np.bincount(self.of).tolist()


class Fetched(Planned):
    """`spans(indices)` gives each record's file, first byte and end, and `decode(data, index)` the record.

    A request's bytes are let go once its last record has been read, so about two windows are held at most.
    """

    def __init__(
        self,
        source: Source,
        files: list[File],
        indices: Array,
        spans: Callable[[Array], tuple[Array, Array, Array]],
        decode: Callable[[memoryview, int], Any],
    ) -> None:
        super().__init__(source, indices)
        self._files, self._spans, self._decode = files, spans, decode
        self._pending: dict[int, Pending[bytes]] = {}
        self._held: dict[int, memoryview] = {}
        self._begun = 0

    @cached_property
    def _requests(self) -> _Requests:
        return _Requests(*self._spans(self.indices))

    def _begin(self, request: int) -> None:
        number, start, stop = self._requests.ranges[request]
        if self._files[number].remote and request not in self._pending and request not in self._held:
            self._pending[request] = self._files[number].start(start, stop)

    def prefetch(self, indices: Array) -> None:
        """Begins on these, and on a window after them, because merged requests come due in bursts."""
        requests = self._requests
        horizon = requests.bytes_before.searchsorted(requests.bytes_before[indices[-1]] + _WINDOW, "right")
        needed, allowed = requests.needed_at.searchsorted([indices[-1] + 1, horizon]).tolist()
        first, self._begun = self._begun, max(min(allowed, needed + 256), self._begun)
        for request in range(first, self._begun):
            number, start, stop = requests.ranges[request]
            if not (file := self._files[number]).remote:
                file.advise(start, stop)
            elif requests.unread[request] > 0:
                self._begin(request)

    def items(self, indices: Array) -> list[Any]:
        if not len(indices):
            return []
        requests, reading, records = self._requests, job.current.get(), []
        wanted = requests.of[indices].tolist()
        for request in dict.fromkeys(wanted):
            self._begin(request)
        spans = (column[indices].tolist() for column in (self.indices, requests.starts, requests.stops))
        for request, index, start, stop in zip(wanted, *spans, strict=True):
            number, first, last = requests.ranges[request]
            if (data := self._held.get(request)) is None:
                pending = self._pending.pop(request, None)
                data = memoryview(pending.result() if pending else self._files[number].read(first, last))
                self._held[request] = data
                reading.bytes_read += len(data)
            requests.unread[request] -= 1
            if requests.unread[request] <= 0:
                self._held.pop(request, None)
            records.append(self._decode(data[start - first : stop - first], index))
        return records
