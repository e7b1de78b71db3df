"""A mixture by streams: position p is turn p // S of stream p % S, and each stream mixes the sources on its own."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.order.arrays import groups
from jaxstream.order.hashing import keyed
from jaxstream.order.interleave import Interleave
from jaxstream.order.memo import Memo
from jaxstream.order.permutation import permute

_KEPT_COUNTS = 1 << 23  # Of all periods together. Those of the periods between are worked out again.


class StreamMixtureOrder:
    """The source that fills each position, and the position in that source. The sources are endless.

    A stream's c-th row from a source is that source's position c x S + stream. So a row of the batch follows one
    stream of each source, and a host reads only those. The streams round their shares at different turns, which keeps
    the shares of every batch close to the weights.

    `schedule` maps first positions, which are multiples of `streams`, to weights.

    >>> order = StreamMixtureOrder({0: [Fraction(3, 4), Fraction(1, 4)]}, streams=4, seed=0)
    >>> sources, positions = order.at(np.arange(16))
    >>> sources.reshape(4, 4).sum(axis=1).tolist(), (positions % 4 == np.arange(16) % 4).all().item()
    ([1, 1, 1, 1], True)
    """

    length = None

    def __init__(self, schedule: Mapping[int, list[Fraction]], streams: int, seed: int) -> None:
        self.streams = streams
        self.starts = sorted(schedule)
        self.weights = [schedule[start] for start in self.starts]
        self._seed = seed
        self._first_turns = np.array(self.starts) // streams
        self._trees = [Interleave(weights) for weights in self.weights]
        sources = len(self.weights[0])
        self._keep_every = -(-len(self.starts) * streams * sources // _KEPT_COUNTS)
        self._kept = {0: np.zeros((streams, sources), np.int64)}
        self._recent_counts = Memo()
        self._recent_phases = Memo(8)

    @property
    def totals(self) -> Array:
        """About how many positions each source gives in all. It is 0 only for a source that has no weight."""
        lengths = np.diff([*self.starts, LIMIT]).tolist()
        by_source = zip(*self.weights, strict=True)
        return np.array([-(-sum(map(Fraction.__mul__, weights, lengths)) // 1) for weights in by_source])

    def _phases(self, period: int) -> Array:
        """Returns, for each node of the period's tree, a permutation of the fractions (i + 0.5) / S of 2**64."""

        def draw(period: int) -> Array:
            nodes = self._trees[period].inner_nodes
            keys = keyed(self._seed, "stream phases", self.starts[period], np.arange(nodes)).repeat(self.streams)
            ranks = permute(np.tile(np.arange(self.streams), nodes), self.streams, keys)
            return ((2 * ranks + 1).astype(np.uint64) * np.uint64(2**63 // self.streams)).reshape(nodes, self.streams)

        return self._recent_phases.get(period, draw)

    def _before(self, period: int) -> Array:
        """Returns how many rows each stream has had from each source when the period begins, as [streams, sources]."""
        return self._kept[period] if period in self._kept else self._recent_counts.get(period, self._count_up_to)

    def _count_up_to(self, period: int) -> Array:
        known = period
        while known not in self._kept:
            known -= 1
        counts = self._kept[known]
        for earlier in range(known, period):
            turns = np.full(self.streams, self._first_turns[earlier + 1] - self._first_turns[earlier])
            counts = counts + self._trees[earlier].counts(turns, self._phases(earlier))
            if (earlier + 1) % self._keep_every == 0:
                self._kept[earlier + 1] = counts
        return counts

    def _by_stream(self, position: int) -> Array:
        """Returns how many rows each stream has had from each source before a position, as [streams, sources]."""
        turn, ahead = divmod(position, self.streams)
        period = int(self._first_turns.searchsorted(turn, "right")) - 1
        turns = turn - self._first_turns[period] + (np.arange(self.streams) < ahead)
        return self._before(period) + self._trees[period].counts(turns, self._phases(period))

    def at(self, positions: Array) -> tuple[Array, Array]:
        turn, stream = np.divmod(positions, self.streams)
        source, rank = np.empty((2, len(positions)), np.int64)
        for period, members in groups(self._first_turns.searchsorted(turn, "right") - 1):
            own = stream[members]
            found, within = self._trees[period].at(turn[members] - self._first_turns[period], self._phases(period), own)
            source[members] = found
            rank[members] = within + self._before(period)[own, found]
        return source, rank * self.streams + stream

    def counts(self, position: int) -> Array:
        """Returns each source's count before a position."""
        return self._by_stream(position).sum(axis=0)

    def bounds(self, start: int, stop: int) -> tuple[Array, Array]:
        """Returns, for each source, a range that holds all of its positions that [start, stop) take."""
        stream = np.arange(self.streams)[:, None]
        low = self._by_stream(start)
        high = self._by_stream(stop)
        stops = np.where(high > low, (high - 1) * self.streams + stream + 1, 0).max(axis=0)
        starts = np.where(high > low, low * self.streams + stream, LIMIT).min(axis=0)
        return np.minimum(starts, stops), stops

    def position(self, source: int, positions: Array) -> Array:
        """Returns where these positions of a source come, which is the inverse of `at`. It is -1 for never."""
        rank, stream = np.divmod(positions, self.streams)
        found = np.full(len(positions), -1)
        waiting = np.arange(len(positions))
        for period, tree in enumerate(self._trees):
            due = np.ones(len(waiting), bool)
            if period + 1 < len(self._trees):
                due = rank[waiting] < self._before(period + 1)[stream[waiting], source]
            members = waiting[due]
            if len(members) and self.weights[period][source]:
                own = stream[members]
                turns = tree.position(
                    source, rank[members] - self._before(period)[own, source], self._phases(period)[:, own]
                )
                turns = np.minimum(turns + self._first_turns[period], LIMIT // self.streams + 1)
                found[members] = turns * self.streams + own
            waiting = waiting[~due]
            if not len(waiting):
                break
        return found

    def history(self, count: int, names: list[str]) -> dict[str, Any]:
        """Returns what decides the first `count` positions, and nothing that only decides later ones."""
        history: dict[str, Any] = {"streams": self.streams}
        previous = [Fraction(0)] * len(names)
        for start, weights in zip(self.starts, self.weights, strict=True):
            if start < count:
                changes = zip(names, weights, previous, strict=True)
                history[f"from position {start}"] = {
                    "weights": {name: float(now) for name, now, was in changes if now != was}
                }
                previous = weights
        return history
