"""The rows that pass a filter, in their own order."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.pipeline.hits import Hits
from jaxstream.pipeline.map import function_name
from jaxstream.pipeline.node import Node, ParentSpan
from jaxstream.pipeline.passes import ONE_BY_ONE, FieldPass, FieldValues, fields_of_rows
from jaxstream.pipeline.purity import pure_result
from jaxstream.pipeline.split import Part
from jaxstream.pipeline.traits import Traits
from jaxstream.sources.fields import detached, has_masked_values
from jaxstream.sources.generators import DrawWatch
from jaxstream.tokenizing.identity import function_identity

Keep = Callable[[FieldValues], Any]


def filtered(rows: Node, keep: Any, columns: Any) -> "Filtered":
    """Returns the rows for the arguments of `filter`."""
    if isinstance(columns, str) or not isinstance(columns, Iterable | None):
        raise TypeError(f"columns must be a list of names, such as [{columns!r}]")
    if callable(keep):
        flags = _verdicts(rows, keep, columns) if rows.end else np.zeros(0, bool)
    elif columns is not None:
        raise TypeError("columns says what a function gets, and keep is not one; leave it out")
    else:
        flags = _booleans(keep, rows.end, "keep is")
    if rows.end and not flags.any():
        rules.refuse("empty", f"the filter keeps none of the {rows.end} rows; give one that is true of those you want")
    return Filtered((rows,), np.flatnonzero(flags))


def _booleans(given: Any, count: int, what: str) -> Array:
    flags = np.asarray(given)
    if flags.shape != (count,):
        raise ValueError(f"{what} of the shape {flags.shape}, where a filter needs a boolean for each of {count} rows")
    if count and (flags.dtype != bool or has_masked_values(given)):
        raise TypeError(
            f"{what} of the type {flags.dtype}, where a filter needs booleans with no nulls; compare the values, as in "
            "values > 0. To take rows by their numbers, use sample"
        )
    return flags


def _verdicts(rows: Node, keep: Keep, columns: Iterable[str] | None) -> Array:
    """Returns whether the function keeps each row. One that cannot be made is kept, to be filler in its batch."""
    known = fields_of_rows(rows)
    names = known if columns is None else [checks.choice("a field in columns", name, known) for name in columns]
    if not names:
        raise ValueError(f"columns is empty; give the function at least one of {known}")
    fields = FieldPass(rows, list(dict.fromkeys(names)))
    ask = partial(_ask, keep)
    first = _tried(rows, fields, keep)
    identity = function_identity(keep, with_files=True)
    # Those answers are in the key too, in case the function depends on something that its identity lacks.
    return fields.results(ask, True, identity and f"filter {identity} {digest(first)}")


def _ask(keep: Keep, values: FieldValues) -> Array:
    count = len(next(iter(values.values())))
    name = function_name(keep)
    try:
        answer = keep(values)
    except Exception as error:
        error.add_note(f"jaxstream was filtering with {name}, which gets an array for each of {list(values)}")
        raise
    return _booleans(answer, count, f"the result of {name} is")


def _tried(rows: Node, fields: FieldPass, keep: Keep) -> Array:
    """Returns the function's answers for some rows. It is refused if they depend on more than each row."""
    positions = fields.some_positions(ONE_BY_ONE)
    read, values = fields.read(positions)
    if not len(read):
        return np.zeros(0, bool)

    def ask(some: Array | slice) -> Array:
        return _ask(keep, detached({name: column[some] for name, column in values.items()}))

    what = f"the filter {function_name(keep)}"
    watch = DrawWatch(what, [keep])
    answers = pure_result(watch, [keep], partial(ask, slice(None)))
    if not watch.active:
        return answers
    # The kept rows alone show a limit that is taken from the column, and the others a test for copies.
    for some in (np.flatnonzero(answers), np.flatnonzero(~answers)):
        if len(some) and (ask(some) != answers[some]).any():
            rules.refuse(
                "impure",
                f"{what} gives a row another answer among other rows, and it gets only some of them at a time; work "
                "out a mean, a rank or the like from the whole column, and give filter the booleans",
            )
    if rows.traits.random:
        later, drawn_anew = fields.read(positions, epoch=1)
        both = np.isin(later, read)
        if both.any() and (_ask(keep, drawn_anew)[both] != answers[np.isin(read, later)]).any():
            rules.refuse(
                "impure",
                f"{what} depends on what random_map draws, which is new in each epoch, but the rows are chosen once; "
                "filter before random_map",
            )
    return answers


@dataclass(frozen=True, eq=False, repr=False)
class Filtered(Part):
    """The rows below whose positions are `kept`, which ascend."""

    kept: Array

    @cached_property
    def size(self) -> int:
        return len(self.kept)

    def below(self, positions: Array) -> Array:
        return self.kept[positions]

    def own(self, hits: Hits) -> Hits:
        positions = self.kept.searchsorted(hits.position)
        return hits.at(positions).where(self.kept.take(positions, mode="clip") == hits.position)

    @cached_property
    def _digest(self) -> str:
        return digest(self.kept.astype("<i8", copy=False))

    def history(self, count: int) -> dict[str, Any]:
        """The history names the rows and not the function, so any filter that passes the same ones restores a state."""
        return {"filter": f"{self.size} rows, hash {self._digest}", "of": self.parent.history(max(self.parent.end, 1))}

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        only = self.kept[start:stop]
        if not len(only):
            return []
        first = int(only[0])
        end = int(only[-1]) + 1
        return [ParentSpan(self.parent, first, end, times=len(only) / (end - first), only=only)]

    @cached_property
    def traits(self) -> Traits:
        below = self.parent.traits
        edges = below.edges(self.parent.end)
        own = None if edges is None or not self.size else np.unique(self.kept.searchsorted(edges))
        return replace(below.scattered(), block_edges=own)

    def __repr__(self) -> str:
        return f"{self.parent!r}.filter(<{self.size:,} rows>)"
