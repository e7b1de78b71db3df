"""Users' functions over a host's rows of a batch, as whole arrays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.gather.gather import Gather, filled
from jaxstream.gather.masking import Masks, masked
from jaxstream.gather.pieces import DATA, MASKED, BatchForm, Pieces, SourceUse
from jaxstream.gather.results import BatchResults
from jaxstream.pipeline.batch import batch_spec, row_spec_of
from jaxstream.pipeline.map import function_name
from jaxstream.pipeline.node import Node, Places, Specs, distinct
from jaxstream.pipeline.purity import alike, marks_between, pure_result
from jaxstream.pipeline.traits import Traits
from jaxstream.sources.fields import Spec, as_array, from_first, leaves_of
from jaxstream.sources.generators import DrawWatch

_SAMPLE = 3  # Rows on which the function is tried, to learn what it gives.


def _rows_in(batch: dict[str, Any]) -> int:
    return next(iter(batch.values())).shape[0]


@dataclass(frozen=True)
class BatchFunction:
    """A user's function of a batch, with the checks on what it gives."""

    fn: Callable[[dict[str, Array]], Any]
    name: str
    mask_field: str

    def __call__(self, batch: dict[str, Array]) -> dict[str, Array]:
        """Returns new arrays, among them the mark of real rows if the batch had one, which can only narrow."""
        count = _rows_in(batch)
        given = {id(array): array for array in batch.values()}
        mask = self.mask_field
        real = batch[mask].copy() if mask in batch else None
        try:
            result = self.fn(batch)
        except Exception as error:
            error.add_note(f"jaxstream was applying {self.name} to {count} rows of a batch")
            raise
        if result is None:
            raise TypeError(f"{self.name} returned None; a function given to map must return the new batch")
        out = {}
        for name, value in leaves_of(result).items():
            array = as_array(value, name, lambda: f"the result of {self.name}")
            if array.shape[:1] != (count,):
                raise ValueError(
                    f"{self.name} gave field {name!r} the shape {list(array.shape)} for {count} rows; "
                    "the first axis must have an entry for each row that it is given"
                )
            # Any other array may be a buffer that is written again, after JAX has it.
            out[name] = array if given.pop(id(array), None) is not None else array.copy()
        if mask in out and (out[mask].ndim > 1 or out[mask].dtype != bool):
            raise ValueError(
                f"{self.name} gave a field {mask!r} that is not a boolean for each row, but that name marks "
                "filler rows; rename it, or give that mark another name, as in batch(size, mask_field='real')"
            )
        if real is not None:
            out[mask] = real & out.get(mask, True)
        if not out:
            raise ValueError(f"{self.name} gave no fields")
        return out

    def on_copy(self, batch: dict[str, Array], rows: slice = slice(None)) -> dict[str, Array]:
        return self({name: array[rows].copy() for name, array in batch.items()})

    def check(self, result: dict[str, Array], spec: dict[str, Spec]) -> None:
        found = row_spec_of(result)
        if found != spec:
            name = min(name for name in found.keys() | spec.keys() if found.get(name) != spec.get(name))
            was, now = (f"{s[name].dtype}{list(s[name].shape)}" if name in s else "absent" for s in (spec, found))
            raise ValueError(
                f"in a row from {self.name}, field {name!r} was {was} at first and is now {now}; "
                "its fields, shapes and dtypes may depend on neither the values nor the number of rows"
            )


def batch_mapped(batches: Node, fn: Callable[[dict[str, Array]], Any]) -> "BatchMapped":
    """Tries the function on a few rows, to learn what it gives, and returns the node that applies it."""
    function = BatchFunction(fn, function_name(fn), batches.traits.mask_field)

    def first_rows(step: int) -> tuple[Pieces, dict[str, Array]]:
        pieces = batches.plan(Places.first_epoch(np.array([step]), lambda size: np.arange(min(size, _SAMPLE))))
        return pieces, Gather(pieces, 1).batch(0)

    pieces, sample = from_first(batches.end, first_rows) if batches.end else (None, {})
    shapes = {}
    for spec in distinct(map(row_spec_of, batches.specs())):
        if spec == row_spec_of(sample):
            result = _checked_result(function, sample)
        else:
            result = _result_of_filler(function, spec, sample, batches.traits)
        shapes[frozenset(spec.items())] = row_spec_of(result)
    marks = frozenset[str]()
    if pieces is not None and batches.traits.marks:
        which = np.flatnonzero(pieces.status == DATA)
        hidden = Gather(masked(pieces, which, Masks.of_every_slot(len(which))), 1).batch(0)
        with np.errstate(all="ignore"):
            marks = marks_between(function.on_copy(sample), function(hidden), batches.traits.weights)
    return BatchMapped((batches,), function, shapes, marks - {function.mask_field})


def _checked_result(function: BatchFunction, sample: dict[str, Array]) -> dict[str, Array]:
    """Returns the function's result, and refuses it if a row's depends on anything but that row."""
    watch = DrawWatch(f"the function {function.name}", [function.fn])
    together = pure_result(watch, [function.fn], lambda: function.on_copy(sample))
    alone = function.on_copy(sample, slice(-1, None))
    function.check(alone, row_spec_of(together))
    for name in together:
        if not alike(together[name][-1:], alone[name], 1e-2):
            rules.refuse(
                "impure",
                f"{function.name} gives a row another {name!r} alone than beside others, so the batches would depend "
                "on the hosts; work across rows in the training step, and draw random numbers in random_map, before "
                "batch",
            )
    return together


def _result_of_filler(
    function: BatchFunction, spec: dict[str, Spec], sample: dict[str, Array], traits: Traits
) -> dict[str, Array]:
    """Returns the function's result for rows of another shape than the sample's. Filler stands in for the numbers."""
    count = _rows_in(sample) if sample else _SAMPLE
    form = BatchForm(count, count, spec, traits.filler)
    batch = {name: filled(form, name) for name in spec}
    for name, array in sample.items():
        if array.dtype.hasobject and array.shape[1:] == spec[name].shape:
            batch[name] = array
    with np.errstate(all="ignore"):
        return function(batch)


@dataclass(frozen=True, eq=False, repr=False)
class BatchMapped(Node):
    function: BatchFunction
    shapes: dict[frozenset[tuple[str, Spec]], dict[str, Spec]]
    """For each shape of row that the function may get, the one that it gives."""
    marks: frozenset[str]

    def result_spec(self, spec: dict[str, Spec]) -> dict[str, Spec]:
        return self.shapes[frozenset(spec.items())]

    def _apply(self, batch: dict[str, Array], spec: dict[str, Spec]) -> dict[str, Array]:
        result = self.function(batch)
        self.function.check(result, self.result_spec(spec))
        return result

    def specs(self, within: range | None = None) -> Specs:
        given = self.parent.specs(within)
        return distinct(batch_spec(_rows_in(spec), self.result_spec(row_spec_of(spec))) for spec in given)

    def plan(self, places: Places) -> Pieces:
        """Every row is a record of the results, filler rows too, since the function may give those other values."""
        inner = self.parent.plan(places)
        results = BatchResults(inner, self._apply)
        by_line = replace(inner, place=results.lines(inner))
        use = SourceUse(results, inner=by_line, shares_rows=True, shows_masks=lambda: bool(self.marks))
        place = np.arange(len(inner.forms)).repeat(np.diff(results.firsts))
        lines = np.arange(len(results))
        pieces = Pieces.of(use, place=place, row=lines - results.firsts[place], record=lines)
        masks = inner[inner.status != DATA]  # They act before the function, and are kept, with no slots, for `explain`.
        zeros = np.zeros(len(masks), np.int64)
        pieces = pieces.with_entries([replace(masks, use=zeros, slots=zeros, status=zeros + MASKED)])
        return replace(pieces, forms=inner.forms).with_forms(lambda f: replace(f, spec=self.result_spec(f.spec)))

    def history(self, count: int) -> dict[str, Any]:
        return {"map batches": self.function.name, "of": self.parent.history(count)}

    @cached_property
    def traits(self) -> Traits:
        below = self.parent.traits
        kept = any("source_id" in spec for spec in self.shapes.values())
        return replace(
            below,
            source_ids=below.source_ids if kept else frozenset(),
            marks=self.marks,
            functions=(*below.functions, self.function.fn),
        )

    def __repr__(self) -> str:
        return f"{self.parent!r}.map({self.function.name})"
