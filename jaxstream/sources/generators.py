"""Notices users' code that draws from a random generator which no saved step can put back."""

import contextlib
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from jaxstream import rules
from jaxstream.perprocess import per_process

Result = TypeVar("Result")

_DEPTH = 4  # How far into a function's captured values, and theirs, generators are looked for.
_ATTEMPTS = 3  # The first call may import something that draws, and another thread may draw during one.
_WIDTH = 64  # How many of any one value's parts are looked at.


def _parts(value: Any) -> Iterable[Any]:
    """Returns the values that a function or another object holds, without running any of its code."""
    if inspect.isfunction(value):
        parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                parts.append(cell.cell_contents)
        return parts + [value.__globals__.get(name) for name in value.__code__.co_names]
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isbuiltin(value):
        return [value.__self__]
    if type(value) is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    if type(value) in (list, tuple):
        return value
    if inspect.ismodule(value) or inspect.isclass(value):
        return ()
    if type(value) is dict:
        return value.values()
    try:
        return object.__getattribute__(value, "__dict__").values()
    except AttributeError:
        return ()


def held_by(values: Iterable[Any]) -> Iterator[Any]:
    """Yields these values, and those near them that they hold."""
    level = list(values)
    seen = set(map(id, level))
    for _ in range(_DEPTH + 1):
        yield from level
        found = {id(part): part for value in level for part in islice(_parts(value), _WIDTH)}
        level = [part for key, part in found.items() if key not in seen]
        seen.update(found)


def _reader_of(value: Any) -> Callable[[], Any] | None:
    """Returns a function that gives the state of a random generator, or None if the value is not one."""
    kind = type(value)
    if issubclass(kind, np.random.Generator):
        return lambda: repr(value.bit_generator.state)
    if issubclass(kind, np.random.RandomState):
        return functools.partial(_legacy_state, value)
    if kind is random.Random:
        return value.getstate
    if kind.__name__ == "Generator" and kind.__module__.startswith("torch"):
        return lambda: value.get_state().numpy().tobytes()
    return None


def _legacy_state(generator: Any) -> list[Any]:
    state = generator.get_state(legacy=False)
    return [state, *(np.asarray(part).tobytes() for part in state.pop("state").values())]


def _states(code: Iterable[Any]) -> dict[str, Any]:
    """Returns the states of the global generators and of those that the code holds, under words that name them."""
    states = {
        "the global generator of np.random": _legacy_state(np.random),
        "the global generator of random": random.getstate(),
        "a generator that it holds": [read() for read in filter(None, map(_reader_of, code))],
    }
    get_state = getattr(sys.modules.get("torch"), "get_rng_state", None)
    if get_state:
        states["the global generator of torch"] = get_state().numpy().tobytes()
    return states


class DrawWatch:
    """Refuses the code `what` if it draws from a generator that lasts from one row to the next.

    Another thread's draws look the same, so it is used where there are unlikely to be any: while batches are being
    defined, and in worker processes.
    """

    def __init__(self, what: str, code: Iterable[Any]) -> None:
        self._what = what
        self._code = tuple(code)
        self._seeds_itself = False
        self.active = rules.applies("impure")

    @per_process
    def _generators(self) -> list[Any]:
        return [value for value in held_by(self._code) if _reader_of(value)]

    def run(self, call: Callable[[], Result]) -> Result:
        """Returns what the call gives. If it moves a generator, it is called again to see whether it also seeds it."""
        if self._seeds_itself or not self.active or not rules.applies("impure"):
            return call()
        states = _states(self._generators)
        for attempt in range(_ATTEMPTS):
            before = states
            result = call()
            states = _states(self._generators)
            moved = [name for name in before if before[name] != states[name]]
            if not moved:
                self._seeds_itself = attempt > 0
                return result
        self.refuse(f"draws from {moved[0]}")
        return result

    def refuse(self, fault: str) -> None:
        rules.refuse(
            "impure",
            f"{self._what} {fault}, so hosts and restarts would get other batches; use random_map(fn, seed), and "
            "draw only from the generator that it passes",
        )
