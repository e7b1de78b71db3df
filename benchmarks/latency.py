"""What a training loop feels: stalls, restarts, one host's share, and a cold disk."""

import gc
import itertools
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxstream as js
from benchmarks import data
from benchmarks.data import BATCH, LENGTH
from benchmarks.harness import Result, compare, race, seconds, take_turns


def _kinds(folder: Path) -> dict[str, Callable[[int], js.Batches]]:
    corpus, pairs = data.web(folder), data.sentence_pairs(folder)
    windows, packed = js.windows(corpus, LENGTH).shuffle(0).repeat(), js.packed(corpus, LENGTH).repeat()
    arrays = js.records({"image": np.ones((50_000, 32, 32, 3), np.uint8)}).shuffle(0).repeat()
    return {
        "windows": windows.batch,
        "packed": packed.batch,
        "buckets": lambda size: js.bucketed(*pairs, batch_size=size, seed=0).repeat(),
        "unsorted buckets": lambda size: js.bucketed(*pairs, batch_size=size, seed=0, sort=False).repeat(),
        "mixture": js.mix({"windows": windows, "packed": packed}, {"windows": 2, "packed": 1}, seed=0).batch,
        "records": arrays.batch,
    }


def stall(folder: Path, rounds: int) -> Iterator[Result]:
    import jax
    import jax.numpy as jnp

    @partial(jax.jit, static_argnums=2)
    def step(state: Any, batch: Any, turns: int) -> Any:
        # Small products keep to one core, and leave the other to the loader.
        state += 1e-9 * sum(batch[name][:32, :32] for name in batch if name != "mask")
        return jax.lax.fori_loop(0, turns, lambda _, x: jnp.tanh(x @ x.T / 32 + 0.5), state)

    def computing(batches: Iterator[Any], count: int = 128) -> None:
        state = jnp.ones((32, 32))
        for batch in itertools.islice(batches, count):
            state = step(state, batch, turns).block_until_ready()

    def waiting(batches: Iterator[Any], count: int = 128) -> None:
        """As the host sees a step on an accelerator: a dispatch, and then a wait that takes no processor."""
        state = jnp.ones((32, 32))
        for batch in itertools.islice(batches, count):
            end = time.perf_counter() + 0.005
            state = step(state, batch, 1)
            time.sleep(max(end - time.perf_counter(), 0))
            state.block_until_ready()

    with js.Loader(_kinds(folder)["windows"](BATCH)) as loader:
        ready, turns = itertools.cycle(list(itertools.islice(loader, 8))), 500
        for _ in range(3):
            computing(ready, 2)
            turns = max(round(turns * 0.005 * 128 / seconds(partial(computing, ready))), 1)
        feeds = {"ours": loader, "batches already on the device": ready}
        for label, loop in (("that computes on the CPU", computing), ("that the host only waits for", waiting)):
            loop(loader)
            samples = take_turns(
                {name: partial(seconds, partial(loop, feed)) for name, feed in feeds.items()}, 3 * rounds
            )
            yield compare(f"a 5 ms step {label}", samples, *feeds, "ms", 1e3 / 128, "<= 1.03")


def restart(folder: Path, rounds: int) -> Iterator[Result]:
    def first(batches: js.Batches, step: int) -> float:
        with js.Loader(batches, start_step=step) as loader:
            return seconds(loader.__next__)

    for name, define in _kinds(folder).items():
        starts = {"ours": partial(first, define(BATCH), 10**9), "step 0": partial(first, define(BATCH), 0)}
        yield compare(
            f"first batch at step 10^9, {name}", take_turns(starts, 10 * rounds), *starts, "ms", 1e3, "<= 1.5"
        )


def share(folder: Path, rounds: int) -> Iterator[Result]:
    def reads(batches: js.Batches, rows: slice) -> Iterator[Any]:
        return (batches.read(step, rows) for step in itertools.count())

    for name, define in _kinds(folder).items():
        streams = {
            "ours": partial(reads, define(4096), slice(1600, 1616)),
            "a batch of 16": partial(reads, define(16), slice(16)),
        }
        costs = {label: [1 / rate for rate in rates] for label, rates in race(streams, rounds).items()}
        yield compare(f"16 rows of a batch of 4,096, {name}", costs, *streams, "ms", 1e3, "<= 2")


def cold(folder: Path, rounds: int) -> Iterator[Result]:
    path = data.file_of(data.web(folder), "tokens")

    def tokens_a_second(ahead: bool) -> float:
        gc.collect()  # Pages that are still mapped cannot be dropped.
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        batches = js.windows(js.open_tokens(path.parent), LENGTH).shuffle(0).batch(BATCH)
        run = iter(batches) if ahead else map(batches.__getitem__, range(100))
        return 100 * BATCH * LENGTH / seconds(lambda: [None for _ in itertools.islice(run, 100)])

    readers = {"ours": partial(tokens_a_second, True), "no read-ahead": partial(tokens_a_second, False)}
    yield compare("windows, cold page cache", take_turns(readers, rounds), *readers, "M tokens/s", 1e-6)


def edits(folder: Path, rounds: int) -> Iterator[Result]:
    plain = edited = _kinds(folder)["windows"](BATCH)
    for edit in range(500):
        edited = edited.mask_documents([edit * 977], from_step=0)
    streams = {"ours": edited.__iter__, "no edit": plain.__iter__}
    costs = {label: [1 / rate for rate in rates] for label, rates in race(streams, rounds).items()}
    yield compare("a batch of windows after 500 calls of mask_documents", costs, *streams, "ms", 1e3)

    records = js.records({"x": np.arange(50_000)}).shuffle(0).repeat().batch(100)
    masked = records.mask_documents(range(0, 50_000, 10), from_step=0)
    saves = {
        name: js.Loader(masked, start_step=500 * epoch).get_state for name, epoch in (("ours", 2048), ("epoch 1", 1))
    }
    samples = take_turns({name: partial(seconds, save) for name, save in saves.items()}, rounds)
    yield compare("get_state at epoch 2,048, with 5,000 of 50,000 records masked", samples, *saves, "ms", 1e3)
