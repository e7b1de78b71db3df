"""Worker processes, as programs of every shape start them."""

import subprocess
import threading

import numpy as np
import psutil
import pytest

import jaxstream as js
from tests.loader.test_loader import our_threads
from tests.support import eventually, finish, is_running, numbers, start_python

NOTEBOOK = """
import jaxstream as js
class Tag:
    def __init__(self, value):
        self.value = value
OFFSET = 10
def tagged(row):
    return {"x": row + OFFSET, "tag": Tag(row)}
(batch,) = js.Loader(js.records(range(4)).map(tagged).batch(4), workers=1)
print(batch["x"].tolist(), [type(tag) is Tag and tag.value for tag in batch["tag"]])
"""


@pytest.mark.parametrize("how", [("-c", NOTEBOOK), ("-",)], ids=["no file", "standard input"])
def test_functions_and_classes_need_no_file(how):
    process = start_python(*how, stdin=subprocess.PIPE)
    out, err = process.communicate(NOTEBOOK, timeout=300)
    assert out.strip() == "[10, 11, 12, 13] [0, 1, 2, 3]", err


def test_a_script_with_no_guard_is_told_to_add_one(tmp_path):
    (tmp_path / "job.py").write_text(NOTEBOOK)
    assert "under `if __name__ == '__main__':`" in finish(start_python(tmp_path / "job.py"), 1)


GUARDED = """
import multiprocessing, os, sys, jax, jaxstream as js, neighbour
jax.config.update("jax_platforms", "cpu" if __name__ == "__main__" else "tpu")
neighbour.scale = int(sys.argv[1])
def scaled(row):
    seen.append(os.getpid())
    print("row", row)
    return int(jax.numpy.int32(row)) * neighbour.scale
if __name__ == "__main__":
    with multiprocessing.get_context("fork").Manager() as manager:
        seen = manager.list()
        (batch,) = js.Loader(js.records(range(4)).map(scaled).batch(4), workers=1)
        print(batch["data"].tolist(), len(set(seen)))
"""


def test_a_worker_has_what_the_script_set_up_but_no_accelerator(tmp_path):
    (tmp_path / "job.py").write_text(GUARDED)
    (tmp_path / "neighbour.py").write_text("scale = 1")
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "queue.py").write_text("raise ImportError('the working folder is not on the path')")
    lines = finish(start_python(tmp_path / "job.py", 3, cwd=elsewhere)).splitlines()
    assert "[0, 3, 6, 9] 2" in lines and "row 3" in lines


def test_large_batches_arrive_whole():
    def large(row):
        ramp = np.arange(2**21, dtype=np.int32) + np.int32(row["x"])
        return {"data": ramp, "x": row["x"], "late": ramp > 9, "days": ramp[:4096].astype("M8[D]")}

    batches = numbers(12).map(large).batch(4)
    with js.Loader(batches, workers=2) as loader:
        held = list(loader)
    for batch, expected in zip(held, batches, strict=True):
        assert all(np.array_equal(batch[name], array) for name, array in expected.items())


@pytest.mark.parametrize("delay", [0, 0.003, 0.05, 0.3, 1.0])
def test_close_at_any_moment_leaves_nothing_behind(delay):
    me = psutil.Process()
    loader = js.Loader(js.records({"x": np.zeros((8, 2**18), np.float32)}).repeat().batch(4), workers=2)
    children = set(me.children())
    descriptors = me.num_fds()
    timer = threading.Timer(delay, loader.close)
    timer.start()
    with pytest.raises(ValueError, match="closed"):
        while True:
            next(loader)
    timer.join()
    eventually(lambda: not our_threads())
    assert set(me.children()) <= children and me.num_fds() <= descriptors


ORPHANS = """
import os, time, jaxstream as js
loader = js.Loader(js.records(range(8)).map(lambda row: os.getpid()).repeat().batch(4), workers=1)
worker = int(next(loader)["data"][0])
if not os.fork():
    print(worker, os.getpid(), flush=True)
time.sleep(120)
"""


def test_a_forked_process_does_not_keep_a_killed_parents_workers_alive():
    with start_python("-c", ORPHANS) as job:
        worker, child = map(int, job.stdout.readline().split())
        job.kill()
        try:
            eventually(lambda: not is_running(worker), 20)
        finally:
            psutil.Process(child).kill()
