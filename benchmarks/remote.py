"""Object stores: throughput at 30 ms a request, bytes and requests, and the block shuffle's quality."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxstream as js
from benchmarks import data
from benchmarks.data import BATCH, LENGTH
from benchmarks.harness import Result, compare, seconds, take_turns
from benchmarks.slowstore import SlowStore


def _drain(batches: Any, steps: int) -> None:
    for _ in itertools.islice(batches, steps):
        pass


def remote(folder: Path, rounds: int) -> Iterator[Result]:
    with SlowStore(folder) as store:
        yield from _measure(folder, store, rounds)


def _measure(folder: Path, store: SlowStore, rounds: int) -> Iterator[Result]:
    url, cost = store.url, store.cost

    def rows(place: str, **options: Any) -> js.Rows:
        return js.windows(js.open_tokens(place, store=js.Store(**options)), LENGTH)

    def tokens_a_second(batches: js.Batches) -> float:
        return len(batches) * BATCH * LENGTH / seconds(partial(_drain, batches, len(batches)))

    def first(batches: js.Batches, steps: int) -> js.Batches:
        """A finite run, so that nothing is still being fetched when the next contender starts."""
        return batches.skip(range(steps, len(batches)))

    name = Path(data.web(folder).name).name
    for client, root in (("HTTP", f"{url}/"), ("GCS", "gs://"), ("S3", "s3://")):
        place, options = root + name, {"options": store.options(root)}
        runs = {
            "ours": first(rows(place, **options).shuffle(0).batch(BATCH), 16),
            "one request at a time": first(rows(place, concurrency=1, **options).shuffle(0).batch(BATCH), 1),
            "blocks": first(rows(place, **options).shuffle_blocks(0, streams=BATCH).batch(BATCH), 256),
        }
        samples = take_turns({label: partial(tokens_a_second, run) for label, run in runs.items()}, min(rounds, 3))
        unit = "one request at a time", "M tokens/s", 1e-6
        yield compare(f"{client} client, full shuffle", samples, "ours", *unit, ">= 20")
        yield compare(f"{client} client, block shuffle", samples, "blocks", *unit, ">= 20")

    # Any option beyond an endpoint and credentials leaves the reads to s3fs.
    clients = {"ours": store.options("s3://"), "s3fs alone": {**store.options("s3://"), "default_block_size": 50 << 20}}
    runs = {label: first(rows(f"s3://{name}", options=o).shuffle(0).batch(BATCH), 16) for label, o in clients.items()}
    samples = take_turns({label: partial(tokens_a_second, run) for label, run in runs.items()}, min(rounds, 3))
    yield compare("S3 through obstore, full shuffle", samples, "ours", "s3fs alone", "M tokens/s", 1e-6)

    whole = rows(f"{url}/{name}")
    full, blocks = (
        cost(partial(_drain, first(r.batch(32), 256), 256))["requests"]
        for r in (whole.shuffle(0), whole.shuffle_blocks(0, streams=32))
    )
    yield Result(
        "requests in 256 steps of 32, block shuffle",
        str(blocks),
        f"full shuffle: {full}",
        full / blocks,
        target=">= 16",
    )

    for label, indexed in (("delimited", False), ("indexed", True)):
        place = f"{url}/{Path(data.web(folder, indexed=indexed).name).name}"

        def host(number: int, place: str = place) -> None:
            batches = rows(place).shuffle(0).batch(BATCH)
            for step in range(64):
                batches.read(step, slice(32 * number, 32 * number + 32))

        fetched, delivered = max(cost(partial(host, number))["bytes"] for number in range(4)), 64 * 32 * LENGTH * 2
        beside = f"delivered: {delivered / 1e6:.2f} MB"
        yield Result(
            f"bytes fetched by one of 4 hosts, {label}",
            f"{fetched / 1e6:.2f} MB",
            beside,
            fetched / delivered,
            target="<= 1.5",
        )


def quality(folder: Path, rounds: int) -> Iterator[Result]:
    """The worst case for blocks: a corpus sorted by some property, for which the row number stands."""
    rows, figures = js.records({"x": np.arange(4_000_000)}), []
    for order in (rows.shuffle_blocks(0, streams=BATCH), rows.shuffle(0)):
        drawn = order.batch(len(rows))[0]["x"].reshape(-1, BATCH)
        means = drawn.mean(axis=1)
        lags = (np.corrcoef(means[:-lag], means[lag:])[0, 1] for lag in (1, 64, 256))
        figures.append((f"{means.var() / (drawn.var() / BATCH):.2f}", ", ".join(f"{lag:.2f}" for lag in lags)))
    labels = (
        "variance of a batch's mean, over that of independent draws",
        "correlation of batch means 1, 64 and 256 steps apart",
    )
    for label, blocks, full in zip(labels, *figures, strict=True):
        yield Result(f"block shuffle: {label}", blocks, f"full shuffle: {full}")
