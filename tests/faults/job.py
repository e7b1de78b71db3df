"""One host of a job that the campaign kills. It logs a hash of every shard that its devices get."""

import json
import os
import time
import zlib
from pathlib import Path

import numpy as np

import jaxstream as js
from tests.cluster import join, local_pieces


def define(folder, kind):
    web, chat = js.open_tokens(folder / "web"), js.open_tokens(folder / "chat")
    if kind == "buckets":
        return js.bucketed(web, chat, tokens_per_batch=512, multiple_of=4, boundaries=[8, 16, 32, 64], seed=1).repeat()
    sources = {"web": js.windows(web, 16).shuffle(1).repeat(), "chat": js.packed(chat, 16).repeat()}
    return js.mix(sources, {"web": 2, "chat": 1}, seed=3, schedule={40: {"web": 1, "chat": 3}}, batch_size=8).batch(8)


def checksum(values):
    return zlib.crc32(np.ascontiguousarray(values))


def main():
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    settings = join()
    folder, kind, host = Path(settings["folder"]), settings["kind"], jax.process_index()
    devices = np.array(jax.devices())[settings["order"]].reshape(settings["rows"], -1)
    sharding = NamedSharding(Mesh(devices, ("a", "b")), PartitionSpec(*settings["spec"]))
    loader = js.Loader(define(folder, kind), sharding, prefetch=settings["prefetch"], workers=settings["workers"])
    if (folder / f"{kind}.json").exists():
        loader.set_state(json.loads((folder / f"{kind}.json").read_text()))
    loader.check_hosts()
    total = jax.jit(lambda weights: weights.sum())
    with open(folder / f"{settings['life']}-{host}.log", "w", buffering=1) as log:
        for batch in loader:
            pieces = {name: [[at, checksum(data)] for at, data in local_pieces(array)] for name, array in batch.items()}
            weight = float(total(batch["weights"]))  # A collective, as in a training step, keeps the hosts together.
            print(json.dumps({"step": loader.step - 1, "weight": weight, "pieces": pieces}), file=log)
            if host == 0 and loader.step % 3 == 0:
                (folder / "saving").write_text(json.dumps(loader.get_state()))
                os.replace(folder / "saving", folder / f"{kind}.json")
            time.sleep(0.005)


if __name__ == "__main__":
    main()
