"""Users' functions over rows."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.gather import Gather, filled
from jaxstream.gather.pieces import Frame, Pieces, Track
from jaxstream.gather.records import Call, Computed, Failed, made
from jaxstream.order.hashing import keyed
from jaxstream.pipeline.failures import Failures, is_the_records_fault
from jaxstream.pipeline.masking import first_pieces, marks_between, masked
from jaxstream.pipeline.node import Node, Places, Specs
from jaxstream.pipeline.purity import fields_of, pure_result
from jaxstream.pipeline.threads import stack_on_threads
from jaxstream.pipeline.traits import FILLER_ROWS, Traits
from jaxstream.sources.fields import Spec, Stack, detached, from_first, spec_of
from jaxstream.sources.generators import DrawWatch
from jaxstream.storage import job

_TRIED_FOR_MARKS = 3  # A row may have no slot that counts, and then masking it changes nothing.


def function_name(fn: Callable[..., Any]) -> str:
    """Returns the name by which saved states know a function."""
    if not callable(fn):
        raise TypeError(f"map needs a function, not {fn!r}")
    named = getattr(fn, "func", fn)
    return getattr(named, "__name__", type(named).__name__)


def mapped(rows: Node, fn: Callable[..., Any], seed: int | None = None, masks_errors: bool = False) -> "Mapped":
    name = function_name(fn)
    watch = DrawWatch(f"the function {name}, or one before it,", (*rows.traits.functions, fn))
    return Mapped((rows,), fn, name, seed, Failures(name, rows.end) if masks_errors else None, watch)


@dataclass(frozen=True, eq=False, repr=False)
class Mapped(Node):
    fn: Callable[..., Any]
    name: str
    seed: int | None
    failures: Failures | None
    """How the calls have gone, if a row on which the function fails is to be masked."""
    watch: DrawWatch

    def result_at(self, position: int) -> Any:
        """Returns one row of the first epoch, after checking that the functions always give the same for it."""
        results = Results.of(self, Places.first_epoch(np.array([position])))
        return pure_result(self.watch, self.traits.functions, results.first)

    @cached_property
    def _spec(self) -> dict[str, Spec]:
        return spec_of(from_first(self.end, self.result_at)) if self.end else {}

    def _marks(self) -> dict[str, Array]:
        """Returns the fields of a result that show masked slots, with their values in a row that is masked all over."""
        below = self.parent.traits
        for position in range(min(self.end, _TRIED_FOR_MARKS) if below.marks else 0):
            with contextlib.suppress(Exception):  # The function's errors are raised where its results are needed.
                results = Results.of(self, Places.first_epoch(np.array([position])))
                hidden = fields_of(results.hiding(np.array([0]), np.array([0]), np.array([LIMIT])).first())
                marks = marks_between(fields_of(results.first()), hidden, below.weights)
                if marks:
                    return {name: hidden[name] for name in marks}
        return {}

    def specs(self, within: range | None = None) -> Specs:
        return [self._spec]

    def plan(self, places: Places) -> Pieces:
        results = Results.of(self, places)
        numbers = np.arange(len(places))
        return Pieces.of(Track(results, inner=results.gather.pieces, shares_rows=True), place=numbers, record=numbers)

    def history(self, count: int) -> dict[str, Any]:
        wrapped = {} if self.seed is None else self.wrapped(count)
        return {"map": self.name, "seed": self.seed, **wrapped, "of": self.parent.history(count)}

    @cached_property
    def traits(self) -> Traits:
        below = self.parent.traits
        marks = self._marks()
        # A filler row must not count either, so it holds what a masked row does: -100, say, in a field of labels.
        filler = {name: values.item(0) for name, values in marks.items() if len(np.unique(values)) == 1}
        return replace(
            below,
            filler={**below.filler, **filler},
            marks=frozenset(marks),
            hidden=below.hidden | {FILLER_ROWS} if self.failures else below.hidden,
            mismatch="",
            functions=(*below.functions, self.fn),
            random=below.random or self.seed is not None,
            seeds=below.seeds if self.seed is None else below.seeds | {self.seed},
        )

    def __repr__(self) -> str:
        call = f"map({self.name}" if self.seed is None else f"random_map({self.name}, seed={self.seed}"
        return f"{self.parent!r}.{call}" + (", on_error='mask')" if self.failures else ")")


class Results(Computed):
    """A source whose record i is the function's result for place i of the table `rows`, with the generator keys[i]."""

    def __init__(self, node: Mapped, rows: Pieces, count: int, keys: Array | None) -> None:
        self._node = node
        self._count = count
        self._keys = keys
        self.gather = Gather(rows, count)
        self.vacant = self.gather.vacant

    @staticmethod
    def of(node: Mapped, places: Places) -> "Results":
        keys = None
        if node.seed is not None:
            draw = () if places.draw is None else (places.draw,)
            keys = keyed(node.seed, "random map", places.epoch, places.position, *draw)
        return Results(node, node.parent.plan(places), len(places), keys)

    def __len__(self) -> int:
        return self._count

    @property
    def fingerprint(self) -> str:
        return self._node.name

    @property
    def spec(self) -> dict[str, Spec]:
        return self._node.specs()[0]

    @property
    def shows_masks(self) -> bool:
        """A row that shows them by its weights alone is masked whole, which spares the function a bad document."""
        traits = self._node.traits
        return bool(traits.marks - traits.weights)

    def hiding(self, records: Array, columns: Array, slots: Array) -> "Results":
        partly = np.flatnonzero(slots > 0)  # A row that is masked whole is not read.
        if not len(partly):
            return self
        rows = self.gather.pieces
        held, which = first_pieces(rows.place, rows, records[partly])
        rows = masked(rows, which, columns[partly][held], slots[partly][held])
        return Results(self._node, rows, self._count, self._keys)

    def first(self) -> Any:
        return self.items(np.arange(1))[0]

    def prefetch(self, indices: Array) -> None:
        for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):  # A masked row leaves a gap.
            self.gather.fetch(run[0], run[-1] + 1)

    def items(self, indices: Array) -> list[Any]:
        return [made(call) for call in self.calls(indices)]

    def calls(self, indices: Array) -> list[Call]:
        return [partial(_copied, call) for call in self._applications(indices)]

    def rows(self, indices: Array, frame: Frame, name: Callable[[int], str]) -> dict[str, Array]:
        stack = Stack(len(indices), self.spec, frame.spec, name)
        reading = job.current.get()
        failed: dict[int, Failed] = {}

        def put(row: int, call: Call) -> dict[str, Any]:
            try:
                return stack.put(row, call())  # At once: the function may write its next result to the same buffer.
            except Failed as failure:
                failed[row] = failure
                return {}

        def put_all() -> None:
            if reading.threads:
                stack_on_threads(reading.threads, stack, indices, self._applications, put)
            else:
                for row, call in enumerate(self._applications(indices)):
                    put(row, call)

        if reading.in_worker:
            self._node.watch.run(put_all)
        else:
            put_all()
        if not failed:
            return stack.columns
        lost = sorted(failed)
        for row in lost:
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
