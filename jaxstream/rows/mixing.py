"""Mixing, which is the same arithmetic for rows and for batches."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.order.arrays import groups, matches
from jaxstream.order.mixture import MixtureOrder
from jaxstream.rows.node import Hits, Node, Places, Query, Usage, scaled
from jaxstream.rows.plan import Origins, Spec


def under(name: str, inner: str) -> str:
    """The name of a source inside a nested mixture."""
    return f"{name}/{inner}" if inner else name


def renamed(origins: Origins, name: str) -> Origins:
    return replace(origins, source=under(name, origins.source))


def check_agree(specs: Mapping[str, Mapping[str, Spec]], shapes: bool, what: str = "source") -> None:
    """Refuses specs that differ in fields, dtypes or ranks, and if `shapes`, in shapes."""
    (first, model), *others = specs.items()
    for name, spec in others:
        for field in sorted((model.keys() | spec.keys()) - {"source_id"}):
            if field not in spec or field not in model:
                has, lacks = (first, name) if field in model else (name, first)
                raise ValueError(f"{what} {has!r} has the field {field!r}, and {what} {lacks!r} does not")
            ours, theirs = spec[field], model[field]
            if ours.dtype != theirs.dtype or len(ours.shape) != len(theirs.shape) or (shapes and ours != theirs):
                raise ValueError(
                    f"field {field!r} is {ours.dtype}{list(ours.shape)} in {what} {name!r}, "
                    f"but {theirs.dtype}{list(theirs.shape)} in {what} {first!r}"
                )


class Mixing(Node):
    """When a finite mixture is repeated, its finite sources start a new epoch and its endless ones carry on."""

    def __init__(
        self, sources: Mapping[str, Any], schedule: dict[int, list[Fraction]], stop: str, seed: int | None
    ) -> None:
        self.names, self.sources = list(sources), list(sources.values())
        self._seed = seed
        self._order = MixtureOrder([source._size for source in self.sources], schedule, stop, seed)

    @property
    def _size(self) -> int | None:
        return self._order.length

    @property
    def _parents(self) -> Sequence[Node]:
        return self.sources

    def _dealt(self, places: Places) -> Iterator[tuple[int, Array, Places]]:
        """(source number, which of the places it fills, its own places), for each source that fills any."""
        numbers, ranks = self._order.at(places.position)
        for number, members in groups(numbers):
            inner = Places(ranks[members], places.epoch[members], places.order_epoch[members])
            if self._size is not None and self.sources[number]._size is None:
                inner = Places.first_epoch(inner.position + inner.order_epoch * self._order.totals[number])
            yield number, members, inner

    def _history(self, count: int) -> dict[str, Any]:
        epochs, rest = self._in_epochs(count - 1)
        counts = self._order.counts(rest + 1).tolist()
        sources: dict[str, dict[str, Any]] = {}
        for number, (name, source) in enumerate(zip(self.names, self.sources, strict=True)):
            total = int(self._order.totals[number])
            if counts[number] or (epochs and total):
                reached = min(epochs * (source._size or total) + counts[number], LIMIT)
                sources[name] = {"source_id": number, "of": source._history(reached)}
                sources[name].update({"length": source._size} if epochs else {})
        if list(sources) == self.names[:1] and not epochs:  # So a run on one source can become a mixture later.
            return sources[self.names[0]]["of"]
        stages = self._order.history(count, self.names)
        return {"mixture": stages, "seed": self._seed, "sources": sources, **self._wrapped(count)}

    def _usage(self, count: int) -> Usage:
        epochs, rest = self._in_epochs(count)
        usage: Usage = Counter()
        parts = zip(
            self.names, self.sources, self._order.totals.tolist(), self._order.counts(rest).tolist(), strict=True
        )
        for name, source, total, last in parts:
            drawn = source._usage(last) + (scaled(source._usage(total), epochs) if epochs else Counter())
            usage.update({(under(name, inner), leaf): rows for (inner, leaf), rows in drawn.items()})
        return usage

    def _sources(self) -> dict[str, list[Node]]:
        pairs = zip(self.names, self.sources, strict=True)
        return {under(name, inner): leaves for name, source in pairs for inner, leaves in source._sources().items()}

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        parts = []
        for number, (name, node) in enumerate(zip(self.names, self.sources, strict=True)):
            if source != name and not source.startswith(f"{name}/"):
                continue
            inner = source[len(name) + 1 :]
            if inner not in node._sources():
                continue
            low, high = (int(self._order.counts(position)[number]) for position in (start, stop))
            if self._size is None or node._size is not None:
                hits = node._find(query, inner, epochs, low, high).between(low, high)
            else:
                total = int(self._order.totals[number])
                span = int(epochs.min()) * total + low, int(epochs.max()) * total + high
                hits = node._find(query, inner, np.zeros(1, np.int64), *span).between(*span)
                by_epoch = np.argsort(epochs)
                which, turn = matches(epochs[by_epoch], hits.position // max(total, 1))
                hits = hits.where(which)._replace(turn=by_epoch[turn], position=hits.position[which] % max(total, 1))
            parts.append(hits._replace(position=self._order.position(number, hits.position)))
        return Hits.join(parts)

    def __repr__(self) -> str:
        return f"mix({', '.join(self.names[:8])}{', ...' if len(self.names) > 8 else ''})"
