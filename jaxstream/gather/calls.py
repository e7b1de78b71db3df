"""Records that users' functions have yet to make, and what becomes of one on which a function fails."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.pieces import DATA, FILLER
from jaxstream.gather.threads import stack_on_threads
from jaxstream.sources.fields import Spec, Stack, detached
from jaxstream.sources.generators import DrawWatch
from jaxstream.sources.loaded import Call, Loaded, Namer, Stacked
from jaxstream.storage import job


class RowFailed(Exception):
    """Carries a function's error past any later functions to the batch, where the row becomes filler.

    `report(error, row)` is called there, with the row in words.
    """

    def __init__(self, error: Exception, report: Callable[[Exception, str], None]) -> None:
        self.error = error
        self.report = report


def made(call: Call) -> Any:
    """Returns the row, or raises a function's own error, where there is no batch for the row to be filler in."""
    try:
        return call()
    except RowFailed as failed:
        error = failed.error
    raise error


class Calls(Loaded):
    """The records `indices`. `read(some)` reads what some of them are made from, and returns a call for each.

    In a worker process, `watch` sees whether the calls draw from a generator that they should not.
    """

    def __init__(self, indices: Array, read: Callable[[Array], list[Call]], watch: DrawWatch) -> None:
        self._indices = indices
        self._read = read
        self._watch = watch

    def items(self) -> list[Any]:
        return [made(call) for call in self.calls()]

    def calls(self) -> list[Call]:
        return [partial(_copied, call) for call in self._read(self._indices)]

    def stacked(self, spec: dict[str, Spec], fields: Collection[str], name: Namer) -> Stacked:
        stack = Stack(len(self._indices), spec, fields, name)
        reading = job.current.get()
        failures: dict[int, RowFailed] = {}

        def put(row: int, call: Call) -> dict[str, Any]:
            try:
                return stack.put(row, call())  # At once: the function may write its next result to the same buffer.
            except RowFailed as failure:
                failures[row] = failure
                return {}

        def put_all() -> None:
            if reading.threads:
                stack_on_threads(reading.threads, stack, self._indices, self._read, put)
            else:
                for row, call in enumerate(self._read(self._indices)):
                    put(row, call)

        if reading.in_worker:
            self._watch.run(put_all)
        else:
            put_all()
        if not failures:
            return Stacked(stack.columns)
        status = np.full(len(self._indices), DATA)
        status[list(failures)] = FILLER
        for row in sorted(failures):
            failure = failures.pop(row)  # Its traceback holds `failures`, so that would wait for the collector.
            failure.report(failure.error, name(row))
        reading.failed_rows += int((status == FILLER).sum())
        return Stacked(stack.columns, status)


def _copied(call: Call) -> Any:
    return detached(call())
