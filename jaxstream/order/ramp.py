"""Batch sizes, or lengths, that change at given steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array

MAX_BATCH = 2**24


class Ramp:
    """The positions of each step's rows, for one batch size or for {first step: size}.

    >>> ramp = Ramp({0: 2, 3: 8})
    >>> ramp.position(4), ramp.steps_for(15)
    (14, 5)
    """

    def __init__(self, size: int | Mapping[int, int], what: str = "batch size") -> None:
        given: Mapping[Any, Any] = size if isinstance(size, Mapping) else {0: size}
        periods = sorted(
            (checks.integer(f"a {what}'s first step", step), checks.integer(what, n, 1, MAX_BATCH))
            for step, n in given.items()
        )
        if not periods or periods[0][0]:
            raise ValueError(f"the {what}s {size!r} must start at step 0; add an entry for it")
        self.periods = [period for i, period in enumerate(periods) if i == 0 or period[1] != periods[i - 1][1]]
        self.first_steps, self.sizes = np.array(self.periods).T
        self._first_positions = np.array([min(self.position(step), LIMIT) for step, _ in self.periods])

    def position(self, step: int) -> int:
        """Returns how many rows come before `step`."""
        ends = [first for first, _ in self.periods[1:]] + [step]
        spans = zip(self.periods, ends, strict=True)
        return sum(size * max(min(end, step) - first, 0) for (first, size), end in spans)

    def period(self, steps: Array) -> Array:
        """Returns the number of each step's entry in `periods`, which are (first step, size)."""
        return np.searchsorted(self.first_steps, steps, "right") - 1

    def positions(self, steps: Array) -> Array:
        period = self.period(steps)
        return self._first_positions[period] + (steps - self.first_steps[period]) * self.sizes[period]

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """Returns the step and the row of each position."""
        period = np.searchsorted(self._first_positions, positions, "right") - 1
        steps, rows = np.divmod(positions - self._first_positions[period], self.sizes[period])
        return self.first_steps[period] + steps, rows

    def steps_for(self, rows: int, whole: bool = False) -> int:
        """Returns how many steps so many rows make. With `whole`, a last, partial step does not count."""
        steps, rest = self.locate(np.array([rows]))
        return int(steps[0]) + bool(rest[0] and not whole)

    def __repr__(self) -> str:
        return repr(dict(self.periods) if len(self.periods) > 1 else self.periods[0][1])
