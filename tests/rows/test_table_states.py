"""States that release f2520c0 saved over tables restore, in the same program or in the one that the upgrade gives."""

import datetime
import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pytest

import jaxstream as js
from tests.support import restored

GOLDEN = Path(__file__).parent.parent / "golden"
FILES = GOLDEN / "tables"


def table():
    return pa.table(
        {
            "x": pa.array([1, 2], pa.float32()),
            "input_ids": pa.array([[1, 2], [3, 4]], pa.list_(pa.uint8())),
            "labels": [[-100, 2], [3, 4]],
            "box": pa.array([{"w": 0.1}, {"w": 0.2}], pa.struct({"w": pa.float32()})),
            "time": [datetime.datetime(2020, 1, day) for day in (1, 2)],
            "text": ["a", None],
        }
    )


def frame():
    times = pd.to_datetime(["2020-01-01", "2020-01-02"]).tz_localize("Asia/Tokyo")
    return pd.DataFrame({"t": times, "v": pd.array([[1], [2]], pd.ArrowDtype(pa.list_(pa.int8())))})


def rows(paths, labels):
    """`paths` and `labels` are the arguments that the upgrade adds."""
    data = datasets.Dataset(table())
    shards = FILES / "parquet"
    return {
        "partitioned Parquet": lambda: js.records(shards),
        "named partitions": lambda: js.records(shards, columns=["x", "label", "box.w"]),
        "partitioned JSON Lines": lambda: js.records(FILES / "jsonl"),
        "a list of paths": lambda: js.records(["a.jsonl", "b.jsonl"], **paths),
        "a file list": lambda: js.records(js.FileList.find(FILES / "jsonl"), **paths),
        "an Arrow table": lambda: js.records(table(), fill_nulls={"text": "-"}),
        "a DataFrame": lambda: js.records(frame()),
        "a data set": lambda: js.records(data),
        "ids": lambda: js.padded(js.open_tokens(shards, column="input_ids", **labels), 2),
        "ids with labels": lambda: js.padded(js.open_tokens(shards, column="input_ids", labels="labels"), 2),
        "a data set's ids": lambda: js.padded(js.open_tokens(data, column="input_ids", **labels), 2),
    }


@pytest.mark.parametrize("name", json.loads((GOLDEN / "table-states.json").read_text()))
def test_a_released_state_restores(name):
    state = json.loads((GOLDEN / "table-states.json").read_text())[name]
    assert restored(rows({"format": "paths"}, {"labels": False})[name]().batch(1), state).step == 1
