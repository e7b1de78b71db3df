import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxstream as js
from jaxstream.order.hashing import keyed
from jaxstream.order.permutation import permute
from tests.support import numbers


def orders(size, epochs, seed=0):
    """[epochs, size]: a shuffle's successive epochs."""
    return numbers(size).shuffle(seed).repeat().batch(size * epochs)[0]["x"].reshape(epochs, size)


def test_it_is_a_bijection_at_every_small_size():
    for size in [*range(1, 300), 1023, 1024, 1025, 4095, 4096, 4097, 16384, 70001]:
        assert np.array_equal(np.sort(js.RandomSampler(size, seed=size).epoch(3)), np.arange(size))


@given(st.integers(0, 62), st.integers(-3, 3), st.integers(0, 2**64 - 1))
def test_it_inverts_at_any_size(power, nudge, seed):
    size = min(max(2**power + nudge, 1), 2**62)
    values = np.unique([0, size // 3, size // 2, size - 1, *range(min(size, 50))])
    moved = permute(values, size, keyed(seed, "test"))
    assert moved.min() >= 0 and moved.max() < size
    assert permute(moved, size, keyed(seed, "test"), inverse=True).tolist() == values.tolist()


@pytest.mark.parametrize("size", [4097, 16_383, 16_384, 16_385, 59_001, 2**24 - 1, 2**24])
def test_many_values_go_where_each_would_with_a_key_of_its_own(size):
    values = np.linspace(0, size - 1, 70_000).astype(np.int64)
    key = keyed(size, "test")
    assert np.array_equal(permute(values, size, key), permute(values, size, key.repeat(len(values))))


def test_one_call_serves_many_sizes_and_keys():
    sizes = np.array([1, 5, 32, 33, 4096, 4097, 10**12, 5])
    keys = keyed(0, "test", np.arange(8))
    values = sizes // 2
    alone = [permute(values[i : i + 1], sizes[i], keys[i : i + 1])[0] for i in range(8)]
    assert permute(values, sizes, keys).tolist() == alone


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_all_orders_of_a_tiny_size_are_equally_likely(size):
    _, counts = np.unique(orders(size, 40_000), axis=0, return_counts=True)
    assert len(counts) == math.factorial(size)
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("size", [7, 32, 33, 64, 100])
def test_pairs_and_parity_look_random(size):
    drawn = orders(size, 30_000)
    for first, second in ((0, 1), (0, 4), (2, size - 1)):
        counts = np.bincount(drawn[:, first] * size + drawn[:, second], minlength=size * size).reshape(size, size)
        assert stats.chisquare(counts[~np.eye(size, dtype=bool)]).pvalue > 1e-4
    inversions = np.triu(drawn[:2000, :, None] > drawn[:2000, None, :]).sum(axis=(1, 2))
    assert stats.binomtest(int((inversions % 2).sum()), 2000).pvalue > 1e-3


@pytest.mark.parametrize("size", [5000, 2**20, 2**40 + 1, 2**62])
def test_neighbours_land_independently_at_large_sizes(size):
    drawn = js.RandomSampler(size, seed=1).at(np.arange(min(size, 100_000)))
    cells = (drawn / size * 10).astype(int)
    assert stats.chisquare(np.bincount(cells[0::2] * 10 + cells[1::2], minlength=100)).pvalue > 1e-3
    assert stats.chisquare(np.bincount(drawn[0::2] % 8 * 8 + drawn[1::2] % 8, minlength=64)).pvalue > 1e-3


def test_seeds_and_epochs_are_unrelated():
    drawn = [js.RandomSampler(5000, seed=seed).epoch(epoch) for seed in range(3) for epoch in range(3)]
    for one, other in itertools.combinations(drawn, 2):
        assert (one == other).sum() < 9
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.06


@pytest.mark.parametrize("integer", [int, np.int32, np.uint32, np.int64, np.uint64])
def test_far_steps_are_exact_in_any_integer_type(integer):
    step = 2_000_000_011
    size = 1_000_003
    epoch, position = divmod(step * 4096, size)
    batch = numbers(size).shuffle(7).repeat().batch(integer(4096)).read(integer(step), [0, 1])
    assert batch["x"].tolist() == js.RandomSampler(size, seed=7).at([position, position + 1], epoch).tolist()


def test_steps_past_the_limit_are_refused():
    with pytest.raises(IndexError, match=r"2\*\*62"):
        numbers(5).repeat().batch(8)[2**60]
    with pytest.raises(TypeError, match="integer"):
        numbers(5).batch(2)[1.0]
