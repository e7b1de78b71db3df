"""Training straight from the slow store, on hosts that start empty: many shards, block packing, and LitData."""

import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import jaxstream as js
from benchmarks import data
from benchmarks.data import BATCH, EOS, LENGTH
from benchmarks.harness import Result, compare
from benchmarks.slowstore import DELAY, SlowStore
from jaxstream.definitions.definition import node_of
from jaxstream.pipeline.reader import Reader

TOKENS, SHARDS = 200_000_000, 2000
ROWS = 32
HOSTS = 16
SHARE = BATCH // HOSTS

Run = dict[str, float]
Start = Callable[[], Iterable[Any]]


def _corpus(folder: Path, shards: int) -> str:
    """The bucket that holds the same documents in about this many shards of our format."""
    whole = data.web(folder, TOKENS)
    path = Path(whole.name) if shards == 1 else folder / f"web-{TOKENS}-in-{shards}"
    if not (path / "manifest.json").exists():
        js.write_tokens(path, iter(whole), eos_id=EOS, shard_tokens=TOKENS // shards)
    return path.name


def _bare(folder: Path) -> str:
    """The same shards as headerless files."""
    if not (path := folder / f"web-{TOKENS}-bare").exists():
        scratch = Path(tempfile.mkdtemp(dir=folder))
        for number, shard in enumerate(sorted((folder / _corpus(folder, SHARDS)).glob("*.tokens.npy"))):
            np.load(shard).tofile(scratch / f"{number:05d}.bin")
        scratch.rename(path)
    return path.name


def _run(store: SlowStore, start: Start, steps: int) -> Run:
    """One start with an empty cache. `rate` is tokens a second over all the steps, with the wait for the first."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, JAXSTREAM_CACHE=cache):
        before, began = store.counts(), time.perf_counter()
        batches = iter(start())
        batch = next(batches)
        first, early = time.perf_counter() - began, store.counts()
        taken = 1 + sum(1 for _ in itertools.islice(batches, steps - 1))
        seconds = time.perf_counter() - began
        getattr(batches, "close", lambda: None)()
        del batches
        time.sleep(5 * DELAY)  # What was asked for and not used counts too.
        after = store.counts()
    tokens = taken * len(batch["inputs"] if isinstance(batch, dict) else batch) * LENGTH
    return {
        "first": first,
        "early": early["requests"] - before["requests"],
        "rate": tokens / seconds,
        "requests": (after["requests"] - before["requests"]) / tokens * 1e6,
        "bytes": (after["bytes"] - before["bytes"]) / (tokens * 2),
    }


def _turns(store: SlowStore, starts: Mapping[str, Start], steps: int, rounds: int) -> dict[str, dict[str, list[float]]]:
    """For each figure, each contender's samples. A first round warms the clients and is left out."""
    runs: dict[str, list[Run]] = {name: [] for name in starts}
    for turn in range(1 + min(rounds, 5)):
        for name in list(starts)[:: -1 if turn % 2 else 1]:
            runs[name].append(_run(store, starts[name], steps if turn else 1))
    figures = next(iter(runs.values()))[0]
    return {figure: {name: [run[figure] for run in runs[name][1:]] for name in runs} for figure in figures}


def _ours(
    store: SlowStore, place: str, layout: Callable[[js.Corpus], js.Rows], steps: int, **options: Any
) -> js.Batches:
    reach = js.Store(options=store.options(place), index_dir=options.pop("index_dir", None))
    rows = layout(js.open_tokens(place, store=reach, **options))
    batches = rows.shuffle_blocks(0, streams=ROWS).batch(ROWS)
    return batches.skip(range(steps, len(batches)))


def _windows(corpus: js.Corpus) -> js.Rows:
    return js.windows(corpus, LENGTH)


def _blocks(corpus: js.Corpus) -> js.Rows:
    return js.packed(corpus, LENGTH, block=256)


def shards(folder: Path, rounds: int) -> Iterator[Result]:
    """Windows and block packing over HTTP, from one shard and from 2,000."""
    steps, names = 1024, {"one shard": _corpus(folder, 1), "2,000 shards": _corpus(folder, SHARDS)}
    with SlowStore(folder) as store:
        starts = {
            f"{kind}, {shape}": partial(_ours, store, f"{store.url}/{name}", layout, steps)
            for kind, layout in (("windows", _windows), ("block packing", _blocks))
            for shape, name in names.items()
        }
        figures = _turns(store, starts, steps, rounds)
    for name in starts:
        run = {figure: statistics.median(samples[name]) for figure, samples in figures.items()}
        yield Result(
            f"from the store: {name}",
            f"{run['rate'] / 1e6:.3g} M tokens/s, {run['requests']:.3g} requests a million",
            f"first batch: {run['first']:.2f} s, {run['early']:.0f} requests",
        )
    rate = "M tokens/s", 1e-6, ">= 0.5"
    for kind in ("windows", "block packing"):
        yield compare(f"{kind}, 2,000 shards", figures["rate"], f"{kind}, 2,000 shards", f"{kind}, one shard", *rate)
    for shape in names:
        pair = f"block packing, {shape}", f"windows, {shape}"
        yield compare(f"{pair[0]}: rate", figures["rate"], *pair, *rate)
        yield compare(f"{pair[0]}: requests", figures["requests"], *pair, "a million tokens", 1, "<= 3")
        fetched = statistics.median(figures["bytes"][pair[0]])
        yield Result(f"{pair[0]}: bytes", f"{fetched:.2f} times those used", "", fetched, target="<= 1.5")


def shared(folder: Path, rounds: int) -> Iterator[Result]:
    """An empty host's start on 2,000 headerless files in S3, without and with what another host has learned."""
    place, indexes = f"s3://{_bare(folder)}", folder / "indexes"
    with SlowStore(folder) as store:
        for kind, layout in (("windows", _windows), ("packed", partial(js.packed, seq_len=LENGTH))):

            def start(layout: Any = layout) -> js.Batches:
                batches = _ours(store, place, layout, 1, dtype="uint16", eos_id=EOS, index_dir="s3://indexes/a")
                with js.Loader(batches) as loader:
                    loader.get_state()  # A job needs the fingerprint too.
                return batches

            shutil.rmtree(indexes, ignore_errors=True)
            first, second = (_run(store, start, 1) for _ in range(2))
            ours, beside = (f"{run['first']:.2f} s, {run['early']:,.0f} requests" for run in (second, first))
            yield Result(
                f"second host's first batch, {kind}", ours, f"first host: {beside}", first["first"] / second["first"]
            )


def for_litdata(folder: Path, megabytes: int) -> str:
    """The same tokens in LitData's format for token streams."""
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


def _litdata(store: SlowStore, name: str, ahead: int) -> Iterator[Any]:
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming.item_loader import TokensLoader

    reach = {"endpoint_url": store.url, "aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    host = mock.patch.dict(os.environ, WORLD_SIZE=str(HOSTS), NNODES=str(HOSTS), GLOBAL_RANK="5")
    no_tls = mock.patch.dict("litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS", allow_http=True)
    with host, no_tls, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        dataset = StreamingDataset(
            f"s3://{name}/",
            cache_dir=cache,
            item_loader=TokensLoader(block_size=LENGTH + 1),
            shuffle=True,
            max_pre_download=ahead,
            storage_options={**reach, "region_name": "us-east-1"},
        )
        yield from StreamingDataLoader(dataset, batch_size=SHARE)


def _one_host(store: SlowStore, name: str, layout: Callable[[js.Corpus], js.Rows]) -> Iterator[Any]:
    """What a loader's thread does for the sixth host, less the transfer to a device, which the peer lacks too."""
    import s3fs

    s3fs.S3FileSystem.clear_instance_cache()  # The peer makes a new client at each start too.
    corpus = js.open_tokens(f"s3://{name}", store=js.Store(options=store.options("s3://")))
    batches = layout(corpus).shuffle_blocks(0, streams=BATCH).batch(BATCH)
    reader = Reader(node_of(batches), lambda size: np.arange(5 * SHARE, 6 * SHARE), ahead=True)
    return (reader.read(step)[1] for step in range(len(batches)))


def litdata(folder: Path, rounds: int) -> Iterator[Result]:
    """An epoch on one host of 16, from S3, beside LitData at its best chunk size for each figure."""
    steps = TOKENS // (BATCH * LENGTH)
    with SlowStore(folder) as store:
        ours = {
            f"{kind}, {shape}": partial(_one_host, store, _corpus(folder, count), layout)
            for kind, layout in (("windows", _windows), ("block packing", _blocks))
            for shape, count in (("one shard", 1), ("2,000 shards", SHARDS))
        }
        peers = {
            f"LitData ({size} MiB chunks)": partial(_litdata, store, for_litdata(folder, size), 8)
            for size in (1, 8, 64)
        }
        figures = _turns(store, ours | peers, steps, rounds)
    shown = {"first": ("first batch", "s", 1, min), "rate": ("rate", "M tokens/s", 1e-6, max)}
    for figure, (label, unit, scale, pick) in {**shown, "bytes": ("bytes over those used", "times", 1, min)}.items():
        best = pick(peers, key=lambda name, figure=figure: statistics.median(figures[figure][name]))
        for name in ours:
            yield compare(f"one host of 16, {name}: {label}", figures[figure], name, best, unit, scale)
