"""One pass over all the rows, for the few fields from which a layout is planned."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.gather import Gather
from jaxstream.layouts.consecutive import AT_ONCE, plain_source
from jaxstream.pipeline.node import Node, Places
from jaxstream.pipeline.passes import ONE_BY_ONE
from jaxstream.sources.fields import stack


def key_values(rows: Node, keys: list[str | Array | None]) -> Iterator[Any]:
    """Yields the values of the keys for all the records, a part at a time. No part spans two blocks of a file."""
    names = [key for key in keys if isinstance(key, str)]
    direct = plain_source(rows)
    stacked = not names or (direct is not None and direct.records(np.arange(0), names).columnar)
    step = AT_ONCE if stacked else ONE_BY_ONE
    edges = rows.traits.edges(rows.end) if names else None
    for start, stop in pairwise([0, rows.end] if edges is None else edges):
        for first in range(start, stop, step):
            at = np.arange(first, min(first + step, stop))
            read = _fields(rows, at, names) if names else {}
            yield [key if key is None else read[key] if isinstance(key, str) else key[at] for key in keys]


def _fields(rows: Node, positions: Array, names: list[str]) -> dict[str, Array]:
    direct = plain_source(rows)
    if direct is not None:
        return direct.records(positions, names).stacked(direct.spec, names, lambda at: f"record {positions[at]}").arrays
    gather = Gather(rows.plan(Places.first_epoch(positions)), len(positions))
    return stack(gather.items(np.arange(len(positions))), rows.specs()[0], names, gather.describe)
