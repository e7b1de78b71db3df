"""`Loader(steps=K)`: several steps at once, for `lax.scan`."""

from itertools import islice

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstream as js
from tests.loader.test_loader import grid, several_devices
from tests.support import corpus_in, documents, numbers, one_device, plain, state_after


def stacked(batches, steps):
    return {name: np.stack([batches[step][name] for step in steps]) for name in batches[steps[0]]}


def shapes(batch):
    return {name: (array.shape, array.dtype, getattr(array, "sharding", None)) for name, array in batch.items()}


@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"workers": 2}, {"threads": 2}], ids=str)
def test_stacks_hold_every_step_once_and_the_last_is_short(tmp_path, options):
    batches = js.windows(corpus_in(tmp_path, [range(338)]), 8).shuffle(0).batch(4)
    with js.Loader(batches, steps=4, **options) as loader:
        specs = list(map(shapes, loader.specs))
        for steps in (range(4), range(4, 8), range(8, 11)):
            batch = next(loader)
            assert plain(batch) == plain(stacked(batches, steps)) and shapes(batch) in specs
            assert loader.step == loader.stats.batches == steps.stop
        assert next(loader, None) is None and len(loader) == 3 and len(specs) == 2


def test_a_scan_over_stacks_equals_a_loop_over_steps():
    batches = numbers(100).shuffle(0).batch(4)

    def step(total, batch):
        return (3 * total + batch["x"].sum()) % 1009, None

    expected = 0
    for batch in batches:
        expected, _ = step(expected, batch)
    total = 0
    with js.Loader(batches, one_device(), steps=5) as loader:
        for stack in loader:
            total, _ = jax.lax.scan(step, total, stack)
    assert total == expected


def test_a_state_restores_with_any_number_of_steps():
    batches = numbers(400).shuffle(0).repeat().batch(4)
    with js.Loader(batches, steps=3) as loader:
        next(loader)
        state = loader.get_state()
    assert state == state_after(batches, 3)
    for count in (1, 4):
        with js.Loader(batches, steps=count) as loader:
            loader.set_state(state)
            assert plain(next(loader)) == plain(stacked(batches, range(3, 3 + count))) and len(loader.specs) == 1


@several_devices
@pytest.mark.parametrize(
    ("options", "spec", "arrange"),
    [
        ({}, P(None, "data", "model"), lambda a: a),
        ({"microbatches": 2}, P(None, None, "data", "model"), lambda a: a.reshape(3, 2, 4, *a.shape[2:])),
        ({"time_major": True}, P(None, "model", "data"), lambda a: a.swapaxes(1, -1)),
    ],
)
def test_the_steps_axis_comes_first_and_is_not_split(options, spec, arrange):
    batches = js.records({"tokens": np.arange(400).reshape(100, 4), "name": list(map(str, range(100)))}).batch(8)
    with js.Loader(batches, NamedSharding(grid(), P("data", "model")), steps=3, **options) as loader:
        batch = next(loader)
        assert shapes(batch) == shapes(loader.specs[0])
    assert plain(batch) == plain({name: arrange(array) for name, array in stacked(batches, range(3)).items()})
    assert batch["tokens"].sharding.spec == spec


@several_devices
def test_a_dict_of_shardings_describes_the_steps_axis_too():
    given = {"x": NamedSharding(grid(), P(None, "data")), "mask": NamedSharding(grid(), P())}
    with js.Loader(numbers(99).batch(4), given, steps=2) as loader:
        assert {name: array.sharding for name, array in next(loader).items()} == given
    with pytest.raises(ValueError, match=r"first axis of field 'x' is that of the steps.*put None before"):
        js.Loader(numbers(99).batch(4), {**given, "x": NamedSharding(grid(), P("data"))}, steps=2)


@pytest.mark.parametrize(
    ("start", "stops"), [(0, [4, 6, 9, 13, 14]), (1, [5, 6, 9, 13, 14]), (6, [9, 13, 14]), (10, [14])]
)
def test_a_stack_ends_where_the_shape_or_the_microbatches_change(start, stops):
    batches = numbers(44).batch({0: 2, 6: 4})
    with js.Loader(batches, one_device(), steps=4, microbatches={0: 1, 9: 2}, start_step=start) as loader:
        specs = list(map(shapes, loader.specs))
        for first, stop in zip([start, *stops], stops, strict=False):
            batch = next(loader)
            assert loader.step == stop and shapes(batch) in specs
            assert batch["x"].reshape(stop - first, -1).tolist() == stacked(batches, range(first, stop))["x"].tolist()
        assert len(loader) == 5


def test_a_shape_that_keeps_changing_lists_every_length():
    batches = numbers(10).batch({0: 2, 3: 4}).repeat()
    with js.Loader(batches, one_device(), steps=2) as loader:
        assert [batch["x"].shape for batch in islice(loader, 4)] == [(2, 2), (1, 2), (1, 4), (2, 2)]
        assert sorted(spec["x"].shape for spec in loader.specs) == [(1, 2), (1, 4), (2, 2), (2, 4)]


def test_a_failed_step_fails_its_stack_and_skips_nothing():
    broken = {22}
    batches = numbers(32).map(lambda row: {"x": row["x"] // 1 + 0 // (int(row["x"]) not in broken)}).batch(4)
    with js.Loader(batches, steps=4, rewind=True) as loader:
        next(loader)
        with pytest.raises(ZeroDivisionError, match="step 5"):
            next(loader)
        assert loader.step == 4
        broken.clear()
        assert int(next(loader)["x"][0, 0]) == 16
        assert [int(stack["x"][0, 0]) for stack in loader] == [0, 16]


def test_what_cannot_be_stacked_is_refused(tmp_path):
    corpus = corpus_in(tmp_path, documents(40, 7, eos=1, shortest=1), eos_id=1, bos_id=2)
    with pytest.raises(ValueError, match=r"steps=2 stacks steps of one shape.*pad or pack"):
        js.Loader(js.bucketed(corpus, corpus, batch_size=4, boundaries=[4, 8], seed=0), steps=2)
    for bad in (0, 1.5):
        with pytest.raises((ValueError, TypeError), match="steps"):
            js.Loader(numbers(8).batch(4), steps=bad)
