"""Through the loader onto CPU devices, and the first batch of a process. Each case needs a process of its own."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jaxstream as js
from benchmarks import data, peers
from benchmarks.data import BATCH, LENGTH
from benchmarks.harness import Result, Stream, best, compare, race, take_turns

_PEER = "PyTorch, vectorised, and device_put"
_FIRST = """
import sys, time, jaxstream as js
loader = js.Loader(js.windows(js.open_tokens(sys.argv[1]), 2048).shuffle(0).batch(128))
began = time.perf_counter()
next(loader)
print(time.perf_counter() - began)
"""


def python(*arguments: Any, **environment: str) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.check_output(command, env={**os.environ, **environment}, text=True)


def devices(folder: Path, rounds: int) -> Iterator[Result]:
    path = data.web(folder).name
    for count in (1, 8):
        settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}
        samples = json.loads(python("-m", __name__, path, rounds, **settings))
        for ours, target in (("one thread", ">= 1"), ("threads=2", ">= 2.2" if count == 1 else "")):
            label = f"windows through the loader, {ours}, {count} CPU device(s)"
            yield compare(label, samples, ours, list(samples)[-1], "M tokens/s", BATCH * LENGTH / 1e6, target)


def first_batch(folder: Path, rounds: int) -> Iterator[Result]:
    """The first `next` of a process whose Numba cache is empty, as in a new container."""
    path = data.web(folder).name

    def wait(setting: str) -> float:
        with tempfile.TemporaryDirectory() as cache:
            return float(python("-c", _FIRST, path, JAXSTREAM_KERNEL=setting, NUMBA_CACHE_DIR=cache))

    settings = {"ours": "", "without the kernel": "0", "waiting for the kernel": "1"}
    samples = take_turns({name: partial(wait, setting) for name, setting in settings.items()}, min(rounds, 3))
    for other, target in (("without the kernel", "<= 1.5"), ("waiting for the kernel", "")):
        yield compare("the first batch in a new container", samples, "ours", other, "ms", 1e3, target)


def main() -> None:
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    corpus = js.open_tokens(sys.argv[1])
    options = {"batch_size": BATCH, "shuffle": True, "drop_last": True, "collate_fn": peers.as_is}
    theirs = peers.torch_settings(peers.WholeBatches(data.file_of(corpus, "tokens")), **options)
    next(theirs["2 workers"]())  # They are forked now, before JAX has threads, and are kept.
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), PartitionSpec("data"))
    batches = js.windows(corpus, LENGTH).shuffle(0).repeat().batch(BATCH)
    starts = itertools.count(0, 10**6)

    def placed(stream: Stream) -> Iterator[Any]:
        return (jax.block_until_ready(jax.device_put(batch, sharding)) for batch in stream())

    streams = {
        "one thread": lambda: js.Loader(batches, sharding, start_step=next(starts)),
        "threads=2": lambda: js.Loader(batches, sharding, start_step=next(starts), threads=2),
        **best(_PEER, {setting: partial(placed, stream) for setting, stream in theirs.items()}),
    }
    print(json.dumps(race(streams, int(sys.argv[2]))))


if __name__ == "__main__":
    main()
