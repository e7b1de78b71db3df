"""MaxText's own trainer, fed by the example, killed, and resumed on fewer devices."""

import importlib.util
import re
import signal
import subprocess

import pytest

from tests.support import ROOT, start_python

pytestmark = pytest.mark.skipif(importlib.util.find_spec("maxtext") is None, reason="run `make maxtext`")


def started(workdir, devices):
    flags = "--workdir", workdir, "--steps", 120, "--cpu-devices", devices, "checkpoint_period=40"
    return start_python(
        ROOT / "examples/train_maxtext.py", *flags, env={"HF_HUB_OFFLINE": "1"}, stderr=subprocess.STDOUT
    )


def batches(output, devices):
    return {int(step): crc for step, crc in re.findall(rf"step (\d+) has batch (\w+) on {devices} devices", output)}


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"completed step: (\d+),.*? loss: ([\d.]+)", output)}


def test_a_killed_run_goes_on_with_the_same_batches_on_fewer_devices(tmp_path):
    before = ""
    with started(tmp_path, 4) as process:
        for line in process.stdout:
            before += line
            if 55 in batches(line, 4):
                process.kill()
    assert process.returncode == -signal.SIGKILL, before
    with started(tmp_path, 2) as process:
        after = process.stdout.read()
    assert process.returncode == 0, after

    first = batches(before, 4)
    second = batches(after, 2)
    assert list(second) == list(losses(after)) == list(range(41, 120))
    assert len(set((first | second).values())) == 120
    for step in range(41, 53):
        assert second[step] == first[step]
        assert losses(after)[step] == pytest.approx(losses(before)[step], abs=0.01)
    assert losses(after)[119] < losses(before)[0] - 2
    assert len(re.findall("Starting eval after train step", after)) == 3
