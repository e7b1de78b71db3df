"""Steps that are left out, and the numbering of those that remain."""

from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of


class Gaps:
    """Runs of steps that are left out, which may be given in any order and may overlap.

    `runs` is [n, 2] of (first, stop), ascending and apart.

    >>> Gaps([[5, 6], [1, 3], [2, 4]]).original(np.arange(4)).tolist()
    [0, 4, 6, 7]
    """

    def __init__(self, runs: Any = ()) -> None:
        edges = np.sort(np.array(runs, np.int64).reshape(-1, 2), axis=0)
        apart = np.flatnonzero(edges[1:, 0] > edges[:-1, 1])
        firsts = np.append(edges[:1, 0], edges[apart + 1, 0])
        stops = np.append(edges[apart, 1], edges[-1:, 1])
        self.runs = np.column_stack([firsts, stops])
        self._gone = offsets_of(stops - firsts)  # How many steps are left out before each run.
        self._seams = firsts - self._gone[:-1]  # How many steps remain before each run.
        self.count = int(self._gone[-1])

    def original(self, steps: Any) -> Any:
        """Returns what these remaining steps were numbered before."""
        return steps + self._gone[np.searchsorted(self._seams, steps, "right")]

    def remaining(self, steps: Array) -> tuple[Array, Array]:
        """Returns how many steps remain before each of these original ones, and whether it remains itself."""
        run, inside = np.divmod(np.searchsorted(self.runs.ravel(), steps, "right"), 2)
        return np.where(inside, np.append(self._seams, 0)[run], steps - self._gone[run]), inside == 0

    def before(self, steps: int) -> Array:
        """Returns the runs that lie before one of the first so many remaining steps."""
        return self.runs[self._seams < steps]

    def then(self, later: "Gaps") -> "Gaps":
        """Returns these gaps, and then `later` in the steps that remain."""
        return Gaps(np.concatenate([self.runs, self.original(later.runs - [0, 1]) + np.array([0, 1])]))
