"""Through the loader onto CPU devices, and the first batch of a process. Each case needs a process of its own."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jaxstream as js
from benchmarks import data, peers
from benchmarks.data import BATCH, LENGTH
from benchmarks.harness import Result, compare, race, seconds, take_turns

_PEER = "PyTorch, vectorised, and device_put"
_FIRST = (
    "import sys, jaxstream as js; next(js.Loader(js.windows(js.open_tokens(sys.argv[1]), 2048).shuffle(0).batch(128)))"
)


def _python(*arguments: Any, **environment: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env={**os.environ, **environment}, text=True)


def devices(folder: Path, rounds: int) -> Iterator[Result]:
    path = data.web(folder).name
    for count in (1, 8):
        settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}
        samples = json.loads(_python("-m", __name__, path, rounds, **settings))
        label = f"windows through the loader, {count} CPU device(s)"
        yield compare(label, samples, "ours", _PEER, "M tokens/s", BATCH * LENGTH / 1e6, ">= 1")
    starts = {
        name: partial(seconds, partial(_python, "-c", _FIRST, path, JAXSTREAM_KERNEL=setting))
        for name, setting in (("ours", "1"), ("without the kernel", "0"))
    }
    yield compare("a new process's first batch, kernel cached", take_turns(starts, rounds), *starts, "s", 1)


def main() -> None:
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    corpus = js.open_tokens(sys.argv[1])
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), PartitionSpec("data"))
    options = {"batch_size": BATCH, "shuffle": True, "drop_last": True, "collate_fn": peers.as_is}
    theirs = peers.torch_settings(peers.WholeBatches(data.file_of(corpus, "tokens")), **options)["no workers"]
    batches, starts = js.windows(corpus, LENGTH).shuffle(0).repeat().batch(BATCH), itertools.count(0, 10**6)
    streams = {
        "ours": lambda: js.Loader(batches, sharding, start_step=next(starts)),
        _PEER: lambda: (jax.block_until_ready(jax.device_put(batch, sharding)) for batch in theirs()),
    }
    print(json.dumps(race(streams, int(sys.argv[2]))))


if __name__ == "__main__":
    main()
