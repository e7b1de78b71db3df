"""Tries users' functions on a row, to refuse those that depend on anything else, and to see which show masks."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.sources.fields import as_array, holds_fields, leaves_of
from jaxstream.sources.generators import DrawWatch, held_by

_GENERATOR_MAKERS = frozenset(("default_rng", "RandomState", "Random", "SystemRandom", "urandom"))
_COIN_FLIPS = 24  # A function that makes a generator may have left it unseeded, and may use it only to flip a coin.


def fields_of(row: Any) -> dict[str, Array]:
    """Returns a copy of a row as named arrays."""
    leaves = leaves_of(row, holds_fields)
    return {name: np.array(as_array(value, name, lambda: "the first record")) for name, value in leaves.items()}


def alike(one: Array, other: Array, tolerance: float) -> bool:
    """Returns whether two results are equal, but for the order in which sums were taken."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.dtype.kind in "fc":
        return np.allclose(one, other, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
    if one.dtype.hasobject:  # Other objects than text may have no equality but identity.
        return all(a == b for a, b in zip(one.flat, other.flat, strict=True) if isinstance(a, str | bytes))
    return one.tobytes() == other.tobytes()


def pure_result(watch: DrawWatch, functions: Iterable[Callable[..., Any]], call: Callable[[], Any]) -> Any:
    """Returns what the call gives, and refuses the functions in it if that is not the same each time."""
    result = watch.run(call)
    if result is None or not watch.active or not rules.applies("impure"):
        return result
    first = fields_of(result)
    code = (value.__code__ for value in held_by(functions) if inspect.isfunction(value))
    makes_generators = any(not _GENERATOR_MAKERS.isdisjoint(each.co_names) for each in code)
    for _ in range(_COIN_FLIPS if makes_generators else 1):
        again = fields_of(call())
        for name in first:
            if name not in again or not alike(first[name], again[name], 1e-5):
                watch.refuse(f"gives another {name!r} each time that it gets the same row")
    return result


def marks_between(plain: Mapping[str, Array], hidden: Mapping[str, Array], weights: Collection[str]) -> frozenset[str]:
    """Returns the fields of a function's result that differ when all its slots have been masked beforehand.

    There are none if it gives `weights` that do not, since a loss would count those.
    """
    numbers = [name for name in plain if name in hidden and not plain[name].dtype.hasobject]
    marks = frozenset(name for name in numbers if plain[name].tobytes() != hidden[name].tobytes())
    return marks if marks.issuperset(name for name in weights if name in plain) else frozenset()
