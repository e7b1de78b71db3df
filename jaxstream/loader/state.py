"""The saved state: a step, and all that decided the steps before it."""

import json
import reprlib
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxstream import checks, stored
from jaxstream.loader import masks
from jaxstream.order import ORDER_VERSION
from jaxstream.order.arrays import digest
from jaxstream.pipeline.edits import EditHistory
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.repeat import TooManyEpochs

_FORMAT, _VERSION = "jaxstream-loader", 2
_SHOWN = 6


def _definition(batches: Node, steps: int, version: int, quick: bool = False) -> tuple[int, dict[str, Any]]:
    """A version, and what decides the first `steps` in its words. The versions differ only in how they word masks.

    It is version 2 where version 1 would count for too long, or if `quick`, for any time that a save would notice.
    """

    def worded(edits: EditHistory) -> Any:
        return masks.counted(edits, quick) if version == 1 else masks.summarised(edits)

    try:
        # A state saved before the first batch still vouches for the data, so it describes one step.
        return version, json.loads(json.dumps(batches.history(max(steps, 1)), default=worded))
    except TooManyEpochs:
        if version == 2:
            raise
        return _definition(batches, steps, 2)


def _seal(step: int, definition: Any) -> str:
    return digest(str(step), json.dumps(definition, sort_keys=True))[:12]


def _is_sealed(state: Mapping[str, Any], step: int) -> bool:
    try:
        return bool(state.get("checksum") == _seal(step, state["definition"]))
    except (KeyError, TypeError, ValueError, RecursionError):  # Its definition is not the JSON that was saved.
        return False


def state_at(batches: Node, step: int) -> dict[str, Any]:
    # Version 1 accepts more harmless changes, and every release restores it.
    version, definition = _definition(batches, step, 1, quick=True)
    return {
        "format": _FORMAT,
        "version": version,
        "order": ORDER_VERSION,
        "step": step,
        "definition": definition,
        "checksum": _seal(step, definition),
    }


def step_from(batches: Node, state: Mapping[str, Any]) -> int:
    """The state's step, if these batches would have given the same steps before it."""
    stored.check_format("the state", state, _FORMAT, _VERSION)
    if state.get("order") != ORDER_VERSION:
        order = reprlib.repr(state.get("order"))
        raise ValueError(f"the state has data order {order}, not {ORDER_VERSION}; upgrade jaxstream")
    step = checks.integer("the state's step", state.get("step"))
    if not _is_sealed(state, step):
        raise ValueError("the state is damaged or was edited; to start from a step of your choice, pass start_step")
    ended = batches.size is not None and batches.size < step
    _, now = _definition(batches, min(batches.end, step), state["version"])
    changes = "" if now == state["definition"] else _described(state["definition"], now, "was", "is")
    if ended:
        changes = f"these batches end at step {batches.size}" + (f"; {changes}" if changes else "")
    if changes:
        raise ValueError(
            f"cannot restore step {step}, because the steps before it would differ: {changes}. "
            f"Make the change begin at step {step} or later, or to go on all the same, pass start_step={step}"
        )
    return step


def _alike(one: Any, other: Any) -> bool:
    """Whether these describe layers of one kind."""
    return isinstance(one, dict) and isinstance(other, dict) and bool((one.keys() & other.keys()) - {"of", "seed"})


def _differences(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield ".".join(path), old, new
        return
    # Where one side has an extra layer, say so, rather than compare unlike layers all the way down.
    if not _alike(old, new):
        if _alike(old.get("of"), new):
            new = {"of": new}
        elif _alike(old, new.get("of")):
            old = {"of": old}
    for name in {**old, **new}:
        label = "data fingerprint" if name == "data" else name
        yield from _differences(old.get(name), new.get(name), path if name == "of" else (*path, label))


def _described(old: Any, new: Any, was: str, now: str) -> str:
    """The first few differences, as in "seed `was` 0 and `now` 1". A key that is absent equals one that is None."""

    def shown(value: Any) -> str:
        return "none" if value is None else textwrap.shorten(json.dumps(value), 120, placeholder=" ...")

    changes = [
        f"{path or 'the data'} {was} {shown(a)} and {now} {shown(b)}" for path, a, b in _differences(old, new, ())
    ]
    return "; ".join(changes[:_SHOWN] + [f"and {len(changes) - _SHOWN} more"] * (len(changes) > _SHOWN))


def check_hosts(batches: Node, step: int) -> None:
    """Every host sends its whole definition, and not a hash, so that the error can say what differs."""
    view = {"step": step, "num_steps": batches.size, "of": _definition(batches, batches.end, _VERSION)[1]}
    data = np.frombuffer(json.dumps({**view, "specs": repr(batches.specs)}, sort_keys=True).encode(), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    padded = np.pad(data, (0, longest - len(data)), constant_values=ord(" "))
    gathered = multihost_utils.process_allgather(padded).reshape(jax.process_count(), -1)
    views = [row.tobytes() for row in gathered]
    usual = views.index(Counter(views).most_common(1)[0][0])
    odd = [
        f"host {host} differs from host {usual}: "
        + _described(json.loads(views[usual]), json.loads(own), f"on host {usual} is", f"on host {host} is")
        for host, own in enumerate(views)
        if own != views[usual]
    ]
    if odd:
        raise ValueError("the hosts disagree. " + ". ".join(odd[:_SHOWN]))
