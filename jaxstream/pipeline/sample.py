"""Some of the rows, or all of them in another order."""

from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.gather.pieces import Pieces
from jaxstream.order.arrays import matches
from jaxstream.pipeline.node import Hits, Node, Places, Query, Usage, scaled
from jaxstream.samplers.plain import SequentialSampler
from jaxstream.samplers.sampler import NoInverse, Sampler, drawn_at, positions_of, summary_of

_SCAN = 1 << 16  # Draws that `find` looks through at a time.


class Sampled(Node):
    def __init__(self, parent: Node, sampler: Sampler) -> None:
        self.parents, self.sampler, self.size = [parent], sampler, len(sampler)

    @property
    def reshuffles(self) -> bool:
        """Whether the order is drawn anew in each epoch."""
        options = summary_of(self.sampler)
        while isinstance(options, dict):
            if "seed" in options and options.get("shuffle", True) and options.get("reshuffle_each_epoch", True):
                return True
            options = options["source"]
        return False

    def shift(self, number: int) -> int | None:
        if isinstance(self.sampler, SequentialSampler) and isinstance(self.sampler.source, int):
            return -self.sampler.start_index
        return None

    def plan(self, places: Places) -> Pieces:
        return self.parent.plan(places.moved(drawn_at(self.sampler, places.position, places.order_epoch)))

    def history(self, count: int) -> dict[str, Any]:
        epochs = -(-count // max(self.end, 1))
        return {"sampler": summary_of(self.sampler), "of": self.parent.history(min(epochs * self.parent.end, LIMIT))}

    def usage(self, count: int) -> Usage:
        return scaled(self.parent.usage(self.parent.end), count / max(self.parent.end, 1))

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        hits = self.parent.look_up(query, source, epochs, 0, self.parent.end)
        if not len(hits.turn) or not self.end:
            return Hits.join([])
        try:
            which, positions = positions_of(self.sampler, hits.position, epochs[hits.turn])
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
            drawn = drawn_at(self.sampler, position + start, epochs[turn])
            near = np.flatnonzero(np.isin(drawn, sought))
            which, hit = matches(keys, turn[near] * len(sought) + np.searchsorted(sought, drawn[near]))
            found.append(hits.where(order[hit])._replace(position=position[near[which]] + start))
        return Hits.join(found)

    def __repr__(self) -> str:
        return f"{self.parent!r}.sample({self.sampler!r})"


class Split(Node):
    """One part of a split."""

    def __init__(self, parent: Node, span: range) -> None:
        self.parents, self.span, self.size = [parent], span, len(span)

    @property
    def block_starts(self) -> range | None:
        if (starts := self.parent.block_starts) is None:
            return None
        return range(min((starts.start - self.span.start) % starts.step, self.end), self.end, starts.step)

    @property
    def group_edges(self) -> Array | None:
        edges = self.parent.group_edges
        return None if edges is None else np.unique(np.clip(edges - self.span.start, 0, self.end))

    def shift(self, number: int) -> int | None:
        return -self.span.start

    def plan(self, places: Places) -> Pieces:
        return self.parent.plan(Places(places.position + self.span.start, places.epoch, np.zeros_like(places.epoch)))

    def history(self, count: int) -> dict[str, Any]:
        part, wrapped = f"rows {self.span.start} to {self.span.stop}", self.wrapped(count, whole=self.parent.size)
        return {"part": part, **wrapped, "of": self.parent.history(self.span.stop)}

    def usage(self, count: int) -> Usage:
        usage = self.parent.usage(self.span.stop) - self.parent.usage(self.span.start)
        return scaled(usage, count / max(self.end, 1))

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        span = self.span.start + start, self.span.start + stop
        hits = self.parent.look_up(query, source, np.zeros(1, np.int64), *span)
        return Hits.in_every_epoch(epochs, hits.position - self.span.start, hits.document)

    def __repr__(self) -> str:
        return f"{self.parent!r}[{self.span.start}:{self.span.stop}]"
