"""`mixture_weights`: weights from the sources' sizes, with a temperature and a cap on epochs."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from jaxstream.corpus.corpus import Corpus
from jaxstream.definitions.definition import Definition, node_of
from jaxstream.order.shares import exact_weight
from jaxstream.pipeline.node import Node


def mixture_weights(
    sizes: Mapping[str, Any], *, temperature: float = 1, max_epochs: float | None = None, budget: float | None = None
) -> dict[str, float]:
    """Works out weights for `mix` from the sizes of the sources.

    Each source weighs `size ** (1 / temperature)`. With `max_epochs`, a small source is capped, and the others share
    what it cannot give. A cap at an infinite temperature is the method known as UniMax.

    Args:
        sizes: A dict from each source's name to its size, all in one unit. A size is a number, a corpus (which counts
            its tokens), or rows or batches (which count their length, or one epoch's if they end with `repeat()`).
        temperature: 1 follows the sizes, a higher one favours the small sources, and `math.inf` weighs all alike.
        max_epochs: The most times that any source may be seen in the run. It needs `budget`.
        budget: The length of the run, in the unit of the sizes. It needs `max_epochs`.

    Returns:
        A dict from the names to weights that sum to 1. They are rounded to 10 digits, so that all hosts agree.

    Raises:
        ValueError: If `max_epochs` of every source would not fill the `budget`.

    Examples:
        >>> js.mixture_weights({"en": 900, "sw": 100}, temperature=2)
        {'en': 0.75, 'sw': 0.25}
        >>> js.mixture_weights({"en": 900, "sw": 100}, temperature=float("inf"), max_epochs=2, budget=1000)
        {'en': 0.8, 'sw': 0.2}
    """
    if not isinstance(sizes, Mapping):
        raise TypeError(f"sizes must be a dict keyed by the sources' names, not {sizes!r:.60}")
    if len({isinstance(size, Corpus) for size in sizes.values() if isinstance(size, Corpus | Definition)}) > 1:
        raise TypeError("a corpus counts tokens and rows count rows; give every source in the same unit")
    measured = {name: _size(name, given) for name, given in sizes.items()}
    left = {name: size for name, size in measured.items() if size}
    if not left:
        raise ValueError("every source is empty; give at least one size that is positive")
    power = 1 / _positive("temperature", temperature, finite=False)
    if (max_epochs is None) != (budget is None):
        raise ValueError("give max_epochs and budget together: the epochs of a source depend on the run's length")
    most = math.inf if max_epochs is None else _positive("max_epochs", max_epochs) / _positive("budget", budget)
    if sum(left.values()) * most < 1 - 1e-12:
        raise ValueError(
            f"{max_epochs} epochs of every source come to {sum(left.values()) * (max_epochs or 0):,.0f}, less than the "
            f"budget of {budget:,}; lower it, or raise max_epochs to {(budget or 0) / sum(left.values()):.4g} or more"
        )
    weights = dict.fromkeys(sizes, 0.0)
    while left:  # What a source cannot give goes to the others, which may bring more of them to their caps.
        largest = max(left.values())
        wanted = {name: (size / largest) ** power for name, size in left.items()}
        scale = (1 - math.fsum(weights.values())) / math.fsum(wanted.values())
        capped = {name: size * most for name, size in left.items() if wanted[name] * scale > size * most}
        settled = capped or {name: share * scale for name, share in wanted.items()}
        weights.update(settled)
        left = {name: size for name, size in left.items() if name not in settled}
    # Hosts' maths libraries may differ in the last bit of a power, and their mixtures must not.
    return {name: float(f"{weight:.10g}") for name, weight in weights.items()}


def _size(name: str, given: Any) -> float:
    if isinstance(given, Corpus):
        return given.num_tokens
    if not isinstance(given, Definition):
        return float(exact_weight(f"the size of source {name!r}", given))
    node = node_of(given)
    while node.size is None and _passes_on(node):
        node = node.parent
    if node.size is None:
        raise ValueError(f"source {name!r} has no epoch to measure; give its size as a number")
    return node.size


def _passes_on(node: Node) -> bool:
    """Returns whether a node gives the rows or the batches of one parent, and is no mixture."""
    above = node.traits
    below = node.parent.traits
    return len(node.parents) == 1 and (above.batched, above.layouts.keys()) == (below.batched, below.layouts.keys())


def _positive(name: str, value: Any, finite: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not float(value) > 0 or (finite and math.isinf(value)):
        raise ValueError(f"{name} is {value}; it must be positive{' and finite' * finite}")
    return float(value)
