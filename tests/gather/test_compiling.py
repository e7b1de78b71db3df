"""The kernel gets ready in the background, and nothing waits for it or trips over it."""

import os
import signal
import subprocess

import pytest

import jaxstream as js
from tests.support import documents, eventually, finish, is_running, start_python

PRELUDE = """
import os, signal, sys, time, warnings, numpy as np, jaxstream as js
from jaxstream.gather import compiling
warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork with threads.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it in background jobs.
batches = js.packed(js.open_tokens(sys.argv[1]), 64).batch(8)
first = batches[1]
assert "numba" not in sys.modules
def read_until(condition):
    while True:
        is_met = condition()
        assert all(array.tobytes() == first[name].tobytes() for name, array in batches[1].items())
        if is_met:
            return
        time.sleep(0.002)
def is_settled():
    return compiling._is_settled
"""


@pytest.fixture
def job(tmp_path):
    """Starts a program as a new container would, unless `cached`."""
    js.write_tokens(tmp_path / "corpus", documents(200, 90, eos=1), eos_id=1)
    (tmp_path / "tmp").mkdir()

    def start(script, cached=False, **environment):
        cache = {} if cached else {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        environment = {"JAXSTREAM_KERNEL": "", "TMPDIR": str(tmp_path / "tmp"), **cache, **environment}
        return start_python("-c", PRELUDE + script, tmp_path / "corpus", env=environment, start_new_session=True)

    return start


def children(process):
    return subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True).stdout.split()


def test_numpy_gives_the_same_bits_while_it_compiles_and_a_damaged_cache_is_passed_over(job, tmp_path):
    script = "read_until(is_settled); print(compiling.kernel is not None)"
    assert job(script).communicate(timeout=400) == ("True\n", "")
    saved = list((tmp_path / "cache").rglob("*.nb?"))
    assert saved
    for path in saved:
        path.write_bytes(b"")
    assert job(script).communicate(timeout=400) == ("True\n", "")
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("ending", ["exit", "Ctrl-C"])
def test_an_end_during_the_compile_is_clean_and_leaves_no_process(job, tmp_path, ending):
    process = job(f"read_until(lambda: os.path.exists({str(tmp_path / 'stop')!r}))")
    eventually(lambda: children(process))
    (compiler,) = children(process)
    if ending == "exit":
        (tmp_path / "stop").touch()
    else:
        os.killpg(process.pid, signal.SIGINT)
    _, err = process.communicate(timeout=400)
    assert process.returncode == (0 if ending == "exit" else -signal.SIGINT)
    assert err.count("Traceback") == (ending == "Ctrl-C"), err
    assert "KeyboardInterrupt" in err if ending == "Ctrl-C" else err == ""
    eventually(lambda: not is_running(compiler))
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.usefixtures("cached_kernel")
def test_an_exit_while_numba_is_being_imported_is_clean(job):
    process = job('read_until(lambda: "numba" in sys.modules)', cached=True)
    assert process.communicate(timeout=400) == ("", "") and process.returncode == 0


FORK = """
read_until(lambda: "numba" in sys.modules)
child = os.fork()
signal.alarm(300)
read_until(is_settled)
os.write(1, b"True " if compiling.kernel else b"False ")
if child:
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.usefixtures("cached_kernel")
def test_after_a_fork_at_that_moment_both_processes_get_the_kernel(job):
    assert finish(job(FORK, cached=True)).split() == ["True", "True"]


def test_with_numba_turned_off_numpy_goes_on_in_silence(job):
    process = job("read_until(is_settled); print(compiling.kernel)", NUMBA_DISABLE_JIT="1")
    assert process.communicate(timeout=400) == ("None\n", "")


def test_a_numba_that_fails_costs_only_speed(job, tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('this NumPy is too new')")
    script = f"sys.path.insert(0, {str(tmp_path)!r}); read_until(is_settled)"
    process = job(script)
    _, err = process.communicate(timeout=400)
    assert process.returncode == 0 and "which is slower" in err and "too new" in err
