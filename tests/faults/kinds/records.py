"""Records of every source, and sequences."""

import numpy as np

import jaxstream as js
from tests.faults.kinds import FIRST, SECOND, kind
from tests.faults.kinds.functions import counted, fussy, jittered, nested, number_of, series


@kind(since=FIRST, remote=False)
def arrays(data):
    rows = js.records({"x": np.arange(50), "image": np.arange(600.0).reshape(50, 4, 3)})
    return rows.shuffle(4).batch(8, drop_remainder=True).repeat()


@kind(since=FIRST, remote=False)
def objects(data):
    return js.records([{"x": i} for i in range(30)]).random_map(jittered, 9).shuffle(0).batch(8).repeat()


@kind(since=SECOND, remote=False)
def own_mask(data):
    return js.records({"x": np.arange(18), "mask": np.arange(1, 19)}).shuffle(0).batch(8, mask_field="real").repeat()


@kind(since=FIRST, remote=False)
def array_records(data):
    return data.records("a.array_record").shuffle(0).map(number_of).repeat().batch(8)


@kind(since=FIRST)
def parquet(data):
    return data.records("series.parquet").shuffle_blocks(1, streams=4).repeat().batch(8)


@kind()
def csv_in_partitions(data):
    return data.records("csv/*/*.csv").shuffle_blocks(1, streams=2).repeat().batch(8)


@kind()
def arrow_records(data):
    return data.records("ids.arrow").shuffle_blocks(1, streams=2).repeat().batch(8, pad={"ids": 40, "labels": 40})


@kind(since=FIRST, remote=False)
def hugging_face(data):
    import datasets

    return js.records(datasets.Dataset.from_dict({"x": range(18)})).shuffle(2).repeat().batch(8)


@kind(since=FIRST, remote=False)
def file_list(data):
    files = js.FileList("/data", tuple(f"{'abc'[i // 6]}/{i:02d}.txt" for i in range(18))).labelled()
    return js.records(files).shuffle(3).repeat().batch(8).select("label", "mask")


@kind(since=SECOND)
def tar_shards(data):
    return data.records("tar/*").shuffle_blocks(1, streams=4, block=3).map(number_of).repeat().batch(8)


@kind(since=SECOND)
def tfrecords(data):
    return data.records("tfrecord/*").shuffle(1).map(number_of).map(nested).batch(8).repeat()


@kind(since=SECOND)
def json_lines(data):
    return data.records("jsonl/*").shuffle(1).map(number_of).random_map(jittered, 2).repeat().batch(8)


@kind(since=SECOND)
def whole_files(data):
    files = js.FileList.find(f"{data.root}/files/*", store=data.store)
    return js.records(files, read=True, store=data.store).shuffle(1).map(number_of).repeat().batch(8)


@kind(since=SECOND)
def failing_map(data):
    return data.records("tar/*").map(fussy, on_error="mask").shuffle(0).repeat().batch(8)


@kind(since=SECOND)
def mapped_batches(data):
    return js.packed(data.tokens("web"), 16).shuffle(0).batch(8).map(counted).repeat()


@kind(since=SECOND, remote=False)
def sequences(data):
    return js.sequences(series(), 4, stride=2, time="time", max_gap=1, group="sensor").shuffle(1).repeat().batch(8)


@kind(since=SECOND)
def parquet_sequences(data):
    rows = data.records("series.parquet").random_map(jittered, 4)
    return js.sequences(rows, 4, group=series()["sensor"]).shuffle_blocks(1, streams=4).repeat().batch(8)
