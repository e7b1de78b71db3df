"""Rows in another order: sampled, repeated or split."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.order.arrays import matches
from jaxstream.order.ramp import Ramp
from jaxstream.order.sampler import NoInverse, Sampler
from jaxstream.rows.base import Rows
from jaxstream.rows.node import Hits, Places, Query, Usage, scaled
from jaxstream.rows.plan import Plan
from jaxstream.rows.repeating import Repeating

_SCAN = 1 << 16


class RepeatedRows(Repeating, Rows):
    def _plan(self, places: Places) -> Plan:
        return self._parent._plan(self._inner(places))

    def _check_batch(self, sizes: Ramp) -> None:
        self._parent._check_batch(sizes)


@dataclass(frozen=True, eq=False)
class Sampled(Rows):
    parent: Rows
    sampler: Sampler

    @property
    def _size(self) -> int:
        return len(self.sampler)

    def _plan(self, places: Places) -> Plan:
        return self.parent._plan(places.moved(self.sampler._at(places.position, places.order_epoch)))

    def _history(self, count: int) -> dict[str, Any]:
        epochs = -(-count // max(len(self), 1))
        return {"sampler": self.sampler._summary, "of": self.parent._history(min(epochs * len(self.parent), LIMIT))}

    def _usage(self, count: int) -> Usage:
        return scaled(self.parent._usage(len(self.parent)), count / max(len(self.parent), 1))

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        hits = self.parent._find(query, source, epochs, 0, len(self.parent))
        if not len(hits.turn) or not len(self):
            return Hits.join([])
        try:
            which, positions = self.sampler._invert(hits.position, epochs[hits.turn])
        except NoInverse:
            if not query.may_scan:
                raise
            query.scanned = True
            return self._scan(hits, epochs, start, stop)
        return hits.where(which)._replace(position=positions)

    def _scan(self, hits: Hits, epochs: Array, start: int, stop: int) -> Hits:
        sought, numbers = np.unique(hits.position, return_inverse=True)
        keys = hits.turn * len(sought) + numbers
        order = np.argsort(keys)
        keys, found, total = keys[order], [], len(epochs) * (stop - start)
        for first in range(0, total, _SCAN):
            turn, position = np.divmod(np.arange(first, min(first + _SCAN, total)), stop - start)
            drawn = self.sampler._at(position + start, epochs[turn])
            near = np.flatnonzero(np.isin(drawn, sought))
            which, hit = matches(keys, turn[near] * len(sought) + np.searchsorted(sought, drawn[near]))
            found.append(hits.where(order[hit])._replace(position=position[near[which]] + start))
        return Hits.join(found)

    def __repr__(self) -> str:
        return f"{self.parent!r}.sample({self.sampler!r})"


@dataclass(frozen=True, eq=False)
class Part(Rows):
    parent: Rows
    span: range

    @property
    def _size(self) -> int:
        return len(self.span)

    @property
    def _group_edges(self) -> Array | None:
        edges = self.parent._group_edges
        return None if edges is None else np.unique(np.clip(edges - self.span.start, 0, len(self)))

    def _plan(self, places: Places) -> Plan:
        return self.parent._plan(Places(places.position + self.span.start, places.epoch, np.zeros_like(places.epoch)))

    def _history(self, count: int) -> dict[str, Any]:
        part, wrapped = f"rows {self.span.start} to {self.span.stop}", self._wrapped(count, whole=self.parent._size)
        return {"part": part, **wrapped, "of": self.parent._history(self.span.stop)}

    def _usage(self, count: int) -> Usage:
        usage = self.parent._usage(self.span.stop) - self.parent._usage(self.span.start)
        return scaled(usage, count / max(len(self), 1))

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        span = self.span.start + start, self.span.start + stop
        hits = self.parent._find(query, source, np.zeros(1, np.int64), *span).between(*span)
        return Hits.in_every_epoch(epochs, hits.position - self.span.start, hits.document)

    def __repr__(self) -> str:
        return f"{self.parent!r}[{self.span.start}:{self.span.stop}]"
