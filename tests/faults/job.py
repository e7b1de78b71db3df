"""One host of a job that the campaign kills. It reads every kind, and logs a hash of each shard that it gets."""

import itertools
import json
import os
import time
import zlib
from pathlib import Path

import numpy as np

import jaxstream as js
from tests.cluster import join, local_pieces
from tests.faults.kinds import KINDS


def checksum(values):
    """Of the values alone, since int64 reaches a device as int32."""
    return zlib.crc32(np.ascontiguousarray(values, np.float64))


def weights_of(batch):
    return batch.get("weights", batch["mask"])


def main():
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    settings = join()
    folder, host = Path(settings["folder"]), jax.process_index()
    devices = np.array(jax.devices())[settings["order"]].reshape(settings["rows"], -1)
    sharding = NamedSharding(Mesh(devices, ("a", "b")), PartitionSpec(*settings["spec"]))
    loaders = {}
    for kind, define in KINDS.items():
        workers = settings["workers"].get(kind, 0)
        loaders[kind] = loader = js.Loader(define(folder), sharding, prefetch=settings["prefetch"], workers=workers)
        if (folder / f"{kind}.json").exists():
            loader.set_state(json.loads((folder / f"{kind}.json").read_text()))
    loaders[settings["checked"]].check_hosts()
    total = jax.jit(lambda weights: weights.sum())
    with open(folder / f"{settings['life']}-{host}.log", "w", buffering=1) as log:
        for kind, loader in itertools.cycle(loaders.items()):
            batch = next(loader)
            pieces = {name: [[at, checksum(data)] for at, data in local_pieces(array)] for name, array in batch.items()}
            weight = float(total(weights_of(batch)))  # A collective, as in a training step, keeps the hosts together.
            print(json.dumps({"kind": kind, "step": loader.step - 1, "weight": weight, "pieces": pieces}), file=log)
            if host == 0 and loader.step % 3 == 0:
                (folder / "saving").write_text(json.dumps(loader.get_state()))
                os.replace(folder / "saving", folder / f"{kind}.json")
            time.sleep(0.005)


if __name__ == "__main__":
    main()
