"""Weights as exact fractions."""

import math
from collections.abc import Iterable
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any


def exact_weight(name: str, value: Any) -> Fraction:
    """Returns the weight as it was written: 0.7 is 7/10, so that 0.7 : 0.3 and 70 : 30 split alike."""
    try:
        if isinstance(value, str):
            raise ValueError
        weight = Fraction(str(value))
    except ValueError:
        raise ValueError(f"{name} is {value!r}; it must be a finite number") from None
    if weight < 0:
        raise ValueError(f"{name} is {value!r}; it must not be negative")
    return weight


def normalised(weights: list[Fraction]) -> list[Fraction]:
    total = sum(weights)
    if not total:
        raise ValueError("no weight is positive; give at least one that is")
    return [weight / total for weight in weights]


def shares(weights: Iterable[Any]) -> list[Fraction]:
    """Returns the weights as exact fractions of 1."""
    return normalised([exact_weight(f"weight {i}", weight) for i, weight in enumerate(weights)])


def split_ranges(size: int, weights: Iterable[Any]) -> list[range]:
    """Cuts [0, size) into one contiguous range per weight. Halves round up.

    >>> [len(part) for part in split_ranges(10, [25, 25, 25, 25])]
    [3, 2, 3, 2]
    """
    ends = [math.floor(size * share + Fraction(1, 2)) for share in accumulate(shares(weights))]
    return [range(start, stop) for start, stop in pairwise([0, *ends])]
