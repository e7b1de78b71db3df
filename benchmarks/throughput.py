"""Batches a second on one host, beside the peers. Each peer's output is checked against ours first."""

import itertools
import os
import resource
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import jaxstream as js
from benchmarks import data, peers
from benchmarks.data import BATCH, LENGTH
from benchmarks.harness import Result, Stream, best, compare, race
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


def _on_threads(batches: js.Batches, threads: int) -> Stream:
    """NumPy batches, read as the thread of `Loader(threads=...)` reads them."""

    def stream() -> Iterator[Any]:
        reader = Reader(node_of(batches), np.arange, ahead=True, threads=threads)
        return map(reader.read, itertools.count())

    return stream


def _windows_by_the_row(corpus: js.Corpus) -> dict[str, Stream]:
    rows = js.windows(corpus, LENGTH)
    source = peers.Windows(data.file_of(corpus, "tokens"))
    for index in range(0, len(source), 9973):
        _check(rows[index], source[index])
    grain = best("Grain, by the row", peers.grain_settings(peers.shuffled(source).batch(BATCH)))
    return grain | best("PyTorch, by the row", peers.torch_settings(source, batch_size=BATCH, shuffle=True))


def _grains_packing(corpus: js.Corpus) -> tuple[dict[str, Stream], float]:
    """Returns the peer, and the fill of its rows."""
    pieces = peers.Pieces(data.file_of(corpus, "tokens"), np.load(data.file_of(corpus, "offsets")))
    settings = peers.grain_settings(peers.shuffled(pieces), peers.grain_best_fit)
    sample = list(itertools.islice(settings["no threads"](), 50))
    ours = js.packed(corpus, LENGTH).batch(BATCH).select(*sample[0]).specs[0]
    if {name: (array.shape, array.dtype) for name, array in sample[0].items()} != ours:
        raise AssertionError("Grain's packed fields differ from ours")
    return best("Grain, best fit", settings), float(np.mean([batch["weights"].mean() for batch in sample]))


def headline(folder: Path, rounds: int) -> Iterator[Result]:
    """Windows and packed rows in one race with all their peers, so that each has one rate."""
    corpus = data.web(folder)
    windows = _shuffled(corpus)
    packed_rows = js.packed(corpus, LENGTH)
    packed = packed_rows.repeat().batch(BATCH)
    blocks = js.packed(corpus, LENGTH, block=256).shuffle_blocks(0, streams=BATCH).repeat().batch(BATCH)
    whole = peers.grain_whole_batches(peers.WholeBatches(data.file_of(corpus, "tokens")))
    best_fit, fill = _grains_packing(corpus)
    others = (
        _vectorised_windows(corpus)
        | best("Grain, vectorised", peers.grain_settings(whole))
        | _windows_by_the_row(corpus)
        | _copy_limit(windows[0])
    )
    ours = {  # Each with its target beside vectorised PyTorch.
        "windows": (windows.__iter__, ">= 1.4"),
        "windows, threads=2": (_on_threads(windows, 2), ">= 2.2"),
        "windows, without the kernel": (_without_kernel(windows), ">= 1"),
        "windows, documents from an index": (_shuffled(data.web(folder, indexed=True)).__iter__, ""),
        "windows, inputs and targets only": (windows.select("inputs", "targets").__iter__, ""),
        "packed": (packed.__iter__, ">= 1.1"),
        "packed, threads=2": (_on_threads(packed, 2), ">= 1.5"),
        "packed, without the kernel": (_without_kernel(packed), ">= 0.6"),
        "packed in blocks": (blocks.__iter__, ""),
    }
    samples = race({name: stream for name, (stream, _) in ours.items()} | others | best_fit, rounds)
    torch, *rest = others
    for name, (_, target) in ours.items():
        yield compare(name, samples, name, torch, *TOKENS, target)
    for other in rest:
        yield compare("windows", samples, "windows", other, *TOKENS)
    yield compare("packed", samples, "packed", *best_fit, *TOKENS, ">= 25")
    yield Result("packed, fill", f"{packed_rows.fill:.3%}", f"Grain (128 bins): {fill:.3%}")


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
