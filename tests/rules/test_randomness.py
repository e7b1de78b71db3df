"""A function's random numbers come from `random_map`, and are independent."""

import functools
import itertools
import random

import numpy as np
import pytest

import jaxstream as js
from tests.support import column, numbers, one_device, refused

SHARED = np.random.default_rng(0)


def coin(row, rng, name="coin"):
    return {**row, name: rng.integers(2**62)}


def second_coin(row, rng):
    return coin(row, rng, "second")


@pytest.mark.parametrize(
    "between",
    [
        lambda rows: rows,
        lambda rows: rows.map(dict).repeat(),
        lambda rows: rows.split([1, 1])[0],
        lambda rows: js.concat([rows, rows]),
        lambda rows: js.mix({"only": rows}, {"only": 1}),
    ],
)
def test_two_random_maps_with_one_seed_are_refused(between):
    rows = between(numbers(8).random_map(coin, 0))
    with refused("same-seed", "another, such as seed=1"):
        rows.random_map(second_coin, 0)
    batch = rows.random_map(second_coin, 1).batch(4)[0]
    assert (batch["coin"] != batch["second"]).all()


def test_one_seed_may_serve_several_sources():
    sources = {name: numbers(8).random_map(coin, 0) for name in "ab"}
    js.mix(sources, {"a": 1, "b": 1}).batch(4)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rows: rows.sample(js.RandomSampler(10, replacement=True, num_samples=499)).batch(10),
        lambda rows: rows.map(dict).sample(js.WeightedRandomSampler(10, weights=range(10), num_samples=499)).batch(10),
        lambda rows: rows.sample([3] * 50).sample([0, 0, 7] * 9).batch(3),
        lambda rows: js.mix({"only": rows}, {"only": 1}).shuffle(0).sample(list(range(10)) * 5).repeat(2).batch(10),
        lambda rows: js.bucketed(rows, lengths={"v": [1] * 10}, batch_size=10, replacement=True, seed=0),
    ],
)
def test_each_draw_of_a_row_has_its_own_generator(draw):
    batches = draw(js.records({"v": np.ones((10, 1))}).random_map(coin, 0))
    coins = column(batches, "coin", batches.num_steps or 20)
    assert len(set(coins)) == len(coins) > 20
    assert batches.read(1, [2, 0])["coin"].tolist() == batches[1]["coin"][[2, 0]].tolist()


class Augmenter:
    def __init__(self):
        self.steps = [{"rng": random.Random(0)}]

    def __call__(self, row):
        return {"x": row["x"] + (self.steps[0]["rng"].random() < 1e-9)}


def captured():
    rng = np.random.RandomState(0)
    return lambda row: {"x": row["x"] + (rng.rand() < 1e-9)}


def counting():
    calls = itertools.count()
    return lambda row: {"x": row["x"] + next(calls)}


IMPURE = {
    "np.random": lambda: lambda row: {"x": row["x"] + (np.random.rand() < 1e-9)},
    "random": lambda: lambda row: {"x": row["x"] + (random.random() < 1e-9)},
    "a closure": captured,
    "a global": lambda: lambda row: {"x": row["x"] + (SHARED.random() < 1e-9)},
    "a partial": lambda: functools.partial(lambda row, rng: {"x": row["x"] + (rng.random() < 1e-9)}, rng=SHARED),
    "an attribute": Augmenter,
    "an unseeded generator": lambda: lambda row: {"x": row["x"] + np.random.default_rng().integers(9)},
    "a counter": counting,
}


@pytest.mark.parametrize("name", IMPURE)
def test_a_function_with_random_numbers_of_its_own_is_refused(name):
    rows = js.records({"x": np.arange(8).reshape(8, 1)})
    for define in [
        lambda fn: rows.map(fn).map(dict).batch(4),
        lambda fn: rows.batch(4).map(fn),
        lambda fn: rows.map(fn).random_map(coin, 0).batch(4),
        lambda fn: js.bucketed(rows.map(fn), lengths={"x": [1] * 8}, batch_size=4),
    ]:
        with refused("impure", r"random_map\(fn, seed\)"):
            define(IMPURE[name]())
        with js.allow("impure"):
            assert define(IMPURE[name]())[0]["x"].shape == (4, 1)


def self_seeded(row):
    np.random.seed(row["x"])
    return {"x": np.random.rand()}


@pytest.mark.parametrize(
    "fn",
    [
        lambda row: {"x": np.nan, "y": np.full(2, np.nan, np.complex64), "z": np.datetime64("NaT", "s")},
        lambda row: {"x": np.random.default_rng(row["x"]).random()},
        lambda row: {"x": object(), "y": "text", "held": SHARED is None},
        self_seeded,
    ],
)
def test_a_pure_function_is_accepted(fn):
    numbers(8).map(fn).batch(4)


def test_a_source_that_draws_from_a_generator_is_refused():
    class Noisy:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return np.random.rand()

    for rows in (js.records(Noisy()), js.records(Noisy()).map(float)):
        with refused("impure", "source Noisy draws from the global generator of np.random"):
            rows.batch(2)


def test_workers_refuse_a_function_that_draws_for_only_some_rows_and_accept_one_that_seeds_itself():
    def noisy(row):
        return np.random.rand() if row["x"] > 8 else 0.0

    with js.Loader(numbers(32).map(noisy).batch(4), one_device(), workers=1) as loader, refused("impure", "noisy"):
        list(loader)
    with js.Loader(numbers(32).map(self_seeded).batch(4), one_device(), workers=1) as loader:
        assert len(list(loader)) == 8
