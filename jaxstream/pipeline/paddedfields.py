"""Rows whose ragged fields are padded to one length, for `batch(pad=)`."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.gather.gather import Gather
from jaxstream.gather.pieces import Pieces, SourceUse
from jaxstream.gather.results import Results
from jaxstream.pipeline.map import unchanged
from jaxstream.pipeline.node import Node, Places, Specs
from jaxstream.pipeline.traits import Traits
from jaxstream.sources.fields import Spec, as_array, leaves_like
from jaxstream.sources.generators import DrawWatch
from jaxstream.sources.paddedsource import PaddedSource
from jaxstream.sources.ragged import FieldPadding

OVERLONG = "error", "truncate", "keep_end"
_UNTYPED = Spec((0,), np.dtype(float)), Spec((), np.dtype(object))  # What an empty list and None look like.
_TRIED = 256  # Rows that are looked through for a value that shows its field's dtype.


def with_padded_fields(rows: Node, pad: Any, overlong: str) -> "PaddedFields":
    """Returns the rows for the arguments `pad` and `overlong` of `batch`."""
    if not isinstance(pad, Mapping):
        raise TypeError(f'pad gives a length for each ragged field, as in pad={{"history": 50}}, not {pad!r}')
    if overlong == "drop":
        raise ValueError("batch cannot drop rows, since each step's rows are fixed; leave them out with filter")
    checks.choice("overlong", overlong, OVERLONG)
    widths = {name: checks.integer(f"the length of {name!r} in pad", pad[name], 1, checks.MAX_ID) for name in pad}
    if rows.traits.all_tokens and not rows.traits.functions:
        raise ValueError("pad is for records, and rows of tokens have one length already; to pad documents, use padded")
    record = rows.specs()[0]
    specs = {}
    for name, spec in _first_typed(rows, widths).items():
        if not spec.shape:
            raise TypeError(
                f"field {name!r} holds one {spec.dtype} a row, so it has no axis to pad. Decode it with map or, if it "
                f"has null lists, give fill_nulls={{{name!r}: []}}"
            )
        if f"{name}_lengths" in record:
            raise ValueError(f"the rows have a field '{name}_lengths', the name that pad gives its own; rename it")
        specs[name] = Spec((widths[name], *spec.shape[1:]), spec.dtype)
    return PaddedFields((rows,), FieldPadding(specs, overlong), unchanged(rows, "batch").watch)


def _first_typed(rows: Node, fields: Collection[str]) -> dict[str, Spec]:
    """Returns each field's spec in the first row where it is neither null nor an empty Python list."""
    record = rows.specs()[0]
    if not rows.end:
        return {name: record.get(name, _UNTYPED[0]) for name in fields}
    specs = {name: record[checks.choice("a field in pad", name, record)] for name in fields}
    for position in range(1, min(rows.end, _TRIED)):
        untyped = [name for name in fields if specs[name] in _UNTYPED]
        if not untyped:
            break
        with contextlib.suppress(Exception):  # A bad row's error is raised at its step.
            gather = Gather(rows.plan(Places.first_epoch(np.array([position]))), 1)
            leaves = leaves_like(gather.items(np.arange(1))[0], record)
            for name in (name for name in untyped if leaves[name] is not None):
                array = as_array(leaves[name], name, str)
                specs[name] = Spec(array.shape, array.dtype)
    return specs


@dataclass(frozen=True, eq=False, repr=False)
class PaddedFields(Node):
    """A source pads its own records, a column at a time if it can. What code makes is padded a row at a time."""

    padding: FieldPadding
    watch: DrawWatch

    @cached_property
    def _record(self) -> dict[str, Spec]:
        return self.parent.specs()[0]

    @cached_property
    def _spec(self) -> dict[str, Spec]:
        return self.padding.spec_of(self._record)

    def specs(self, within: range | None = None) -> Specs:
        return [self._spec]

    def _padded(self, place: int, row: Any, name: Callable[[], str]) -> dict[str, Any]:
        return self.padding.record(row, self._record, name)

    def plan(self, places: Places) -> Pieces:
        pieces = self.parent.plan(places)
        if all(use.inner is None and use.corpus is None for use in pieces.uses):
            uses = (replace(use, source=PaddedSource(use.source, self.padding)) for use in pieces.uses)
            return replace(pieces, uses=tuple(uses))
        results = Results(pieces, len(places), self._padded, lambda: self._spec, self.watch)
        numbers = np.arange(len(places))
        use = SourceUse(results, inner=pieces, shares_rows=True, shows_masks=self.traits.has_own_marks)
        return Pieces.of(use, place=numbers, record=numbers, status=results.status)

    def history(self, count: int) -> dict[str, Any]:
        lengths = {name: spec.shape[0] for name, spec in self.padding.specs.items()}
        if self.padding.overlong == "error":  # No row has been cut, so a run that met a longer one can go on.
            return {"pad": sorted(lengths), "of": self.parent.history(count)}
        return {"pad": lengths, "overlong": self.padding.overlong, "of": self.parent.history(count)}

    @cached_property
    def traits(self) -> Traits:
        below = self.parent.traits
        return replace(below, mismatch=below.mismatch if self._shapes_still_differ(self.parent) else "")

    def _shapes_still_differ(self, node: Node) -> bool:
        """Returns whether some rows that have been joined below differ in more than what is padded."""
        if node.traits.mismatch:
            return any(self._shapes_still_differ(parent) for parent in node.parents if parent.end)
        for name, (shape, _) in node.specs()[0].items():
            first = int(name in self.padding.specs)
            if name != "source_id" and shape[first:] != self._spec[name].shape[first:]:
                return True
        return False

    def __repr__(self) -> str:
        lengths = {name: spec.shape[0] for name, spec in self.padding.specs.items()}
        overlong = "" if self.padding.overlong == "error" else f", overlong={self.padding.overlong!r}"
        return f"{self.parent!r}<pad={lengths}{overlong}>"
