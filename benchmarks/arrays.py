"""Chunked arrays, windows by offset and packed records, each beside what a skilled user would write by hand."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import jaxstream as js
from benchmarks.harness import Result, Stream, compare, rate, seconds, take_turns


def _race(streams: dict[str, Stream], rounds: int) -> dict[str, list[float]]:
    return take_turns({name: partial(rate, stream, 0.5) for name, stream in streams.items()}, min(rounds, 7))


def chunked(folder: Path, rounds: int) -> Iterator[Result]:
    """Windows of 4 maps from a compressed store of 262 MB, with room in memory for a quarter of it."""
    import zarr

    count = 8000
    chunk = 50
    length = 4
    size = 8
    path = folder / "maps.zarr"
    if not path.exists():
        maps = np.random.default_rng(0).normal(280, 10, (1000, 64, 128)).round(1).astype(np.float32)
        stored = zarr.create_array(path, shape=(count, 64, 128), chunks=(chunk, 64, 128), dtype=np.float32)
        for first in range(0, count, len(maps)):
            stored[first : first + len(maps)] = maps
    array = zarr.open_array(path, mode="r")

    def ours() -> Iterator[Any]:
        rows = js.sequences(js.records({"x": array}, cache_bytes=64 << 20), length)
        return iter(rows.shuffle_blocks(0, streams=size).repeat().batch(size))

    def by_slices() -> Iterator[Any]:
        rng = np.random.default_rng(0)
        while True:
            yield np.stack([array[first : first + length] for first in rng.integers(count - length, size=size)])

    def by_chunks() -> Iterator[Any]:
        rng = np.random.default_rng(0)
        while True:
            held = [
                array[n * chunk : (n + 1) * chunk + length - 1] for n in rng.choice(count // chunk - 1, size, False)
            ]
            for firsts in rng.permuted(np.tile(np.arange(chunk), (size, 1)), axis=1).T:
                yield np.stack([part[first : first + length] for part, first in zip(held, firsts, strict=True)])

    streams = {"ours": ours, "Zarr, 8 chunks held by hand": by_chunks, "Zarr, a slice for each window": by_slices}
    samples = _race(streams, rounds)
    for peer in list(streams)[1:]:
        yield compare("8 windows of 4 maps of 64 x 128 from Zarr", samples, "ours", peer, "batches/s", 1)


def _decoded(data: Any) -> np.ndarray:
    import io

    from PIL import Image

    return np.stack([np.asarray(Image.open(io.BytesIO(each))) for each in data])


def _jpegs(count: int) -> np.ndarray:
    import io

    from PIL import Image

    rng = np.random.default_rng(0)
    files = [io.BytesIO() for _ in range(64)]
    for file in files:
        Image.fromarray(rng.integers(255, size=(12, 12, 3), dtype=np.uint8)).resize((96, 96)).save(file, "JPEG")
    return np.fromiter((files[number % len(files)].getvalue() for number in range(count)), object, count)


def offsets(folder: Path, rounds: int) -> Iterator[Result]:
    """Two frames of history and 16 actions, in episodes of 64 frames."""
    count = 64_000
    size = 32
    episode = np.arange(count) // 64
    actions = np.random.default_rng(0).random((count, 7), np.float32)
    history = np.array([-1, 0])
    future = np.arange(16)

    def by_hand(images: np.ndarray, decodes: bool) -> Iterator[Any]:
        steps = np.random.default_rng(0).permutation(count).reshape(-1, size)
        for anchors in itertools.cycle(steps):
            first = episode[anchors, None] * 64
            batch = {}
            for name, array, own in (("image", images, history), ("action", actions, future)):
                wanted = anchors[:, None] + own
                found = wanted.clip(first, first + 63)
                batch[name] = array[found]
                batch[f"{name}_mask"] = found == wanted
            if decodes:
                batch["image"] = np.stack([_decoded(pair) for pair in batch["image"]])
            yield batch

    def define(images: np.ndarray) -> js.Rows:
        frames = {"image": images, "action": actions}
        return js.sequences(frames, offsets={"image": history, "action": future}, pad="edge", group=episode)

    pixels = np.random.default_rng(0).integers(255, size=(count, 48, 48, 3), dtype=np.uint8)
    jpegs = _jpegs(count)
    decoding = define(jpegs).map(lambda row: {**row, "image": _decoded(row["image"])})
    for name, rows, peer in (
        ("48 x 48 pixels in memory", define(pixels), partial(by_hand, pixels, False)),
        ("JPEGs of 96 x 96", decoding, partial(by_hand, jpegs, True)),
    ):
        streams = {"ours": rows.shuffle(0).repeat().batch(size).__iter__, "NumPy by hand": peer}
        yield compare(f"32 rows of 2 frames and 16 actions, {name}", _race(streams, rounds), *streams, "batches/s", 1)


def _greedy_rows(lengths: np.ndarray, budgets: list[int], most: int, seed: int) -> Iterator[list[int]]:
    """Yields rows of shuffled graphs, each of which ends when the next graph does not fit, as jraph's batching does."""
    row: list[int] = []
    nodes = edges = 0
    sizes = lengths.T.tolist()
    for index in np.random.default_rng(seed).permutation(len(sizes)).tolist():
        more_nodes, more_edges = sizes[index]
        if nodes + more_nodes > budgets[0] or edges + more_edges > budgets[1] or len(row) == most:
            yield row
            row = []
            nodes = edges = 0
        row.append(index)
        nodes += more_nodes
        edges += more_edges
    yield row


def graphs(folder: Path, rounds: int) -> Iterator[Result]:
    """20,000 graphs of 5 to 60 nodes, with 2 to 4 edges for each node."""
    rng = np.random.default_rng(0)
    nodes = rng.integers(5, 61, 20_000)
    lengths = np.stack([nodes, (nodes * rng.uniform(2, 4, len(nodes))).astype(int)])
    data = [
        {"nodes": np.ones((n, 16), np.float32), "edges": np.zeros((e, 2), np.int32), "label": np.float32(n)}
        for n, e in lengths.T
    ]
    most = 64

    def define(budgets: list[int]) -> Any:
        stated = dict(zip(("nodes", "edges"), lengths, strict=True))
        return js.packed_records(data, lengths=stated, size=dict(zip(stated, budgets, strict=True)), max_segments=most)

    for budgets in ([256, 768], [1024, 3072]):
        greedy = len(list(_greedy_rows(lengths, budgets, most, 0)))
        theirs = (lengths.sum(axis=1) / budgets).max() / greedy
        ours = define(budgets).fill
        name = f"graphs in rows of {budgets[0]} nodes and {budgets[1]} edges, fill of the tighter budget"
        yield Result(name, f"{ours:.1%}", f"greedy, in shuffled order: {theirs:.1%}", ours / theirs)
    yield Result("planning 20,000 graphs", f"{seconds(partial(define, budgets)):.2f} s", "")

    def joined(row: list[int]) -> dict[str, np.ndarray]:
        out = {"label": np.zeros(most, np.float32), "index": np.full(most, -1, np.int32)}
        out["label"][: len(row)] = [data[index]["label"] for index in row]
        out["index"][: len(row)] = row
        for name, own, budget in zip(("nodes", "edges"), lengths[:, row], budgets, strict=True):
            parts = [data[index][name] for index in row]
            out[name] = np.zeros((budget, *parts[0].shape[1:]), parts[0].dtype)
            np.concatenate(parts, out=out[name][: own.sum()])
            out[f"{name}_segment_ids"] = np.zeros(budget, np.int32)
            out[f"{name}_segment_ids"][: own.sum()] = np.arange(1, len(row) + 1).repeat(own)
        return out

    def by_hand() -> Iterator[Any]:
        rows = (joined(row) for seed in itertools.count() for row in _greedy_rows(lengths, budgets, most, seed))
        while True:
            some = list(itertools.islice(rows, 8))
            yield {name: np.stack([row[name] for row in some]) for name in some[0]}

    packed = define(budgets)
    streams = {"ours": packed.repeat().batch(8).__iter__, "greedy, with NumPy": by_hand}
    samples = _race(streams, rounds)
    for name, rows in zip(streams, (len(packed), greedy), strict=True):
        samples[name] = [each * 8 * len(data) / rows for each in samples[name]]
    yield compare("8 rows of 1024 nodes and 3072 edges", samples, *streams, "k graphs/s", 1e-3)
