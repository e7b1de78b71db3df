"""Batches a second on one host, beside the peers. Each peer's output is checked against ours first."""

import itertools
import os
import resource
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import jaxstream as js
from benchmarks import data, peers
from benchmarks.data import BATCH, LENGTH
from benchmarks.harness import Result, Stream, best, compare, race, rate, take_turns
from jaxstream.definitions.definition import node_of
from jaxstream.pipeline.reader import Reader

TOKENS = "M tokens/s", BATCH * LENGTH / 1e6


def _check(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    if ours.keys() - {"mask"} != theirs.keys():
        raise AssertionError(f"the peer gives {sorted(theirs)}, and we give {sorted(ours)}")
    for name, array in theirs.items():
        array = np.asarray(array)
        np.testing.assert_array_equal(ours[name][tuple(map(slice, array.shape))], array, name)


def _versus(
    name: str, ours: js.Batches, rivals: list[tuple[dict[str, Stream], str]], rounds: int, unit: tuple[str, float]
) -> Iterator[Result]:
    streams = {label: stream for rival, _ in rivals for label, stream in rival.items()}
    samples = race({"ours": ours.__iter__, **streams}, rounds)
    for label, (_, target) in zip(streams, rivals, strict=True):
        yield compare(name, samples, "ours", label, *unit, target)


def _copy_limit(batch: dict[str, np.ndarray]) -> dict[str, Stream]:
    """Into buffers that are used again, so with no page faults."""
    into = {name: array.copy() for name, array in batch.items()}
    return {"plain copy": lambda: ([np.copyto(into[name], batch[name]) for name in batch] for _ in itertools.count())}


def _without_kernel(batches: js.Batches) -> Stream:
    def stream() -> Iterator[Any]:
        with mock.patch.dict(os.environ, JAXSTREAM_KERNEL="0"):
            yield from batches

    return stream


def _vectorised(source: Any, **options: Any) -> dict[str, Stream]:
    return best("PyTorch, vectorised", peers.torch_settings(source, collate_fn=peers.as_is, **options))


def _vectorised_windows(corpus: js.Corpus) -> dict[str, Stream]:
    source = peers.WholeBatches(data.file_of(corpus, "tokens"))
    _check(js.windows(corpus, LENGTH).batch(BATCH)[7], source.__getitems__(list(range(7 * BATCH, 8 * BATCH))))
    return _vectorised(source, batch_size=BATCH, shuffle=True, drop_last=True)


def _shuffled(corpus: js.Corpus) -> js.Batches:
    return js.windows(corpus, LENGTH).shuffle(0).repeat().batch(BATCH)


def headline(folder: Path, rounds: int) -> Iterator[Result]:
    corpus = data.web(folder)
    whole = peers.grain_whole_batches(peers.WholeBatches(data.file_of(corpus, "tokens")))
    others = (
        _vectorised_windows(corpus)
        | best("Grain, vectorised", peers.grain_settings(whole))
        | _copy_limit(_shuffled(corpus)[0])
    )
    torch, grain, copy = others
    blocks = js.packed(corpus, LENGTH, block=256).shuffle_blocks(0, streams=BATCH)
    ours = {
        "windows": _shuffled(corpus).__iter__,
        "windows, without the kernel": _without_kernel(_shuffled(corpus)),
        "windows, documents from an index": _shuffled(data.web(folder, indexed=True)).__iter__,
        "windows, inputs and targets only": _shuffled(corpus).select("inputs", "targets").__iter__,
        "packed": js.packed(corpus, LENGTH).repeat().batch(BATCH).__iter__,
        "packed, without the kernel": _without_kernel(js.packed(corpus, LENGTH).repeat().batch(BATCH)),
        "packed in blocks": blocks.repeat().batch(BATCH).__iter__,
    }
    samples = race(ours | others, rounds)
    targets = {"windows": ">= 1.6", "windows, without the kernel": ">= 0.9", "packed": ">= 1.2"}
    for name in ours:
        yield compare(name, samples, name, torch, *TOKENS, targets.get(name, ""))
    yield compare("windows", samples, "windows", grain, *TOKENS)
    yield compare("windows", samples, "windows", copy, *TOKENS, ">= 0.45")
    yield compare("packed in blocks", samples, "packed in blocks", "packed", *TOKENS, ">= 0.5")


def _on_threads(batches: js.Batches, threads: int, kernel: str) -> Stream:
    """NumPy batches, read as the thread of `Loader(threads=...)` reads them."""

    def stream() -> Iterator[Any]:
        reader = Reader(node_of(batches), np.arange, ahead=True, threads=threads)
        with mock.patch.dict(os.environ, JAXSTREAM_KERNEL=kernel):
            yield from map(reader.read, itertools.count())

    return stream


def threads(folder: Path, rounds: int) -> Iterator[Result]:
    corpus = data.web(folder)
    layouts = {"windows": _shuffled(corpus), "packed": js.packed(corpus, LENGTH).repeat().batch(BATCH)}
    settings = {  # The threads, JAXSTREAM_KERNEL, and the target for each layout.
        "one thread": (0, "1", (">= 1.4", ">= 1.1")),
        "threads=2": (2, "1", (">= 2.2", ">= 1.5")),
        "without the kernel, one thread": (0, "0", (">= 1.0", ">= 0.6")),
        "without the kernel, threads=2": (2, "0", (">= 1.0", ">= 0.6")),
    }
    ours = {}
    targets = {}
    for setting, (count, kernel, bounds) in settings.items():
        for (layout, batches), bound in zip(layouts.items(), bounds, strict=True):
            ours[f"{layout}, {setting}"] = _on_threads(batches, count, kernel)
            targets[f"{layout}, {setting}"] = bound
    peer = _vectorised_windows(corpus)
    samples = take_turns({name: partial(rate, stream, 0.5) for name, stream in (ours | peer).items()}, rounds)
    for name, target in targets.items():
        yield compare(name, samples, name, *peer, *TOKENS, target)


def local_shards(folder: Path, rounds: int) -> Iterator[Result]:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    layouts = {"windows": _shuffled, "packed": lambda corpus: js.packed(corpus, LENGTH).repeat().batch(BATCH)}
    try:
        for name, indexed in (("windows", False), ("packed", False), ("windows", True)):
            many, one = (layouts[name](data.web(folder, indexed=indexed, shards=count)) for count in (2000, 1))
            streams = {"ours": many.__iter__, "one shard": one.__iter__}
            race(streams, 1)  # The first use of each shard checks it and maps it.
            label = f"2,000 shards under ulimit -n 1024, {name}{', documents from an index' * indexed}"
            yield compare(label, race(streams, rounds), *streams, *TOKENS, ">= 0.8")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def windows(folder: Path, rounds: int) -> Iterator[Result]:
    corpus = data.web(folder)
    rows, source = js.windows(corpus, LENGTH), peers.Windows(data.file_of(corpus, "tokens"))
    for index in range(0, len(source), 9973):
        _check(rows[index], source[index])
    rivals = [
        (best("Grain, by the row", peers.grain_settings(peers.shuffled(source).batch(BATCH))), ">= 12"),
        (best("PyTorch, by the row", peers.torch_settings(source, batch_size=BATCH, shuffle=True)), ">= 8"),
    ]
    yield from _versus("windows", _shuffled(corpus), rivals, rounds, TOKENS)


def packed(folder: Path, rounds: int) -> Iterator[Result]:
    corpus = data.web(folder)
    rows = js.packed(corpus, LENGTH)
    pieces = peers.Pieces(data.file_of(corpus, "tokens"), np.load(data.file_of(corpus, "offsets")))
    settings = peers.grain_settings(peers.shuffled(pieces), peers.grain_best_fit)
    sample = list(itertools.islice(settings["no threads"](), 50))
    if {n: (a.shape, a.dtype) for n, a in sample[0].items()} != rows.batch(BATCH).select(*sample[0]).specs[0]:
        raise AssertionError("Grain's packed fields differ from ours")
    yield from _versus("packed", rows.repeat().batch(BATCH), [(best("Grain", settings), ">= 25")], rounds, TOKENS)
    fill = float(np.mean([batch["weights"].mean() for batch in sample]))
    yield Result("packed, fill", f"{rows.fill:.3%}", f"Grain (128 bins): {fill:.3%}")


def buckets(folder: Path, rounds: int) -> Iterator[Result]:
    corpora, size = data.sentence_pairs(folder), 64
    ours = js.bucketed(*corpora, batch_size=size, seed=0).repeat()
    sides = [(np.load(data.file_of(c, "tokens")), np.load(data.file_of(c, "offsets"))) for c in corpora]
    pairs, whole = peers.Pairs(sides), peers.WholePairs(sides)
    _check(ours[0], peers.collate_pairs([pairs[index] for index in ours[0]["index"]]))
    _check(ours[0], whole.__getitems__(ours[0]["index"].tolist()))
    sampler = peers.LengthGrouped(pairs.lengths, size)
    by_row = peers.torch_settings(pairs, batch_sampler=sampler, collate_fn=peers.collate_pairs)
    rivals = [(_vectorised(whole, batch_sampler=sampler), ""), (best("PyTorch, by the row", by_row), ">= 10")]
    yield from _versus("buckets", ours, rivals, rounds, ("k pairs/s", size / 1e3))


def mixture(folder: Path, rounds: int) -> Iterator[Result]:
    corpora = [data.web(folder, 12_500_000, seed) for seed in range(32)]
    weights = [1 / (rank + 1) for rank in range(32)]
    sources = {f"s{i}": js.windows(corpus, LENGTH).shuffle(i).repeat() for i, corpus in enumerate(corpora)}
    ours = js.mix(sources, dict(zip(sources, weights, strict=True))).batch(BATCH)
    paths = [data.file_of(corpus, "tokens") for corpus in corpora]
    theirs, whole = peers.grain_mixture(list(map(peers.Windows, paths)), weights), peers.WholeMixture(paths, weights)
    if not theirs[0].keys() == whole.__getitems__(next(iter(whole))).keys() == ours[0].keys() - {"mask"}:
        raise AssertionError("the peers' mixed fields differ from ours")
    by_row = best("Grain, by the row", peers.grain_settings(theirs))
    rivals = [(_vectorised(whole, batch_sampler=whole), ""), (by_row, ">= 8")]
    yield from _versus("mixture of 32", ours, rivals, rounds, TOKENS)


def records(folder: Path, rounds: int) -> Iterator[Result]:
    np.save(path := folder / "images.npy", np.random.default_rng(0).integers(0, 256, (50_000, 32, 32, 3), np.uint8))
    rows = js.records({"image": np.load(path, mmap_mode="r"), "label": np.arange(50_000) % 10})
    source, whole = peers.Images(path), peers.WholeImages(path)
    _check(rows.batch(256)[1], whole.__getitems__(list(range(256, 512))))
    _check(rows[77], source[77])
    rivals = [
        (_vectorised(whole, batch_size=256, shuffle=True), ""),
        (best("Grain, by the row", peers.grain_settings(peers.shuffled(source).batch(256))), ">= 10"),
        (best("PyTorch, by the row", peers.torch_settings(source, batch_size=256, shuffle=True)), ">= 5"),
    ]
    yield from _versus("array records", rows.shuffle(0).repeat().batch(256), rivals, rounds, ("M records/s", 256e-6))


def sampler(folder: Path, rounds: int) -> Iterator[Result]:
    ours, theirs, chunk = js.RandomSampler(10**8), peers.shuffled(range(10**8)), 4096
    streams: dict[str, Stream] = {
        "ours": lambda: (ours.at(np.arange(at, at + chunk)) for at in itertools.count(0, chunk)),
        "Grain": lambda: ([theirs[i] for i in range(at, at + chunk)] for at in itertools.count(0, chunk)),
    }
    yield compare("shuffled indices", race(streams, rounds), "ours", "Grain", "M/s", chunk / 1e6, ">= 30")
