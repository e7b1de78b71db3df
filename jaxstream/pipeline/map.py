"""Users' functions over rows."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.calls import RowFailed
from jaxstream.gather.masking import Masks
from jaxstream.gather.pieces import Pieces, SourceUse
from jaxstream.gather.results import Results
from jaxstream.order.hashing import keyed
from jaxstream.pipeline.failures import Failures, is_the_records_fault
from jaxstream.pipeline.node import Node, Places, Specs
from jaxstream.pipeline.purity import fields_of, marks_between, pure_result
from jaxstream.pipeline.traits import FILLER_ROWS, Traits
from jaxstream.sources.fields import Spec, from_first, spec_of
from jaxstream.sources.generators import DrawWatch

_TRIED_FOR_MARKS = 3  # A row may have no slot that counts, and then masking it changes nothing.


def function_name(fn: Callable[..., Any]) -> str:
    """Returns the name by which saved states know a function."""
    if not callable(fn):
        raise TypeError(f"map needs a function, not {fn!r}")
    named = getattr(fn, "func", fn)
    return getattr(named, "__name__", type(named).__name__)


def mapped(rows: Node, fn: Callable[..., Any], seed: int | None, masks_errors: bool) -> "Mapped":
    name = function_name(fn)
    watch = DrawWatch(f"the function {name}, or one before it,", (*rows.traits.functions, fn))
    return Mapped((rows,), fn, name, seed, Failures(name, rows.end) if masks_errors else None, watch)


def unchanged(rows: Node, call: str) -> "Mapped":
    """Returns the rows under a `map` that changes nothing, so that the layout or method `call` has a map's checks."""
    watch = DrawWatch(f"a function before {call}", rows.traits.functions)
    return Mapped((rows,), _itself, call, None, None, watch)


def _itself(row: Any) -> Any:
    return row


@dataclass(frozen=True, eq=False, repr=False)
class Mapped(Node):
    fn: Callable[..., Any]
    name: str
    seed: int | None
    failures: Failures | None
    """How the calls have gone, if a row on which the function fails is to be masked."""
    watch: DrawWatch

    def _results(self, places: Places) -> Results:
        keys = None
        if self.seed is not None:
            draw = () if places.draw is None else (places.draw,)
            keys = keyed(self.seed, "random map", places.epoch, places.position, *draw)
        apply = partial(self._apply, keys)
        return Results(self.parent.plan(places), len(places), apply, lambda: self._spec, self.watch)

    def _apply(self, keys: Array | None, place: int, row: Any, name: Callable[[], str]) -> Any:
        """Returns the function's result for a row. If it takes a generator, that is seeded with keys[place]."""
        rng = () if keys is None else (np.random.Generator(np.random.PCG64(int(keys[place]))),)
        failures = self.failures
        try:
            result = self.fn(row, *rng)
        except Exception as error:
            error.add_note(f"jaxstream was applying {self.name} to {name()}")
            if failures is None or not is_the_records_fault(error):
                raise
            failures.note(True)
            raise RowFailed(error, failures.report) from error
        if failures is not None:
            failures.note(False)
        return result

    def _shows_masks(self) -> bool:
        """A row that shows masks by its weights alone is masked whole, which spares the function a bad document."""
        return self.traits.has_own_marks()

    def result_at(self, position: int) -> Any:
        """Returns one row of the first epoch, after checking that the functions always give the same for it."""
        results = self._results(Places.first_epoch(np.array([position])))
        return pure_result(self.watch, self.traits.functions, results.first)

    @cached_property
    def _spec(self) -> dict[str, Spec]:
        return spec_of(from_first(self.end, self.result_at)) if self.end else {}

    def _marks(self) -> dict[str, Array]:
        """Returns the fields of a result that show masked slots, with their values in a row that is masked all over."""
        below = self.parent.traits
        for position in range(min(self.end, _TRIED_FOR_MARKS) if below.marks else 0):
            with contextlib.suppress(Exception):  # The function's errors are raised where its results are needed.
                results = self._results(Places.first_epoch(np.array([position])))
                hidden = fields_of(results.hiding(np.array([0]), Masks.of_every_slot(1)).first())
                marks = marks_between(fields_of(results.first()), hidden, below.weights)
                if marks:
                    return {name: hidden[name] for name in marks}
        return {}

    def specs(self, within: range | None = None) -> Specs:
        return [self._spec]

    def plan(self, places: Places) -> Pieces:
        results = self._results(places)
        numbers = np.arange(len(places))
        use = SourceUse(results, inner=results.rows, shares_rows=True, shows_masks=self._shows_masks)
        return Pieces.of(use, place=numbers, record=numbers, status=results.status)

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
