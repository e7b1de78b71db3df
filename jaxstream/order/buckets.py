"""Bucket boundaries, and which records make up each step."""

from collections import deque
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of
from jaxstream.order.hashing import below, keyed
from jaxstream.order.permutation import permute, shuffled


def least_padding(widths: list[int], counts: list[int], buckets: int) -> list[int]:
    """Returns at most `buckets` boundaries that minimise the padding of counts[i] records of widths[i], ascending.

    cost[j] = min over i < j of previous[i] + widths[j - 1] * (total[j] - total[i]) is a lower envelope of
    lines queried left to right, so each added bucket takes linear time.

    >>> least_padding([2, 3, 9, 10], [5, 5, 5, 5], 2)
    [3, 10]
    """
    if len(widths) <= buckets:
        return widths
    total = offsets_of(counts).tolist()
    cost = [0] + [width * upto for width, upto in zip(widths, total[1:], strict=True)]
    cuts = []
    for _ in range(buckets - 1):
        previous = cost  # The least cost of each prefix of the widths, with one bucket fewer.
        cost = [0]
        cut = [0]  # Where the last bucket of each prefix starts.
        hull: deque[int] = deque()  # The lines of the lower envelope.
        for i, width in enumerate(widths):
            while len(hull) > 1:
                before = hull[-2]
                last = hull[-1]
                # Where the last line crosses the one before and the new one, over a common denominator.
                takes_over = (previous[last] - previous[before]) * (total[i] - total[last])
                gives_way = (previous[i] - previous[last]) * (total[last] - total[before])
                if takes_over < gives_way:
                    break
                hull.pop()
            hull.append(i)
            while len(hull) > 1 and (
                previous[hull[1]] - previous[hull[0]] <= width * (total[hull[1]] - total[hull[0]])
            ):
                hull.popleft()
            cost.append(previous[hull[0]] + width * (total[i + 1] - total[hull[0]]))
            cut.append(hull[0])
        cuts.append(cut)
    ends = [len(widths)]
    for cut in reversed(cuts):
        ends.append(cut[ends[-1]])
    return [widths[end - 1] for end in reversed(ends) if end]


class BucketOrder:
    """The bucket and the records of each step, for counts[b] > 0 records in batches of sizes[b].

    Records are named by rank, short to long. An epoch lines up each bucket's records, shuffled if there is a
    seed, and cuts that line into batches. Where carry[b], bucket b's last few records start the next bucket's
    first batch instead of a batch of their own that is mostly filler.
    """

    def __init__(self, counts: Array, sizes: Array, seed: int | None, carry: Array, replacement: bool) -> None:
        self.counts = counts
        self.sizes = sizes
        self.replacement = replacement
        self._seed = seed
        self._first_rank = offsets_of(counts)
        cuts = [0]
        for bucket, (end, size) in enumerate(zip(self._first_rank[1:].tolist(), sizes.tolist(), strict=True)):
            carries = bucket < len(carry) and carry[bucket] and end - cuts[-1] > size
            cuts.append(end - (end - cuts[-1]) % size if carries else end)
        self._cuts = np.array(cuts)
        self.batches = -(-np.diff(self._cuts) // sizes)
        self._first_batch = offsets_of(self.batches)
        self.steps = int(self._first_batch[-1])

    def history(self) -> dict[str, Any]:
        return {"seed": self._seed, "replacement": self.replacement, "records by bucket": np.diff(self._cuts).tolist()}

    def _batch(self, values: Array, epochs: Array, inverse: bool = False) -> Array:
        """Returns the batch that each step takes, or with `inverse`, the step of each batch."""
        if self._seed is None:
            return values
        return shuffled(values, self.steps, self._seed, "bucket steps", epochs, inverse)

    def _lined(self, values: Array, epochs: Array, inverse: bool = False) -> Array:
        """Returns the rank at each place in the epoch's line, or with `inverse`, the place of each rank."""
        if self._seed is None:
            return values
        bucket = np.searchsorted(self._first_rank, values, "right") - 1
        first = self._first_rank[bucket]
        key = keyed(self._seed, "bucket records", epochs, bucket)
        return first + permute(values - first, self.counts[bucket], key, inverse=inverse)

    def at(self, steps: Array, epochs: Array) -> tuple[Array, Array, Array]:
        """Returns each step's bucket, its number of records, and its `start`, which `ranks` takes."""
        if self.replacement:
            assert self._seed is not None
            drawn = below(keyed(self._seed, "bucket draw", steps), self._first_rank[-1])
            bucket = np.searchsorted(self._first_rank, drawn, "right") - 1
            return bucket, self.sizes[bucket], steps
        batch = self._batch(steps, epochs)
        bucket = np.searchsorted(self._first_batch, batch, "right") - 1
        start = self._cuts[bucket] + (batch - self._first_batch[bucket]) * self.sizes[bucket]
        return bucket, np.minimum(self.sizes[bucket], self._cuts[bucket + 1] - start), start

    def ranks(self, bucket: Array, start: Array, row: Array, epochs: Array) -> Array:
        """Returns the record in each of these rows, given its step's bucket and start. No other row is worked out."""
        if self.replacement:
            assert self._seed is not None
            return self._first_rank[bucket] + below(keyed(self._seed, "bucket rows", start, row), self.counts[bucket])
        return self._lined(start + row, epochs)

    def step_of(self, ranks: Array, epochs: Array) -> Array:
        """Returns the step that holds each rank in its epoch."""
        places = self._lined(ranks, epochs, inverse=True)
        bucket = np.searchsorted(self._cuts, places, "right") - 1
        batch = self._first_batch[bucket] + (places - self._cuts[bucket]) // self.sizes[bucket]
        return self._batch(batch, epochs, inverse=True)
