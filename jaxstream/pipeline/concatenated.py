"""Rows end to end."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces, under
from jaxstream.order.arrays import groups
from jaxstream.pipeline.agreement import check_rows_agree, mismatch_of
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.node import Node, ParentSpan, Places, Specs, distinct, leaves
from jaxstream.pipeline.traits import Traits, joined
from jaxstream.sources.source import Source


def identity_of(source: Source) -> Hashable:
    """Returns a value that is equal for sources that are known to hold the same records."""
    return source if source.fingerprint == "unknown" else (len(source), source.fingerprint)


def _numbering_of(layout: Node) -> Hashable:
    """Returns a value that is equal for layouts in which a number names the same document or record."""
    numberings: list[Hashable] = []
    for traits in (leaf.traits for leaf in leaves(layout)):
        numberings += [corpus.numbering for corpus in traits.corpora] or map(identity_of, traits.sources)
    return tuple(numberings)


@dataclass(frozen=True, eq=False, repr=False)
class Concatenated(Node):
    """Each part is in the epoch that the whole is in."""

    def __post_init__(self) -> None:
        for number, part in enumerate(self.parents[:-1]):
            if part.size is None:
                raise ValueError(f"part {number} is endless, so the next would never come; repeat after concat")
        checks.integer("the number of rows", self._starts[-1] + (self.parents[-1].size or 0))
        check_rows_agree(self.numbered, "part")
        if len({"source_id" in spec for spec in self._all_specs}) > 1:
            raise ValueError(
                "only some parts have the field 'source_id'; give it to the rest with mix({\"name\": rows}, ...)"
            )

    @property
    def numbered(self) -> dict[str, Node]:
        return {str(number): part for number, part in enumerate(self.parents)}

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(part.end for part in self.parents[:-1])]

    @cached_property
    def _names(self) -> list[str]:
        """The parts' names as sources. A document's number must say which one it is, so they have names where it
        would not."""
        by_name: dict[str, list[Node]] = {}
        for part in self.parents:
            for name, layouts in part.traits.layouts.items():
                by_name.setdefault(name, []).extend(layout for layout in layouts if layout.end)
        shared = (layouts for layouts in by_name.values() if len(layouts) > 1)
        ambiguous = any(len(set(map(_numbering_of, layouts))) > 1 for layouts in shared)
        return list(self.numbered) if ambiguous else [""] * len(self.parents)

    @cached_property
    def _all_specs(self) -> Specs:
        used = [part for part in self.parents if part.end] or self.parents[:1]
        return distinct(spec for part in used for spec in part.specs())

    def _block_edges(self) -> Array | None:
        edges = [np.array([*self._starts, self.end])]
        for part, start in zip(self.parents, self._starts, strict=True):
            if part.end:
                own = part.traits.edges(part.end)
                if own is None:
                    return None
                edges.append(own + start)
        return np.unique(np.concatenate(edges))

    @cached_property
    def size(self) -> int | None:
        last = self.parents[-1].size
        return None if last is None else self._starts[-1] + last

    def specs(self, within: range | None = None) -> Specs:
        return self._all_specs

    def plan(self, places: Places) -> Pieces:
        tables = []
        for number, members in groups(np.searchsorted(self._starts, places.position, "right") - 1):
            pieces = self.parents[number].plan(places[members].moved(places.position[members] - self._starts[number]))
            uses = tuple(replace(use, name=under(self._names[number], use.name)) for use in pieces.uses)
            tables.append((members, replace(pieces, uses=uses)))
        return Pieces.interleave(tables)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        found = []
        for first, span in zip(self._starts, self.spans(start, stop), strict=True):
            for inner in span.parent.traits.layouts:
                if span.start < span.stop and under(span.name, inner) == source:
                    hits = span.parent.look_up(query, inner, epochs, span.start, span.stop)
                    found.append(hits.at(hits.position + first))
        return Hits.join(found)

    def history(self, count: int) -> Any:
        epochs, last = self.in_epochs(count - 1)
        parts: dict[str, Any] = {}
        for number, (start, span) in enumerate(zip(self._starts, self.spans(0, last + 1), strict=True)):
            reached = min(epochs * span.parent.end + span.stop, LIMIT)
            if reached:
                parts[f"part {number}"] = {"from row": start, "of": span.parent.history(reached)}
        if list(parts) == ["part 0"] and not epochs:  # So a run on some rows can be given more of them later.
            return parts["part 0"]["of"]
        return {"concat": parts, **self.wrapped(count)}

    def spans(self, start: int, stop: int) -> list[ParentSpan]:
        spans = []
        for part, first, name in zip(self.parents, self._starts, self._names, strict=True):
            low = min(max(start - first, 0), part.end)
            high = min(max(stop - first, 0), part.end)
            spans.append(ParentSpan(part, low, high, name=name))
        return spans

    @cached_property
    def traits(self) -> Traits:
        used = [part.traits.shifted(start) for part, start in zip(self.parents, self._starts, strict=True) if part.end]
        whole = joined([part.traits for part in self.parents], used, self._names)
        mismatch = whole.mismatch or mismatch_of(self.numbered, "part")
        return replace(whole, block_edges=self._block_edges(), mismatch=mismatch)

    def __repr__(self) -> str:
        more = ", ..." if len(self.parents) > 4 else ""
        parts = [part.__repr__() for part in self.parents[:4]]  # `repr` would take twice the stack for each level.
        return f"concat([{', '.join(parts)}{more}])"
