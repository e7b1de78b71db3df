"""Training straight from the slow store, on hosts that start empty: many shards, and block packing."""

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
from benchmarks.data import EOS, LENGTH
from benchmarks.harness import Result, compare
from benchmarks.slowstore import DELAY, SlowStore

TOKENS, SHARDS = 200_000_000, 2000
ROWS = 32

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
    tokens = taken * len(batch["inputs"]) * LENGTH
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
