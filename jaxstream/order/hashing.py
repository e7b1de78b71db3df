"""The one source of randomness: a counter-based hash of (seed, purpose, epoch, position, ...)."""

import hashlib

import numpy as np

from jaxstream.checks import Array

# The increment and the finaliser's constants are SplitMix64's.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
FIRST = np.uint64(0xBF58476D1CE4E5B9)
SECOND = np.uint64(0x94D049BB133111EB)


def fold(key: Array, part: Array | int) -> Array:
    """Hashes one more counter into each key."""
    x = key + (np.atleast_1d(part).astype(np.uint64) + np.uint64(1)) * GOLDEN
    x ^= x >> np.uint64(30)
    x *= FIRST
    x ^= x >> np.uint64(27)
    x *= SECOND
    x ^= x >> np.uint64(31)
    return x


def keyed(seed: int, purpose: str, *parts: Array | int) -> Array:
    """Returns 64 well-mixed bits for each element of the broadcast `parts`.

    The parts are hashed one after another, never added, so seed 0's second epoch is not seed 1's first.
    """
    start = hashlib.blake2b(f"{purpose}:{seed}".encode(), digest_size=8).digest()
    key = np.frombuffer(start, "<u8")
    for part in parts:
        key = fold(key, part)
    return key


def below(bits: Array, size: Array | int) -> Array:
    """Turns hashes into integers in [0, size), which are uniform to within a share of size / 2**64."""
    return (bits % np.asarray(size).astype(np.uint64)).astype(np.int64)


def unit(bits: Array) -> Array:
    """Turns hashes into uniform floats that lie strictly between 0 and 1."""
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
