"""Chunked arrays, offsets, filters and ragged fields."""

import numpy as np

import jaxstream as js
from tests.faults.kinds import kind
from tests.faults.kinds.functions import cropped, decoded, jittered, series


@kind(remote=False)
def chunked_records(data):
    import zarr

    return (
        js.records(zarr.open_group(f"{data.root}/series.zarr", mode="r")).shuffle_blocks(0, streams=2).repeat().batch(8)
    )


@kind(remote=False)
def chunked_windows(data):
    import zarr

    rows = js.sequences(zarr.open_group(f"{data.root}/series.zarr", mode="r"), 4, group="sensor")
    return rows.shuffle_blocks(0, streams=2).repeat().batch(8)


@kind()
def offsets_in_episodes(data):
    offsets = {"record": [-2, 0, 1, 5], "time": range(8), "sensor": 0}
    rows = js.sequences(data.records("series.parquet"), offsets=offsets, pad="edge", group="sensor")
    return rows.shuffle_blocks(0, streams=2).repeat().batch(8)


@kind()
def offsets_of_results(data):
    rows = data.records("series.parquet").random_map(jittered, 0)
    offsets = {"record": [-3, -1, 0, 2], "noise": 1}
    return js.sequences(rows, offsets=offsets, stride=2, group=series()["sensor"]).shuffle(0).repeat().batch(8)


@kind()
def packed_clips(data):
    clips = data.records("clips.jsonl").map(decoded).random_map(cropped, seed=0)
    lengths = {"audio": np.arange(100) ** 2 % 23, "text": np.arange(100) * 5 % 9}
    return js.packed_records(clips, lengths=lengths, size={"audio": 48, "text": 20}, max_segments=8).repeat().batch(8)


def is_long(columns):
    return [len(ids) > 5 for ids in columns["ids"]]


@kind()
def filtered_lists(data):
    rows = data.records("ids.parquet").filter(is_long, columns=["ids"]).split([9, 1], seed=1)[0]
    return rows.shuffle_blocks(0, streams=2).repeat().batch(8, pad={"ids": 16, "labels": 40}, overlong="keep_end")


def is_kept(columns):
    return columns["record"] % 3 > 0


@kind()
def filtered_shuffle(data):
    return data.records("series.parquet").shuffle(3).filter(is_kept).repeat().batch(8)


@kind(remote=False)
def lists_in_memory(data):
    import pyarrow as pa

    table = pa.table({"record": np.arange(60), "history": [list(range(i, i + i * i % 7)) for i in range(60)]})
    return js.records(table).shuffle(1).repeat().batch(8, pad={"history": 4}, overlong="keep_end")


@kind()
def padded_results(data):
    rows = data.records("clips.jsonl").map(decoded).random_map(cropped, 1).shuffle(0)
    return rows.repeat().batch(8, pad={"audio": 24, "text": 8})


@kind()
def buckets_by_a_column(data):
    clips = data.records("clips.jsonl").map(decoded)
    lengths = {"audio": "frames", "text": "letters"}
    return js.bucketed(clips, lengths=lengths, batch_size=8, boundaries=[(12, 8), (24, 8)], seed=0).repeat()
