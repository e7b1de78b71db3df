"""The description of a definition that a state holds, as JSON, and how two descriptions differ.

The keys that are written here are a stored format.
"""

import json
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.order.gaps import Gaps
from jaxstream.pipeline.edits import EditHistory
from jaxstream.pipeline.node import Node

MOST_SHOWN = 6
"""How many differences a message lists."""


def describe(
    batches: Node, steps: int, describe_edits: Callable[[EditHistory], Any] | None = None, *, fingerprints: bool = True
) -> dict[str, Any]:
    """Returns all that decides the first `steps`. By default skips and masks are in the newest version's words.

    A history is JSON, but for its edits and its sources. A source is known by its fingerprint, which may read data.
    """

    def as_json(part: Any) -> Any:
        if isinstance(part, EditHistory):
            return (describe_edits or _describe_edits)(part)
        return part.fingerprint if fingerprints else None

    history = batches.history(max(steps, 1))  # A state saved before the first batch still vouches for the data.
    return json.loads(json.dumps(history, default=as_json))


def _describe_edits(edits: EditHistory) -> Any:
    """Lists every document whose mask has begun, so the cost does not depend on the step."""
    masks = {
        source: listed(np.column_stack([documents, steps])[steps < edits.count])
        for source, (documents, steps) in edits.node.masks.items()
        if steps.min() < edits.count
    }
    inner = with_skips(edits.node, edits.node.gaps, edits.count, edits.inner)
    return {"masked [document, from step]": masks, "of": inner} if masks else inner


def listed(values: Array) -> Any:
    """Returns a few values as a list, and many as a hash, because a state must stay small."""
    return values.tolist() if len(values) <= 16 else f"{len(values)} entries, hash {digest(values)}"


def with_skips(node: Node, gaps: Gaps, count: int, inner: Any) -> Any:
    """Returns the description `inner`, under a layer for the gaps that lie among the node's first `count` steps."""
    epochs, last = node.in_epochs(count - 1)
    runs = gaps.runs if epochs else gaps.before(last + 1)
    return {"skipped steps": listed(runs), **node.wrapped(count), "of": inner} if len(runs) else inner


def differences(old: Any, new: Any, was: str, now: str) -> str:
    """Returns the first few differences, as in "seed `was` 0 and `now` 1". An absent key equals one that is None."""
    changes = [
        f"{path or 'the data'} {was} {_shown(before)} and {now} {_shown(after)}"
        for path, before, after in _changes(old, new, ())
    ]
    if len(changes) > MOST_SHOWN:
        changes[MOST_SHOWN:] = [f"and {len(changes) - MOST_SHOWN} more"]
    return "; ".join(changes)


def changed_paths(old: Any, new: Any) -> list[str]:
    """Returns the keys that lead to each difference, joined by dots."""
    return [path for path, _, _ in _changes(old, new, ())]


def _shown(value: Any) -> str:
    return "none" if value is None else textwrap.shorten(json.dumps(value), 120, placeholder=" ...")


def _changes(old: Any, new: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any, Any]]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield ".".join(path), old, new
        return
    # Where one side has an extra layer, say so, rather than compare unlike layers all the way down.
    if not _of_one_kind(old, new):
        if _of_one_kind(old.get("of"), new):
            new = {"of": new}
        elif _of_one_kind(old, new.get("of")):
            old = {"of": old}
    for name in {**old, **new}:
        label = "data fingerprint" if name == "data" else name
        yield from _changes(old.get(name), new.get(name), path if name == "of" else (*path, label))


def _of_one_kind(one: Any, other: Any) -> bool:
    """Returns whether two layers of descriptions share a key that tells their kind."""
    return isinstance(one, dict) and isinstance(other, dict) and bool((one.keys() & other.keys()) - {"of", "seed"})
