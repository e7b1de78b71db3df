"""What a view costs, beside its whole corpus."""

import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import jaxstream as js
from benchmarks import data
from benchmarks.data import BATCH, LENGTH
from benchmarks.harness import Result, compare, race, seconds, take_turns

DOCUMENTS = 10**7


def _half(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count) < count // 2


def _sentences(folder: Path) -> js.Corpus:
    """Ten million web pages would take 16 GB. Short documents are the harder case: a row is made of more of them."""
    lengths = np.random.default_rng(0).lognormal(3.4, 0.7, DOCUMENTS).astype(np.int64) + 2
    return data.corpus(folder / "short-documents", lengths)


def selection(folder: Path, rounds: int) -> Iterator[Result]:
    corpus, half = _sentences(folder), _half(DOCUMENTS)
    ways = {"booleans": half, "indices": np.flatnonzero(half)}
    calls = {name: partial(corpus.select, way) for name, way in ways.items()} | {"lengths": lambda: corpus.lengths}
    samples = take_turns({name: partial(seconds, call) for name, call in calls.items()}, rounds)
    for name in ways:
        yield compare(f"select half of 10^7 documents by {name}", samples, name, "lengths", "ms", 1e3, "<= 3")
    tracemalloc.start()
    view = corpus.select(half)
    held, peak = (size / len(view) for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    yield Result("peak bytes a selected document", f"{peak:.1f}", f"held afterwards: {held:.1f}", peak, None, "<= 16")


def views(folder: Path, rounds: int) -> Iterator[Result]:
    for name, corpus in (("10^7 short documents", _sentences(folder)), ("web pages", data.web(folder))):
        corpora = {"ours": corpus.select(_half(len(corpus))), "the whole corpus": corpus}
        streams = {key: js.windows(each, LENGTH).shuffle(0).repeat().batch(BATCH) for key, each in corpora.items()}
        samples = race({key: batches.__iter__ for key, batches in streams.items()}, rounds)
        yield compare(f"windows over half of {name}", samples, *corpora, "M tokens/s", BATCH * LENGTH / 1e6, ">= 0.5")
