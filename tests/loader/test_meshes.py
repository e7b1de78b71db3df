"""Which devices the batches go to, and which sizes must divide over them."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax._src import mesh_utils
from jax.sharding import Mesh

import jaxstream as js
from tests.loader.test_loader import grid
from tests.support import numbers, plain, state_after

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")


def total(batch, weight):
    return int(jax.jit(lambda x, w: (x * w).sum())(batch["x"], weight))


@pytest.mark.parametrize("make", [grid, lambda: grid(explicit=True), lambda: Mesh(jax.devices()[:1:-1], ("two",))])
def test_the_mesh_in_context_is_used(make):
    with jax.set_mesh(mesh := make()), js.Loader(numbers(8).batch(8)) as loader:
        batch = next(loader)
        assert total(batch, jax.device_put(np.int32(2), jax.P())) == 56
    assert batch["x"].sharding.mesh == mesh and batch["x"].addressable_shards[0].data.shape == (8 // mesh.size,)


def test_with_no_mesh_in_context_the_order_is_that_of_make_mesh(monkeypatch):
    def ring(shape, devices, **_):
        return np.array(devices)[[0, 1, 3, 2]].reshape(shape)

    monkeypatch.setitem(mesh_utils.device_kind_handler_dict, "cpu", ring)  # As for a TPU.
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    assert list(mesh.devices) != jax.devices()
    with js.Loader(numbers(8).batch(8)) as loader:
        assert total(next(loader), jax.device_put(np.int32(2), jax.NamedSharding(mesh, jax.P()))) == 56


def test_devices_that_make_mesh_refuses_keep_their_order(monkeypatch):
    def refuse(*_, **__):
        raise ValueError("several slices")

    monkeypatch.setitem(mesh_utils.device_kind_handler_dict, "cpu", refuse)
    assert list(js.Loader(numbers(8).batch(8)).specs[0]["x"].sharding.mesh.devices) == jax.devices()


RAMPS = {
    "ramp": lambda: numbers(99).batch({0: 2, 3: 8}),
    "endless": lambda: numbers(99).repeat().batch({0: 2, 3: 8}),
    "stages": lambda: numbers(5).batch(2).then(numbers(99).batch(8).repeat()),
    "edited": lambda: numbers(99).batch({0: 2, 5: 8}).skip([0, 2]).select("x"),
}


@pytest.mark.parametrize("name", RAMPS)
def test_past_sizes_need_not_divide(name):
    batches = RAMPS[name]()
    with js.Loader(batches, start_step=3) as loader:
        assert plain(next(loader)) == plain(batches[3]) and [spec["x"].shape for spec in loader.specs] == [(8,)]
    with pytest.raises(ValueError, match="batch size 2 does not divide"):
        js.Loader(batches, start_step=2)
    with js.Loader(batches) as loader:
        with pytest.raises(ValueError, match="batch size 2 does not divide"):
            next(loader)
        loader.set_state(state_after(batches, 3))
        with pytest.raises(ValueError, match="batch size 2 does not divide"):
            loader.set_state(state_after(batches, 2))
        assert plain(next(loader)) == plain(batches[3])


def test_a_size_that_is_certain_to_come_is_refused_at_once_and_any_other_before_the_first_batch():
    with pytest.raises(ValueError, match="batch size 2 does not divide"):
        js.Loader(numbers(99).batch({0: 2, 3: 8}).repeat())
    with pytest.raises(ValueError, match="batch size 6 does not divide"):
        next(js.Loader(numbers(99).batch({0: 4, 3: 6, 5: 8})))


@given(st.lists(st.sampled_from([2, 4, 8]), min_size=3, max_size=3), st.integers(1, 2), st.data())
def test_a_start_is_refused_just_when_a_step_from_it_on_does_not_divide(sizes, epochs, data):
    batches = numbers(30).batch({0: sizes[0], 2: sizes[1]}).repeat(epochs).then(numbers(9).batch(sizes[2]))
    start = data.draw(st.integers(1, len(batches) - 1))
    if any(len(batch["x"]) % 4 for batch in list(batches)[start:]):
        with pytest.raises(ValueError, match="does not divide"):
            js.Loader(batches, start_step=start)
    else:
        assert js.Loader(batches, start_step=start).step == start
