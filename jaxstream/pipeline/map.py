"""Users' functions over rows."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.gather.gather import Gather, filled
from jaxstream.gather.pieces import Frame, Pieces, Track
from jaxstream.gather.records import Call, Computed, Failed, made
from jaxstream.order.hashing import keyed
from jaxstream.pipeline.failures import Failures, is_the_records_fault
from jaxstream.pipeline.node import Node, Places
from jaxstream.pipeline.threads import stack_on_threads
from jaxstream.sources.fields import Spec, Stack, detached, from_first, spec_of
from jaxstream.sources.generators import DrawWatch
from jaxstream.storage import job


def function_name(fn: Callable[..., Any]) -> str:
    """Saved states know a function by this."""
    if not callable(fn):
        raise TypeError(f"map needs a function, not {fn!r}")
    named = getattr(fn, "func", fn)
    return getattr(named, "__name__", type(named).__name__)


class Mapped(Node):
    def __init__(self, parent: Node, fn: Callable[..., Any], seed: int | None, on_error: str = "raise") -> None:
        self.parents, self.size, self.fn, self.seed, self.name = [parent], parent.size, fn, seed, function_name(fn)
        masks = checks.choice("on_error", on_error, ("raise", "mask")) == "mask"
        self.failures = Failures(self.name, self.end) if masks else None
        self.draws = DrawWatch(f"the function {self.name}, or one before it,")

    @cached_property
    def specs(self) -> list[dict[str, Spec]]:
        return [spec_of(from_first(self.end, self._result)) if self.end else {}]

    def _result(self, position: int) -> Any:
        (call,) = Results(self, Places.first_epoch(np.array([position]))).calls(np.zeros(1, np.int64))
        with self.draws.watching():
            return made(call)

    @property
    def block_starts(self) -> range | None:
        return self.parent.block_starts

    @property
    def group_edges(self) -> Array | None:
        return self.parent.group_edges

    def plan(self, places: Places) -> Pieces:
        results, numbers = Results(self, places), np.arange(len(places))
        return Pieces.of(Track(results, inner=results.gather.pieces), place=numbers, record=numbers)

    def history(self, count: int) -> dict[str, Any]:
        wrapped = {} if self.seed is None else self.wrapped(count)
        return {"map": self.name, "seed": self.seed, **wrapped, "of": self.parent.history(count)}

    def __repr__(self) -> str:
        call = f"map({self.name}" if self.seed is None else f"random_map({self.name}, seed={self.seed}"
        return f"{self.parent!r}.{call}" + (", on_error='mask')" if self.failures else ")")


class Results(Computed):
    """A source whose record i is the function's result for the row at places[i]."""

    def __init__(self, node: Mapped, places: Places) -> None:
        self._node, self._count, self.gather = node, len(places), Gather(node.parent.plan(places), len(places))
        self.vacant = self.gather.vacant
        self._keys = None if node.seed is None else keyed(node.seed, "random map", places.epoch, places.position)

    def __len__(self) -> int:
        return self._count

    @property
    def fingerprint(self) -> str:
        return self._node.name

    @property
    def spec(self) -> dict[str, Spec]:
        return self._node.specs[0]

    def prefetch(self, indices: Array) -> None:
        for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):  # A masked row leaves a gap.
            self.gather.fetch(run[0], run[-1] + 1)

    def items(self, indices: Array) -> list[Any]:
        return [made(call) for call in self.calls(indices)]

    def calls(self, indices: Array) -> list[Call]:
        return [partial(_copied, call) for call in self._applications(indices)]

    def rows(self, indices: Array, frame: Frame, name: Callable[[int], str]) -> dict[str, Array]:
        stack, reading = Stack(len(indices), self.spec, frame.spec, name), job.current.get()
        failed: dict[int, Failed] = {}

        def put(row: int, call: Call) -> dict[str, Any]:
            try:
                return stack.put(row, call())  # At once: the function may write its next result to the same buffer.
            except Failed as failure:
                failed[row] = failure
                return {}

        with self._node.draws.watching() if reading.in_worker else nullcontext():
            if reading.threads:
                stack_on_threads(reading.threads, stack, indices, self._applications, put)
            else:
                for row, call in enumerate(self._applications(indices)):
                    put(row, call)
        if not failed:
            return stack.columns
        for row in (lost := sorted(failed)):
            failure = failed.pop(row)  # Its traceback holds `failed`, so that would wait for the collector.
            failure.report(failure.error, name(row))
        for key, column in stack.columns.items():
            column[lost] = filled(replace(frame, count=1), key)
        reading.failed_rows += len(lost)
        return stack.columns | {frame.mask: ~np.isin(np.arange(len(indices)), lost)}

    def _applications(self, indices: Array) -> list[Call]:
        return [partial(self._apply, *pair) for pair in zip(indices.tolist(), self.gather.calls(indices), strict=True)]

    def _apply(self, place: int, row: Call) -> Any:
        job.current.get().check()
        item = row()
        rng = () if self._keys is None else (np.random.Generator(np.random.PCG64(int(self._keys[place]))),)
        failures = self._node.failures
        try:
            result = self._node.fn(item, *rng)
        except Exception as error:
            error.add_note(f"jaxstream was applying {self._node.name} to {self.gather.describe(place)}")
            if failures is None or not is_the_records_fault(error):
                raise
            failures.note(True)
            raise Failed(error, failures.report) from error
        if failures is not None:
            failures.note(False)
        return result


def _copied(call: Call) -> Any:
    return detached(call())
