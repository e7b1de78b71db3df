"""Notices users' code that draws from a global random generator, which no saved step can put back."""

import logging
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

log = logging.getLogger("jaxstream")


def _states() -> dict[str, Any]:
    numpy = np.random.get_state(legacy=False)
    inner = [value.tobytes() if isinstance(value, np.ndarray) else value for value in numpy.pop("state").values()]
    states = {"np.random": (numpy, inner), "random": random.getstate()}
    if get_state := getattr(sys.modules.get("torch"), "get_rng_state", None):
        states["torch"] = get_state().numpy().tobytes()
    return states


class DrawWatch:
    """Warns once about `what`. Another thread's draws look the same, so it is used where there are unlikely to be
    any: while batches are being defined, and in worker processes."""

    def __init__(self, what: str) -> None:
        self._what, self._warned = what, False

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = {} if self._warned else _states()
        yield
        after = _states() if before else {}
        if moved := [name for name in before if before[name] != after[name]]:
            self._warned = True
            log.warning(
                "%s draws from the global generator of %s, so workers and hosts may repeat each other's draws, and a "
                "restart gives other batches; use random_map(fn, seed), and draw from the generator that it passes",
                self._what,
                " and ".join(moved),
                extra={"once": True},
            )
