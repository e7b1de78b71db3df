"""Index arithmetic on whole arrays."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from jaxstream.checks import Array

_MANY = 1024  # With fewer values than this, NumPy's calls cost more than their work.


def offsets_of(counts: Array | list[int]) -> Array:
    """Returns where each run starts when runs of these lengths lie end to end, and then the total."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def spread(starts: Array, counts: Array) -> tuple[Array, Array]:
    """Returns every integer of the ranges [start, start + count), and which range each came from.

    >>> spread(np.array([10, 20]), np.array([2, 1]))
    (array([0, 0, 1]), array([10, 11, 20]))
    """
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (starts - offsets_of(counts)[:-1])[which]


def distinct_labels(labels: Array) -> Array:
    """Returns what `np.unique` does, several times as fast where the labels are many and close together."""
    if len(labels) < _MANY:
        return np.unique(labels)
    low = labels.min()
    return np.flatnonzero(np.bincount(labels - low)) + low if labels.max() - low < len(labels) else np.unique(labels)


def groups(labels: Array) -> Iterator[tuple[int, Array]]:
    """Yields each distinct label, ascending, with the ascending places at which it occurs."""
    if not len(labels):
        return
    low = int(labels.min())
    if low == labels.max():
        yield low, np.arange(len(labels))
        return
    order = stable_order(labels - low)
    ordered = labels[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(order)]
    for start, stop in pairwise(edges):
        yield int(ordered[start]), order[start:stop]


def stable_order(keys: Array) -> Array:
    """Returns a stable argsort of keys >= 0. NumPy sorts 16-bit keys by radix, in linear time."""
    small = len(keys) and keys.max() < 2**16
    return np.argsort(keys.astype(np.uint16) if small else keys, axis=-1, kind="stable")


def matches(ordered: Array, wanted: Array) -> tuple[Array, Array]:
    """Returns every pair (i, j) with wanted[i] == ordered[j]."""
    first = np.searchsorted(ordered, wanted, "left")
    return spread(first, np.searchsorted(ordered, wanted, "right") - first)


def digest(*parts: Array | bytes | str) -> str:
    """Returns a short hash of the contents, which is the same on every machine."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            data = np.ascontiguousarray(part).reshape(-1).view(np.uint8).data
        else:
            data = memoryview(part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part)
        state.update(len(data).to_bytes(8, "little"))
        state.update(data)
    return state.hexdigest()[:24]


def digest_in_chunks(size: int, chunks: Iterable[Array]) -> str:
    """Returns the `digest` of one array of `size` bytes, which comes a chunk at a time."""
    state = hashlib.sha256(size.to_bytes(8, "little"))
    for chunk in chunks:
        state.update(chunk.data)
    return state.hexdigest()[:24]
