"""Each cost at a usual size and at ten times it. Every case runs in a fresh process, for a clean memory figure."""

import itertools
import multiprocessing
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import jaxstream as js
from benchmarks import data
from benchmarks.data import BATCH, LENGTH
from benchmarks.harness import Result, seconds


def _private_megabytes() -> float:
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _sparse(path: Path, tokens: int) -> None:
    path.parent.mkdir(exist_ok=True)
    with open(path, "wb") as file:
        file.truncate(2 * tokens)


def _windows(folder: Path) -> js.Rows:
    return js.windows(js.open_tokens(folder, dtype="uint16", eos_id=2), LENGTH).shuffle(0).repeat()


def _tokens(folder: Path, count: int) -> Callable[[], Any]:
    for part in range(4):
        _sparse(folder / f"{part}.bin", count // 4)
    return lambda: next(iter(_windows(folder).batch(16)))


def _shards(folder: Path, count: int) -> Callable[[], Any]:
    for part in range(count):
        _sparse(folder / f"{part}.bin", 10**6)
    return lambda: next(iter(_windows(folder).batch(16)))


def _documents(folder: Path, count: int) -> Callable[[], Any]:
    ends = np.cumsum(data.web_lengths(count))
    ends.tofile(folder / "a.ds.index")
    _sparse(folder / "a.ds", int(ends[-1]))
    os.environ["JAXSTREAM_CACHE"] = str(folder / ".cache")
    corpus = js.open_tokens(folder, dtype="uint16")
    return lambda: js.packed(corpus, LENGTH)


def _sources(folder: Path, count: int) -> Callable[[], Any]:
    _sparse(folder / "a.bin", 10**7)
    sources = {f"s{i}": _windows(folder) for i in range(count)}
    batches = js.mix(sources, {name: 1 / rank for rank, name in enumerate(sources, 1)}).batch(BATCH)
    return lambda: [None for _ in itertools.islice(batches, 1000)]


def _weights(folder: Path, count: int) -> Callable[[], Any]:
    weights = np.random.default_rng(0).random(count)
    return lambda: (sampler := js.WeightedRandomSampler(count, weights=weights), sampler.at(range(4096)))


def _find(folder: Path, count: int) -> Callable[[], Any]:
    batches = js.records(range(count)).shuffle(0).repeat(3).batch(BATCH)
    return lambda: batches.find(12_345)


def _case(setup: Callable[[Path, int], Callable[[], Any]], parent: Path, size: int) -> tuple[float, float]:
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        run, before, began = setup(folder, size), _private_megabytes(), time.perf_counter()
        kept = run()
        figures = time.perf_counter() - began, _private_megabytes() - before
        del kept
        return figures
    finally:
        shutil.rmtree(folder)


def _long_run(folder: Path) -> list[str]:
    states = []
    with js.Loader(js.windows(data.web(folder), LENGTH).shuffle(0).repeat().batch(16)) as loader:
        for steps in (10_000, 90_000):
            taken = seconds(lambda steps=steps: [None for _ in itertools.islice(loader, steps)])
            threads, files = (len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd"))
            held = f"{_private_megabytes():.0f} MB, {threads} threads, {files} files"
            states.append(f"{taken / steps * 1e3:.2f} ms a step, {held}")
    return states


def scale(folder: Path, rounds: int) -> Iterator[Result]:
    cases = [
        ("open and first batch, 10^{} tokens", _tokens, 11, ""),
        ("open and first batch, 10^{} shards", _shards, 3, ""),
        ("plan packing, 10^{} documents", _documents, 6, "<= 10"),
        ("1,000 steps, 10^{} sources", _sources, 2, ""),
        ("weighted sampler, 10^{} weights", _weights, 7, ""),
        ("find, 10^{} rows", _find, 8, ""),
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for label, setup, power, target in cases:
            runs = [[fresh.submit(_case, setup, folder, 10**p).result() for p in (power + 1, power)] for _ in range(3)]
            large, small = ("{:.3g} s, {:.0f} MB".format(*figures) for figures in np.median(runs, axis=0))
            ratios = [large_run[0] / small_run[0] for large_run, small_run in runs]
            spread = min(ratios), max(ratios)
            yield Result(
                label.format(power + 1), large, f"10^{power}: {small}", statistics.median(ratios), spread, target
            )
        early, late = fresh.submit(_long_run, folder).result()
        yield Result("a loader after 10^5 steps", late, f"10^4: {early}")
