"""A job's lives: the shape that each one has, the faults that it meets, and its death."""

import contextlib
import json
import random
import shutil
import time
from collections import Counter

from tests.cluster import launched
from tests.faults import job
from tests.storage.servers import Server, answer, s3_options

_FAULTS = {500: 8, 503: 8, 429: 4, "cut": 8, "short": 4, "reset": 8, "hang": 1}
_TURNS = 2  # A host saves after it logs, so by its second batch of a kind it has saved the first.


class Job:
    """One job, with its own checkpoints, disks and servers. `s3_port` serves `data`'s parent, so `data` is a bucket."""

    def __init__(self, folder, data, s3_port, seed):
        self._data, self._states, self._disks = data, folder / "states", folder / "disks"
        self._states.mkdir(parents=True)
        self._name, self._servers = folder.name, {"http": Server(data), "s3": Server(s3_port)}
        self._chance, self._rate, self.faults = random.Random(seed), 0, Counter()
        self.last = None
        for server in self._servers.values():
            server.fault, server.edit = self._fault, self._refusal

    def close(self):
        for server in self._servers.values():
            server.__exit__()

    def _fault(self, path):
        if self._chance.random() < self._rate:
            (fault,) = self._chance.choices(list(_FAULTS), _FAULTS.values())
            self.faults[fault] += 1
            return fault

    def _refusal(self, request, *_):
        """`_fault` is for reads of a range, and this is for listings, look-ups and uploads."""
        if "Range" not in request.headers and self._chance.random() < self._rate / 2:
            self.faults[503] += 1
            return answer(503)

    def saved(self, kind):
        path = self._states / f"{kind}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def plan(self, rng, reads, death):
        """All the settings of a life. `reads` has each kind's place and state, and whether its steps can be stacked."""
        hosts = rng.choice([1, 2, 2, 4] if len(reads) < 8 else [1, 2])
        # A worker is a new interpreter, and costs as much as a whole life. So few lives have any, and for one kind.
        served = rng.choice(list(reads)) if rng.random() < 0.3 / hosts else None
        checked = rng.choice(list(reads)) if rng.random() < 0.3 else None
        for kind, read in reads.items():
            read["check hosts"] = kind == checked
            read["host files"] = rng.random() < 0.5
            read["options"] = {
                "prefetch": rng.choice([0, 1, 2, 8]),
                "workers": rng.choice([1, 2] if hosts < 4 else [1]) if kind == served else 0,
                "threads": rng.choice([0, 0, 1, 3]),
                "microbatches": rng.choice([None, None, None, 2]),
                "steps": rng.choice([None, None, None, None, 1, 2, 5]) if read["stacks"] else None,
            }
        mending = self.last and self.last["death"] == "writing"
        self.last = {
            "hosts": hosts,
            "order": rng.sample(range(4), 4),
            "rows": rng.choice([1, 2, 4]),
            "spec": rng.choice([["a"], ["b"], [("a", "b")], ["a", "b"], [None, "a"], []]),
            "kernel": rng.choice("01"),
            "save every": rng.choice([1, 2, 3]),
            "reads": reads,
            "folder": str(self._data),
            "states": str(self._states),
            "storage": self.last["storage"] if mending else self._storage(rng, death),
            "new disks": not mending and (death == "writing" or rng.random() < 0.1),
            "delay": rng.choice([0, 0.005, 0.03]),
            "fault rate": rng.choice([0.02, 0.05, 0.1]),
            "death": death,
            "freeze": (rng.randint(1, 6), rng.uniform(0, 0.001)) if death == "writing" else None,
            "linger": rng.uniform(0, 0.4 if death == "starting" else 0.1),
            "after joining": rng.random() < 0.7,
            "kill order": rng.sample(range(hosts), hosts),
        }
        return self.last

    def _storage(self, rng, death):
        protocol = rng.choice(["http", "http", "http", "s3"])  # S3's client takes as long to set up as a host.
        server, indexes = self._servers[protocol], [None, None, str(self._disks / "shared")]
        store = {"concurrency": rng.choice([2, 16, 128]), "timeout": 3, "attempts": 30}
        if protocol == "s3":
            store["options"] = s3_options(server.url)
            indexes.append(f"s3://indexes/{self._name}")
        return {
            "protocol": protocol,
            "url": f"s3://{self._data.name}" if protocol == "s3" else server.url,
            "store": {**store, "cache_bytes": rng.choice([1 << 20, 1 << 30]), "index_dir": rng.choice(indexes)},
            "page cache": rng.random() < (0.8 if death == "writing" else 0.5),
            "disks": str(self._disks),
            "a disk each": rng.random() < 0.5,
        }

    def live(self, life):
        """Starts the hosts and kills them. Returns what each one logged."""
        if life["new disks"]:
            shutil.rmtree(self._disks, ignore_errors=True)
            shutil.rmtree(self._data.parent / "indexes" / self._name, ignore_errors=True)
        server = self._servers[life["storage"]["protocol"]]
        server.delay, self._rate = life["delay"], life["fault rate"]
        server.log.clear()
        with launched(job.main, life["hosts"], 4 // life["hosts"], life) as hosts:
            trouble = _wait_for_the_moment(life, hosts)
            for number in life["kill order"]:
                hosts[number].kill()
        printed = [host.communicate() for host in hosts]
        assert not trouble, "\n".join([trouble, *(f"host {i}: {error}" for i, (_, error) in enumerate(printed))])
        return [[json.loads(line) for line in out.split("\n")[:-1] if line.startswith("{")] for out, _ in printed]

    def half_written(self):
        """The indexes and pages that kills have left unfinished on the disks."""
        found = set(self._disks.rglob("*.tmp"))
        for page in self._disks.glob("*/pages/*/*/*"):
            with contextlib.suppress(FileNotFoundError):  # A dead host's worker may outlive it for a moment.
                if not page.stat().st_size:
                    found.add(page)
        return found


def _wait_for_the_moment(life, hosts):
    """Returns when the hosts are to be killed, with what has gone wrong, if anything has."""
    deadline = time.monotonic() + 180
    while not _is_time(life, [host.output() for host in hosts]) and all(host.returncode is None for host in hosts):
        if time.monotonic() > deadline:
            return "the hosts hung"
        time.sleep(0.03)
    time.sleep(life["linger"])
    codes = [host.returncode for host in hosts]  # Before the kills, because the first can make the other hosts fail.
    return None if set(codes) == {None} else f"the hosts' exit codes were {codes}"


def _is_time(life, logs):
    if life["death"] == "starting":
        return not life["after joining"] or "joined" in logs[0]
    read = all(log.count('"kind"') >= _TURNS * len(life["reads"]) for log in logs)
    return read or any("frozen" in log for log in logs)
