import gc
import json
import os
import shutil
import signal
import threading
import time
from itertools import islice

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstream as js
from tests.rows.test_records import Logged
from tests.support import (
    corpus_in,
    documents,
    eventually,
    finish,
    is_running,
    numbers,
    plain,
    restored,
    start_python,
    state_after,
)

several_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


def grid(explicit=False):
    if explicit:
        return jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[:4])
    return Mesh(np.reshape(jax.devices()[:4][::-1], (2, 2)), ("data", "model"))


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(("jaxstream", "grain"))]


@pytest.fixture
def batches(tmp_path):
    return js.windows(corpus_in(tmp_path, documents(40, 20)), 8).shuffle(0).batch(8)


@several_devices
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("spec", [P("data"), P(("model", "data")), P("data", "model"), P(None, "data"), P()], ids=str)
def test_one_sharding_serves_every_rank(batches, spec, explicit):
    sharding = NamedSharding(grid(explicit), spec)
    with jax.transfer_guard("disallow"), js.Loader(batches, sharding, prefetch=0) as loader:
        batch = next(loader)
    assert plain(batch) == plain(batches[0])
    assert batch["inputs"].sharding == sharding and batch["mask"].sharding.spec == P(*spec[:1])
    assert {name: (a.shape, a.dtype, a.sharding) for name, a in batch.items()} == {
        name: (a.shape, a.dtype, a.sharding) for name, a in loader.specs[0].items()
    }


@several_devices
def test_a_dict_gives_a_sharding_for_each_field(batches):
    given = {"inputs": NamedSharding(grid(), P(None, "model")), "mask": NamedSharding(grid(), P("data"))}
    with js.Loader(batches.select(*given), given) as loader:
        assert {name: array.sharding for name, array in next(loader).items()} == given
    with pytest.raises(ValueError, match="none for the field 'targets'"):
        js.Loader(batches, given)


def test_by_default_the_batch_is_split_over_all_devices():
    with js.Loader(numbers(64).batch(2 * jax.device_count())) as loader:
        assert [shard.data.shape for shard in next(loader)["x"].addressable_shards] == [(2,)] * jax.device_count()


@several_devices
@pytest.mark.parametrize(
    ("options", "spec", "arrange"),
    [
        ({"microbatches": 2}, P(None, "data", "model"), lambda a: a.reshape(2, 4, *a.shape[1:])),
        ({"time_major": True}, P("model", "data"), lambda a: a.T),
        (
            {"time_major": True, "microbatches": 4},
            P(None, "model", "data"),
            lambda a: a.reshape(4, 2, *a.shape[1:]).swapaxes(1, -1),
        ),
    ],
)
def test_microbatches_and_time_major_keep_the_rows(batches, options, spec, arrange):
    with js.Loader(batches, NamedSharding(grid(), P("data", "model")), start_step=2, **options) as loader:
        batch = next(loader)
    assert plain(batch) == plain({name: arrange(array) for name, array in batches[2].items()})
    assert batch["inputs"].sharding.spec == spec and batch["mask"].sharding.spec[-1] == "data"


@several_devices
def test_sizes_that_do_not_divide_are_refused_at_construction(batches):
    data = NamedSharding(Mesh(np.array(jax.devices()[:4]), ("data",)), P("data"))
    for size in (10, {0: 8, 3: 10}):
        with pytest.raises(
            ValueError, match="batch size 10 does not divide over the 4 shards of mesh axis 'data'; use 8 or 12"
        ):
            js.Loader(numbers(99).batch(size), data)
    with pytest.raises(ValueError, match=r"microbatch size 2 does not divide.*fewer microbatches"):
        js.Loader(batches, data, microbatches=4)
    with pytest.raises(ValueError, match="8 does not divide into 3 microbatches"):
        js.Loader(batches, data, microbatches=3)


def test_wide_values_are_checked_and_x64_is_the_callers():
    batches = js.records({"big": np.array([1, 2**32, 3, 4])}).batch(4)
    with js.Loader(batches) as loader, pytest.raises(OverflowError, match="field 'big' holds 4294967296"):
        next(loader)
    with jax.enable_x64(True), js.Loader(batches) as loader:
        assert next(loader)["big"].tolist() == [1, 2**32, 3, 4]


@pytest.mark.parametrize("prefetch", [0, 1, 8])
def test_the_state_counts_consumed_batches_and_prefetch_is_bounded(prefetch):
    source = Logged(400)
    batches = js.records(source).batch(4)
    with js.Loader(batches, prefetch=prefetch) as loader:
        list(islice(loader, 3))
        eventually(lambda: max(source.calls) == 4 * (3 + prefetch) - 1)
        time.sleep(0.1)
        assert max(source.calls) == 4 * (3 + prefetch) - 1
        state = loader.get_state()
        next(loader)
        loader.set_state(state)
        assert loader.step == state["step"] == 3 and next(loader)["1"].tolist() == [12, 13, 14, 15]


def test_batches_that_are_held_stay_intact(tmp_path):
    batches = js.windows(corpus_in(tmp_path, [np.arange(3_000_000)]), 4096).batch(16)
    with js.Loader(batches) as loader:
        held = list(islice(loader, 10))
        assert sum(1 for _ in loader) == len(batches) - 10
    assert all(np.array_equal(batch[name], batches[step][name]) for step, batch in enumerate(held) for name in batch)


def test_a_state_follows_the_data_and_says_what_differs(tmp_path):
    def define(folder, seed=0, length=8, size=4):
        return js.windows(js.open_tokens(tmp_path / folder), length).shuffle(seed).repeat().batch(size)

    js.write_tokens(tmp_path / "a", [range(99)])
    js.write_tokens(tmp_path / "other", [range(1, 100)])
    state = state_after(define("a"), 2**40)
    assert len(json.dumps(state)) < 500 and str(tmp_path) not in json.dumps(state)
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert restored(define("b"), state).step == 2**40
    for changed, message in [
        (define("other"), "data fingerprint was"),
        (define("b", seed=1), "sampler.seed was 0 and is 1"),
        (define("b", length=4), "seq_len was 8 and is 4"),
        (define("b", size=8), "batch size.from step 0 was 4 and is 8"),
    ]:
        with pytest.raises(ValueError, match=message):
            restored(changed, state)
    with pytest.raises(ValueError, match="records was 100 and is 101"):
        restored(numbers(101).batch(4), state_after(numbers(100).batch(4), 0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": 3}, "damaged"),
        ({"definition": None}, "damaged"),
        ({"step": "2"}, "integer"),
        ({"version": 9}, "upgrade"),
        ({"format": None}, "not in the"),
    ],
)
def test_a_damaged_state_is_refused(batches, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        restored(batches, {**state_after(batches, 2), **change})


def test_the_state_saves_beside_a_model_with_orbax(batches, tmp_path):
    with js.Loader(batches) as loader, ocp.CheckpointManager(tmp_path / "checkpoints") as manager:
        next(loader)
        items = {"model": ocp.args.StandardSave({"w": np.ones(2)}), "data": ocp.args.JsonSave(loader.get_state())}
        manager.save(loader.step, args=ocp.args.Composite(**items))
        second = next(loader)
        manager.wait_until_finished()
        saved = manager.restore(1, args=ocp.args.Composite(data=ocp.args.JsonRestore()))
    with restored(batches, saved["data"]) as loader:
        assert plain(next(loader)) == plain(second)


@pytest.mark.parametrize("options", [{"prefetch": 0}, {"prefetch": 4}, {"workers": 2}], ids=str)
def test_a_failed_read_comes_in_its_turn_and_skips_nothing(tmp_path, options):
    class Broken(KeyError):  # Defined here, so that each worker need not import this module, and Orbax with it.
        pass

    def fragile(row):
        if row["x"] == 9 and not (tmp_path / "mended").exists():
            raise Broken("no such image")
        return row

    with js.Loader(numbers(16).map(fragile).batch(4), **options) as loader:
        assert [int(batch["x"][0]) for batch in islice(loader, 2)] == [0, 4]
        with pytest.raises(Broken, match=r"(?s)no such image.*record 9.*step 2"):
            next(loader)
        assert loader.step == 2
        (tmp_path / "mended").touch()
        assert [int(batch["x"][0]) for batch in loader] == [8, 12]


def test_a_stray_stop_iteration_does_not_end_the_loop_quietly():
    batches = numbers(9).map(lambda row: next(iter([row] if row["x"] < 5 else []))).batch(4)
    with js.Loader(batches) as loader, pytest.raises(RuntimeError, match="step 1"):
        list(loader)


def test_every_way_out_leaves_no_thread():
    endless = numbers(8).repeat().batch(4)
    with pytest.raises(ZeroDivisionError), js.Loader(endless) as loader:
        next(loader)
        assert our_threads()
        raise ZeroDivisionError
    assert not our_threads()
    with pytest.raises(ValueError, match="closed"):
        next(loader)
    for _ in js.Loader(endless):
        break
    gc.collect()
    assert not our_threads()
    kept = js.Loader(endless)
    next(kept)
    eventually(lambda: not our_threads())
    assert [int(batch["x"][0]) for batch in islice(kept, 5)] == [4, 0, 4, 0, 4]
    kept.close()


def test_workers_give_the_same_batches_and_see_no_accelerator(monkeypatch):
    def costly(row, rng):
        time.sleep(0.5 * (row["x"] == last))  # Meanwhile, the other workers come to the end of the data.
        return {"x": row["x"], "noise": rng.integers(99, size=3), "none": np.empty(0), "name": f"n{row['x']}"}

    last = js.RandomSampler(30).at(29, epoch=1)
    batches = numbers(30).shuffle(0).random_map(costly, 1).repeat(2).batch(4)
    for workers in (1, 3):
        with js.Loader(batches, workers=workers, start_step=2) as loader:
            assert [plain(batch) for batch in loader] == [plain(batch) for batch in batches][2:]
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    with js.Loader(numbers(4).map(lambda row: os.environ["JAX_PLATFORMS"]).batch(4), workers=1) as loader:
        assert next(loader)["data"].tolist() == ["cpu"] * 4
    assert os.environ["JAX_PLATFORMS"] == "cuda,cpu"
    eventually(lambda: not our_threads())


def test_a_dead_worker_is_an_error():
    def fatal(row):
        return os.kill(os.getpid(), signal.SIGKILL) if row["x"] == 9 else row

    with (
        js.Loader(numbers(99).map(fatal).batch(4), workers=2) as loader,
        pytest.raises(RuntimeError, match="exit code -9"),
    ):
        list(loader)
    assert loader.step <= 2


STUCK = """
import os, signal, sys, time, jaxstream as js
def stuck(row):
    if row > 3:
        print(os.getpid(), flush=True)
        time.sleep(3000)
    return row
if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it in background jobs.
    for batch in js.Loader(js.records(range(8)).map(stuck).batch(4), workers=int(sys.argv[1])):
        pass
"""


@pytest.mark.parametrize(("workers", "sent"), [(0, signal.SIGINT), (1, signal.SIGINT), (1, signal.SIGKILL)])
def test_ctrl_c_or_a_kill_ends_a_stuck_job_and_its_workers(tmp_path, workers, sent):
    (tmp_path / "job.py").write_text(STUCK)
    job = start_python(tmp_path / "job.py", workers)
    reader = int(job.stdout.readline())
    job.send_signal(sent)
    assert ("KeyboardInterrupt" in finish(job, -sent)) == (sent == signal.SIGINT)
    eventually(lambda: not is_running(reader))


def test_stats_and_the_long_wait_warning(batches, caplog):
    with js.Loader(batches) as loader:
        count = sum(1 for _ in loader)
    stats = loader.stats
    assert stats.batches == count and min(stats.wait_seconds, stats.read_seconds, stats.transfer_seconds) > 0
    assert stats.bytes_read == 2 * sum(int(batch["weights"].sum() + batch["mask"].sum()) for batch in batches)
    slow = numbers(8).map(lambda row: time.sleep(1.5 * (row["x"] == 5)) or row).batch(4)
    with js.Loader(slow, start_step=1, warn_after=0.1) as loader:
        next(loader)
    (warning,) = caplog.messages
    assert "step 1" in warning and "rows to be read" in warning


def test_reads_and_transfers_appear_in_the_profiler(batches, tmp_path):
    with jax.profiler.trace(tmp_path / "trace"), js.Loader(batches) as loader:
        list(loader)
    trace = next(tmp_path.rglob("*.xplane.pb")).read_bytes()
    assert b"jaxstream read" in trace and b"jaxstream transfer" in trace
