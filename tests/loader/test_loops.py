"""The loader in users' loops, and in Orbax's and Grain's hands."""

import json
import threading
import traceback
from itertools import islice

import grain
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from orbax.checkpoint import v1

import jaxstream as js
from tests.cluster import launched
from tests.loader.host import save_to_own_disk
from tests.loader.test_loader import our_threads
from tests.rows.test_records import Logged
from tests.support import eventually, finish, numbers, start_python, state_after


def step_of(batch):
    return int(batch["x"][0]) // 4


def loader_of(steps, **options):
    return js.Loader(numbers(4 * steps).batch(4), into=step_of, **options)


def test_the_length_is_that_of_a_pass_and_a_loader_is_always_true():
    with js.Loader(numbers(10).batch(4)) as loader:
        assert len(loader) == len(list(loader)) == len(loader) == 3 and loader
    empty = js.Loader(numbers(3).batch(4, drop_remainder=True))
    endless = js.Loader(numbers(3).repeat().batch(4))
    assert len(empty) == 0 and empty and endless
    with pytest.raises(TypeError, match="without end"):
        len(endless)


def test_a_second_loop_over_a_spent_loader_is_an_error():
    with loader_of(3, start_step=3) as restarted, loader_of(3) as loader, loader_of(3) as counted:
        assert [list(restarted), list(islice(loader, 1)), list(loader)] == [[], [0], [1, 2]]
        assert list(islice(counted, 3)) == [0, 1, 2]
        for spent in (restarted, loader, counted):
            with pytest.raises(ValueError, match=r"3 steps.*rewind=True.*repeat\(\)"):
                list(spent)
            assert next(spent, "the end") == "the end"
        loader.set_state(state_after(numbers(12).batch(4), 2))
        assert [next(loader), *loader] == [2]


def test_rewind_starts_again_at_each_loop(caplog):
    with loader_of(3, rewind=True) as loader:
        assert [list(loader), list(islice(loader, 2)), list(loader)] == [[0, 1, 2], [0, 1], [0, 1, 2]]
        one_pass = iter(loader)
        assert [next(one_pass), *islice(one_pass, 1), *one_pass] == [0, 1, 2] and loader.step == 3
    assert not caplog.messages and loader.stats.batches == 11


@pytest.mark.parametrize("step", [1, 3])
def test_the_first_loop_after_a_restart_finishes_the_pass(step):
    with loader_of(3, rewind=True, start_step=step) as loader:
        assert [list(loader), list(loader)] == [[*range(step, 3)], [0, 1, 2]]
        loader.set_state(state_after(numbers(12).batch(4), step))
        iter(loader)
        assert [list(loader), list(loader)] == [[*range(step, 3)], [0, 1, 2]]


def test_into_runs_on_the_loops_thread_and_its_error_loses_no_batch():
    def into(batch):
        if not threads:
            threads.append(threading.current_thread())
            raise KeyError("y")
        return batch["x"], None

    threads = []
    with js.Loader(numbers(8).batch(4), into=into) as loader:
        with pytest.raises(KeyError):
            next(loader)
        (x, _), (later, _) = loader
    assert isinstance(x, jax.Array) and [int(x[0]), int(later[0])] == [0, 4] and threads == [threading.current_thread()]
    with pytest.raises(TypeError, match="into must be a function"):
        js.Loader(numbers(8).batch(4), into=("x", "y"))


def test_start_prefetch_reads_ahead_and_consumes_nothing():
    source = Logged(40)
    with js.Loader(js.records(source).batch(4), start_step=2) as loader:
        loader.start_prefetch()
        eventually(lambda: max(source.calls) == 15)
        assert loader.step == 2 and next(loader)["1"].tolist() == [8, 9, 10, 11]
    loader.start_prefetch()
    assert not our_threads()


def test_orbax_saves_a_loader_beside_a_model(tmp_path):
    with loader_of(9) as loader, v1.training.Checkpointer(tmp_path) as checkpointer:
        next(loader)
        saving = checkpointer.save_checkpointables_async(1, {"model": {"w": np.ones(2)}, "data": loader})
        next(loader)
        saving.result()
    assert json.loads((tmp_path / "1/data/state.json").read_text()) == state_after(numbers(36).batch(4), 1)
    with loader_of(9) as loader, v1.training.Checkpointer(tmp_path) as checkpointer:
        loaded = checkpointer.load_checkpointables(1, {"model": None, "data": loader})
        assert loaded["data"] is loader and next(loader) == 1 and loaded["model"]["w"].tolist() == [1, 1]
    with pytest.raises(KeyError) as refusal:  # Orbax's own, with ours as its cause.
        v1.load_checkpointables(tmp_path / "1", {"data": loader_of(10)})
    assert "records was 36 and is 40" in "".join(traceback.format_exception(refusal.value))


def test_each_host_writes_the_state_if_orbax_has_no_primary_host(tmp_path):
    with launched(save_to_own_disk, 2, 1, tmp_path) as processes:
        for process in processes:
            finish(process)
    states = [json.loads((tmp_path / f"disk{host}/run/1/data/state.json").read_text()) for host in range(2)]
    assert states == [state_after(numbers(36).batch(4), 1)] * 2


@pytest.mark.parametrize("make", [lambda loader: loader, lambda loader: iter(loader.to_grain().map(int))])
def test_grains_handlers_save_a_loader(make, tmp_path):
    with loader_of(9) as first, loader_of(9) as second, ocp.CheckpointManager(tmp_path) as manager:
        saved = make(first)
        fresh = make(second)
        next(saved), next(saved)
        manager.save(2, args=ocp.args.Composite(data=grain.checkpoint.CheckpointSave(saved)))
        manager.wait_until_finished()
        manager.restore(2, args=ocp.args.Composite(data=grain.checkpoint.CheckpointRestore(fresh)))
        assert next(fresh) == 2


LATE = """
import pathlib, sys, jaxstream as js
next(loader := js.Loader(js.records(range(8)).batch(4)))
assert not {"grain", "orbax"} & set(sys.modules)
import grain
grain.checkpoint.CheckpointHandler().save(pathlib.Path(sys.argv[1]), loader)
"""


def test_grain_may_be_imported_after_the_loader_has_started(tmp_path):
    finish(start_python("-c", LATE, tmp_path))
    assert [json.loads(path.read_text())["step"] for path in tmp_path.iterdir()] == [1]


def test_each_iterator_of_a_grain_dataset_starts_at_the_loaders_step():
    with loader_of(40, start_step=37) as loader:
        dataset = loader.to_grain()
        held = iter(dataset)
        assert next(held) == 37 and list(dataset) == list(dataset) == [37, 38, 39]
        assert loader.step == 37 and loader.stats.batches == 7
    with pytest.raises(ValueError, match="closed"):
        next(held)


def test_grain_iterators_that_run_side_by_side_all_add_to_the_bytes_read():
    with js.Loader(numbers(40).batch(4), prefetch=0) as loader:
        dataset = loader.to_grain()
        assert len(list(zip(dataset, dataset, strict=True))) == 10
        assert loader.stats.bytes_read == 2 * 40 * 8
