"""The rule `starved-source`: each source of a mixture must get about its share, and all its rows their turn."""

import numpy as np

from jaxstream import rules
from jaxstream.pipeline.mixed import Mixed
from jaxstream.pipeline.node import Node

# The rounding of a schedule's stages is refused once it has cost a source both this many rows and this share of them.
_FEWEST_ROWS = 8
_SMALLEST_SHARE = 0.1


def check_shares(mixture: Mixed) -> None:
    """Refuses a schedule whose stages are so short that rounding each one's shares adds up. A seed prevents that."""
    stages = mixture.order.stages
    if mixture.seed is not None or len(mixture.schedule) < 2 or len(stages) < 2:
        return
    weights = np.array([stage.weights for stage in stages[:-1]], float)
    lengths = np.diff([stage.start for stage in stages])
    due = lengths @ (weights / weights.sum(axis=1, keepdims=True))
    given = stages[-1].before
    for name, source, ought, got in zip(mixture.names, mixture.parents, due, given, strict=True):
        if got < source.end and abs(got - ought) > max(_FEWEST_ROWS, _SMALLEST_SHARE * ought):
            rules.refuse(
                "starved-source",
                f"the schedule's stages are too short for a regular pattern, so source {name!r} would get {got} turns "
                f"in them where {ought:.0f} are due; give mix() a seed, as in seed=0, or make the stages longer",
            )


def check_repeat_reads_all(once: Node) -> None:
    """Refuses to repeat rows or batches that leave out the same part of a mixture's source in every epoch."""
    if once.traits.never_read:
        rules.refuse(
            "starved-source",
            f"{once.traits.never_read}; shuffle and repeat each source before you mix them, or give mix() stop='all'",
        )
