"""Reads the steps that a loader with `steps=K` delivers at once."""

from collections.abc import Callable

import numpy as np

from jaxstream.pipeline.reader import Steps
from jaxstream.storage.buffers import new_array


def read_stack(read: Callable[[int, int], Steps], steps: range) -> Steps:
    """Returns these steps, which have one shape. `read(step, most)` gives one or more, from that step on."""
    parts: list[Steps] = []
    step = steps.start
    while step < steps.stop:
        parts.append(read(step, steps.stop - step))
        step += parts[-1].length
    if len(parts) == 1:
        return parts[0]
    arrays = {}
    for name, first in parts[0].arrays.items():
        arrays[name] = new_array((len(steps), *first.shape[1:]), first.dtype)
        np.concatenate([part.arrays[name] for part in parts], out=arrays[name])
    return Steps(parts[0].size, len(steps), arrays)
