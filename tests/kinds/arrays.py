"""Chunked arrays, windows by offset and packed records."""

import numpy as np
import zarr

import jaxstream as js
from tests.kinds import kind


def chunked(folder):
    store = zarr.create_group(folder / "grid.zarr")
    store.create_array("record", data=np.arange(45), chunks=(20,))
    store.create_array("grid", data=np.arange(45 * 6, dtype=np.float32).reshape(45, 2, 3), chunks=(7, 1, 3))
    return zarr.open_group(folder / "grid.zarr", mode="r")


@kind
def chunked_records(folder):
    return js.records(chunked(folder)).shuffle_blocks(0, streams=2).repeat().batch(4)


@kind
def chunked_windows(folder):
    return js.sequences(chunked(folder), 3, stride=2).shuffle_blocks(1, streams=2).repeat().batch(4)


@kind
def padded_offsets(folder):
    offsets = {"record": [-2, 0, 3], "grid": 0}
    rows = js.sequences(chunked(folder), offsets=offsets, pad="edge", group=np.arange(45) // 11)
    return rows.shuffle_blocks(2, streams=2).repeat().batch(4)


def noisy(row, rng):
    return {**row, "noise": rng.integers(100)}


@kind
def offsets_of_results(folder):
    rows = js.records({"record": np.arange(30)}).random_map(noisy, seed=0)
    offsets = {"record": [-3, -1, 2], "noise": [2, -1]}
    return js.sequences(rows, offsets=offsets, stride=2, group=np.arange(30) // 16).shuffle(0).repeat(2).batch(4)


def graph(row):
    record = row["record"]
    return {
        "record": record,
        "nodes": np.full((row["n"], 2), record, np.float32),
        "edges": np.arange(row["e"]) + record,
    }


@kind
def packed_graphs(folder):
    record = np.arange(70)
    sizes = {"record": record, "n": 1 + record * record % 7, "e": record * 5 % 11}
    graphs = js.records(sizes).map(graph)
    lengths = {"nodes": sizes["n"], "edges": sizes["e"]}
    return js.packed_records(graphs, lengths=lengths, size={"nodes": 16, "edges": 24}, max_segments=6).repeat().batch(4)
