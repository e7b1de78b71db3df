"""Kills real multi-process jobs at random moments and restarts them in other shapes.

JAXSTREAM_KILLS sets the number of kills, and JAXSTREAM_SEED the seed.
"""

import json
import os
import random
import signal
import time

import pytest

import jaxstream as js
from tests.cluster import launch
from tests.faults.job import checksum, define
from tests.support import documents, eventually, finish

KILLS = int(os.environ.get("JAXSTREAM_KILLS", "4"))


def entries(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def live_and_die(folder, life, kind, rng):
    """Runs one life of the job, and returns each host's log."""
    hosts = rng.choice([1, 2, 2, 4])
    settings = {
        "folder": str(folder),
        "life": life,
        "kind": kind,
        "order": rng.sample(range(4), 4),
        "rows": rng.choice([1, 2, 4]),
        "spec": rng.choice([["a"], ["b"], ["a", "b"], [None, "a"], []]),
        "prefetch": rng.choice([0, 1, 2, 8]),
        "workers": rng.choice([0, 0, 1, 2]) if hosts < 4 else 0,
    }
    processes = launch("tests.faults.job", hosts, 4 // hosts, settings)
    logs = [folder / f"{life}-{host}.log" for host in range(hosts)]
    try:
        # One life in ten ends during start-up, which may be while the indexes are being built.
        if life > 1 and rng.random() < 0.1:
            time.sleep(rng.uniform(0, 3))
        else:
            eventually(lambda: len(entries(logs[0])) > 3 or any(p.poll() is not None for p in processes), 300)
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
    js.write_tokens(tmp_path / "web", documents(300, 60, 1, eos=2), eos_id=2, shard_tokens=2000)
    js.write_tokens(tmp_path / "chat", documents(300, 40, 2), eos_id=2, bos_id=1, shard_tokens=2000)
    logged = {"mixture": [], "buckets": []}
    for life in range(KILLS):
        kind = ("mixture", "buckets")[life % 2]
        saved = tmp_path / f"{kind}.json"
        start = json.loads(saved.read_text())["step"] if saved.exists() else 0
        if rng.random() < 0.2:
            for index in (tmp_path / "cache").glob("*.index"):
                index.unlink()
        for log in live_and_die(tmp_path, life, kind, rng):
            assert [entry["step"] for entry in log] == list(range(start, start + len(log)))
            logged[kind] += log
    for kind, log in logged.items():
        steps = {entry["step"] for entry in log}
        assert steps == set(range(len(steps))) and len(steps) > KILLS
        unbroken = [batch for batch, _ in zip(define(tmp_path, kind), steps, strict=False)]
        for entry in log:
            batch = unbroken[entry["step"]]
            assert entry["weight"] == batch["weights"].sum() and entry["pieces"].keys() == batch.keys()
            for name, pieces in entry["pieces"].items():
                assert all(checksum(batch[name][tuple(slice(*b) for b in at)]) == value for at, value in pieces)
        print(f"{kind}: {len(steps)} steps, {len(log)} host batches checked")
