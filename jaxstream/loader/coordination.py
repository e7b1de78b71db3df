"""Meetings of hosts in the key-value store of JAX's coordination service.

A collective would hang if one host did not come. Here a host waits for a few seconds at most, and makes a handful of
requests however many hosts there are. JAX has no public way to this store, so this file has our one private import.
"""

import contextlib
import json
import time
from typing import Any

import jax
from jax._src import distributed

PATIENCE = 5.0
"""How many seconds a host waits for the others."""

_unattended: set[str] = set()  # The series in which this host has waited in vain, and will not wait again.


def is_available() -> bool:
    """Returns whether this job has several hosts that `jax.distributed.initialize` has connected."""
    return jax.distributed.is_initialized() and jax.process_count() > 1


class Meeting:
    """One of a series of meetings of `size` hosts. It ends with one verdict for them all, which never changes.

    A host that comes late is still compared with the earlier ones, unless the meeting is `punctual`.
    """

    def __init__(self, series: str, number: int, size: int, *, punctual: bool) -> None:
        self._series = series
        self._folder = f"jaxstream/{series}/{number}"
        self._size = size
        self._punctual = punctual
        self._client: Any = distributed.global_state.client

    def first(self, name: str, value: str) -> str:
        """Offers a value, and returns the first that any host has offered under this name."""
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another host came first.
            self._client.key_value_set(f"{self._folder}/{name}", value)
        return self._client.key_value_try_get(f"{self._folder}/{name}")

    def vote(self, objection: str | None) -> None:
        """Gives this host's answer. The verdict is the first objection, or None if the last host too has none."""
        if objection is not None:
            self.first("verdict", json.dumps(objection))
        elif self._client.key_value_increment(f"{self._folder}/content", 1) == self._size:
            self.first("verdict", json.dumps(None))

    def verdict(self, deadline: float) -> str | None:
        """Waits until a time of `time.monotonic`. Returns the objection, or None if there is none by then."""
        key = f"{self._folder}/verdict"
        milliseconds = int(1000 * (deadline - time.monotonic()))
        try:
            if milliseconds <= 0 or self._series in _unattended:
                return json.loads(self._client.key_value_try_get(key))
            return json.loads(self._client.blocking_key_value_get(key, milliseconds))
        except jax.errors.JaxRuntimeError:  # There is no verdict yet.
            _unattended.add(self._series)
            return json.loads(self.first("verdict", json.dumps(None))) if self._punctual else None
