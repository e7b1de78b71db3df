"""PyTorch's own samplers through `Sampler.wrap`, against what its `DataLoader` gives with them."""

import pickle
from itertools import islice

import pytest

import jaxstream as js
from tests.support import column, numbers, restored, state_after

torch = pytest.importorskip("torch", reason="run `make frameworks`")
data = pytest.importorskip("torch.utils.data")

SIZE = 23
RECORDS = range(SIZE)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


SAMPLERS = {
    "sequential": lambda seed: data.SequentialSampler(RECORDS),
    "random": lambda seed: data.RandomSampler(RECORDS, generator=seeded(seed)),
    "draws": lambda seed: data.RandomSampler(RECORDS, replacement=True, num_samples=50, generator=seeded(seed)),
    "weighted": lambda seed: data.WeightedRandomSampler([i % 3 for i in RECORDS], 30, generator=seeded(seed)),
    "subset": lambda seed: data.SubsetRandomSampler([22, 3, 3, 8, 0, 14, 9], generator=seeded(seed)),
    "subset in a tensor": lambda seed: data.SubsetRandomSampler(torch.arange(5, 16), generator=seeded(seed)),
    "distributed": lambda seed: data.DistributedSampler(RECORDS, num_replicas=3, rank=2, seed=seed),
    "distributed, dropping": lambda seed: data.DistributedSampler(RECORDS, 2, 0, seed=seed, drop_last=True),
}


RANDOM = ["random", "draws", "weighted", "subset", "subset in a tensor"]


@pytest.fixture
def frozen():
    with js.allow("frozen-sampler"):
        yield


@pytest.mark.parametrize("name", SAMPLERS)
def test_random_samplers_are_refused_naming_ours(name):
    theirs = SAMPLERS[name](0)
    if name in RANDOM:
        with pytest.raises(ValueError, match=rf"use js\.{type(theirs).__name__}.*frozen-sampler"):
            js.Sampler.wrap(theirs, SIZE)
    else:
        assert list(js.Sampler.wrap(theirs, SIZE)) == list(theirs)


def torchs_batches(make, epochs):
    """A sampler with no `set_epoch` is read once, so each of its epochs is PyTorch's first."""
    batches = []
    for epoch in range(epochs):
        sampler = make(0)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        batches += [batch.tolist() for batch in data.DataLoader(RECORDS, batch_size=4, sampler=sampler)]
    return batches


def ours(sampler):
    return numbers(SIZE).sample(sampler).batch(4).repeat(3)


def real(batches):
    return [batch["x"][batch["mask"]].tolist() for batch in batches]


@pytest.mark.parametrize("name", SAMPLERS)
def test_indices_rows_and_batches_are_pytorchs(name, frozen):
    make = SAMPLERS[name]
    expected, sampler = torchs_batches(make, 3), js.Sampler.wrap(make(0), SIZE)
    stream = [index for batch in expected for index in batch]
    assert len(sampler) == len(make(0))
    assert [index for epoch in range(3) for index in sampler.epoch(epoch).tolist()] == stream
    assert [row["x"] for row in numbers(SIZE).sample(sampler).repeat(3)] == stream
    batches = ours(make(0))
    assert real(batches[step] for step in reversed(range(len(batches)))) == expected[::-1]
    assert real(pickle.loads(pickle.dumps(batches))) == expected


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_restart_with_a_new_sampler_gives_the_rest(name, frozen):
    make = SAMPLERS[name]
    expected = torchs_batches(make, 3)
    for step in (1, len(expected) // 3, len(expected) - 1):
        with js.Loader(ours(make(0))) as loader:
            before, state = real(islice(loader, step)), loader.get_state()
        with restored(ours(make(0)), state) as loader:
            assert before + real(loader) == expected


@pytest.mark.parametrize("name", [name for name in SAMPLERS if name != "sequential"])
def test_a_restart_with_another_seed_is_refused(name, frozen):
    state = state_after(ours(SAMPLERS[name](0)), 1)
    with pytest.raises(ValueError, match="indices"):
        restored(ours(SAMPLERS[name](1)), state)


def test_the_users_distributed_sampler_keeps_its_epoch():
    theirs = SAMPLERS["distributed"](0)
    theirs.set_epoch(5)
    sampler = js.Sampler.wrap(theirs, SIZE)
    assert sampler.epoch(1).tolist() != sampler.epoch(5).tolist() == list(theirs)


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_batch_sampler_is_refused_with_a_remedy_that_gives_its_batches(drop_last, frozen):
    def theirs():
        return data.BatchSampler(SAMPLERS["random"](0), 4, drop_last)

    with pytest.raises(ValueError, match=r"BatchSampler gives batches .* the sampler inside it.*rows\.batch"):
        numbers(SIZE).sample(theirs())

    def batches():
        return numbers(SIZE).sample(theirs().sampler).batch(4, drop_remainder=drop_last)

    assert real(batches()) == list(theirs())
    with restored(batches(), state_after(batches(), 2)) as loader:
        assert real(loader) == list(theirs())[2:]


def test_a_tensor_of_indices_is_a_sampler():
    order = torch.randperm(SIZE, generator=seeded(0))
    assert column(numbers(SIZE).sample(order).batch(4)) == order.tolist()


def test_a_sampler_for_a_larger_dataset_is_refused():
    for sampler in (data.SequentialSampler(range(SIZE + 1)), data.DistributedSampler(range(SIZE + 1), 1, 0)):
        with pytest.raises(ValueError, match=f"below {SIZE}, but one is {SIZE}"):
            js.Sampler.wrap(sampler, SIZE)
