"""A quick loop's small batches are placed many at a time. Nothing but the speed may show it."""

import json
import time
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstream as js
from jaxstream.loader import smallsteps
from tests.cluster import launched
from tests.loader.holding import hold_at_once, hosts_at_their_own_pace, pairs, unhurried
from tests.loader.test_loader import grid, our_threads, several_devices
from tests.rows.test_records import Logged
from tests.support import corpus_in, documents, eventually, finish, numbers, one_device, plain, state_after


@pytest.fixture
def cuts(monkeypatch):
    counts = hold_at_once(monkeypatch)
    yield counts
    assert sum(counts) >= 4, "no batches were placed together"


def described(batch):
    return [(name, a.shape, a.dtype, a.sharding, a.committed, a.weak_type, a.tolist()) for name, a in batch.items()]


def assert_as_without_prefetch(batches, *arguments, **options):
    with (
        js.Loader(batches, *arguments, **options) as loader,
        js.Loader(batches, *arguments, prefetch=0, **options) as one,
    ):
        for batch, expected in zip(unhurried(loader), one, strict=True):
            assert described(batch) == described(expected) and loader.step == one.step
    assert (loader.stats.batches, loader.stats.bytes_read) == (one.stats.batches, one.stats.bytes_read)


@several_devices
@pytest.mark.parametrize(
    "options",
    [
        lambda: {},
        lambda: {"sharding": NamedSharding(grid(explicit=True), P("data", "model")), "time_major": True},
        lambda: {"sharding": NamedSharding(grid(), P("data")), "microbatches": 2, "steps": 2},
        lambda: {"sharding": {"x": NamedSharding(grid(), P("model")), "mask": one_device()}},
    ],
    ids=["default", "explicit", "stacks", "other devices for each field"],
)
def test_every_placement_gives_the_same_arrays(cuts, options):
    assert_as_without_prefetch(pairs(4 * 91 + 1).shuffle(0).batch(4), **options())


def test_ramps_masks_and_mixtures_of_tokens(cuts, tmp_path):
    corpus = corpus_in(tmp_path, documents(300, 9, eos=1), eos_id=1)
    rows = js.mix({"w": js.windows(corpus, 4).repeat(), "p": js.packed(corpus, 4).repeat()}, {"w": 2, "p": 1})
    batches = rows.batch({0: 2, 50: 3}).mask_documents([7, 150], source="w", from_step=0).select("weights")
    with js.Loader(batches, one_device(), threads=2) as loader:
        assert [plain(batch) for batch in islice(unhurried(loader), 150)] == [plain(batches[s]) for s in range(150)]


def test_buckets_of_several_shapes(cuts, tmp_path):
    corpus = corpus_in(tmp_path, documents(400, 7, eos=1, shortest=1), eos_id=1, bos_id=2)
    batches = js.bucketed(corpus, corpus, batch_size=2, boundaries=[4, 8], seed=0).select("weights")
    assert len(batches.specs) > 1
    assert_as_without_prefetch(batches, one_device())


def test_states_and_restores_count_single_steps(cuts):
    batches = numbers(4000).batch(4)
    with js.Loader(batches, one_device()) as loader:
        list(islice(unhurried(loader), 21))
        state = loader.get_state()
        assert state == state_after(batches, 21)
        list(islice(loader, 30))
        loader.set_state(state)
        assert [int(batch["x"][0]) for batch in islice(loader, 40)] == list(range(84, 244, 4))
    assert not our_threads()
    with pytest.raises(ValueError, match="closed"):
        next(loader)


@pytest.mark.parametrize("fault", ["function", "overflow", "token"])
def test_an_error_comes_at_its_own_step(cuts, tmp_path, fault):
    values = np.arange(400)
    values[4 * 57 + 2] = 2**40
    if fault == "function":
        batches = numbers(400).map(lambda row: {"x": row["x"] + 0 // int(row["x"] - 230)}).batch(4)
    elif fault == "overflow":
        batches = js.records({"x": values}).batch(4)
    else:
        np.save(tmp_path / "a.npy", values)
        batches = js.windows(js.open_tokens(tmp_path), 1).batch(4).select("inputs")
    with js.Loader(batches, one_device()) as loader:
        firsts = [int(next(iter(batch.values())).ravel()[0]) for batch in islice(unhurried(loader), 57)]
        assert firsts == list(range(0, 228, 4))
        for _ in range(2):
            with pytest.raises((ZeroDivisionError, OverflowError, js.DataError), match="step 57"):
                next(loader)
            assert loader.step == 57


def test_failed_rows_are_counted_as_their_steps_are_taken(cuts):
    batches = numbers(400).map(lambda row: {"x": 0 // int(row["x"] - 230)}, on_error="mask").batch(4)
    with js.Loader(batches, one_device()) as loader:
        assert [loader.stats.failed_rows for _ in unhurried(loader)] == [0] * 57 + [1] * 43


def test_a_step_that_is_stuck_holds_up_no_earlier_one(cuts):
    taken = []

    def wait(row):
        eventually(lambda: row["x"] != 4 * 37 or len(taken) == 37)
        return row

    with js.Loader(numbers(200).map(wait).batch(4), one_device()) as loader:
        for batch in unhurried(loader):
            taken.append(batch)
    assert len(taken) == 50


def test_each_batch_can_be_donated(cuts):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    with js.Loader(numbers(400).batch(4), one_device()) as loader:
        batches = list(unhurried(loader))
    assert [int(step(batch["x"])[0]) for batch in batches] == list(range(1, 400, 4))
    assert batches[50]["x"].is_deleted() and not batches[50]["mask"].is_deleted()


@several_devices
def test_the_loops_own_settings_do_not_reach_the_cut(cuts):
    values = np.array([np.nan, np.inf, -0.0, 1e-300] * 100)
    with jax.enable_x64(True):
        loader = js.Loader(js.records({"x": values}).batch(4).select("x"), one_device())
    with loader, jax.set_mesh(grid()), jax.transfer_guard("disallow"), jax.debug_nans(True), jax.debug_infs(True):
        batches = list(islice(unhurried(loader), 40))
        with jax.disable_jit():
            batches += islice(loader, 30)
        jax.eval_shape(lambda: batches.extend(loader) or jnp.zeros(()))
    assert np.concatenate([np.asarray(batch["x"]) for batch in batches]).tobytes() == values.tobytes()


def test_what_is_held_is_bounded(cuts):
    batches = js.records({"x": np.broadcast_to(np.int32(0), (10**6, 1 << 14))}).batch(4).select("x")
    with js.Loader(batches, one_device()) as loader:
        for _ in islice(unhurried(loader), 40):
            assert loader.stats.bytes_read - loader.step * (1 << 18) <= 8 << 20


@pytest.mark.parametrize("case", ["slow", "large", "text"])
def test_other_loops_stay_within_prefetch(monkeypatch, case):
    counts = hold_at_once(monkeypatch)
    monkeypatch.setattr(smallsteps, "_QUICK", 0 if case == "slow" else 1e6)
    source = Logged(400)
    value = {"slow": 0, "large": np.zeros(1 << 17, np.int8), "text": "a"}[case]
    with js.Loader(js.records(source).map(lambda row: {"x": value}).batch(4), one_device()) as loader:
        list(islice(unhurried(loader), 20))
        time.sleep(0.1)
        assert max(source.calls) < 4 * 22 and not counts


def test_a_quick_loop_is_noticed_with_no_option(monkeypatch):
    monkeypatch.setattr(smallsteps, "_QUICK", 1.0)  # However busy this machine is.
    with js.Loader(numbers(99).repeat().batch(4), one_device()) as loader:
        list(islice(loader, 300))
        eventually(lambda: loader.stats.bytes_read > (300 + 50) * 4 * 8)


def test_each_host_decides_alone():
    with launched(hosts_at_their_own_pace, 2, 2) as processes:
        reports = [json.loads(finish(process).partition("REPORT")[2].splitlines()[0]) for process in processes]
    assert reports[0][0] == reports[1][0] and reports[0][1] > 16 and reports[1][1] == 0
