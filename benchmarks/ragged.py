"""Packed pairs, buckets with several widths, and sequences."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jaxstream as js
from benchmarks import data
from benchmarks.harness import Result, Stream, compare, race, seconds, take_turns


def _parallel(folder: Path, name: str, sources: np.ndarray, targets: np.ndarray) -> list[js.Corpus]:
    return [data.corpus(folder / f"{name}-{side}", each.astype(int)) for side, each in enumerate((sources, targets))]


def _translations(folder: Path, count: int) -> list[js.Corpus]:
    rng = np.random.default_rng(0)
    sources = np.clip(rng.lognormal(3.0, 0.55, count), 2, 120)
    return _parallel(folder, f"pairs-{count}", sources, np.clip(sources * rng.lognormal(0, 0.15, count), 2, 120))


def pairs(folder: Path, rounds: int) -> Iterator[Result]:
    def planning(source: js.Corpus, target: js.Corpus) -> float:
        """From an empty cache, so with the pass over the lengths."""
        with tempfile.TemporaryDirectory(dir=folder) as cache, mock.patch.dict(os.environ, JAXSTREAM_CACHE=cache):
            return seconds(lambda: js.packed(source, 128, target=target))

    many, few = _translations(folder, 10**7), _translations(folder, 10**6)
    plans = {"ours": partial(planning, *many), "10^6 pairs": partial(planning, *few)}
    yield compare("planning 10^7 packed pairs", take_turns(plans, min(rounds, 5)), *plans, "s", 1, "<= 12")

    rows, buckets = js.packed(few[0], 128, target=few[1]), js.bucketed(*few, batch_size=64, seed=0)
    yield Result("packed pairs, fill", f"{rows.fill:.2%}", f"8 buckets: {buckets.fill:.2%}")
    streams = {"ours": rows.repeat().batch(64).__iter__, "buckets of 64 pairs": buckets.repeat().__iter__}
    samples = race(streams, rounds)
    for name, steps in zip(streams, (len(rows) / 64, len(buckets)), strict=True):
        samples[name] = [rate * len(few[0]) / steps for rate in samples[name]]
    yield compare("packed pairs, 64 rows of 128 and 128", samples, *streams, "k pairs/s", 1e-3)


def widths(folder: Path, rounds: int) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    duration = rng.uniform(2, 20, 10_000)
    lengths = {"audio": duration * 16_000, "text": duration * 14 * rng.lognormal(0, 0.25, len(duration))}
    lengths = {name: values.astype(int) for name, values in lengths.items()}
    clips = js.records(lengths).map(lambda row: {name: np.zeros(length, np.float32) for name, length in row.items()})
    speech = {count: js.bucketed(clips, lengths=lengths, batch_size=16, num_buckets=count).fill for count in (8, 1)}
    yield Result("speech in 8 shapes, fill of the audio", f"{speech[8]:.1%}", f"one shape: {speech[1]:.1%}")

    articles, summaries = rng.lognormal(6.5, 0.5, 20_000).clip(50, 2000), rng.lognormal(3.9, 0.35, 20_000).clip(8, 200)
    corpora = _parallel(folder, "summaries", articles, summaries)
    fills = {}
    for how in ("separate", "shared"):
        batches = js.bucketed(*corpora, batch_size=16, widths=how)
        slots = sum(batch["weights"].size for batch in batches.select("weights"))
        fills[how] = f"{batches.fill:.1%}, and {corpora[1].num_tokens / slots:.1%} of the short side"
    yield Result("summaries in 8 shapes with separate widths, fill", fills["separate"], f"shared: {fills['shared']}")


def sequences(folder: Path, rounds: int) -> Iterator[Result]:
    records, size = 2_000_000, 256
    times = np.arange(records) * 5001 // 5000  # A gap after every 5,000 records.
    for length, features in ((96, 8), (512, 32)):
        values = np.random.default_rng(0).random((records, features), np.float32)
        rows = js.sequences({"value": values}, length, time=times, max_gap=1)
        firsts = np.flatnonzero(times[length - 1 :] - times[: 1 - length] == length - 1)
        views = np.moveaxis(sliding_window_view(values, length, 0), -1, 1)
        np.testing.assert_array_equal(rows.batch(size)[99]["value"], views[firsts[99 * size :][:size]])
        # The peers' rows are listed and shuffled beforehand, so they pay for the gather alone.
        steps = np.random.default_rng(0).permutation(firsts)[: len(firsts) // size * size].reshape(-1, size)
        streams: dict[str, Stream] = {
            "ours": rows.shuffle(0).repeat().batch(size).__iter__,
            "NumPy, from a sliding view": partial(_gathered, views, steps, 0),
            "NumPy, by an index for each record": partial(_gathered, values, steps[..., None], np.arange(length)),
        }
        costs = {name: [1 / rate for rate in rates] for name, rates in race(streams, rounds).items()}
        for peer in list(streams)[1:]:
            yield compare(f"{size} sequences of {length} x {features} floats", costs, "ours", peer, "ms", 1e3, "<= 1.5")


def _gathered(array: np.ndarray, steps: np.ndarray, offsets: Any) -> Iterator[np.ndarray]:
    return (array[firsts + offsets] for firsts in itertools.cycle(steps))
