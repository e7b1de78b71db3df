"""Which devices the batches go to, and which sizes must divide over them."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax._src import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstream as js
from tests.loader.test_loader import grid
from tests.support import corpus_in, documents, numbers, plain, state_after

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")


def total(batch, weight):
    return int(jax.jit(lambda x, w: (x * w).sum())(batch["x"], weight))


@pytest.mark.parametrize("make", [grid, lambda: grid(explicit=True), lambda: Mesh(jax.devices()[:1:-1], ("two",))])
def test_the_mesh_in_context_is_used(make):
    mesh = make()
    with jax.set_mesh(mesh), js.Loader(numbers(8).batch(8)) as loader:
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


def split_over_time(batches, **options):
    """The fields that `P("data", "model")` splits over "model"."""
    with js.Loader(batches, NamedSharding(grid(), P("data", "model")), **options) as loader:
        assert "time_major" in options or plain(next(loader)) == plain(batches[0])
        return {name for spec in loader.specs for name, each in spec.items() if "model" in each.sharding.spec}


@pytest.mark.parametrize("options", [{}, {"time_major": True, "microbatches": 2}], ids=str)
def test_only_fields_as_long_as_the_row_have_a_time_axis(options):
    fields = {"x": np.ones((4, 16, 3)), "y": np.ones((4, 16)), "box": np.ones((4, 4)), "odd": np.ones((4, 3))}
    assert split_over_time(js.records(fields).batch(4), **options) == {"x", "y"}


def test_tokens_say_how_long_a_row_is(tmp_path):
    corpus = corpus_in(tmp_path, documents(20, 5, shortest=1), bos_id=1, eos_id=2)
    rows = js.windows(corpus, 8).map(lambda row: {"inputs": row["inputs"], "embedding": np.ones(32)})
    assert split_over_time(rows.batch(4)) == {"inputs"}
    pairs = js.packed(corpus, 16, target=corpus, target_len=8).batch(4)
    assert split_over_time(pairs) == {name for name, spec in pairs.specs[0].items() if len(spec.shape) > 1}


def test_a_field_whose_length_varies_has_a_time_axis():
    first, later = (js.records({"x": np.ones((4, n)), "box": np.ones((4, 4))}).batch(4) for n in (2, 8))
    assert split_over_time(first.then(later)) == {"x"}


def test_a_spec_may_be_reduced_but_not_unreduced_or_unconstrained():
    batches = js.records({"x": np.arange(8).reshape(4, 2)}).batch(4)
    reduced = NamedSharding(grid(explicit=True), P("data", reduced={"model"}))
    for sharding in (reduced, {"x": reduced, "mask": reduced}):
        with js.Loader(batches, sharding) as loader:
            batch = next(loader)
        assert plain(batch) == plain(batches[0]) and batch["x"].sharding == batch["mask"].sharding == reduced
    with pytest.raises(ValueError, match="partial sums"):
        js.Loader(batches, NamedSharding(grid(explicit=True), P("data", unreduced={"model"})))
    loose = NamedSharding(grid(), P("data", P.UNCONSTRAINED))
    for sharding in (loose, {"x": loose, "mask": loose}):
        with pytest.raises(ValueError, match="unconstrained, which only jit can do"):
            js.Loader(batches, sharding)
