"""`segment_ids` and `positions`, from the slots at which segments start when rows lie end to end."""

import functools
from collections.abc import Collection

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.shard import Delimiter

_REMEMBERED = 1 << 13


def with_delimiters(edges: Array, inputs: Array, width: int, delimiter: Delimiter) -> Array:
    """Adds the slots at which documents start. Any that fall in padding do no harm: padding is zeroed last."""
    found = inputs == delimiter.id
    found[:, width - (not delimiter.leads) :] = False  # These start a document in the next row.
    if delimiter.leads:
        found[:, 0] = False  # A row's start is an edge already.
    packed = np.packbits(found)  # Delimiters are rare, so search eight slots at a time.
    holding = packed.view(bool).nonzero()[0]
    bits = np.unpackbits(packed.take(holding)).view(bool).nonzero()[0]
    slots = holding.take(bits >> 3) << 3 | bits & 7
    if inputs.shape[1] > width:
        slots -= slots // inputs.shape[1]
    edges = np.concatenate([edges, slots if delimiter.leads else slots + 1])
    edges.sort(kind="stable")
    return edges


@functools.lru_cache(maxsize=8)
def _ramps(width: int) -> tuple[memoryview, Array]:
    """0, 1, 2, ... and its first prefixes. Joining such views is faster than any array arithmetic."""
    ramp = np.arange(width, dtype=np.int32).data
    return ramp, np.fromiter((ramp[:length] for length in range(min(width + 1, _REMEMBERED))), object)


class Segments:
    """Every row starts with exactly one edge."""

    def __init__(self, edges: Array, shape: tuple[int, int]) -> None:
        self._shape, self._lengths = shape, np.empty_like(edges)
        self._lengths[:-1], self._lengths[-1] = edges[1:], shape[0] * shape[1]
        self._lengths -= edges
        row = edges // shape[1]
        self._numbers = (np.arange(1, len(edges) + 1) - row.searchsorted(row)).astype(np.int32)
        ramp, prefixes = _ramps(shape[1])
        self._runs = prefixes.take(self._lengths, mode="clip").tolist()
        for run in np.flatnonzero(self._lengths >= _REMEMBERED).tolist() if shape[1] >= _REMEMBERED else ():
            self._runs[run] = ramp[: self._lengths[run]]

    def fields(self, names: Collection[str]) -> dict[str, Array]:
        out = {}
        if "positions" in names:
            out["positions"] = np.ndarray(self._shape, np.int32, bytearray().join(self._runs))
        if "segment_ids" in names:
            out["segment_ids"] = self._numbers.repeat(self._lengths).reshape(self._shape)
        return out
