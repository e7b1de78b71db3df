"""Which source fills each position of a mixture, through changes of weights and sources that run out."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.order.arrays import groups, stable_order
from jaxstream.order.hashing import keyed
from jaxstream.order.interleave import Interleave

BLOCK = 4096
"""A seed shuffles the interleaving within blocks of this many positions."""

_NONE = Fraction(0)
_AT_ONCE = 16  # Blocks laid out in one go: enough to spread NumPy's call costs, few enough to stay in cache.


@dataclass(frozen=True, eq=False)
class Period:
    """A stretch with fixed weights, which ends at a schedule's next entry or where a source runs out.

    Positions and counts here start from the period's own start.
    """

    start: int
    before: Array
    """Each source's count in the earlier periods."""
    weights: list[Fraction]
    tree: Interleave
    reach: int
    """How long the period could go on before a source runs out."""
    seed: int | None

    def _blocks(self, blocks: Array) -> tuple[Array, Array]:
        """Returns the source and rank at every position of these blocks, as [blocks, BLOCK].

        Only the sources trade places; ranks are dealt out afterwards, so each source keeps its own order. The
        shuffle ends where a source runs out and ignores later periods, so adding one never changes the past.
        """
        assert self.seed is not None
        first = blocks * BLOCK
        size = np.minimum(self.reach - first, BLOCK)
        earlier, later = np.split(self.tree.counts(np.concatenate([first, first + size])), 2)
        counts = np.column_stack([later - earlier, BLOCK - size])  # The last column pads a short block.
        labels = np.tile(np.arange(counts.shape[1], dtype=np.uint16), len(blocks))
        labels = np.repeat(labels, counts.ravel())
        slot = np.arange(BLOCK, dtype=np.uint64)
        scores = keyed(self.seed, "mixture", self.start, blocks[:, None], slot)
        scores = scores >> np.uint64(13) << np.uint64(12) | slot  # Distinct, so any sort agrees.
        scores[slot >= size[:, None].astype(np.uint64)] |= np.uint64(2**63)
        scores.sort(axis=1)
        base = np.arange(len(blocks))[:, None] * BLOCK
        sources = labels[(scores & np.uint64(BLOCK - 1)).view(np.int64) + base]
        shift = np.column_stack([earlier, size]) - (np.cumsum(counts, axis=1) - counts)
        in_order = np.repeat(shift.ravel(), counts.ravel()).reshape(-1, BLOCK) + np.arange(BLOCK)
        ranks = np.empty(sources.size, np.int64)
        ranks[stable_order(sources) + base] = in_order
        return sources, ranks.reshape(sources.shape)

    def _laid_out(self, positions: Array) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Yields (members, their lines, sources, ranks) for a few of the blocks that hold these positions at a time."""
        blocks, lines = np.unique(positions // BLOCK, return_inverse=True)
        for chunk, members in groups(lines // _AT_ONCE):
            sources, ranks = self._blocks(blocks[chunk * _AT_ONCE : (chunk + 1) * _AT_ONCE])
            yield members, lines[members] % _AT_ONCE, sources, ranks

    def at(self, positions: Array) -> tuple[Array, Array]:
        """Returns the source of each position, and how many earlier positions that source has had."""
        if self.seed is None:
            return self.tree.at(positions)
        source, rank = np.empty((2, len(positions)), np.int64)
        for members, lines, sources, ranks in self._laid_out(positions):
            within = positions[members] % BLOCK
            source[members] = sources[lines, within]
            rank[members] = ranks[lines, within]
        return source, rank

    def counts(self, position: int) -> Array:
        """Returns each source's count before a position."""
        if self.seed is None or position >= self.reach or position % BLOCK == 0:
            return self.tree.counts(np.array([position]))[0]
        block, within = divmod(position, BLOCK)
        sources, _ = self._blocks(np.array([block]))
        return self.counts(block * BLOCK) + np.bincount(sources[0, :within], minlength=len(self.weights))

    def position(self, source: int, ranks: Array) -> Array:
        """Returns the position of each of one source's ranks."""
        positions = self.tree.position(source, ranks)
        if self.seed is not None:
            for members, _, sources, dealt in self._laid_out(positions):
                own = sources == source
                found = np.searchsorted(dealt[own], ranks[members])
                positions[members] += np.nonzero(own)[1][found] - positions[members] % BLOCK
        return positions


class MixtureOrder:
    """The source that fills each position, and the position in that source.

    `schedule` maps first positions to weights, and each period starts from the last one's counts. A source's size is
    None if it is endless.
    """

    def __init__(
        self, sizes: list[int | None], schedule: dict[int, list[Fraction]], stop: str, seed: int | None
    ) -> None:
        available = np.array([LIMIT if size is None else size for size in sizes])
        self.periods: list[Period] = []
        position = 0
        used = np.zeros(len(sizes), np.int64)
        starts = sorted(schedule)
        for start, end in zip(starts, [*starts[1:], LIMIT], strict=True):
            weights = schedule[start]
            while position < end:
                left = (available - used).tolist()
                if stop == "all":
                    weights = [weight if rest else _NONE for weight, rest in zip(weights, left, strict=True)]
                    if not any(weights):
                        break
                tree = Interleave(weights)
                # An endless source never runs out, whatever it has given so far.
                reach = tree.reach([LIMIT if size is None else n for size, n in zip(sizes, left, strict=True)])
                period = Period(position, used, weights, tree, reach, seed)
                self.periods.append(period)
                length = min(reach, end - position)
                position += length
                used = used + period.counts(length)  # A new array, since the period keeps the old one.
                if stop == "first":
                    break
            if stop == "first" and position < end:
                break
        self.length = None if position == LIMIT else position
        self.totals = used
        self._starts = np.array([period.start for period in self.periods])

    def at(self, positions: Array) -> tuple[Array, Array]:
        source, rank = np.empty((2, len(positions)), np.int64)
        for number, members in groups(np.searchsorted(self._starts, positions, "right") - 1):
            period = self.periods[number]
            source[members], within = period.at(positions[members] - period.start)
            rank[members] = within + period.before[source[members]]
        return source, rank

    def counts(self, position: int) -> Array:
        """Returns each source's count before `position`, which may lie in a later epoch of a finite mixture."""
        epochs, position = divmod(position, self.length) if self.length else (0, position)
        period = self.periods[np.searchsorted(self._starts, position, "right") - 1]
        return epochs * self.totals + period.before + period.counts(position - period.start)

    def bounds(self, start: int, stop: int) -> tuple[Array, Array]:
        """Returns, for each source, the range of its positions that [start, stop) take."""
        return self.counts(start), self.counts(stop)

    @property
    def starts(self) -> list[int]:
        """Each period's first position."""
        return [period.start for period in self.periods]

    @property
    def weights(self) -> list[list[Fraction]]:
        """Each period's weights."""
        return [period.weights for period in self.periods]

    def position(self, source: int, ranks: Array) -> Array:
        """Returns the position of each of one source's ranks, which must be below its total."""
        befores = np.array([period.before[source] for period in self.periods])
        positions = np.empty(len(ranks), np.int64)
        for number, members in groups(np.searchsorted(befores, ranks, "right") - 1):
            period = self.periods[number]
            positions[members] = period.start + period.position(source, ranks[members] - befores[number])
        return positions

    def history(self, count: int, names: list[str]) -> dict[str, Any]:
        """Returns what decides the first `count` positions, and nothing that only decides later ones."""
        count = min(count, self.length or LIMIT)
        history: dict[str, Any] = {}
        previous = [_NONE] * len(names)
        ends = [*self._starts[1:].tolist(), LIMIT]
        for period, end in zip(self.periods, ends, strict=True):
            if period.start >= count or period.start == end:
                continue
            # Only changes are listed, which keeps the state small as hundreds of sources run out in turn.
            changes = zip(names, period.weights, previous, strict=True)
            entry: dict[str, Any] = {"weights": {name: float(now) for name, now, was in changes if now != was}}
            last_block = period.reach // BLOCK * BLOCK
            if period.seed is not None and min(count, end) - period.start > last_block:
                entry["a source runs out at"] = period.start + period.reach
            history[f"from position {period.start}"] = entry
            previous = period.weights
        return history
