"""The rule `starved-source`: each source of a mixture must get about its share, and all its rows their turn."""

import numpy as np

from jaxstream import rules
from jaxstream.pipeline.mixed import Mixed
from jaxstream.pipeline.node import Node

# The rounding of a schedule's periods is refused once it has cost a source both this many rows and this share of them.
_FEWEST_ROWS = 8
_SMALLEST_SHARE = 0.1


def check_shares(mixture: Mixed) -> None:
    """Refuses a schedule whose periods are so short that rounding each one's shares adds up.

    A seed prevents that, except by streams, where it moves the roundings between the streams but keeps their sum.
    """
    starts = mixture.order.starts
    if (mixture.seed is not None and not mixture.streams) or len(mixture.schedule) < 2 or len(starts) < 2:
        return
    weights = np.array(mixture.order.weights[:-1], float)
    due = np.diff(starts) @ (weights / weights.sum(axis=1, keepdims=True))
    tolerance = np.maximum(_FEWEST_ROWS, _SMALLEST_SHARE * due)
    if mixture.streams:
        tolerance = np.maximum(tolerance, 6 * np.sqrt(due))  # The streams' counts vary at most as independent draws do.
    if (2 * (weights > 0).sum(axis=0) <= tolerance).all():  # A period's rounding is about 2 rows at most.
        return
    given = mixture.order.counts(starts[-1])
    for number in np.flatnonzero(abs(given - due) > tolerance).tolist():
        if given[number] < mixture.parents[number].end:
            remedy = (
                "make the periods longer" if mixture.streams else "give mix() a seed, as in seed=0, or longer periods"
            )
            rules.refuse(
                "starved-source",
                f"the schedule's periods are too short for a regular pattern, so source {mixture.names[number]!r} "
                f"would get {given[number]} turns in them where {due[number]:.0f} are due; {remedy}",
            )


def check_repeat_reads_all(once: Node) -> None:
    """Refuses to repeat rows or batches that leave out the same part of a mixture's source in every epoch."""
    if once.traits.never_read:
        rules.refuse(
            "starved-source",
            f"{once.traits.never_read}; shuffle and repeat each source before you mix them, or give mix() stop='all'",
        )
