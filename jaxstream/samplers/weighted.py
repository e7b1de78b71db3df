"""Draws in proportion to weights."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import groups
from jaxstream.order.hashing import keyed, unit
from jaxstream.order.memo import Memo
from jaxstream.samplers.sampler import Sampler
from jaxstream.saved import samplers as saved

_CHUNK = 1 << 15


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WeightedRandomSampler(Sampler, kind=saved.WEIGHTED):
    """Draws records at random in proportion to their weights, anew in each epoch.

    With replacement, the sampler keeps 16 bytes a weight, and a draw is a binary search. Without, each epoch sorts all
    the weights once, on every host, which takes up to 44 bytes a weight with the last two orders, which are kept.

    Args:
        source: The number of records, or another sampler, whose output this one then picks from.
        weights: A finite number, 0 or more, for each position of `source`. They need not add up to 1. A position whose
            weight is 0, or that lies past the last weight, is never drawn.
        replacement: If true, the draws are independent, so a record may come many times. If false, each draw is made
            among the records that this epoch has not drawn yet.
        seed: An integer from 0 to 2**64 - 1 that chooses the draws.
        num_samples: The number of draws in an epoch. By default it is the size of `source` with replacement, and the
            number of positive weights without. Without replacement it is capped at the number of weights.

    Raises:
        ValueError: A weight is negative or not finite, none is positive, or there are more weights than records. Or,
            without replacement, `num_samples` could only be met by drawing a record whose weight is 0.

    Examples:
        >>> js.WeightedRandomSampler(3, weights=[0, 1, 0], num_samples=4).epoch(0).tolist()
        [1, 1, 1, 1]
    """

    weights: Any
    replacement: bool = True
    seed: int = 0
    _orders: Memo = field(init=False, default_factory=Memo)

    def _prepare(self) -> int:
        weights = np.array(self.weights, np.float64)
        if weights.ndim != 1 or not len(weights):
            raise ValueError(f"weights must be a flat, non-empty sequence, not of shape {weights.shape}")
        if len(weights) > self._source_size:
            raise ValueError(f"there are {len(weights)} weights for {self._source_size} records; give no more")
        if not (weights.min() >= 0 and weights.max() < np.inf):
            bad = np.argmin(np.isfinite(weights) & (weights >= 0))
            raise ValueError(f"weight {bad} is {weights[bad]}; weights must be finite and not negative")
        positive = int(np.count_nonzero(weights))
        if not positive:
            raise ValueError("no weight is positive; give at least one that is")
        weights.flags.writeable = False
        self._set(weights=weights)
        if self.replacement:
            return self.num_samples or self._source_size
        if positive < min(self.num_samples or 0, len(weights)):
            raise ValueError(
                f"cannot draw {self.num_samples} samples without replacement from {positive} positive "
                "weights; lower num_samples or pass replacement=True"
            )
        return self._capped(positive)

    def _draws_twice(self) -> bool:
        return self.replacement

    @cached_property
    def _cumulative(self) -> Array:
        scaled = self.weights / self.weights.max()  # So that the sum cannot overflow.
        return np.cumsum(scaled, out=scaled)

    def _draw(self, positions: Array, epochs: Array) -> Array:
        if self.replacement:
            points = unit(keyed(self.seed, "weighted", epochs, positions)) * self._cumulative[-1]
            return np.searchsorted(self._cumulative, points, "left")
        drawn = np.empty(len(positions), np.int64)
        for epoch, members in groups(epochs):
            drawn[members] = self._orders.get(epoch, self._race)[positions[members]]
        return drawn

    def _race(self, epoch: int) -> Array:
        """Returns the records by their time in an exponential race, which equals drawing without replacement."""
        times = np.full(len(self.weights), np.inf)
        for start in range(0, len(times), _CHUNK):
            runners = start + np.flatnonzero(self.weights[start : start + _CHUNK])
            waits = -_log(unit(keyed(self.seed, "race", epoch, runners)))
            times[runners] = _log(waits) - _log(self.weights[runners])
        return np.argsort(times, kind="stable")[: len(self)]


def _log(x: Array) -> Array:
    """Returns ln x from + - * / alone. The last bit of `np.log` varies by processor, and hosts must agree."""
    fraction, exponent = np.frexp(x)
    low = fraction < 0.75
    fraction = np.where(low, 2 * fraction, fraction)
    z = (fraction - 1) / (fraction + 1)
    square = z * z
    series = np.zeros_like(z)
    for odd in range(19, 0, -2):
        series = series * square + 1 / odd
    return 2 * z * series + (exponent - low) * 0.6931471805599453
