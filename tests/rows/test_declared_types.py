"""A column keeps its declared type, from the file to the batch."""

import datetime

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import jaxstream as js
from tests.rows.test_table_formats import write
from tests.support import finish, start_python

PAIRS = [[1, 2], [3, 4]]
DAYS = np.array(["2020-01-01", "2021-06-30"], "datetime64[D]")
COLUMNS = {
    "floats": (pa.array(PAIRS, pa.list_(pa.float32())), np.float32(PAIRS)),
    "bytes": (pa.array(PAIRS, pa.large_list(pa.uint8())), np.uint8(PAIRS)),
    "view": (pa.array(PAIRS, pa.list_view(pa.int16())), np.int16(PAIRS)),
    "flags": (pa.array([[True], [False]]), np.array([[True], [False]])),
    "none": (pa.array([[], []], pa.list_(pa.int8())), np.int8([[], []])),
    "matrix": (pa.array([PAIRS, PAIRS], pa.list_(pa.list_(pa.uint16()))), np.uint16([PAIRS, PAIRS])),
    "points": (pa.array([PAIRS, PAIRS], pa.list_(pa.list_(pa.float32(), 2))), np.float32([PAIRS, PAIRS])),
    "half": (pa.array(np.float16([1, 2])), np.float16([1, 2])),
    "single": (pa.array([1, 2], pa.float32()), np.float32([1, 2])),
    "coded": (pa.array([7, 7], pa.int8()).dictionary_encode(), np.int8([7, 7])),
    "box/x": (pa.array([{"x": 1}, {"x": 2}], pa.struct({"x": pa.float32()})), np.float32([1, 2])),
    "time": (pa.array([1, None], pa.timestamp("ns")), np.array([1, "NaT"], "datetime64[ns]")),
    "zoned": (pa.array([1, 2], pa.timestamp("ms", "Asia/Tokyo")), np.array([1, 2], "datetime64[ms]")),
    "day": (pa.array(DAYS), DAYS),
    "span": (pa.array([1, 2], pa.duration("us")), np.array([1, 2], "timedelta64[us]")),
    "clock": (pa.array([1, 2], pa.time32("ms")), np.array([1, 2], "timedelta64[ms]")),
    "times": (pa.array(PAIRS, pa.list_(pa.timestamp("us"))), np.array(PAIRS, "datetime64[us]")),
}
TABLE = pa.table({name.partition("/")[0]: values for name, (values, _) in COLUMNS.items()})


def described(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items() if name != "mask"}


SOURCES = {
    "parquet": lambda folder, table: write(folder / "a.parquet", table, 1),
    "arrow": lambda folder, table: write(folder / "a.arrow", table, 1),
    "table": lambda folder, table: pa.concat_tables([table[:1], table[1:]]),
    "dataset": lambda folder, table: datasets.Dataset(table),
    "dataframe": lambda folder, table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_column_keeps_its_type(tmp_path, source):
    table = TABLE.drop_columns(["view", "coded"]) if source in ("dataset", "dataframe") else TABLE
    wanted = {name: array for name, (_, array) in COLUMNS.items() if name.partition("/")[0] in table.column_names}
    rows = js.records(SOURCES[source](tmp_path, table))
    assert described(rows.batch(2)[0]) == described(rows.map(dict).batch(2)[0]) == described(wanted)


def test_a_function_gets_ragged_lists_as_arrays_of_their_widest_type(tmp_path):
    def shard(name, kind, x, entries):
        columns = {"x": pa.array(x, pa.list_(kind)), "entries": pa.array(entries, pa.map_(pa.string(), kind))}
        write(tmp_path / name, pa.table(columns))

    shard("a.parquet", pa.uint8(), [[1], [], None, [2, None]], [[("k", 1)]] * 4)
    shard("b.parquet", pa.int16(), [[-3, 4]], [[]])
    read = list(js.records(tmp_path, fill_nulls={"x": [9]}))
    assert [list(row["x"]) for row in read] == [[1], [], [9], [2, None], [-3, 4]]
    assert {row["x"].dtype for row in (*read[:3], read[4])} == {read[0]["entries"][0][1].dtype} == {np.dtype("i2")}
    read[0]["x"][0] = 5


def test_times_can_be_filled_and_come_the_same_without_pandas(tmp_path):
    path = write(tmp_path / "a.parquet", TABLE.select(["time", "bytes", "flags"]).append_column("text", [["a", "b"]]))
    assert js.records(path, fill_nulls={"time": datetime.datetime(2020, 1, 1)})[1]["time"] == DAYS[0]
    script = f"""
import sys, numpy as np, jaxstream as js
tried = []
class NoPandas:
    def find_spec(name, *_):
        if name == "pandas":
            tried.append(name)
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas)
assert js.records({str(path)!r})[0]["time"] == np.datetime64(1, "ns")
assert js.open_tokens({str(path)!r}, column="bytes")[1].tolist() == [3, 4] and not tried
assert js.prepare({str(path)!r}, {str(tmp_path / "out")!r}, keep="time", workers=1).kept.at(0)["time"].endswith("01")
"""
    finish(start_python("-c", script))


def test_a_dataframes_times_with_a_zone():
    frame = pd.DataFrame({"t": pd.to_datetime(["2020-01-01 09:00"]).tz_localize("Asia/Tokyo")})
    times = js.records(frame).batch(1)[0]["t"]
    assert times.dtype.kind == "M" and times[0] == DAYS[0]


def test_a_data_set_still_decodes_and_transforms_as_it_is_told():
    kinds = datasets.Features(x=datasets.Value("float32"), meta=datasets.Json())
    data = datasets.Dataset.from_dict({"x": [1, 2], "meta": [{"n": 1}, {"n": 2}]}, kinds).select([1, 0])
    batch = js.records(data).batch(2)[0]
    assert (batch["x"].dtype, batch["x"].tolist(), batch["meta/n"].tolist()) == (np.float32, [2, 1], [2, 1])
    assert js.records(data.with_transform(lambda rows: {"y": [-x for x in rows["x"]]}))[0] == {"y": -2}
    assert js.records(data.with_format(columns=["x"]))[0] == {"x": 2}


def test_an_arrow_table_may_hold_more_than_2_gib_of_strings():
    chunk = pa.array(["a", "b" * (1 << 26)])
    table = pa.table({"x": range(66), "text": pa.chunked_array([chunk] * 33)})
    rows = js.records(table)
    assert rows[64] == {"x": 64, "text": "a"} and len(rows[65]["text"]) == 1 << 26
