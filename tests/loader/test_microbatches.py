"""A schedule of microbatches, beside schedules of the size and the length."""

from itertools import islice

import jax
import numpy as np
import pytest

import jaxstream as js
from tests.loader.test_loader import grid
from tests.support import numbers, plain, state_after

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")


def split(batch, count):
    return plain({name: array.reshape(count, -1, *array.shape[1:]) for name, array in batch.items()})


@pytest.fixture
def rows(tmp_path):
    return js.windows(js.write_tokens(tmp_path, [np.arange(2000)]), 16).shuffle(0)


@pytest.mark.parametrize("options", [{"prefetch": 0}, {"prefetch": 8}, {"workers": 1}], ids=str)
def test_each_step_has_its_periods_count(options):
    batches = numbers(90).batch({0: 8, 3: 16})
    with js.Loader(batches, microbatches={0: 1, 2: 2, 4: 4, 99: 5}, **options) as loader:
        assert [plain(batch) for batch in loader] == list(map(split, batches, [1, 1, 2, 2, 4, 4, 4, 4]))
    assert [spec["x"].shape for spec in loader.specs] == [(1, 8), (2, 4), (2, 8), (4, 4)]


@pytest.mark.parametrize(
    "wrap", [lambda b: b, lambda b: b.map(dict).select("inputs"), lambda b: js.mix({"a": b}, {"a": 1})]
)
def test_one_size_may_come_with_several_lengths(rows, wrap):
    batches = wrap(rows.repeat().batch({0: 16, 4: 4}, seq_len={0: 4, 2: 16}))
    counts = [2, 2, 4, 4, 1, 1]
    with js.Loader(batches, microbatches={0: 2, 2: 4, 4: 1}) as loader:
        assert [spec["inputs"].shape for spec in loader.specs] == [(2, 8, 4), (4, 4, 16), (1, 4, 16)]
        for start in (0, 5, 1):
            loader.set_state(state_after(batches, start))
            expected = [split(batches[step], counts[step]) for step in range(start, 6)]
            assert [plain(batch) for batch in islice(loader, 6 - start)] == expected


def test_a_past_length_need_not_divide_over_a_sequence_axis(rows):
    batches = rows.batch(16, seq_len={0: 1, 2: 16})
    sharding = jax.NamedSharding(grid(), jax.P("data", "model"))
    with pytest.raises(ValueError, match="length 1 does not divide"):
        js.Loader(batches, sharding, start_step=1)
    with js.Loader(batches, sharding, start_step=2) as loader:
        assert plain(next(loader)) == plain(batches[2])


def test_a_ramp_inside_a_mixture_of_batches_can_be_left_behind():
    ramp = numbers(8).repeat().batch({0: 2, 3: 4})
    batches = js.mix({"a": ramp, "b": ramp}, {"a": 1, "b": 1})
    assert next(js.Loader(batches, start_step=6))["x"].shape == (4,)
    with pytest.raises(ValueError, match="batch size 2 does not divide"):
        js.Loader(batches, start_step=5)


def test_bad_schedules_are_refused_before_the_first_batch():
    batches = numbers(99).batch(8)
    with pytest.raises(ValueError, match=r"(?s)8 does not divide into 3 microbatches.*from step 5"):
        js.Loader(batches, microbatches={0: 1, 5: 3})
    with pytest.raises(ValueError, match=r"(?s)microbatch size 2 does not divide.*from step 5"):
        next(js.Loader(batches, microbatches={0: 1, 5: 4, 7: 2}))
    for bad, message in [
        ({1: 2}, "start at step 0"),
        ({}, "start at step 0"),
        ({0: 0}, "at least 1"),
        ({0: 1.5}, "integer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            js.Loader(batches, microbatches=bad)
