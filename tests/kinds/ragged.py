"""Packed pairs, sequences, and buckets beyond those of the first release."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxstream as js
from tests.kinds import kind
from tests.kinds.first import pairs, text


def clips(count, start=0):
    """Rows that are still to be decoded, and their lengths."""
    frames, letters = (np.arange(count) ** 2 * 7 + 3) % 23, (np.arange(count) * 5) % 9
    rows = js.records({"record": start + np.arange(count), "frames": frames, "letters": letters})
    return rows, {"audio": frames, "text": letters}


def decoded(row):
    audio = np.arange(row["frames"] * 2, dtype=np.float32).reshape(-1, 2) + np.float32(row["record"])
    return {"record": row["record"], "audio": audio, "text": np.arange(row["letters"], dtype=np.int32) + 5}


def cropped(row, rng):
    return {**row, "audio": row["audio"][int(rng.bit_generator.random_raw() % 3) :]}


def series(count=60):
    record = np.arange(count)
    return {"record": record, "time": record + 5 * (record // 13), "sensor": record // 25}


def frame(row, rng):
    return {"record": row["record"], "pixels": rng.bit_generator.random_raw(2).astype(np.uint8)}


@kind
def unsorted_buckets(folder):
    return js.bucketed(*pairs(folder), batch_size=4, num_buckets=3, seed=1, sort=False).repeat()


@kind
def separate_buckets(folder):
    return js.bucketed(*pairs(folder), widths="separate", batch_size=4, num_buckets=4, seed=1).repeat()


@kind
def cut_separate_buckets(folder):
    source, target = pairs(folder)
    links = [
        [j % max(len(s) - 1, 1) - (len(s) < 2) for j in range(len(t) - 1)] for s, t in zip(source, target, strict=True)
    ]
    shapes = {"boundaries": [(12, 6), (4, 16), (8, 10)], "overlong": "truncate"}
    return js.bucketed(
        source, target, widths="separate", tokens_per_batch=64, multiple_of=4, alignments=links, **shapes
    )


@kind
def record_buckets(folder):
    rows, lengths = clips(45)
    rows = rows.map(decoded).random_map(cropped, 2)
    return js.bucketed(rows, lengths=lengths, batch_size=4, num_buckets=3, seed=1, pad_id=3).repeat()


@kind
def drawn_record_buckets(folder):
    rows, lengths = clips(30)
    options = {"boundaries": [8, 16], "overlong": "drop", "seed": 2, "replacement": True, "sort": False}
    return js.bucketed(rows.map(decoded), lengths=lengths, tokens_per_batch=64, **options)


@kind
def buckets_of_a_mixture(folder):
    rows = js.mix({"a": clips(15)[0], "b": clips(20, 100)[0].shuffle(1)}, {"a": 1, "b": 1}, stop="all")
    lengths = {"audio": [row["frames"] for row in rows], "text": [row["letters"] for row in rows]}
    return js.bucketed(rows.map(decoded), lengths=lengths, batch_size=4, num_buckets=2, seed=0).repeat(2)


@kind
def packed_pairs(folder):
    source, target = pairs(folder)
    return js.packed(source, 24, target=target, target_len=28, seed=3).repeat().batch(4)


@kind
def mixed_pairs(folder):
    source, target = pairs(folder)
    third = text(folder, 40, 9, start=2001, masked=True)
    forth = js.packed(source, 12, target=target, overlong="drop", max_segments=2).repeat()
    other = js.packed(target, 12, target=third, bos_id=3, eos_id=2, overlong="truncate").repeat()
    return js.mix({"forth": forth, "other": other}, {"forth": 2, "other": 1}).batch(4)


@kind
def sequences(folder):
    return js.sequences(series(), 4, stride=2, time="time", max_gap=1, group="sensor").shuffle(1).repeat().batch(4)


@kind
def parquet_sequences(folder):
    pq.write_table(pa.table(series()), folder / "a.parquet", row_group_size=7)
    return js.sequences(folder / "a.parquet", 3, time="time", max_gap=1).shuffle_blocks(1, streams=4).batch(4)


@kind
def decoded_sequences(folder):
    frames = js.records(series(30)).random_map(frame, 4)
    return js.sequences(frames, 3, group=np.arange(30) // 7).repeat(2).batch(4)
