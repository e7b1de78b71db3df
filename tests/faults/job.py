"""One host of a job that the campaign kills. It prints a line of JSON for each batch, with a hash of each shard."""

import itertools
import json
import os
import signal
import sys
import threading
import time
import zlib
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxstream as js
from tests.cluster import local_pieces
from tests.faults.kinds import KINDS, Data


def checksum(values):
    """Of the values alone, since int64 reaches a device as int32."""
    return zlib.crc32(np.ascontiguousarray(values, np.float64))


def say(**entry):
    os.write(sys.stdout.fileno(), f"{json.dumps(entry)}\n".encode())


def freeze_while_writing(folder, writes, delay):
    """Stops this process `delay` seconds after it begins to open that many files for writing in the folder.

    An index or a page takes about a millisecond to write, so a kill from outside would seldom land in one.
    """
    count = itertools.count(1)

    def freeze():
        say(frozen=True)
        os.kill(os.getpid(), signal.SIGSTOP)

    def heard(event, arguments):
        writing = event == "open" and arguments[2] & os.O_CREAT and str(arguments[0]).startswith(folder)
        if writing and next(count) == writes:
            threading.Timer(delay, freeze).start()

    sys.addaudithook(heard)


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".saving").write_text(text)
    path.with_suffix(".saving").replace(path)


def save(loader, states, kind):
    """Writes what Orbax would have the loader write. Importing Orbax would take longer than a life does."""
    for name, text in loader._host_files().items():
        write(states / kind / name, text)
    if jax.process_index() == 0:
        write(states / f"{kind}.json", json.dumps(loader.get_state()))


def main(life):
    host, states, storage = jax.process_index(), Path(life["states"]), life["storage"]
    disk = f"{storage['disks']}/{host if storage['a disk each'] else 0}"
    os.environ.update(JAXSTREAM_CACHE=f"{disk}/indexes", JAXSTREAM_KERNEL=life["kernel"])
    if life["freeze"]:
        freeze_while_writing(storage["disks"], *life["freeze"])
    say(joined=True)
    store = js.Store(**storage["store"], cache_dir=f"{disk}/pages" if storage["page cache"] else None)
    places = {"local": Data(life["folder"]), "store": Data(storage["url"], store)}
    devices = np.array(jax.devices())[life["order"]].reshape(life["rows"], -1)
    sharding = NamedSharding(Mesh(devices, ("a", "b")), PartitionSpec(*life["spec"]))
    loaders = {}
    for kind, read in life["reads"].items():
        batches = KINDS[kind].define(places[read["place"]])
        loaders[kind] = loader = js.Loader(batches, sharding, **read["options"])
        if read["state"]:
            loader.set_state(read["state"])
        if read["host files"]:
            loader._read_host_files(states / kind)
        if read["check hosts"]:
            loader.check_hosts()
        loader.start_prefetch()
    total = jax.jit(lambda mask: mask.sum())
    for turn in itertools.count():
        for number, (kind, loader) in enumerate(loaders.items()):
            step = loader.step
            batch = next(loader)
            pieces = {name: [[at, checksum(data)] for at, data in local_pieces(array)] for name, array in batch.items()}
            # A collective, as in a training step, keeps the hosts together. One a turn needs few compiles.
            rows = int(total(batch["mask"])) if number == 0 else None
            say(kind=kind, step=step, stop=loader.step, rows=rows, pieces=pieces)
            if turn % life["save every"] == 0:
                save(loader, states, kind)
        time.sleep(0.03)  # The loaders prefetch meanwhile.
