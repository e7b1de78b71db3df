"""Kills real multi-process jobs at random moments and restarts them in other shapes.

JAXSTREAM_KILLS sets the number of kills, and JAXSTREAM_SEED the seed.
"""

import json
import os
import random
import signal
import time

import pytest

from tests.cluster import launch
from tests.faults.job import checksum, weights_of
from tests.faults.kinds import KINDS, write_data
from tests.support import eventually, finish

KILLS = int(os.environ.get("JAXSTREAM_KILLS", "4"))


def entries(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def live_and_die(folder, life, rng):
    """Runs one life of the job, and returns each host's log."""
    hosts = rng.choice([1, 2, 2, 4])
    settings = {
        "folder": str(folder),
        "life": life,
        "checked": rng.choice(list(KINDS)),
        "order": rng.sample(range(4), 4),
        "rows": rng.choice([1, 2, 4]),
        "spec": rng.choice([["a"], ["b"], ["a", "b"], [None, "a"], []]),
        "prefetch": rng.choice([0, 1, 2, 8]),
        # Workers for every kind would be too many processes, so one kind has them.
        "workers": {rng.choice(list(KINDS)): rng.choice([0, 1, 1, 2]) if hosts < 4 else 0},
    }
    processes = launch("tests.faults.job", hosts, 4 // hosts, settings)
    logs = [folder / f"{life}-{host}.log" for host in range(hosts)]
    try:
        # One life in ten ends during start-up, which may be while the indexes are being built.
        if life > 1 and rng.random() < 0.1:
            time.sleep(rng.uniform(0, 3))
        else:
            enough = 4 * len(KINDS)
            eventually(lambda: len(entries(logs[0])) >= enough or any(p.poll() is not None for p in processes), 300)
            time.sleep(rng.uniform(0, 0.4))
    finally:
        for process in rng.sample(processes, hosts):
            process.kill()
    for process in processes:
        finish(process, -signal.SIGKILL)
    return [entries(log) for log in logs]


@pytest.mark.timeout(600 + 60 * KILLS)
def test_a_killed_job_gives_the_unbroken_runs_batches(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))
    rng = random.Random(int(os.environ.get("JAXSTREAM_SEED", "0")))
    write_data(tmp_path)
    logged = {kind: [] for kind in KINDS}
    for life in range(KILLS):
        saved = {kind: tmp_path / f"{kind}.json" for kind in KINDS}
        starts = {kind: json.loads(path.read_text())["step"] if path.exists() else 0 for kind, path in saved.items()}
        if rng.random() < 0.2:
            for index in (tmp_path / "cache").glob("*.index"):
                index.unlink()
        for log in live_and_die(tmp_path, life, rng):
            for kind, start in starts.items():
                own = [entry for entry in log if entry["kind"] == kind]
                assert [entry["step"] for entry in own] == list(range(start, start + len(own)))
                logged[kind] += own
    for kind, log in logged.items():
        steps = {entry["step"] for entry in log}
        assert steps == set(range(len(steps))) and len(steps) > KILLS
        unbroken = [batch for batch, _ in zip(KINDS[kind](tmp_path), steps, strict=False)]
        for entry in log:
            batch = unbroken[entry["step"]]
            assert entry["weight"] == weights_of(batch).sum() and entry["pieces"].keys() == batch.keys()
            for name, pieces in entry["pieces"].items():
                assert all(checksum(batch[name][tuple(slice(*b) for b in at)]) == value for at, value in pieces)
        print(f"{kind}: {len(steps)} steps, {len(log)} host batches checked")
