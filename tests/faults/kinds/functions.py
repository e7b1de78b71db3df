"""The arrays and the users' functions that the kinds share."""

import numpy as np

import jaxstream as js


def numbers(count, start=0):
    return js.records({"x": np.arange(start, start + count)})


def series():
    record = np.arange(200)
    return {"record": record, "time": record + 5 * (record // 13), "sensor": record // 25}


def number_of(record):
    text = record if isinstance(record, bytes) else record.get("txt") or record.get("data") or record["text"].encode()
    return {"x": int(text.rpartition(b"<")[2].partition(b">")[0])}


def jittered(row, rng):
    return {**row, "noise": rng.integers(0, 255, 4, np.uint8)}


def fussy(record):
    if (row := number_of(record))["x"] % 5 == 3:
        raise ValueError("this record is damaged")
    return row


def decoded(row):
    audio = np.arange(row["frames"] * 2, dtype=np.float32).reshape(-1, 2) + np.float32(row["record"])
    return {"record": row["record"], "audio": audio, "text": np.arange(row["letters"], dtype=np.int32) + 5}


def cropped(row, rng):
    return {**row, "audio": row["audio"][rng.integers(3) :]}


def nested(row):
    return {"x": row["x"], "views": (np.full(4, row["x"]), {"crop": np.full((4, 3), -row["x"])})}


def counted(batch):
    return {**batch, "count": (batch["weights"] > 0).sum(1, dtype=np.int32)}
