"""Small data and comparisons that the tests share."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import jaxstream as js
from jaxstream.cli import main

ROOT = Path(__file__).parent.parent
RELEASES = "ae763ff", "f2520c0"


def documents(count, longest, seed=0, eos=None, shortest=0):
    """Documents in which no id but `eos` occurs twice, so that a token says where it came from."""
    lengths = np.random.default_rng(seed).integers(shortest, longest + 1, count)
    ids = iter(range(10, 10**9))
    return [[next(ids) for _ in range(n)] + ([] if eos is None else [eos]) for n in lengths]


def corpus_in(folder, docs, **options):
    return js.write_tokens(tempfile.mkdtemp(dir=folder), docs, **options)


def listed(corpus):
    return [document.tolist() for document in corpus]


def numbers(count, start=0):
    return js.records({"x": np.arange(start, start + count)})


def column(batches, name="x", steps=None):
    """The field's values in the real rows, step after step."""
    read = (batches[step] for step in range(len(batches) if steps is None else steps))
    return [value for batch in read for value in batch[name][batch["mask"]].tolist()]


def plain(batch):
    return {name: np.asarray(array).tolist() for name, array in batch.items()}


def assert_same(one, other):
    assert plain(one) == plain(other)


def state_after(batches, steps):
    with js.Loader(batches, one_device(), start_step=steps) as loader:
        return without_bookmarks(json.loads(json.dumps(loader.get_state())))


def without_bookmarks(state):
    """Those of a stream go by what the process has read, and the rest of a state by its step alone."""
    return {key: value for key, value in state.items() if key != "bookmarks"}


def restored(batches, state):
    loader = js.Loader(batches, one_device())
    loader.set_state(state)
    return loader


def refused(rule, reason=""):
    """Expects a refusal that matches the reason, and that ends with the call which lifts the rule."""
    return pytest.raises(ValueError, match=rf'(?s){reason}.*js\.allow\("{rule}"\)(\n|$)')


def refused_if(condition, rule, reason=""):
    return refused(rule, reason) if condition else contextlib.nullcontext()


def one_device():
    import jax

    return jax.sharding.make_single_device_sharding(jax.devices()[0])


def command(*arguments, code=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def start_python(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **{**pipes, **options})


def release(commit, folder):
    """Unpacks a release's package into the folder, which it returns, or None if git does not have it."""
    archive = subprocess.run(["git", "archive", commit, "jaxstream"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        return None
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def finish(process, code=0):
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == code, out + err
    return out if code == 0 else err


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_running(pid):
    status = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(status) and not status.startswith("Z")
