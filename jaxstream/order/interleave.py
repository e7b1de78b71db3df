"""Interleaving by fixed weights, in closed form: no counter is kept."""

import heapq
import math
from fractions import Fraction

import numpy as np

from jaxstream.checks import LIMIT, Array

_ONE = 2**64
_HALF = np.uint64(2**63)
_LOW = np.uint64(2**32 - 1)
_SHIFT = np.uint64(32)


class Interleave:
    """An order of sources, made by sending positions down a Huffman tree of their weights.

    Of the first n positions that reach a node, round(n x ratio) go to its lighter child. A source's error is
    the sum of those roundings, each scaled by its share of the node. Shares in such a tree shrink at least as
    fast as 1, 1, 1/2, 1/3, 1/5, ..., so every count stays within 1.7 of exact.

    A node's phase is what it adds before it rounds down, as a fraction of 2**64. It is a half, unless `phases` gives
    a row of them for each of the `inner_nodes`.
    """

    def __init__(self, weights: list[Fraction]) -> None:
        self.sources = len(weights)
        scale = math.lcm(*(weight.denominator for weight in weights))
        heap = [(w.numerator * (scale // w.denominator), source) for source, w in enumerate(weights) if w]
        heapq.heapify(heap)
        nodes = [(0, 0, 0)] * self.sources  # Each is (left, right, ratio), and the sources are the first.
        while len(heap) > 1:
            light, left = heapq.heappop(heap)
            heavy, right = heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, len(nodes)))
            nodes.append((left, right, max(light * _ONE // (light + heavy), 1)))
        self.inner_nodes = len(nodes) - self.sources
        self._root = heap[0][1]
        self._left = np.array([left for left, _, _ in nodes])
        self._right = np.array([right for _, right, _ in nodes])
        self._ratio = np.array([ratio for _, _, ratio in nodes], np.uint64)

    def at(self, positions: Array, phases: Array | None = None, columns: Array | None = None) -> tuple[Array, Array]:
        """Returns the source of each position, and how many earlier positions that source has had.

        Position i takes the column `columns[i]` of the phases.
        """
        node = np.full(len(positions), self._root)
        rank = positions.astype(np.uint64)
        active = np.flatnonzero(node >= self.sources)
        while len(active):
            here = node[active]
            seen = rank[active]
            ratio = self._ratio[here]
            phase = _HALF if phases is None or columns is None else phases[here - self.sources, columns[active]]
            went_left, fraction = _rounded_product(seen, ratio, phase)
            goes_left = fraction + ratio < fraction  # The rounded product steps up when its fraction wraps.
            rank[active] = np.where(goes_left, went_left, seen - went_left)
            child = np.where(goes_left, self._left[here], self._right[here])
            node[active] = child
            active = active[child >= self.sources]
        return node, rank.view(np.int64)

    def counts(self, positions: Array, phases: Array | None = None) -> Array:
        """Returns each source's count before each position, as [positions, sources]. Each has a column of phases."""
        counts = np.zeros((len(self._ratio), len(positions)), np.uint64)
        counts[self._root] = positions
        level = np.array([self._root])
        level = level[level >= self.sources]
        while len(level):
            left = self._left[level]
            right = self._right[level]
            phase = _HALF if phases is None else phases[level - self.sources]
            counts[left] = _rounded_product(counts[level], self._ratio[level, None], phase)[0]
            counts[right] = counts[level] - counts[left]
            children = np.concatenate([left, right])
            level = children[children >= self.sources]
        return counts[: self.sources].T.astype(np.int64)

    def reach(self, sizes: list[int]) -> int:
        """Returns how many positions pass before a source would be asked for more than its size."""
        reach = list(sizes)
        inner = (part[self.sources :].tolist() for part in (self._left, self._right, self._ratio))
        for left, right, ratio in zip(*inner, strict=True):
            by_left = (reach[left] * _ONE + _ONE // 2 - 1) // ratio
            by_right = (reach[right] * _ONE + _ONE // 2) // (_ONE - ratio)
            reach.append(min(by_left, by_right, LIMIT))
        return reach[self._root]

    def position(self, source: int, ranks: Array, phases: Array | None = None) -> Array:
        """Returns the position of each of one source's ranks, as the inverse of `at`. Each has a column of phases."""
        places = ranks.astype(object)  # Python integers: the products need 128 bits.
        node = source
        while node != self._root:
            inner = slice(self.sources, None)
            parent = self.sources + int(np.argmax((self._left[inner] == node) | (self._right[inner] == node)))
            ratio = int(self._ratio[parent])
            phase = _ONE // 2 if phases is None else phases[parent - self.sources].astype(object)
            if self._left[parent] == node:
                places = (places * _ONE + (_ONE - phase - 1)) // ratio
            else:
                places = (places * _ONE + phase) // (_ONE - ratio)
            node = parent
        return np.minimum(places, LIMIT).astype(np.int64)


def _rounded_product(n: Array, ratio: Array, phase: Array | np.uint64) -> tuple[Array, Array]:
    """Returns the high and low 64 bits of n x ratio + phase."""
    n_high = n >> _SHIFT
    n_low = n & _LOW
    r_high = ratio >> _SHIFT
    r_low = ratio & _LOW
    middle = n_high * r_low + (n_low * r_low >> _SHIFT)
    high = n_high * r_high + (middle >> _SHIFT) + (n_low * r_high + (middle & _LOW) >> _SHIFT)
    low = n * ratio
    fraction = low + phase
    return high + (fraction < low), fraction
