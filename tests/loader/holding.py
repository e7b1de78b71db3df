"""Makes a loader hold small batches whatever the speed of the machine. Importing this starts no JAX backend."""

import json
import time

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstream as js
from jaxstream import perprocess
from jaxstream.loader import cutting, smallsteps
from tests.cluster import local_pieces


def hold_at_once(patch):
    """Takes any loop for a quick one, from its first steps on. Returns a list of how many batches each cut gave."""
    for name, value in {"_QUICK": 1e6, "_TIMED": 1, "_WANTED": 0, "_WORTHWHILE": 0}.items():
        patch.setattr(smallsteps, name, value)
    patch.setattr(perprocess, "is_forked", False)  # The tests fork hosts from a server that has not started JAX.
    counts = []
    cut = cutting.BatchCutter.cut

    def counted(*arguments):
        batches = cut(*arguments)
        counts.append(len(batches))
        return batches

    patch.setattr(cutting.BatchCutter, "cut", counted)
    return counts


def unhurried(loader):
    """Yields the loader's batches, and gives its thread time to get ahead."""
    for number, batch in enumerate(loader):
        yield batch
        time.sleep(0.02 * (number < 6))


def pairs(count):
    return js.records({"x": np.arange(2 * count).reshape(count, 2)})


def hosts_at_their_own_pace():
    """Only host 0 holds batches, so the job would hang or go wrong if a cut needed the other."""
    counts = hold_at_once(pytest.MonkeyPatch()) if jax.process_index() == 0 else []
    batches = pairs(4 * 60 + 1).shuffle(0).batch(4)
    devices = np.reshape(jax.devices(), (2, 2))
    total = jax.jit(lambda x: x.sum())
    for spec, options in ((P("a", "b"), {}), (P("b"), {"steps": 2})):
        with js.Loader(batches, NamedSharding(Mesh(devices, ("a", "b")), spec), **options) as loader:
            step = 0
            for batch in unhurried(loader):
                expected = np.stack([batches[each]["x"] for each in range(step, loader.step)]).reshape(batch["x"].shape)
                for bounds, values in local_pieces(batch["x"]):
                    assert values.tolist() == expected[tuple(slice(*bound) for bound in bounds)].tolist()
                assert int(total(batch["x"])) == expected.sum()
                step = loader.step
    print("REPORT", json.dumps([loader.get_state(), sum(counts)]))
