import itertools
import pickle
from collections import Counter
from functools import partial

import grain
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import jaxstream as js
from jaxstream.order.arrays import offsets_of
from jaxstream.samplers.blocks import GroupShuffle
from jaxstream.samplers.sampler import repeats_indices
from tests.support import column, numbers


def seq(source, start, k=None):
    return js.SequentialSampler(source, start_index=start, num_samples=k)


def dist(source, shards, shard, k=None, **options):
    return js.DistributedSampler(source, num_shards=shards, shard_id=shard, num_samples=k, shuffle=False, **options)


@pytest.mark.parametrize(
    ("samplers", "expected"),
    [
        ([seq(5, 2, 3), seq(5, 3, 2), seq(5, 4)], [[2, 3, 4], [3, 4], [4]]),
        ([js.SubsetSampler(10, indices=[0, 9, 3, 2], num_samples=k) for k in (2, 5)], [[0, 9], [0, 9, 3, 2]]),
        ([js.SubsetSampler(10, indices=[0, 0, 0, 0])], [[0, 0, 0, 0]]),
        ([dist(5, 2, 0), dist(5, 2, 1)], [[0, 2, 4], [1, 3, 0]]),
        ([dist(10, 3, 0), dist(10, 3, 1, 5), dist(10, 3, 2, 2)], [[0, 3, 6, 9], [1, 4, 7, 0], [2, 5]]),
        ([dist(7, 2, d, even_dist=False) for d in range(2)], [[0, 2, 4, 6], [1, 3, 5]]),
        ([dist(2, 3, 2, even_dist=False)], [[]]),
        ([dist(7, 3, d, offset=1) for d in range(3)], [[2, 5], [0, 3, 6], [1, 4]]),
        ([seq(seq(8, 1, 6), 1)], [[2, 3, 4, 5, 6]]),
        ([dist(seq(5, 1), 5, d) for d in range(5)], [[1], [2], [3], [4], [1]]),
    ],
)
def test_known_cases(samplers, expected):
    assert [sampler.epoch(0).tolist() for sampler in samplers] == expected
    assert [list(sampler) for sampler in samplers] == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: js.SubsetSampler(10, indices=[10]), "one is 10"),
        (lambda: js.SubsetRandomSampler(10, indices=[0, -6]), "one is -6"),
        (lambda: js.SubsetSampler(10, indices=[0.5]), "integers"),
        (lambda: js.WeightedRandomSampler(3, weights=[]), "non-empty"),
        (lambda: js.WeightedRandomSampler(3, weights=[0, 0, 0]), "no weight is positive"),
        (lambda: js.WeightedRandomSampler(3, weights=[0.5, -0.4]), "weight 1 is -0.4"),
        (lambda: js.WeightedRandomSampler(3, weights=[np.nan, 1]), "weight 0 is nan"),
        (lambda: js.WeightedRandomSampler(1, weights=[1, 1]), "2 weights for 1 records"),
        (lambda: js.WeightedRandomSampler(3, weights=[1, 0, 1], replacement=False, num_samples=3), "2 positive"),
        (lambda: js.RandomSampler(-1), "at least 0"),
        (lambda: js.RandomSampler(5, num_samples=0), "num_samples is 0"),
        (lambda: js.RandomSampler(5, replacement="no"), "True or False"),
        (lambda: js.RandomSampler(5, seed=None), "seed must be an integer"),
        (lambda: seq(5, 5), "start_index is 5"),
        (lambda: dist(5, 2, 2), "shard_id is 2"),
        (lambda: dist(5, 2, 0, offset=2), "offset is 2"),
        (lambda: js.PKSampler(4, labels=[0, 1], num_per_class=1), "2 labels for 4"),
        (lambda: js.PKSampler(2, labels=[0, 1], num_per_class=1, classes_per_batch=3), "classes_per_batch is 3"),
        (lambda: js.Sampler.wrap([[0, 1], [2]], 3), "gives batches of indices"),
        (lambda: numbers(5).sample(js.RandomSampler(6)), "6 records, but there are 5"),
    ],
)
def test_arguments_are_checked_at_construction(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@st.composite
def samplers(draw, depth=2):
    source = draw(samplers(depth - 1)) if depth and draw(st.booleans()) else draw(st.integers(1, 40))
    size = source if isinstance(source, int) else len(source)
    options = {"num_samples": draw(st.none() | st.integers(1, 50))}
    seeded = {**options, "seed": draw(st.integers(0, 2**64 - 1))}
    listed = draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=9))
    flag = draw(st.booleans())
    builds = [
        lambda: js.SequentialSampler(source, start_index=listed[0], **options),
        lambda: js.RandomSampler(source, replacement=flag, reshuffle_each_epoch=draw(st.booleans()), **seeded),
        lambda: js.SubsetSampler(source, indices=listed, **options),
        lambda: js.SubsetRandomSampler(source, indices=listed, **seeded),
        lambda: js.WeightedRandomSampler(source, weights=1 / np.arange(1, size + 1), replacement=flag, **seeded),
        lambda: js.DistributedSampler(source, num_shards=7, shard_id=listed[0] % 7, shuffle=flag, **seeded),
    ]
    if isinstance(source, int):
        builds.append(lambda: js.PKSampler(size, labels=[f"c{i % 3}" for i in range(size)], num_per_class=2, **seeded))
    return draw(st.sampled_from(builds))()


@given(samplers(), st.integers(0, 2**40))
def test_copies_and_look_ups_agree(sampler, epoch):
    whole = sampler.epoch(epoch).tolist()
    assert len(whole) == len(sampler) and max(whole) < sampler.num_records
    assert [sampler.at(position, epoch) for position in range(len(whole))] == whole
    for copy in (js.Sampler.from_json(sampler.to_json()), pickle.loads(pickle.dumps(sampler))):
        assert copy == sampler and copy.to_json() == sampler.to_json()
        assert copy.epoch(epoch).tolist() == whole


@given(samplers())
def test_a_parent_indexes_its_childs_output(child):
    parent = js.RandomSampler(child, seed=3)
    alone = js.RandomSampler(len(child), seed=3)
    assert parent.epoch(2).tolist() == child.epoch(2)[alone.epoch(2)].tolist()


@given(samplers())
def test_find_inverts_any_sampler(sampler):
    batches = numbers(sampler.num_records).sample(sampler).repeat(3).batch(1)
    stream = np.concatenate([sampler.epoch(epoch) for epoch in range(3)])
    for record in {0, int(stream[-1])}:
        assert [step for step, _ in batches.find(record)] == np.flatnonzero(stream == record).tolist()


def test_positions_do_not_wrap():
    for position in (-1, 5):
        with pytest.raises(IndexError):
            js.RandomSampler(5).at([position])


def test_random_options():
    fixed = js.RandomSampler(50, reshuffle_each_epoch=False)
    fresh = js.RandomSampler(50)
    assert fixed.epoch(0).tolist() == fixed.epoch(1).tolist() != fresh.epoch(1).tolist()
    drawn = js.RandomSampler(10, replacement=True, num_samples=20_000).epoch(0)
    assert len(drawn) == 20_000 and stats.chisquare(np.bincount(drawn)).pvalue > 1e-3


def test_a_random_subset_shuffles_before_it_caps():
    sampler = js.SubsetRandomSampler(10, indices=[1, 3, 5, 7], num_samples=1)
    assert {int(sampler.epoch(epoch)[0]) for epoch in range(60)} == {1, 3, 5, 7}


def test_weighted_draws_follow_the_weights_and_a_prefix():
    sampler = js.WeightedRandomSampler(9, weights=[0, 1e308, 0, 1.5e308, 5e307, 0], num_samples=30_000)
    counts = np.bincount(sampler.epoch(0), minlength=9)
    assert counts[[0, 2, 5, 6, 7, 8]].sum() == 0
    assert stats.chisquare(counts[[1, 3, 4]], [10_000, 15_000, 5_000]).pvalue > 1e-3
    assert sampler.epoch(0).tolist() != sampler.epoch(1).tolist()


def test_weighted_draws_without_replacement_follow_the_sequential_law():
    weights = [1, 0, 2, 5]
    sampler = js.WeightedRandomSampler(4, weights=weights, replacement=False, num_samples=2)
    counts = Counter(tuple(sampler.epoch(epoch).tolist()) for epoch in range(2000))
    law = {(a, b): weights[a] / 8 * weights[b] / (8 - weights[a]) for a, b in itertools.permutations([0, 2, 3], 2)}
    assert counts.keys() == law.keys()
    assert stats.chisquare([counts[pair] for pair in law], [2000 * p for p in law.values()]).pvalue > 1e-3


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12), st.integers(1, 12), st.integers(1, 5), st.booleans())
def test_pk_batches_across_epoch_ends(sizes, p, k, shuffle):
    p = min(p, len(sizes))
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    sampler = js.PKSampler(len(labels), labels=labels, num_per_class=k, classes_per_batch=p, shuffle=shuffle)
    stream = np.concatenate([sampler.epoch(epoch) for epoch in range(3 * p)])
    for run in stream.reshape(-1, k):
        assert len(set(labels[run])) == 1 and len(set(run)) == min(k, sizes[labels[run[0]]])
    assert all(len(set(batch)) == p for batch in labels[stream].reshape(-1, p * k))
    assert all(len(set(epoch)) == len(sizes) for epoch in labels[stream].reshape(3 * p, -1))
    assert column(numbers(len(labels)).sample(sampler).repeat(3 * p).batch(p * k)) == stream.tolist()


def test_pk_labels_follow_the_records_through_a_child():
    labels = np.repeat(list("abcde"), [1, 3, 4, 20, 50])
    sampler = js.PKSampler(js.RandomSampler(78), labels=labels, num_per_class=4, classes_per_batch=3)
    batches = labels[np.concatenate([sampler.epoch(epoch) for epoch in range(6)])].reshape(-1, 12)
    assert all(sorted(Counter(batch).values()) == [4, 4, 4] for batch in batches)


@given(st.integers(0, 30), st.integers(1, 9), st.integers(0, 8))
def test_shards_cover_one_shared_order(size, shards, offset):
    def epochs(**options):
        built = (js.DistributedSampler(size, num_shards=shards, shard_id=d, seed=4, **options) for d in range(shards))
        return [sampler.epoch(1).tolist() for sampler in built]

    for options in ({"even_dist": False}, {"offset": offset % shards}):
        assert sorted(itertools.chain(*epochs(**options))) == list(range(size))
    assert {len(shard) for shard in epochs()} == {-(-size // shards)}
    assert set(itertools.chain(*epochs())) == set(range(size))


def test_the_default_shard_is_this_process():
    assert js.DistributedSampler(6, num_shards=2, shuffle=False).epoch(0).tolist() == [0, 2, 4]


class TorchStyle:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch % 5, 4])


def test_wrapped_orders():
    assert column(numbers(5).sample([4, 4, 0]).batch(2)) == [4, 4, 0]
    assert column(numbers(5).sample(iter([3, 1])).repeat(2).batch(2)) == [3, 1, 3, 1]
    assert column(numbers(5).sample(TorchStyle()).repeat(3).batch(2)) == [0, 4, 1, 4, 2, 4]
    with pytest.raises(TypeError, match="no JSON form"):
        js.Sampler.wrap(TorchStyle(), 5).to_json()


class WeightedRandomSampler:
    """As PyTorch's does, this draws from a generator at each pass."""

    def __init__(self, count):
        self.count = count
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.integers(self.count, size=self.count).tolist())


class Rotating:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter([0] * 999 + [self.passes])


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: WeightedRandomSampler(1000), r"js\.WeightedRandomSampler"),
        (lambda: WeightedRandomSampler(2), r"js\.WeightedRandomSampler"),
        (Rotating, r"rows\.shuffle"),
    ],
)
def test_a_sampler_whose_passes_differ_is_not_frozen(make, advice):
    with pytest.raises(ValueError, match=advice + r'.*js\.allow\("frozen-sampler"\)'):
        numbers(1000).sample(make())
    with js.allow("frozen-sampler"):
        rows = numbers(1000).sample(make())
    assert column(rows.repeat(2).batch(500)) == list(make()) * 2


class Backwards:
    def __iter__(self):
        return reversed(range(3))


@pytest.mark.parametrize("order", [Backwards(), (2, 1, 0), range(2, -1, -1), dict.fromkeys([2, 1, 0]), np.r_[2, 1, 0]])
def test_a_sampler_with_one_order_is_accepted(order):
    assert column(numbers(3).sample(order).batch(3)) == [2, 1, 0]


def test_a_sampler_that_is_random_within_an_epoch_is_refused():
    class Unseeded(WeightedRandomSampler):
        def set_epoch(self, epoch):
            pass

    with pytest.raises(ValueError, match=r'seed it from its epoch.*js\.allow\("impure"\)'):
        numbers(9).sample(Unseeded(9))


def test_an_endless_or_huge_iterable_is_refused_at_a_limit():
    with pytest.raises(ValueError, match="below 5"):
        numbers(5).sample(itertools.count())
    with pytest.raises(ValueError, match="below 5"):
        numbers(5).sample(range(10**12))
    with pytest.raises(ValueError, match=r"more than 10,000,000 indices.*repeat"):
        js.records(range(10**12)).sample(itertools.count())


@given(samplers())
def test_a_sampler_that_gives_an_index_twice_says_so(sampler):
    assert repeats_indices(sampler) or all(len(set(sampler.epoch(epoch))) == len(sampler) for epoch in range(2))


@pytest.mark.parametrize("epochs", [2, None])
def test_a_grain_sampler_can_be_wrapped(epochs):
    theirs = grain.samplers.IndexSampler(7, shuffle=True, seed=1, num_epochs=epochs)
    ours = js.Sampler.wrap(theirs, 7, num_samples=None if epochs else 7)
    assert column(numbers(7).sample(ours).repeat().batch(7), steps=2) == [theirs[i].record_key for i in range(14)]


@pytest.mark.parametrize("shard", range(3))
@pytest.mark.parametrize("make", [grain.samplers.SequentialSampler, partial(grain.samplers.IndexSampler, num_epochs=1)])
def test_a_sharded_grain_sampler_gives_what_grains_loader_does(make, shard):
    options = grain.sharding.ShardOptions(shard, 3)
    theirs = make(10, options)
    expected = list(grain.DataLoader(data_source=list(range(10)), sampler=theirs, shard_options=options))
    assert list(js.Sampler.wrap(theirs, 10)) == expected


def test_our_samplers_drive_grains_loader_and_restore_in_it():
    sampler = js.RandomSampler(300, seed=2)

    def loader():
        return iter(
            grain.DataLoader(
                data_source=list(range(300)),
                sampler=sampler.to_grain(epochs=2),
                shard_options=grain.sharding.NoSharding(),
            )
        )

    first = loader()
    second = loader()
    taken = list(itertools.islice(first, 290))
    second.set_state(first.get_state())
    assert taken + list(second) == [*sampler.epoch(0), *sampler.epoch(1)]


def test_rows_and_batches_become_grain_datasets():
    rows = numbers(10).shuffle(1)
    assert isinstance(rows.to_grain(), grain.MapDataset)
    assert list(rows.to_grain().map(lambda row: row["x"])) == column(rows.batch(3))
    assert [batch["x"].tolist() for batch in rows.batch(5).to_grain()] == [b["x"].tolist() for b in rows.batch(5)]
    endless = rows.repeat().batch(4)
    assert endless.to_grain()[10**9]["x"].tolist() == endless[10**9]["x"].tolist()


@given(st.integers(1, 200), st.integers(1, 12), st.integers(1, 20))
def test_the_block_shuffle_is_an_exact_permutation(size, streams, block):
    drawn = column(numbers(size).shuffle_blocks(1, streams=streams, block=block).repeat(2).batch(64))
    assert sorted(drawn[:size]) == sorted(drawn[size:]) == list(range(size))


def test_each_slot_of_a_block_shuffle_reads_its_own_blocks():
    drawn = np.reshape(
        column(numbers(64_000).shuffle_blocks(1, streams=16, block=100).repeat(2).batch(8000)), (2, -1, 16)
    )
    assert (np.diff(drawn[0], axis=0) == 1).mean() > 0.98
    assert np.mean([len(set(batch // 100)) for batch in drawn[0]]) > 15.5
    assert (drawn[0] == drawn[1]).mean() < 0.02


@pytest.mark.parametrize("streams", [1, 3])
def test_a_long_run_of_a_shuffle_of_groups_is_what_its_positions_give_in_any_order(streams):
    edges = offsets_of([20_000, 1, 0, 33, 16_384, 4097, 70_001])
    sampler = GroupShuffle(edges[-1], seed=1, streams=streams, edges=edges)
    for start, stop in [(0, len(sampler)), (10_001, 60_000)]:
        positions = np.arange(start, stop)
        assert np.array_equal(sampler.at(positions, 2), sampler.at(positions[::-1], 2)[::-1])
    rows = numbers(len(sampler)).sample(sampler).repeat(2)
    assert column(rows.batch(50_000)) == [*sampler.epoch(0), *sampler.epoch(1)]
