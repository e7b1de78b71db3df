"""What the hosts of real jobs run. `main` reports what its host read and what its devices got."""

import json
import os
from itertools import islice

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from orbax.checkpoint import v1

import jaxstream as js
from tests.cluster import local_pieces
from tests.support import numbers


class Source:
    def __init__(self, size=30):
        self.size = size
        self.read = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return {"id": index, "tokens": 100 * index + np.arange(4)}


def define(source, seed=0):
    return js.records(source).shuffle(seed).batch(8)


def layouts():
    devices = np.array(jax.devices())

    def on(order, *spec):
        return NamedSharding(Mesh(np.reshape(order, (2, -1)), ("a", "b")), P(*spec))

    mixed = {"id": on(devices, "a"), "tokens": on(devices, ("a", "b")), "mask": on(devices, "a")}
    return {
        "default": {},
        "data across hosts, model within": {"sharding": on(devices, "a")},
        "model across hosts": {"sharding": on(devices, "b")},
        "sequence across hosts": {"sharding": on(devices, "b", "a")},
        "sequence within hosts": {"sharding": on(devices, "a", "b")},
        "replicated": {"sharding": on(devices)},
        "reordered": {"sharding": on(devices[[3, 0, 2, 1]], ("a", "b"))},
        "hosts outside the mesh": {"sharding": on(devices[:2], "a")},
        "replicated, hosts outside the mesh": {"sharding": on(devices[2:])},
        "by field": {"sharding": mixed},
        "microbatches": {"microbatches": 2},
        "a schedule of microbatches": {"microbatches": {0: 1, 3: 2}},
    }


def refusal(call):
    try:
        call()
    except ValueError as error:
        return str(error)


def save_to_own_disk(folder):
    """Orbax wants one path on every host, so each host's working folder stands for its disk."""
    disk = folder / f"disk{jax.process_index()}"
    disk.mkdir()
    os.chdir(disk)
    context = v1.Context()
    context.multiprocessing.primary_host = None
    with context, js.Loader(numbers(36).batch(4)) as loader:
        next(loader)
        v1.save_checkpointables("run/1", {"data": loader})


def main(state):
    report = {"layouts": {}}
    for name, options in layouts().items():
        source = Source()
        batches = define(source)
        source.read.clear()
        with js.Loader(batches, **options) as loader:
            loader.set_state(state)
            steps = [{field: local_pieces(array) for field, array in batch.items()} for batch in loader]
        report["layouts"][name] = {"read": source.read, "steps": steps}
    with js.Loader(define(Source())) as loader:
        report["sums"] = [int(jax.jit(lambda b: b["tokens"].sum())(batch)) for batch in islice(loader, 2)]
        report["state"] = loader.get_state()
        report["agreeing"] = refusal(loader.check_hosts)
    with js.Loader(js.records(range(10)).batch(4)) as loader:
        report["ten"] = [
            [np.asarray(p[0][1])[np.asarray(p[1][1])] for p in zip(*map(local_pieces, b.values()), strict=True)]
            for b in loader
        ]
    odd = jax.process_index() == jax.process_count() - 1
    report["odd seed"] = refusal(js.Loader(define(Source(), seed=int(odd))).check_hosts)
    report["odd step"] = refusal(js.Loader(define(Source()), start_step=int(odd)).check_hosts)
    report["odd data"] = refusal(js.Loader(js.records({"x": np.arange(8) + odd}).batch(8)).check_hosts)
    shard = js.DistributedSampler(32, num_shards=jax.process_count(), shuffle=False)
    report["first index"] = next(iter(shard))
    report["sharded twice"] = refusal(lambda: js.Loader(js.records(range(32)).sample(js.RandomSampler(shard)).batch(4)))
    print("REPORT", json.dumps(report, default=lambda array: np.asarray(array).tolist()))
