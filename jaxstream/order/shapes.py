"""Buckets for records with several lengths. A shape is a width for each, and holds the records that fit them all.

Lengths come as [fields, records], and shapes as [shapes, fields].
"""

import functools

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.order.buckets import least_padding

MAX_SHAPES = 128
_MAIN_MARKS = 256  # How many candidate widths the field with the most slots has.
_OTHER_MARKS = 128  # How many combinations of candidate widths the other fields have between them.


def first_fit(lengths: Array, shapes: Array) -> Array:
    """Returns the first shape that holds each record, or `len(shapes)` if none does. One field's shapes must rise."""
    if len(lengths) == 1:
        return np.searchsorted(shapes[:, 0], lengths[0])
    found = np.full(lengths.shape[1], len(shapes))
    for number in reversed(range(len(shapes))):
        found[(lengths <= shapes[number, :, None]).all(axis=0)] = number
    return found


def tightened(lengths: Array, bucket: Array, count: int) -> Array:
    """Returns, for each of `count` buckets, the least shape that holds its records."""
    shapes = np.ones((len(lengths), count + 1), np.int64)
    for widths, values in zip(shapes, lengths, strict=True):
        np.maximum.at(widths, bucket, values)
    return shapes.T[:count]


def least_padded(lengths: Array, counts: Array, weights: Array, most: int, marks: int) -> Array:
    """Returns at most `most` shapes with little padding for counts[i] records of lengths[:, i], the smallest first.

    A shape's size is the sum of its widths times their `weights`. With one field the padding is the least there is,
    among `marks` candidate widths. With more, the problem is hard, and this is the better of two local optima.

    >>> least_padded(np.array([[2, 3, 9, 10], [8, 7, 1, 2]]), np.ones(4, int), np.array([1, 1]), 2, 100).tolist()
    [[3, 8], [10, 2]]
    """
    if not len(counts):
        return np.empty((0, len(lengths)), np.int64)
    lengths = np.maximum(lengths, 1)
    if len(lengths) == 1:
        grid = _Grid(lengths, counts, weights, [marks])
        return np.array(least_padding(grid.marks[0].tolist(), grid.counts.tolist(), most))[:, None]
    main = int(np.argmax(lengths @ counts * weights))
    others = max(n for n in range(1, _OTHER_MARKS + 1) if n ** (len(lengths) - 1) <= _OTHER_MARKS)
    grid = _Grid(lengths, counts, weights, [_MAIN_MARKS if field == main else others for field in range(len(lengths))])
    corners = min((grid.improved(start, most) for start in (grid.strips(main, most), [])), key=grid.slots)
    shapes = np.array([[own[at] for own, at in zip(grid.marks, corner, strict=True)] for corner in corners])
    while True:  # A tighter shape may change the order of sizes, and so which shape holds a record first.
        shapes = shapes[np.argsort(shapes @ weights, kind="stable")]
        used, bucket = np.unique(first_fit(lengths, shapes), return_inverse=True)
        loose = shapes
        shapes = tightened(lengths, bucket, len(used))
        if np.array_equal(loose, shapes):
            return shapes


def _marks(values: Array, counts: Array, most: int) -> Array:
    """Returns at most so many of the values, with the largest. Half follow the records, and half are evenly apart."""
    distinct, which = np.unique(values, return_inverse=True)
    if len(distinct) <= most:
        return distinct
    total = np.cumsum(np.bincount(which, counts).astype(np.int64))
    parts = (most + 1) // 2
    steps = np.arange(1, parts + 1)
    even = distinct[0] + (distinct[-1] - distinct[0]) * steps // parts
    return distinct[np.union1d(total.searchsorted(total[-1] * steps // parts), distinct.searchsorted(even))]


Corner = tuple[int, ...]


class _Grid:
    """The records, counted in cells between candidate widths. A corner is a cell, and the shape that just holds it."""

    def __init__(self, lengths: Array, counts: Array, weights: Array, marks: list[int]) -> None:
        self.marks = [_marks(values, counts, most) for values, most in zip(lengths, marks, strict=True)]
        self.counts = np.zeros([len(own) for own in self.marks], np.int64)
        np.add.at(self.counts, tuple(map(np.searchsorted, self.marks, lengths)), counts)
        self._sizes = functools.reduce(np.add.outer, map(np.multiply, self.marks, weights))
        self._top: Corner = tuple(len(own) - 1 for own in self.marks)

    def strips(self, field: int, most: int) -> list[Corner]:
        """Returns the best shapes that differ in that field alone."""
        own = self.marks[field]
        counts = np.moveaxis(self.counts, field, 0).reshape(len(own), -1).sum(1)
        ends = own.searchsorted(least_padding(own.tolist(), counts.tolist(), most)).tolist()
        return [(*self._top[:field], end, *self._top[field + 1 :]) for end in ends]

    def _costs(self, corners: list[Corner]) -> Array:
        """Returns, for each cell, the size of the smallest of these shapes that holds it."""
        costs = np.full(self.counts.shape, LIMIT)
        for corner in sorted(corners, key=self._sizes.item, reverse=True):
            costs[tuple(slice(at + 1) for at in corner)] = self._sizes[corner]
        return costs

    def slots(self, corners: list[Corner]) -> int:
        return int((self._costs(corners) * self.counts).sum())

    def _best_beside(self, corners: list[Corner]) -> Corner:
        """Returns the shape that saves most if it is added to these. It must hold what they do not."""
        costs = self._costs(corners)
        left = np.nonzero((costs == LIMIT) & (self.counts > 0))
        change = self._sizes * self.counts[left].sum()
        for size in {self._sizes.item(corner) for corner in corners}:
            held = functools.reduce(np.cumsum, range(costs.ndim), self.counts * (costs == size))
            change -= held * np.maximum(size - self._sizes, 0)
        least = [int(cells.max(initial=0)) for cells in left]
        allowed = change[tuple(slice(at, None) for at in least)]
        return tuple((np.array(np.unravel_index(allowed.argmin(), allowed.shape)) + least).tolist())

    def improved(self, corners: list[Corner], most: int) -> list[Corner]:
        """Adds shapes until there are `most`, and then swaps each in turn for the best that could take its place."""
        while len(corners) < most:
            corners = [*corners, self._best_beside(corners)]
        for _ in range(max(2048 // most**2, 1)):
            before = self.slots(corners)
            for _ in range(most):
                corners = [*corners[1:], self._best_beside(corners[1:])]
            if self.slots(corners) == before:
                break
        return corners
