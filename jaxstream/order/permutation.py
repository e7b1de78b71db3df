"""A keyed, invertible permutation of [0, size), for any size up to 2**62, in O(1) memory."""

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import groups
from jaxstream.order.hashing import FIRST, SECOND, fold, keyed

# A Feistel network mixes slowly when its halves have few values. So sizes up to _TINY are ranked by hash,
# which is exactly uniform, and sizes up to _SMALL get twice the rounds.
_TINY = 32
_SMALL = 4096
_ROUNDS = 8
_ROUND_KEYS = keyed(0, "feistel", np.arange(2 * _ROUNDS)) | np.uint64(1)
_POWERS_OF_FOUR = 4 ** np.arange(32, dtype=np.int64)
_CHUNK = 8192  # Keeps the working arrays in the processor's cache.
_USES_OF_AN_ENTRY = 16  # A table of the hashes pays for itself if each is looked up this often.
_MOST_TABULATED = 2**24  # The tables of a larger size do not stay in the processor's cache.
_HALF = np.uint64(32)


def permute(values: Array, size: Array | int, key: Array, *, inverse: bool = False) -> Array:
    """Returns where the permutation named by (size, key) sends each value, or with `inverse`, where it came from.

    `size` and `key` hold one entry, or one for each value, so a single call serves many groups.

    >>> key = keyed(0, "example")
    >>> moved = permute(np.arange(5), 5, key)
    >>> sorted(moved.tolist()), permute(moved, 5, key, inverse=True).tolist()
    ([0, 1, 2, 3, 4], [0, 1, 2, 3, 4])
    """
    sizes = np.atleast_1d(size).astype(np.int64)
    is_one = len(sizes) == len(key) == 1
    if is_one and not inverse and _SMALL < sizes[0] <= min((len(values) // _USES_OF_AN_ENTRY) ** 2, _MOST_TABULATED):
        return _walked(_tabulated(values, sizes, key), sizes, key, _ROUNDS, inverse)
    out = np.empty(len(values), np.int64)
    for start in range(0, len(values), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        out[chunk] = _permuted_chunk(values[chunk], _pick(sizes, chunk), _pick(key, chunk), inverse)
    return out


def _permuted_chunk(x: Array, size: Array, key: Array, inverse: bool) -> Array:
    """Permutes each value by the method that suits its size."""
    out = np.empty(len(x), np.int64)
    for tier, members in groups(np.searchsorted((_TINY, _SMALL), size)):
        part = slice(None) if len(members) == len(size) else members
        if tier == 0:
            out[part] = _ranked(x[part], _pick(size, part), _pick(key, part), inverse)
        else:
            network = _pick(size, part), _pick(key, part), 2 * _ROUNDS if tier == 1 else _ROUNDS, inverse
            out[part] = _walked(_feistel(x[part], *network), *network)
    return out


def _pick(array: Array, part: Array | slice) -> Array:
    """Returns the entries for some of the values, from an array that may have one entry for them all."""
    return array if len(array) == 1 else array[part]


def _ranked(x: Array, size: Array, key: Array, inverse: bool) -> Array:
    """Permutes a tiny range by sorting a hash of each of its members."""
    members = np.arange(size.max())
    # The member's number in the low bits makes the scores distinct, so any sort gives the same order.
    scores = (fold(key[:, None], members) >> np.uint64(8) << np.uint64(5)).astype(np.int64) | members
    scores = np.where(members < size[:, None], scores, 2**62)
    line = np.arange(len(x)) % len(scores)
    if inverse:
        return (scores < scores[line, x][:, None]).sum(axis=1)
    return np.sort(scores, axis=1)[line, x] & 31


def _walked(x: Array, size: Array, key: Array, rounds: int, inverse: bool) -> Array:
    """Runs the network again on the few of its results that lie past `size` (cycle walking)."""
    outside = np.flatnonzero(x >= size)
    while len(outside):
        limit = _pick(size, outside)
        x[outside] = _feistel(x[outside], limit, _pick(key, outside), rounds, inverse)
        outside = outside[x[outside] >= limit]
    return x


def _grid(size: Array) -> tuple[Array, Array, Array]:
    """Returns how many bits the low half of a value has, those bits set, and how many values the high half has."""
    bits = (np.searchsorted(_POWERS_OF_FOUR, size, "right") - 1).astype(np.uint64)
    low_bits = (np.uint64(1) << bits) - np.uint64(1)
    return bits, low_bits, (size.astype(np.uint64) + low_bits) >> bits


def _hash(x: Array, spare: Array) -> None:
    """Mixes each value's bits into its high ones, in place."""
    x *= FIRST
    x ^= np.right_shift(x, _HALF, out=spare)
    x *= SECOND


def _feistel(x: Array, size: Array, key: Array, rounds: int, inverse: bool) -> Array:
    """Permutes a grid of `height` x 2**bits cells, which exceeds `size` by under sqrt(size) cells.

    Rounds add, where the textbook network uses XOR: XOR reaches only the even permutations.
    """
    bits, low_bits, height = _grid(size)
    top = np.uint64(64) - bits
    cell = x.astype(np.uint64)
    high = cell >> bits
    low = cell & low_bits
    shift = np.empty_like(cell)
    spare = np.empty_like(cell)
    keys = _ROUND_KEYS[:rounds, None] * key
    for number in reversed(range(rounds)) if inverse else range(rounds):
        np.add(low if number % 2 else high, keys[number], out=shift)
        _hash(shift, spare)
        if number % 2:
            shift >>= _HALF
            shift *= height
            shift >>= _HALF
            high += height - shift if inverse else shift
            # Modulo without a division: high - height wraps to a huge number unless high >= height.
            np.minimum(high, np.subtract(high, height, out=spare), out=high)
        else:
            shift >>= top
            (np.subtract if inverse else np.add)(low, shift, out=low)
            low &= low_bits
    return (high << bits | low).view(np.int64)


def _tabulated(x: Array, size: Array, key: Array) -> Array:
    """Returns what `_feistel` does for one size and key, in about half the time.

    A half has only about sqrt(size) values, so each round looks its shifts up. The tables are repeated as far as the
    sums can reach, which leaves one modulo for the end.
    """
    bits, low_bits, height = (each.item() for each in _grid(size))
    hashes = np.arange(height, dtype=np.uint64) + _ROUND_KEYS[:_ROUNDS, None] * key
    _hash(hashes, np.empty_like(hashes))
    laps = _ROUNDS // 2 + 1
    low_shifts = np.tile(hashes[::2] >> (64 - bits), laps).view(np.int64)
    high_shifts = np.tile((hashes[1::2, : low_bits + 1] >> _HALF) * height >> _HALF, laps).view(np.int64)
    first_cells = np.tile(np.arange(height) << bits, laps)
    out = np.empty(len(x), np.int64)
    for start in range(0, len(x), _CHUNK):
        cell = x[start : start + _CHUNK].astype(np.int64, copy=False)
        high = cell >> bits
        low = cell & low_bits
        for low_shift, high_shift in zip(low_shifts, high_shifts, strict=True):
            low += low_shift.take(high)
            high += high_shift.take(low)
        np.add(first_cells.take(high), low & low_bits, out=out[start : start + _CHUNK])
    return out


def shuffled(values: Array, size: int, seed: int, purpose: str, epochs: Array, inverse: bool = False) -> Array:
    """Permutes each value with a key that is made from the seed, the purpose and its epoch."""
    same = len(epochs) > 1 and epochs.min() == epochs.max()
    return permute(values, size, keyed(seed, purpose, epochs[:1] if same else epochs), inverse=inverse)
