"""Other threads and forks, while a loader runs."""

import itertools
import linecache
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import jaxstream as js
from tests.forks import Fork
from tests.loader.test_loader import our_threads
from tests.support import eventually, finish, numbers, start_python, state_after


def gated(entered, release):
    def wait(row):
        if row["x"] == 5:
            entered.set()
            release.wait(30)
        return row

    return numbers(400).map(wait).batch(4)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_waiting_next_follows_set_state(prefetch):
    entered = threading.Event()
    release = threading.Event()
    batches = gated(entered, release)
    with js.Loader(batches, start_step=1, prefetch=prefetch) as loader, ThreadPoolExecutor() as pool:
        waiting = pool.submit(next, loader)
        assert entered.wait(30)
        moved = pool.submit(loader.set_state, state_after(batches, 50))
        eventually(lambda: loader.step >= 50)
        release.set()
        moved.result()
        assert int(waiting.result()["x"][0]) == 200 and loader.step == 51 and int(next(loader)["x"][0]) == 204


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_waiting_next_learns_of_close(prefetch):
    entered = threading.Event()
    release = threading.Event()
    batches = gated(entered, release)
    with js.Loader(batches, start_step=1, prefetch=prefetch) as loader, ThreadPoolExecutor() as pool:
        waiting = pool.submit(next, loader)
        assert entered.wait(30)
        pool.submit(loader.close)
        time.sleep(0.2)
        release.set()
        with pytest.raises(ValueError, match="closed"):
            waiting.result()
    assert loader.step == 1


@pytest.mark.parametrize("prefetch", [0, 2])
def test_the_step_and_the_data_agree_whenever_set_state_comes(prefetch):
    batches = js.records(range(4 * 10**6)).batch(4)
    state = state_after(batches, 500_000)
    for delay in range(40):
        with js.Loader(batches, prefetch=prefetch) as loader:
            timer = threading.Timer(delay / 10_000, loader.set_state, [state])
            timer.start()
            steps = []
            while timer.is_alive() or not steps or steps[-1] < 500_002:
                steps.append(int(next(loader)["data"][0]) // 4)
            before = steps.index(500_000)
            assert steps == [*range(before), *range(500_000, loader.step)]
    eventually(lambda: not our_threads())


def test_threads_that_share_a_loader_get_each_batch_once():
    with js.Loader(numbers(400).batch(4), prefetch=0) as loader, ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: int(next(loader)["x"][0]), range(100))) == list(range(0, 400, 4))


def interrupted_at(line, call):
    """Raises KeyboardInterrupt at that line of the feed and of a thread's start, and says if it got so far."""
    lines = itertools.count()

    def trace(frame, event, _):
        code = frame.f_code
        starts_thread = code.co_filename == threading.__file__ and code.co_name in ("start", "wait")
        if not (starts_thread or code.co_filename.endswith("feed.py")):
            return None
        # Python takes no interrupt as a `with` block is left, though a trace function is called there.
        is_with = linecache.getline(code.co_filename, frame.f_lineno).strip().startswith("with ")
        if event == "line" and not is_with and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def interrupt_at_every_line():
    batches = numbers(8).batch(4)
    for begin in (next, js.Loader.start_prefetch):
        for line in itertools.count():
            with js.Loader(batches) as loader:
                if not interrupted_at(line, partial(begin, loader)):
                    break
                assert [int(batch["x"][0]) for batch in loader] == [0, 4]
        assert line > 25


def test_ctrl_c_as_the_thread_starts_is_a_keyboard_interrupt_and_loses_no_step():
    finish(Fork(interrupt_at_every_line))  # In a process of its own, since Python keeps threads that half started.


FORKS = """
import os, signal, sys, warnings, numpy as np, jaxstream as js
if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # Rows of an odd length, so that most devices' pieces are not aligned.
    batches = js.records(range(99)).map(lambda i: np.full(100_001, i, np.int32)).batch(4)
    loaders = [js.Loader(batches, **options) for options in ({}, {"prefetch": 0}, {"workers": 1})]
    def second_row(array):  # Shard by shard: JAX would join them on threads that a forked process lacks.
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return int(np.concatenate([np.asarray(shard.data) for shard in shards])[1, -1])
    def go_on(count):
        return [[second_row(next(loader)["data"]) for _ in range(count)] for loader in loaders]
    go_on(1)
    for count in (5, 0):
        if not (child := os.fork()):
            signal.alarm(60)
            print(go_on(count), flush=True)
            for loader in loaders:
                loader.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    print(go_on(5))
"""


def test_a_started_loader_goes_on_in_a_forked_process_and_in_its_parent(tmp_path):
    (tmp_path / "forks.py").write_text(FORKS)
    expected = str([[5, 9, 13, 17, 21]] * 3)
    assert finish(start_python(tmp_path / "forks.py")).splitlines() == [expected, "[[], [], []]", expected]
