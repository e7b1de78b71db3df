"""Records from Parquet as other programs write it, and from DataFrames, Arrow tables and HDF5."""

import contextlib
import datetime
import io
import os
import pickle
from collections import OrderedDict, namedtuple

import datasets
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from tests.storage.servers import Server
from tests.support import column, plain, restored, state_after

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def whole(rows):
    return {name: array for name, array in rows.batch(len(rows))[0].items() if name != "mask"}


@pytest.fixture(params=["local", "remote"])
def place(request, tmp_path):
    with contextlib.ExitStack() as stack:
        yield str(tmp_path) if request.param == "local" else stack.enter_context(Server(tmp_path)).url


def required(kind):
    return pa.field("element", kind, nullable=False)


@pytest.mark.parametrize(
    ("values", "kinds", "dtype"),
    [
        (["a", "b"], (pa.string(), pa.large_string()), object),
        (["a", "b"], (pa.dictionary(pa.int8(), pa.string()), pa.string_view()), object),
        ([b"a", b"\0"], (pa.binary(), pa.large_binary()), object),
        ([-1, 2**40], (pa.int8(), pa.int64()), np.int64),
        ([-1, 255], (pa.int8(), pa.uint8()), np.int16),
        ([0.5, 0.1], (pa.float32(), pa.float64()), np.float64),
        ([None, "b"], (pa.null(), pa.string()), object),
        ([[1, 2], [3, 4]], (pa.list_(required(pa.int32())), pa.large_list(pa.int64())), np.int64),
        ([[1, 2], [3, 4]], (pa.list_(required(pa.int16()), 2), pa.list_(pa.int32(), 2)), np.int32),
        ([datetime.datetime(2020, 1, day) for day in (1, 2)], (pa.timestamp("ms"), pa.timestamp("us")), "M8[us]"),
    ],
)
def test_shards_may_differ_in_width_and_nullability(tmp_path, values, kinds, dtype):
    paths = [write(tmp_path / f"{i}.parquet", x=pa.array([values[i]], kinds[i])) for i in range(2)]
    for step in (1, -1):
        read = whole(js.records(paths[::step]))["x"]
        assert (read.tolist(), read.dtype) == (values[::step], dtype)


@pytest.mark.parametrize("other", [pa.array(["1"]), pa.array([1.0]), pa.array([1], pa.uint64()), pa.array([[1]])])
def test_shards_that_differ_in_kind_are_named(tmp_path, other):
    write(tmp_path / "a.parquet", x=[1], y=[1])
    write(tmp_path / "b.parquet", x=other, y=[2])
    with pytest.raises(js.DataError, match=r"'x' is .* in .*b\.parquet but int64 in .*a\.parquet.*columns="):
        js.records(tmp_path)
    assert plain(whole(js.records(tmp_path, columns=["y"]))) == {"y": [1, 2]}


@pytest.mark.parametrize("step", [1, -1])
def test_a_column_that_only_some_shards_have(tmp_path, caplog, step):
    paths = [write(tmp_path / "a.parquet", x=[1]), write(tmp_path / "b.parquet", x=[2], w=[0.5])][::step]
    with pytest.raises(ValueError, match=r"a\.parquet lacks 'w'.*fill_nulls.*columns=\['x'\].*dropped-columns"):
        js.records(paths)
    with js.allow("dropped-columns"):
        assert plain(whole(js.records(paths))) == {"x": [1, 2][::step]}
    filtered = write(tmp_path / "pandas.parquet", x=[3], __index_level_0__=[9])
    assert plain(whole(js.records([tmp_path / "a.parquet", filtered][::step]))) == {"x": [1, 3][::step]}
    assert plain(whole(js.records(paths, columns=["x"]))) == {"x": [1, 2][::step]}
    assert plain(whole(js.records(paths, fill_nulls={"w": 1}))) == {"x": [1, 2][::step], "w": [1, 0.5][::step]}
    assert not caplog.messages
    with pytest.raises(js.DataError, match=r"a\.parquet has no column 'w'.*fill_nulls"):
        js.records(paths, columns=["x", "w"])
    with pytest.raises(js.DataError, match="no column is in every file"):
        js.records([*paths, write(tmp_path / "c.parquet", y=[1])])


def test_partition_columns_are_those_that_pyarrow_reads(tmp_path, place):
    table = pa.table({"x": range(4), "label": [0, 0, 1, 10], "town": ["a b", "c/d=e", "é", None]})
    pq.write_to_dataset(table, tmp_path / "lr=1" / "data", ["label", "town"])
    for paths in ("lr=1/data/**", "lr=1/data/label*/*/*.parquet"):
        read = whole(js.records(f"{place}/{paths}"))
        assert plain(read) == table.to_pydict() and read["label"].dtype == np.int32


def test_folders_above_the_data_are_columns_only_if_named(tmp_path):
    paths = [write(tmp_path / f"run=7/month={month}/a.parquet", x=[1]) for month in ("01", "12")]
    assert plain(whole(js.records(paths))) == {"x": [1, 1], "month": [1, 12]}
    assert plain(whole(js.records(paths[0]))) == {"x": [1]}
    assert plain(whole(js.records(paths, columns=["run", "month"]))) == {"run": [7, 7], "month": [1, 12]}
    write(tmp_path / "run=7/month=1/a.parquet", x=[1])
    assert whole(js.records(tmp_path))["month"].tolist() == ["01", "1", "12"]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_tensor_columns_keep_their_shape_and_dtype(tmp_path, axes):
    images = np.arange(72, dtype=np.uint8).reshape(3, 2, 3, 4).transpose(axes)
    kind = pa.fixed_shape_tensor(pa.uint8(), [2, 3, 4], permutation=[axis - 1 for axis in axes[1:]])
    stored = pa.FixedSizeListArray.from_arrays(np.arange(72, dtype=np.uint8), 24)
    read = whole(js.records(write(tmp_path / "a.parquet", x=pa.ExtensionArray.from_storage(kind, stored))))["x"]
    assert (read.tolist(), read.dtype) == (images.tolist(), np.uint8)


def test_hugging_face_arrays_are_read_as_where_datasets_is_not_imported(tmp_path):
    values = np.arange(12).reshape(2, 2, 3).tolist()
    features = datasets.Features(x=datasets.Array2D((2, 3), "int32"))
    datasets.Dataset.from_dict({"x": values}, features).to_parquet(tmp_path / "a.parquet")
    read = whole(js.records(tmp_path))["x"]
    assert (read.tolist(), read.shape) == (values, (2, 2, 3))


def test_members_of_structs(tmp_path, place):
    kind = pa.struct({"id": pa.int16(), "inner": pa.struct({"score": pa.float32(), "name": pa.string()})})
    meta = pa.array([{"id": 1, "inner": {"score": 0.5, "name": "a"}}, {"id": 2, "inner": None}], kind)
    write(tmp_path / "a.parquet", meta=meta, **{"a.b": [7, 8]})
    read = whole(
        js.records(f"{place}/**", columns=["meta.id", "meta/inner/score", "a.b"], fill_nulls={"meta/inner/score": -1})
    )
    assert plain(read) == {"meta.id": [1, 2], "meta/inner/score": [0.5, -1], "a.b": [7, 8]}
    assert (read["meta.id"].dtype, read["meta/inner/score"].dtype) == (np.int16, np.float32)
    assert js.records(f"{place}/**", columns=["meta", "meta.id"])[0] == {"meta": meta[0].as_py(), "meta.id": 1}
    with pytest.raises(js.DataError, match=r"no column 'meta\.name'"):
        js.records(f"{place}/**", columns=["meta.name"])


def test_nulls_are_filled_as_asked(tmp_path):
    columns = {
        "big": pa.array([2**62 + 1, None]),
        "score": pa.array(np.ones(2, np.float16), mask=np.array([False, True])),
        "flag": pa.array([None, False]),
        "vector": pa.array([[1, None], [3, 4]], pa.list_(pa.int8(), 2)),
        "text": pa.array(["a", None]),
    }
    write(tmp_path / "a.parquet", **columns)
    write(tmp_path / "b.parquet", **{name: pa.nulls(1) for name in columns})
    fills = {"big": -1, "score": np.inf, "flag": True, "vector": [8, 9], "text": ""}
    assert plain(whole(js.records(tmp_path, fill_nulls=fills))) == {
        "big": [2**62 + 1, -1, -1],
        "score": [1, np.inf, np.inf],
        "flag": [True, False, True],
        "vector": [[1, 9], [3, 4], [8, 9]],
        "text": ["a", "", ""],
    }
    for name in ("big", "score", "flag", "vector"):
        for row in (0, 2):
            with pytest.raises(js.DataError, match=rf"'{name}' has nulls .*fill_nulls=\{{'{name}'"):
                js.records(tmp_path, columns=[name])[row]
    state = state_after(js.records(tmp_path, fill_nulls=fills).batch(1), 1)
    with pytest.raises(ValueError, match="fingerprint"):
        restored(js.records(tmp_path, fill_nulls=fills | {"big": 0}).batch(1), state)
    for bad in ({"big": np.nan}, {"big": 0.5}, {"vector": 300}, {"vector": [1]}, {"score": 1e9}, {"flag": "no"}):
        with pytest.raises(ValueError, match="give a value that it can hold"):
            js.records(tmp_path, fill_nulls=bad)
    with pytest.raises(ValueError, match="names 'y', which is not among"):
        js.records(tmp_path, fill_nulls={"y": 0})
    with pytest.raises(TypeError, match="a value for each column"):
        js.records(tmp_path, fill_nulls=0)
    with pytest.raises(ValueError, match="fill_nulls= is for"):
        js.records({"x": [1]}, fill_nulls={"x": 0})


def test_clutter_is_passed_over(tmp_path, place, caplog):
    for name, value in (("a", 1), ("_temporary/0/a", 2)):
        write(tmp_path / f"{name}.parquet", x=[value])
    for name in ("_SUCCESS", "README.md", "b.parq"):
        (tmp_path / name).write_text("")
    assert plain(whole(js.records(f"{place}/**"))) == {"x": [1]}
    assert not caplog.messages


@pytest.mark.parametrize("name", ["a.parquet", "a.array_record", "a.data"])
def test_a_file_that_is_something_else_is_said_to_be(tmp_path, name):
    (tmp_path / name).write_bytes(POINTER)
    with pytest.raises(ValueError, match=f"{name} is a Git LFS pointer"):
        js.records(tmp_path)


def test_no_message_holds_a_signature(tmp_path):
    with Server(tmp_path) as server:
        for name in ("a.parquet", "a.data"):
            (tmp_path / name).write_bytes(b"something")
            with pytest.raises(ValueError, match=name) as caught:
                js.records(f"{server.url}/{name}?signature=secret")
            assert "secret" not in str(caught.value)


def test_a_dataframe_is_read_by_position_and_in_place():
    frame = pd.DataFrame(
        {
            0: np.array([5, 6, 7], np.int16),
            "text": list("abc"),
            "kind": pd.Categorical(["u", "v", "u"]),
            "count": pd.array([2**62 + 1, 2, 3], "Int64"),
            "day": pd.date_range("2020-01-01", periods=3, unit="ns"),
            "vector": list(np.eye(3, dtype=np.float32)),
        },
        index=[2, 0, 0],
    )
    read = whole(js.records(frame))
    assert read.pop("day").tolist() == frame["day"].to_numpy().tolist()
    assert plain(read) == {str(name): np.stack(frame[name].tolist()).tolist() for name in frame if name != "day"}
    assert (read["0"].dtype, read["vector"].dtype) == (np.int16, np.float32)
    assert plain(whole(js.records(frame.set_index("text"), columns=["text"]))) == {"text": list("abc")}
    assert column(js.records(frame[0]).batch(2), "data") == [5, 6, 7]
    assert js.sequences(js.records(frame), 2).batch(2)[0]["vector"][1].tolist() == [[0, 1, 0], [0, 0, 1]]
    values = np.zeros((3, 2))
    rows = js.records(pd.DataFrame(values, columns=["a", "b"], copy=False))
    values[1] = 4
    assert rows[1] == {"a": 4, "b": 4}


def test_a_dataframes_nulls_and_twin_columns():
    for values in (pd.array([1, None], "Int64"), pd.array([True, None], "boolean"), pd.Categorical([1, None])):
        with pytest.raises(ValueError, match=r"'x' has nulls.*fill_nulls"):
            js.records(pd.DataFrame({"x": values}))
        assert plain(whole(js.records(pd.DataFrame({"x": values}), fill_nulls={"x": values[0]}))) == {"x": [1, 1]}
    with pytest.raises(ValueError, match="two columns of one name"):
        js.records(pd.DataFrame([[1, 2]], columns=["x", "x"]))
    with pytest.raises(ValueError, match="no column 'y'"):
        js.records(pd.DataFrame({"x": [1]}), columns=["y"])


def test_an_arrow_table_gives_rows():
    table = pa.table({"x": [1, 2, None], "v": [[1, 2], [3, 4], [5, 6]]})
    rows = js.records(pa.concat_tables([table[1:], table[:1]]), fill_nulls={"x": 0})
    assert plain(whole(rows)) == {"x": [2, 0, 1], "v": [[3, 4], [5, 6], [1, 2]]}


@pytest.mark.parametrize("storage", [{}, {"chunks": True}, {"compression": "gzip"}])
def test_an_hdf5_group_is_read_in_place_as_its_arrays_would_be(tmp_path, storage):
    arrays = {"x": np.arange(60_000, dtype=">f4").reshape(300, -1), "a/name": [b"n%d" % i for i in range(300)]}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **storage)
        rows, lone = js.records(file), js.records(file["x"])
        assert list(js.records(file, columns=["a/name"])[0]) == ["a/name"]
    order = [*np.random.default_rng(0).integers(0, 300, 200), *range(100)]
    ours, theirs = (each.sample(order).batch(100) for each in (rows, js.records(arrays)))
    assert len(pickled := pickle.dumps(ours)) < 9000
    assert list(map(plain, ours)) == list(map(plain, pickle.loads(pickled))) == list(map(plain, theirs))
    assert column(lone.sample(order).batch(100), "data") == column(theirs)
    assert state_after(ours, 1) == state_after(theirs, 1)


def test_hdf5_with_no_path_or_another_shape(tmp_path):
    with h5py.File(io.BytesIO(), "w") as file:
        file["x"] = [1, 2]
        rows = js.records(file)
    assert column(pickle.loads(pickle.dumps(rows)).batch(2)) == [1, 2]
    for count in (2, 3):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["x"] = range(count)
            rows = js.records(file) if count == 2 else rows
    with pytest.raises(js.DataError, match=r"/x in .*a\.h5 has changed"):
        rows[0]


def test_a_worker_reads_hdf5_memmap_slices_and_dataframes(tmp_path):
    values = np.arange(200_000)
    values.tofile(tmp_path / "a.bin")
    mapped = np.memmap(tmp_path / "a.bin", int, "r", offset=8 * 1000)[:5000:-1][7:]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = values
        sources = [file, file["x"], mapped, pd.DataFrame({"x": mapped}, copy=False)]
        parts = [js.records(source).map(lambda row: row["x"] if isinstance(row, dict) else row) for source in sources]
        batches = js.mix({str(i): part for i, part in enumerate(parts)}, {str(i): 1 for i in range(4)}).batch(8)
        assert all(len(pickle.dumps(js.records(source))) < 3000 for source in sources)
        with js.Loader(batches, workers=1) as loader:
            batch = plain(next(loader))
    assert batch == plain(batches[0]) and sorted(batch["data"]) == [0, 0, 1, 1, *[199_991] * 2, *[199_992] * 2]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_memmap_whose_path_no_longer_leads_to_it_travels_whole(tmp_path, replaced):
    np.save(tmp_path / "a.npy", np.arange(4))
    rows = js.records({"x": np.load(tmp_path / "a.npy", mmap_mode="r")[1:]})
    np.save(tmp_path / "b.npy", np.zeros(4, int))
    os.replace(*(tmp_path / name for name in ("a.npy", "b.npy")[:: -1 if replaced else 1]))
    assert column(pickle.loads(pickle.dumps(rows)).batch(3)) == [1, 2, 3]


class Refilled:
    def __init__(self, buffer, wrap):
        self.buffer, self.wrap = buffer, wrap

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.buffer[0] = index
        return self.wrap(self.buffer)


@pytest.mark.parametrize("wrap", [lambda x: {"x": x}, lambda x: OrderedDict(x=x), namedtuple("Row", "x")])
@pytest.mark.parametrize("buffer", [np.zeros(1, int), bytearray(1), np.zeros(1).view(np.recarray)])
def test_a_source_may_refill_a_buffer_of_any_kind(buffer, wrap):
    assert js.records(Refilled(buffer, wrap)).batch(4)[1]["x"].tolist() == [[4], [5], [6], [7]]
