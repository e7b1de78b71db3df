"""Kills real multi-process jobs at random moments and restarts them in other shapes. A kill ends every host of a job.

JAXSTREAM_KILLS sets the number of kills, JAXSTREAM_SEED the seed, and JAXSTREAM_JOBS how many jobs live side by side.
Under 100 kills, each kind is read either locally or from a store, and from 100 on in both ways. With `pytest -s`, the
test prints its progress and a summary.
"""

import contextlib
import functools
import json
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxstream as js
from benchmarks.slowstore import SlowStore
from tests.faults.data import write_data
from tests.faults.job import checksum
from tests.faults.kinds import BY_STREAMS, KINDS, RAW, Data
from tests.faults.lives import Job
from tests.support import (
    RELEASES,
    ROOT,
    finish,
    one_device,
    release,
    restored,
    start_python,
    state_after,
    without_bookmarks,
)

KILLS = int(os.environ.get("JAXSTREAM_KILLS", "4"))
SEED = int(os.environ.get("JAXSTREAM_SEED", "0"))
SHORT = KILLS < 100
JOBS = int(os.environ.get("JAXSTREAM_JOBS", "2" if SHORT else "4"))


def places(name):
    both = ["local", "store"] if KINDS[name].remote else ["local"]
    return [random.Random(f"{SEED} {name}").choice(both)] if SHORT else both


PAIRS = [(name, place) for name in KINDS for place in places(name)]

# A server has connections open to hosts that are dead.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


class Unbroken:
    """A kind's batches, read in order from step 0, from local files, in this process."""

    def __init__(self, batches):
        self.batches, self._run, self._read = batches, iter(batches), []

    def __getitem__(self, step):
        while len(self._read) <= step:
            self._read.append(next(self._run))
        return self._read[step]

    @functools.cached_property
    def stacks(self):
        """Whether a loader takes `steps=`, as it does not for buckets of several shapes."""
        try:
            js.Loader(self.batches, one_device(), steps=2).close()
        except ValueError as error:
            assert "stacks steps of one shape" in str(error)
            return False
        return True

    def check(self, entry, options):
        batches = [self[step] for step in range(entry["step"], entry["stop"])]
        assert 1 <= len(batches) <= (options["steps"] or 1), entry
        assert entry["pieces"].keys() == batches[0].keys(), entry
        assert entry["rows"] in (None, sum(batch["mask"].sum() for batch in batches)), entry
        for name, pieces in entry["pieces"].items():
            whole = np.stack([batch[name] for batch in batches])
            if options["microbatches"]:
                whole = whole.reshape(len(batches), options["microbatches"], -1, *whole.shape[2:])
            if not options["steps"]:
                whole = whole[0]
            assert pieces and all(checksum(whole[tuple(slice(*b) for b in at)]) == crc for at, crc in pieces), entry


class Campaign:
    """Chooses what each life reads, checks what it logged, and keeps the score. Jobs take `turn` to do so."""

    def __init__(self, unbroken, old_states):
        self._unbroken, self._old_states, self._began = unbroken, old_states, time.monotonic()
        self.turn, self.unstarted, self._booked = threading.Lock(), list(range(KILLS)), Counter()
        self.lives, self.checked, self.starts, self.kills = Counter(), Counter(), Counter(), Counter()
        self.shapes, self.faults, self.half_written = Counter(), Counter(), 0
        self.family_kills = Counter()

    def next_life(self, job):
        """The life's number and settings. It goes on with some of the last life's kinds, and adds those read least."""
        number = self.unstarted.pop(0)
        rng, count = random.Random(f"{SEED} {number}"), 3
        (death,) = rng.choices(["reading", "starting", "writing"], [8, 1, 1])
        if SHORT:  # Only the first life ends early, and the others share out the kinds.
            death = "writing" if number == 0 and self.unstarted else "reading"
            unread = sum(not self._booked[pair] for pair in PAIRS)
            count = max(count, -(-unread // (len(self.unstarted) + 1)) * (death == "reading"))
        chosen = {}
        if job.last and job.last["death"] != "reading":  # It meets whatever the last life left half written.
            chosen = {kind: read["place"] for kind, read in job.last["reads"].items()}
            count = count if SHORT else 0
        elif job.last:
            last = list(job.last["reads"])
            chosen = {kind: rng.choice(places(kind)) for kind in rng.sample(last, 1 + len(last) // 5)}
        pairs = sorted(rng.sample(PAIRS, len(PAIRS)), key=lambda pair: self._booked[pair])
        chosen |= [pair for pair in pairs if pair[0] not in chosen][:count]
        if death == "reading":
            self._booked.update(chosen.items())
        reads = {}
        for kind, place in chosen.items():
            reads[kind] = {"place": place, "stacks": self._unbroken[kind].stacks, **self._start(job, kind, rng)}
        return number, job.plan(rng, reads, death)

    def _start(self, job, kind, rng):
        saved, chance = job.saved(kind), rng.random()
        if kind in self._old_states and chance < (0.15 if saved else 0.7):
            commit, state = rng.choice(self._old_states[kind])
            return {"start": f"a state of {commit}", "state": state}
        if saved and chance < 0.95:  # Now and then a run starts afresh, to cross its schedule's changes again.
            return {"start": "the job's last checkpoint", "state": saved}
        if rng.random() < 0.3:  # A stream has to count its rows up to such a step, or find bookmarks in the cache.
            state = state_after(self._unbroken[kind].batches, rng.randrange(1, 100))
            return {"start": "a later step, without bookmarks", "state": state}
        return {"start": "step 0", "state": None}

    def check(self, job, life, logs):
        families = set()
        for kind, read in life["reads"].items():
            first, unbroken = read["state"]["step"] if read["state"] else 0, self._unbroken[kind]
            own = [[entry for entry in log if entry.get("kind") == kind] for log in logs]
            for entries in own:
                step = first
                for entry in entries:
                    assert entry["step"] == step, kind
                    unbroken.check(entry, read["options"])
                    step = entry["stop"]
                self.checked[kind] += step - first
            if saved := job.saved(kind):
                assert without_bookmarks(saved) == state_after(unbroken.batches, saved["step"]), kind
            if len(own[0]) > 1:
                assert saved["step"] in [entry["stop"] for entry in own[0]], kind
            if all(own):
                families.update(KINDS[kind].families)
                self.lives[kind, read["place"]] += 1
                self.starts[read["start"]] += 1
                self.shapes.update(name for name, value in read["options"].items() if value and name != "prefetch")
                if read["place"] == "store":
                    cached = "with" if life["storage"]["page cache"] else "without"
                    self.shapes[f"{life['storage']['protocol']} {cached} a disk cache"] += 1
        self.family_kills.update(families)
        said = {word for log in logs for entry in log for word in entry}
        moment = "writing a cache" if "frozen" in said else "reading" if "kind" in said else "starting"
        self.kills[moment, life["hosts"]] += 1
        if self.kills.total() % 10 == 0:
            print(self._progress(), flush=True)

    def _progress(self):
        seconds = time.monotonic() - self._began
        return (
            f"{self.kills.total()} of {KILLS} kills in {seconds:.0f} s, {self.checked.total():,} host batches checked"
        )

    def _of_family(self, family):
        names = [name for name, kind in KINDS.items() if family in kind.families]
        lives = sum(count for (name, _), count in self.lives.items() if name in names)
        checked = sum(self.checked[name] for name in names)
        return (
            f"{family}: {len(names)} kinds, {lives:,} lives of their loaders, "
            f"in {self.family_kills[family]:,} of the kills, {checked:,} host batches checked"
        )

    def summary(self):
        def listed(counts):
            return f"{counts.total():,} ({', '.join(f'{name}: {counts[name]:,}' for name in sorted(counts, key=str))})"

        def summed(counts, part):
            return Counter(key[part] for key in counts.elements())

        lines = [f"{'kind':24}{'local lives':>12}{'store lives':>12}{'host batches':>14}"]
        for name in KINDS:
            local, store = (self.lives[name, place] if place in places(name) else "-" for place in ("local", "store"))
            lines.append(f"{name:24}{local:>12}{store:>12}{self.checked[name]:>14,}")
        return "\n".join(
            [
                *lines,
                f"seed {SEED}, {len(KINDS)} kinds: {self._progress()}",
                f"kills, by moment: {listed(summed(self.kills, 0))}",
                f"kills, by the number of hosts: {listed(summed(self.kills, 1))}",
                f"indexes and pages left half written: {self.half_written}",
                f"loaders that gave batches, by place: {listed(summed(self.lives, 1))}",
                f"the same, by start: {listed(self.starts)}",
                f"among them: {', '.join(f'{name}: {count:,}' for name, count in sorted(self.shapes.items()))}",
                self._of_family(RAW),
                self._of_family(BY_STREAMS),
                f"faults injected: {listed(self.faults)}",
            ]
        )

    def run(self, job):
        """Gives a job one life after another, until there are none left or one has failed."""
        while True:
            with self.turn:
                if not self.unstarted:
                    self.faults += job.faults
                    return
                number, life = self.next_life(job)
            try:
                before = job.half_written()
                logs = job.live(life)
                with self.turn:
                    self.half_written += len(job.half_written() - before)
                    self.check(job, life, logs)
            except BaseException as error:
                error.add_note(f"this was life {number} of seed {SEED}: {json.dumps(life)}")
                self.unstarted.clear()
                raise


def old_states(process, package, unbroken):
    """The states that a release saved. The batch that it gave after each must be the unbroken run's."""
    report = json.loads(finish(process))
    assert report["package"].startswith(str(package))
    for kind, saved in report["saved"].items():
        for state, checksums in saved:
            assert restored(unbroken[kind].batches, state).step == state["step"], kind
            assert checksums == {name: checksum(array) for name, array in unbroken[kind][state["step"]].items()}, kind
    return {kind: [state for state, _ in saved] for kind, saved in report["saved"].items()}


@pytest.mark.timeout(600 + 20 * KILLS)
def test_a_killed_job_gives_the_unbroken_runs_batches(tmp_path):
    (data := tmp_path / "store" / "data").mkdir(parents=True)
    write_data(data)
    old = {}
    for commit in RELEASES:
        (tmp_path / commit).mkdir()
        if package := release(commit, tmp_path / commit):  # A copy of the project without its history does without.
            path = {"PYTHONPATH": f"{package}{os.pathsep}{ROOT}", "JAXSTREAM_CACHE": str(package / "cache")}
            old[commit] = start_python(ROOT / "tests/faults/released.py", data, commit, env=path)
    unbroken = {name: Unbroken(kind.define(Data(str(data)))) for name, kind in KINDS.items()}
    states = {}
    for commit, process in old.items():
        for kind, saved in old_states(process, tmp_path / commit, unbroken).items():
            states.setdefault(kind, []).extend((commit, state) for state in saved)
    campaign = Campaign(unbroken, states)
    with SlowStore(data.parent) as s3, contextlib.ExitStack() as stack, ThreadPoolExecutor(JOBS) as pool:
        port = int(s3.url.rpartition(":")[2])
        jobs = [Job(tmp_path / f"job-{i}", data, port, f"{SEED} {i}") for i in range(JOBS)]
        for job in jobs:
            stack.callback(job.close)
        try:
            list(pool.map(campaign.run, jobs))
        finally:
            campaign.unstarted.clear()
            print(f"\n{campaign.summary()}")
    assert not [pair for pair in PAIRS if not campaign.lives[pair]], "these were never read"
    assert not [commit for commit in old if not campaign.starts[f"a state of {commit}"]], "no life began with these"
    assert campaign.faults and campaign.shapes["steps"]
