"""Batches with some steps skipped, or some documents masked."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.masking import Masks, masked
from jaxstream.gather.origins import Origins, origins_of
from jaxstream.gather.pieces import FILLER, MASKED, Pieces
from jaxstream.order.gaps import Gaps
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.node import Node, ParentSpan, Places
from jaxstream.pipeline.traits import MASKED_ROWS, MASKED_SLOTS, Traits

_LISTED_SPANS = 256  # Past so many skipped runs, `spans` gives one that covers them all.


@dataclass(frozen=True)
class Mask:
    documents: Array
    from_step: int
    """The first step at which they are masked, as the user counted it: among the steps of the edits before."""
    source: str
    since: tuple[int, int]
    """The same moment, as (epoch, step) of the batches with no edit."""


@dataclass(frozen=True, eq=False, repr=False)
class Edited(Node):
    """Any number of skips and masks in a row, as one node. A batch costs the same however many there are."""

    edits: tuple[Gaps | Mask, ...] = ()
    """In the order in which they were made. A skip is the gaps that it leaves."""
    gaps: Gaps = field(default_factory=Gaps)
    """What all the skips leave out together."""

    def edited(self, edit: Gaps | Mask) -> "Edited":
        """Returns these batches with one more edit."""
        if isinstance(edit, Mask):
            return replace(self, edits=(*self.edits, edit))
        edits = (*self.edits, edit)
        if self.edits and isinstance(self.edits[-1], Gaps):  # So a state restores however the skips were written.
            edits = (*self.edits[:-1], self.edits[-1].then(edit))
        return replace(self, edits=edits, gaps=self.gaps.then(edit))

    def mask(self, documents: Array, from_step: int, source: str) -> "Edited":
        traits = self.parent.traits
        marks = [*sorted(traits.weights | traits.marks), traits.mask_field]
        if not self._by_slots and any(spec.keys().isdisjoint(marks) for spec in self.specs()):
            fields = " or ".join(map(repr, marks))
            raise ValueError(f"documents are masked through {fields}, which these batches lack; keep one of them too")
        epoch, step = self.in_epochs(from_step)
        return self.edited(Mask(documents, from_step, source, (epoch, int(self.gaps.original(step)))))

    @cached_property
    def _by_slots(self) -> bool:
        """Whether some field shows a masked slot. Otherwise only the mark of real rows can show a mask."""
        if self.parent.traits.has_own_marks():
            return True
        return all("weights" in spec and len(spec["weights"].shape) == 2 for spec in self.parent.specs())

    @cached_property
    def masks(self) -> dict[str, tuple[Array, Array]]:
        """For each source, its masked documents, ascending, and the step from which each is masked."""
        masks = [edit for edit in self.edits if isinstance(edit, Mask)]
        within, _ = self.gaps.remaining(np.array([mask.since[1] for mask in masks], np.int64))
        by_source: dict[str, list[Array]] = {}
        for mask, step in zip(masks, within.tolist(), strict=True):
            since = np.full(len(mask.documents), mask.since[0] * (self.size or 0) + step)
            by_source.setdefault(mask.source, []).append(np.stack([mask.documents, since]))
        tables = {}
        for source, parts in sorted(by_source.items()):
            documents, steps = np.hstack(parts)
            earliest_first = np.argsort(steps, kind="stable")
            documents, first = np.unique(documents[earliest_first], return_index=True)
            if len(documents):
                tables[source] = (documents, steps[earliest_first[first]])
        return tables

    def _entries(self, pieces: Pieces, origins: Origins, now: Array) -> Array:
        """Returns the piece, the document and the three columns of `Masks`, for each masked one among the origins."""
        documents, steps = self.masks[origins.name]
        numbers = origins.number
        found = np.minimum(documents.searchsorted(numbers), len(documents) - 1)
        hit = (documents[found] == numbers) & (steps[found] <= now[pieces.place[origins.piece]])
        which = origins.piece[hit]
        if origins.slots is None or not self._by_slots or not _shows_masks(pieces, which):
            masks = Masks.of_rows(len(which))
        else:
            masks = Masks.of_slots(origins.slots[0][hit], origins.slots[1][hit])
        return np.stack([which, numbers[hit], *masks])

    @cached_property
    def size(self) -> int | None:
        return None if self.parent.size is None else self.parent.size - self.gaps.count

    def plan(self, places: Places) -> Pieces:
        pieces = self.parent.plan(places.moved(self.gaps.original(places.position)))
        now = places.epoch * (self.size or 0) + places.position
        begun = {source: steps.min() for source, (_, steps) in self.masks.items() if steps.min() <= now.max()}
        if not begun:
            return pieces
        if not self._by_slots:  # Then only the mark of real rows can show a mask, an earlier one too.
            due = (now[pieces.place] >= min(begun.values())) & (pieces.status == MASKED)
            pieces = replace(pieces, status=np.where(due, FILLER, pieces.status))
        entries = [self._entries(pieces, origins, now) for origins in origins_of(pieces, begun)]
        if not entries:
            return pieces
        which, documents, *masks = np.hstack(entries)
        return masked(pieces, which, Masks(*masks), documents)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if start >= stop:
            return Hits.join([])
        first, last = self.gaps.original(np.array([start, stop - 1])).tolist()
        hits = self.parent.look_up(query, source, epochs, first, last + 1)
        positions, kept = self.gaps.remaining(hits.position)
        return hits.at(positions).where(kept)

    def history(self, count: int) -> Any:
        return EditHistory(self, count, self.parent.history(original_count(self, self.gaps, self.parent, count)))

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        if start >= stop:
            return []
        first, last = self.gaps.original(np.array([start, stop - 1])).tolist()
        low, high = self.gaps.runs[:, 0].searchsorted([first, last])
        if high - low > _LISTED_SPANS:
            return [ParentSpan(self.parent, first, last + 1, times=(stop - start) / (last + 1 - first))]
        edges = [first, *self.gaps.runs[low:high].ravel().tolist(), last + 1]
        return [ParentSpan(self.parent, *run) for run in zip(edges[::2], edges[1::2], strict=True)]

    @cached_property
    def traits(self) -> Traits:
        below = self.parent.traits
        if below.raw:
            jumps, _ = self.gaps.remaining(np.union1d(self.gaps.runs[:, 0], np.array(below.jumps, np.int64)))
            below = replace(below, jumps=tuple(np.unique(jumps).tolist()))
        if not any(isinstance(edit, Mask) and len(edit.documents) for edit in self.edits):
            return below
        return replace(
            below, hidden=below.hidden | {MASKED_SLOTS if self._by_slots and below.segmented else MASKED_ROWS}
        )

    def __repr__(self) -> str:
        return repr(self.parent) + "".join(
            f".skip(<{edit.count} steps>)"
            if isinstance(edit, Gaps)
            else f".mask_documents(<{len(edit.documents)} documents>, from_step={edit.from_step})"
            for edit in self.edits
        )


def _shows_masks(pieces: Pieces, which: Array) -> bool:
    """Returns whether the rows of these pieces, which have one source, show which of their slots are masked."""
    return not len(which) or pieces.uses[pieces.use[which[0]]].shows_masks()


@dataclass(frozen=True)
class EditHistory:
    """The edits that decide the first `count` steps. Each version of the saved state words them in its own way."""

    node: Edited
    count: int
    inner: Any


def original_count(node: Node, gaps: Gaps, parent: Node, count: int) -> int:
    """Returns how many steps of the parent the node's first `count` come from."""
    epochs, last = node.in_epochs(count - 1)
    return min(epochs * (parent.size or 0) + int(gaps.original(last)) + 1, LIMIT)
