"""A mixture of many sources from the slow store, on one host of 64: beside one source alone, and beside LitData.

Each run is a new process, so that its memory is its own. A source must be far larger than what one host reads of it,
so its files are links to the same tokens. The store and the clients take them for different objects.
"""

import itertools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import jaxstream as js
from benchmarks import data
from benchmarks.harness import Result, compare
from benchmarks.slowstore import SlowStore
from benchmarks.streaming import TOKENS
from jaxstream.definitions.definition import node_of
from jaxstream.pipeline.reader import Reader

STEPS = int(os.environ.get("MIXTURE_STEPS", 20_000))
LENGTH = 4096
BLOCK = 128
BATCH = 512
HOSTS = 64
HOST = 5
SHARE = BATCH // HOSTS


def _weights(sources: int) -> list[float]:
    zipf = 1 / np.arange(1, sources + 1)
    return (zipf / zipf.sum()).tolist()


def _tokens_of(weight: float) -> int:
    """Returns a size at which a source does not repeat in the run, with two more blocks for each stream."""
    return math.ceil(weight * STEPS + 2 * BLOCK) * BATCH * LENGTH


def _our_buckets(folder: Path, sources: int) -> str:
    """Makes a bucket of headerless files for each source, and returns how their names begin."""
    tokens = folder / f"web-{TOKENS}.bin"
    if not tokens.exists():
        np.load(data.file_of(data.web(folder, TOKENS), "tokens"), mmap_mode="r").tofile(tokens)
    stem = f"mixture-{STEPS}-{sources}"
    for source, weight in enumerate(_weights(sources)):
        bucket = folder / f"{stem}-{source}"
        if not bucket.exists():
            bucket.mkdir()
            for number in range(-(-_tokens_of(weight) // TOKENS)):
                (bucket / f"{number:05d}.bin").symlink_to(tokens)
    return stem


def _for_litdata(folder: Path, megabytes: int) -> str:
    """Writes the same tokens in LitData's format, and returns the folder's name."""
    from litdata.streaming import Cache
    from litdata.streaming.item_loader import TokensLoader

    if not ((path := folder / f"litdata-{TOKENS}-{megabytes}") / "index.json").exists():
        path.mkdir(exist_ok=True)
        cache = Cache(str(path), chunk_bytes=megabytes << 20, item_loader=TokensLoader())
        for number, document in enumerate(data.web(folder, TOKENS)):
            cache[number] = document
        cache.done()
        cache.merge()
    return path.name


def _litdata_buckets(folder: Path, sources: int, megabytes: int) -> str:
    """Does the same in LitData's format, with chunks of that size."""
    original = folder / _for_litdata(folder, megabytes)
    index = json.loads((original / "index.json").read_text())
    stem = f"mixture-{STEPS}-{sources}-litdata-{megabytes}"
    for source, weight in enumerate(_weights(sources)):
        bucket = folder / f"{stem}-{source}"
        if not (bucket / "index.json").exists():
            bucket.mkdir(exist_ok=True)
            count = max(2 * _tokens_of(weight) // (megabytes << 20), HOSTS)
            chunks = []
            for number, chunk in zip(range(count), itertools.cycle(index["chunks"][:-1])):
                chunks.append({**chunk, "filename": f"chunk-0-{number}.bin"})
                (bucket / chunks[-1]["filename"]).symlink_to(original / chunk["filename"])
            (bucket / "index.json").write_text(json.dumps({**index, "chunks": chunks}))
    return stem


def _ours(options: dict[str, Any], stem: str, sources: int) -> Iterator[Any]:
    """Does what a loader's thread does, less the transfer to a device, which the peer lacks too."""
    store = js.Store(options=options)
    rows = {}
    for source in range(sources):
        corpus = js.open_tokens(f"s3://{stem}-{source}/*.bin", dtype="uint16", eos_id=data.EOS, store=store)
        rows[str(source)] = js.packed(corpus, LENGTH, block=BLOCK).shuffle_blocks(source, streams=BATCH).repeat()
    weights = dict(zip(rows, _weights(sources), strict=True))
    batches = (js.mix(rows, weights, streams=BATCH) if sources > 1 else rows["0"]).batch(BATCH)
    reader = Reader(node_of(batches), lambda size: np.arange(HOST * SHARE, (HOST + 1) * SHARE), ahead=True)
    return (reader.read(step)[1] for step in itertools.count())


def _litdata(options: dict[str, Any], stem: str, sources: int) -> Iterator[Any]:
    from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset
    from litdata.streaming.item_loader import TokensLoader

    reach = {
        "endpoint_url": options["endpoint_url"],
        "aws_access_key_id": options["key"],
        "aws_secret_access_key": options["secret"],
        "region_name": "us-east-1",
    }
    os.environ.update(WORLD_SIZE=str(HOSTS), NNODES=str(HOSTS), GLOBAL_RANK=str(HOST))
    with mock.patch.dict("litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS", allow_http=True):
        datasets = [
            StreamingDataset(
                f"s3://{stem}-{source}/",
                cache_dir=os.path.join(os.environ["JAXSTREAM_CACHE"], str(source)),
                item_loader=TokensLoader(block_size=LENGTH + 1),
                shuffle=True,
                seed=source,
                storage_options=reach,
            )
            for source in range(sources)
        ]
        combined = CombinedStreamingDataset(datasets, weights=_weights(sources), iterate_over_all=False)
        yield from StreamingDataLoader(combined, batch_size=SHARE)


def _private_bytes() -> int:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def _measure_here(options: dict[str, Any], stem: str, sources: int) -> dict[str, float]:
    """Reads the steps in this process. `rate` is tokens a second from the first batch on."""
    is_peer = "litdata" in stem
    __import__("litdata" if is_peer else "s3fs")
    os.environ["JAXSTREAM_KERNEL"] = "1"
    if not is_peer:
        js.windows(data.web(Path(os.environ["JAXSTREAM_CACHE"]), 10**5), 64).batch(1)[0]  # This compiles the kernel.
    memory = [_private_bytes()]

    def watch() -> None:
        while True:
            memory.append(_private_bytes())
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    batches = (_litdata if is_peer else _ours)(options, stem, sources)
    next(batches)
    first = time.perf_counter()
    cpu = time.process_time()
    taken = sum(1 for _ in itertools.islice(batches, STEPS - 1))
    assert taken == STEPS - 1, f"the data ended after {taken + 1} steps"
    return {
        "first": first - began,
        "rate": taken * SHARE * LENGTH / (time.perf_counter() - first),
        "cpu": time.process_time() - cpu,
        "memory": max(memory) - memory[0],
    }


def _run(store: SlowStore, stem: str, sources: int) -> dict[str, float]:
    """Returns the figures of one start with empty caches. What was asked for and not used counts too."""
    before = store.counts()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        arguments = json.dumps([store.options("s3://"), stem, sources])
        command = [sys.executable, "-m", "benchmarks.mixtures", arguments]
        out = subprocess.check_output(command, env={**os.environ, "JAXSTREAM_CACHE": cache}, text=True)
    return json.loads(out.splitlines()[-1]) | {name: count - before[name] for name, count in store.counts().items()}


def _race(folder: Path, rounds: int, sources: int, sizes: list[int]) -> Iterator[Result]:
    ours = f"{sources} sources"
    peers = {f"LitData ({size} MiB chunks)": (_litdata_buckets(folder, sources, size), sources) for size in sizes}
    contenders = {ours: (_our_buckets(folder, sources), sources), "one source": (_our_buckets(folder, 1), 1), **peers}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    with SlowStore(folder) as store:
        for turn in range(rounds):
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                runs[name].append(_run(store, *contenders[name]))
    rates = {name: [run["rate"] for run in runs[name]] for name in runs}
    fastest = sorted(peers, key=lambda name: statistics.median(rates[name]))[-1:]
    label = f"a mixture of {sources} from the store"
    yield compare(f"{label}: rate", rates, ours, "one source", "M tokens/s", 1e-6, ">= 0.8" if peers else "")
    for peer in fastest:
        yield compare(f"{label}: rate", rates, ours, peer, "M tokens/s", 1e-6, ">= 1")
    shown = {
        "requests": ("requests", ",.0f", "", 1),
        "bytes": ("bytes over those used", ".2f", " times", STEPS * SHARE * LENGTH * 2),
        "memory": ("peak memory", ",.0f", " MB", 1e6),
        "cpu": ("processor time", ".1f", " s", 1),
        "first": ("opening, and the first batch", ".1f", " s", 1),
    }
    for figure, (what, form, unit, scale) in shown.items():
        medians = {name: statistics.median(run[figure] for run in runs[name]) / scale for name in runs}
        beside = "; ".join(f"{name}: {medians[name]:{form}}{unit}" for name in ("one source", *fastest))
        yield Result(f"{label}: {what}", f"{medians[ours]:{form}}{unit}", beside)


def mixture_30(folder: Path, rounds: int) -> Iterator[Result]:
    return _race(folder, min(rounds, 2), 30, [8, 64])


def mixture_300(folder: Path, rounds: int) -> Iterator[Result]:
    """LitData is left out, since it keeps a few chunks of every source on disk."""
    return _race(folder, 1, 300, [])


if __name__ == "__main__":
    print(json.dumps(_measure_here(*json.loads(sys.argv[1]))), flush=True)
    os._exit(0)  # Neither contender's downloads are waited for.
