"""Batches with something left out: fields, steps or documents."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.origins import origins_of
from jaxstream.gather.pieces import WHOLE_ROW, Pieces
from jaxstream.order.gaps import Gaps
from jaxstream.pipeline.maskfield import mask_field_of
from jaxstream.pipeline.node import Hits, Node, Places, Query, Usage, distinct
from jaxstream.sources.fields import Spec


class Selected(Node):
    def __init__(self, parent: Node, fields: tuple[str, ...]) -> None:
        known = list(dict.fromkeys(name for spec in parent.specs for name in spec))
        if not fields:
            raise ValueError(f"select at least one of {known}")
        self.parents, self.size = [parent], parent.size
        self.fields = tuple(checks.choice("field", name, known) for name in fields)

    def _narrowed(self, spec: dict[str, Spec]) -> dict[str, Spec]:
        return {name: spec[name] for name in spec if name in self.fields}

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return distinct(map(self._narrowed, self.parent.specs))

    def plan(self, places: Places) -> Pieces:
        return self.parent.plan(places).reframed(lambda frame: replace(frame, spec=self._narrowed(frame.spec)))

    def __repr__(self) -> str:
        return f"{self.parent!r}.select({', '.join(map(repr, self.fields))})"


def weight_fields(batches: Node) -> list[str]:
    """The weights that the layouts make from tokens, selected or not: "weights", or one for each parallel corpus."""
    leaves = list(batches.leaves())
    if not all(leaf.corpora for leaf in leaves):
        return []
    names = dict.fromkeys(name for leaf in leaves for spec in leaf.specs for name in spec)
    return [name for name in names if name.rpartition("/")[2] == "weights"]


@dataclass(frozen=True)
class Mask:
    """`from_step` is as the user counted, among the steps of the edits before. `since` is the same moment as
    (epoch, step) of the batches with no edit."""

    documents: Array
    from_step: int
    source: str
    since: tuple[int, int]


class Edited(Node):
    """Any number of skips and masks in a row, as one node. A batch costs the same however many there are."""

    def __init__(self, parent: Node) -> None:
        self.parents, self.size, self.gaps = [parent], parent.size, Gaps()
        self.edits: tuple[Gaps | Mask, ...] = ()
        self._has_weights = all("weights" in spec and len(spec["weights"].shape) == 2 for spec in parent.specs)

    @staticmethod
    def of(node: Node) -> "Edited":
        return node if isinstance(node, Edited) else Edited(node)

    def edited(self, edit: Gaps | Mask) -> "Edited":
        """A copy with one more edit. A skip is given as the gaps that it leaves."""
        node = copy.copy(self)
        node.__dict__.pop("masks", None)
        node.edits = (*self.edits, edit)
        if isinstance(edit, Gaps):
            node.gaps, node.size = self.gaps.then(edit), None if self.size is None else self.size - edit.count
            if self.edits and isinstance(last := self.edits[-1], Gaps):
                node.edits = (*self.edits[:-1], last.then(edit))  # So a state restores however skips were written.
        return node

    def skip(self, steps: range | Iterable[int | range]) -> "Edited":
        if not isinstance(steps, Iterable):
            raise TypeError(f"skip takes a list or a range of steps, such as [{steps}] or range({steps})")
        runs = []
        for entry in [steps] if isinstance(steps, range) else steps:
            if isinstance(entry, range) and entry.step == 1:
                runs += [(entry.start, entry[-1])] if entry else []
            else:
                runs += [(step, step) for step in (entry if isinstance(entry, range) else [entry])]
        ends = [[checks.position("step", step, self.size) for step in run] for run in runs]
        return self.edited(Gaps([(first, last + 1) for first, last in ends]))

    def mask(self, documents: Array, from_step: int, source: str) -> "Edited":
        marks = [*weight_fields(self), mask_field_of(self)]
        if not self._has_weights and any(spec.keys().isdisjoint(marks) for spec in self.specs):
            fields = " or ".join(map(repr, marks))
            raise ValueError(f"documents are masked through {fields}, which these batches lack; select one of them too")
        epoch, step = self.in_epochs(from_step)
        return self.edited(Mask(documents, from_step, source, (epoch, int(self.gaps.original(step)))))

    @cached_property
    def masks(self) -> dict[str, tuple[Array, Array]]:
        """For each source, its masked documents, ascending, and the step from which each is masked."""
        masks = [edit for edit in self.edits if isinstance(edit, Mask)]
        within = self.gaps.remaining(np.array([mask.since[1] for mask in masks], np.int64))[0].tolist()
        by_source: dict[str, list[Array]] = {}
        for mask, step in zip(masks, within, strict=True):
            since = np.full(len(mask.documents), mask.since[0] * (self.size or 0) + step)
            by_source.setdefault(mask.source, []).append(np.stack([mask.documents, since]))
        tables = {}
        for source, parts in by_source.items():
            documents, steps = np.unique(np.hstack(parts), axis=1)
            documents, first = np.unique(documents, return_index=True)
            tables[source] = documents, steps[first]
        return {source: table for source, table in sorted(tables.items()) if len(table[0])}

    def plan(self, places: Places) -> Pieces:
        pieces = self.parent.plan(places.moved(self.gaps.original(places.position)))
        now, tables = places.epoch * (self.size or 0) + places.position, []
        begun = {source for source, (_, steps) in self.masks.items() if steps.min() <= now.max()}
        for origins in origins_of(pieces, begun) if begun else ():
            documents, steps = self.masks[origins.name]
            found = np.minimum(documents.searchsorted(numbers := origins.number), len(documents) - 1)
            hit = (documents[found] == numbers) & (steps[found] <= now[pieces.place[origins.piece]])
            masks = replace(pieces[origins.piece[hit]], record=numbers[hit], masked=np.ones(hit.sum(), int))
            first, stop = (edge[hit] for edge in origins.slots) if origins.slots else (masks.column, masks.column)
            tables.append(replace(masks, column=first, slots=np.where(origins.slots is None, WHOLE_ROW, stop - first)))
        pieces = pieces.with_entries(tables) if tables else pieces
        if begun and not self._has_weights:  # Then only `mask` can say so, for these masks and for earlier ones.
            due = now[pieces.place] >= min(steps.min() for _, steps in self.masks.values())
            pieces = replace(pieces, slots=np.where(due & (pieces.masked > 0), WHOLE_ROW, pieces.slots))
        return pieces

    def history(self, count: int) -> Any:
        return EditHistory(self, count, self.parent.history(original_count(self, self.gaps, self.parent, count)))

    def usage(self, count: int) -> Usage:
        def within(steps: int) -> Usage:
            usage = self.parent.usage(int(self.gaps.original(steps - 1)) + 1 if steps else 0)
            for first, stop in self.gaps.before(steps).tolist():
                usage -= self.parent.usage(stop) - self.parent.usage(first)
            return usage

        return self.over_epochs(within, count)

    def drawn(self, start: int, stop: int) -> list[tuple[Node, int, int]]:
        return [(self.parent, int(self.gaps.original(start)), int(self.gaps.original(stop - 1)) + 1)]

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if start >= stop:
            return Hits.join([])
        span = self.drawn(start, stop)[0][1:]
        hits = self.parent.look_up(query, source, epochs, *span)
        positions, kept = self.gaps.remaining(hits.position)
        return hits._replace(position=positions).where(kept)

    def __repr__(self) -> str:
        return repr(self.parent) + "".join(
            f".skip(<{edit.count} steps>)"
            if isinstance(edit, Gaps)
            else f".mask_documents(<{len(edit.documents)} documents>, from_step={edit.from_step})"
            for edit in self.edits
        )


@dataclass(frozen=True)
class EditHistory:
    """The edits that decide the first `count` steps. Each version of the saved state words them in its own way."""

    node: Edited
    count: int
    inner: Any


def original_count(node: Node, gaps: Gaps, parent: Node, count: int) -> int:
    """How many steps of the parent the node's first `count` come from."""
    epochs, last = node.in_epochs(count - 1)
    return min(epochs * (parent.size or 0) + int(gaps.original(last)) + 1, LIMIT)
