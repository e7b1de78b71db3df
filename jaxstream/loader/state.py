"""The saved state: a step, and all that decided the steps before it."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxstream import checks
from jaxstream.loader import version1
from jaxstream.loader.description import changed_paths, describe, differences
from jaxstream.order import ORDER_VERSION
from jaxstream.order.arrays import digest
from jaxstream.pipeline.node import Node, leaves
from jaxstream.pipeline.visits import first_free_step
from jaxstream.saved import schemas
from jaxstream.saved.states import FEW_ROWS, FORMAT, VERSION, comparable


def state_at(batches: Node, step: int) -> dict[str, Any]:
    """Returns the state of a loader that will give `step` next."""
    counted = version1.description(batches, step, quick=True)
    definition = counted or describe(batches, step)
    return {
        "format": FORMAT,
        "version": 1 if counted else VERSION,
        "order": ORDER_VERSION,
        "step": step,
        "definition": definition,
        "checksum": _checksum(step, definition),
    }


def step_from(batches: Node, state: Mapping[str, Any]) -> int:
    """Returns the state's step, if these batches would have given the same steps before it."""
    schemas.check_format("the state", state, FORMAT, VERSION)
    if state.get("order") != ORDER_VERSION:
        order = reprlib.repr(state.get("order"))
        raise ValueError(f"the state has data order {order}, not {ORDER_VERSION}; upgrade jaxstream")
    step = checks.integer("the state's step", state.get("step"))
    if not _is_intact(state, step):
        raise ValueError("the state is damaged or was edited; to start from a step of your choice, pass start_step")
    taken = min(batches.end, step)
    counted = version1.description(batches, taken, quick=False) if state["version"] == 1 else None
    now = comparable(counted or describe(batches, taken), state["definition"])
    if FEW_ROWS in json.dumps(now) and FEW_ROWS not in json.dumps(state["definition"]):
        now = _with_former_fingerprints(batches, now)
    changes = [f"these batches end at step {batches.size}"] if taken < step else []
    if now != state["definition"]:
        changes.append(differences(state["definition"], now, "was", "is"))
    if any(changes):
        remedy = _remedy(batches, step, changed_paths(state["definition"], now))
        raise ValueError(
            f"cannot restore step {step}, because the steps before it would differ: {'; '.join(changes)}. {remedy}. "
            f"start_step={step} would go on with no check, but may repeat or skip rows"
        )
    return step


def _remedy(batches: Node, step: int, changed: list[str]) -> str:
    free = first_free_step(batches, step)
    skipped = " (what comes before a skip counts the skipped steps too)" if free > step else ""
    if any("mixture.from position" in path for path in changed):
        how = f"keep mix's old weights, and give it schedule={{{free}: new_weights}} and batch_size"
    else:
        how = f"use a schedule, or then(new_batches, at={free})"
    return f"Undo the change, or make it begin at step {free} or later{skipped}: {how}"


def _with_former_fingerprints(batches: Node, definition: Any) -> Any:
    text = json.dumps(definition)
    for source in (source for leaf in leaves(batches) for source in leaf.traits.sources):
        if source.fingerprint.endswith(FEW_ROWS) and source.fingerprint in text:
            text = text.replace(source.fingerprint, source.former_fingerprint)
    return json.loads(text)


def _checksum(step: int, definition: Any) -> str:
    return digest(str(step), json.dumps(definition, sort_keys=True))[:12]


def _is_intact(state: Mapping[str, Any], step: int) -> bool:
    try:
        return bool(state.get("checksum") == _checksum(step, state["definition"]))
    except (KeyError, TypeError, ValueError, RecursionError):  # Its definition is not the JSON that was saved.
        return False
