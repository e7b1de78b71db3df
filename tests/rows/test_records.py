import pickle
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import datasets
import grain
import h5py
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import jaxstream as js
from tests.support import column, numbers, plain, restored, state_after


class Logged:
    def __init__(self, size):
        self.size = size
        self.calls = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.calls.append(index)
        return np.full(2, index, np.float32), index


class Batched(Logged):
    def __getitems__(self, indices):
        self.calls.append(indices)
        return [{"x": index} for index in indices]


def test_filler_rows_complete_the_last_batch():
    assert [batch["mask"].sum() for batch in numbers(10).batch(4)] == [4, 4, 2]
    assert [batch["mask"].sum() for batch in numbers(4).batch(9)] == [4]
    assert column(numbers(10).batch(4, drop_remainder=True)) == list(range(8))


def test_only_the_rows_asked_for_are_read():
    source = Logged(100)
    batches = js.records(source).batch(10)
    source.calls.clear()
    for step in range(3):
        assert batches.read(step, [2, 7])["1"].tolist() == [10 * step + 2, 10 * step + 7]
    assert source.calls == [2, 7, 12, 17, 22, 27]


def test_a_batched_read_is_used():
    source = Batched(9)
    assert js.records(source).batch(4)[1]["x"].tolist() == [4, 5, 6, 7]
    assert source.calls[-1] == [4, 5, 6, 7]


def test_a_memmap_is_pickled_by_its_path(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(400_000).reshape(-1, 4))
    rows = js.records({"x": np.load(tmp_path / "a.npy", mmap_mode="r")[10::2, 1:3]})
    pickled = pickle.dumps(rows)
    assert len(pickled) < 2000
    assert pickle.loads(pickled)[1]["x"].tolist() == [49, 50]


def test_strings_stay_on_the_host_whole():
    batches = js.records({"x": np.arange(3), "name": ["a", "long name", "c"], "raw": [b"\0", b"a\0", b""]}).batch(4)
    with js.Loader(batches) as loader:
        batch = next(loader)
    assert isinstance(batch["name"], np.ndarray) and batch["name"].tolist() == ["a", "long name", "c", ""]
    assert batch["raw"].tolist()[:3] == [b"\0", b"a\0", b""]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"x": [1, 2]}, r"'x' of record 5 is int64\[2\]"),
        ({"x": 0.5}, "'x' of record 5 is float64"),
        ({"y": 1}, "record 5 has the fields"),
    ],
)
def test_an_odd_record_is_named(odd, message):
    source = [odd if i == 5 else {"x": i} for i in range(9)]
    for rows in (js.records(source), js.records(source).map(dict)):
        with pytest.raises(ValueError, match=message):
            rows.sample([0, 8, 5]).batch(3)[0]


def test_a_function_that_edits_its_row_leaves_the_source_alone():
    def edit(row):
        row["ids"].append(0)
        row["x"] += 1
        return row

    lists = np.fromiter(([i] for i in range(2)), object)
    for source in ([{"ids": [i], "x": np.zeros(1)} for i in range(2)], {"ids": lists, "x": np.zeros((2, 1))}):
        batches = js.records(source).map(edit).batch(2)
        assert plain(batches[0]) == plain(batches[0]) == {"ids": [[0, 0], [1, 0]], "x": [[1], [1]], "mask": [1, 1]}


def test_a_source_may_use_one_buffer_for_every_record():
    class Reusing(Logged):
        buffer = np.zeros(1, int)

        def __getitem__(self, index):
            self.buffer[0] = index
            return {"x": self.buffer}

    assert column(js.records(Reusing(3)).batch(3)) == [[0], [1], [2]]


@dataclass
class Example:
    value: int


@pytest.mark.parametrize(
    "make", [lambda n: [Path("a"), Path(str(n))], lambda n: [Example(0), Example(n)], lambda n: jnp.array([0, n])]
)
def test_changed_content_is_refused_on_restore(make):
    def batches(n):
        return js.records(make(n)).map(lambda record: len(str(record))).batch(1)

    assert restored(batches(1), state_after(batches(1), 2)).step == 2
    with pytest.raises(ValueError, match="fingerprint"):
        restored(batches(2), state_after(batches(1), 2))


def test_nested_fields_and_dates():
    days = np.array(["2020-01-01", "2020-01-02"] * 2, "datetime64[ns]")
    with js.Loader(js.records({"a": {"b": np.arange(4)}, "day": days}).batch(4)) as loader:
        batch = next(loader)
    assert batch["a/b"].tolist() == [0, 1, 2, 3]
    assert batch["day"].dtype == days.dtype and (batch["day"] == days).all()


def test_bad_sources_are_refused():
    with pytest.raises(TypeError, match="give fields as a dict"):
        js.records((np.zeros((5, 3)), np.zeros(5)))
    with pytest.raises(ValueError, match="field 'x' of the first record is not an array"):
        js.records([{"x": [[1], [2, 3]]}]).batch(1)
    with pytest.raises(ValueError, match="'a': 2, 'b': 3"):
        js.records({"a": [1, 2], "b": [1, 2, 3]})
    with pytest.raises(TypeError, match="__len__ and __getitem__"):
        js.records(iter([1]))
    with pytest.raises(ValueError, match="field 'mask'"):
        js.records({"mask": [1]}).batch(1)
    with pytest.raises(ValueError, match="shuffle them before repeat"):
        numbers(3).repeat().shuffle(0)


def test_a_random_maps_generator_depends_on_seed_epoch_and_position_alone():
    def noise(seed, size):
        return column(numbers(6).random_map(lambda row, rng: {"x": rng.random()}, seed).repeat(2).batch(size))

    assert noise(0, 3) == noise(0, 5)
    assert len({*noise(0, 3), *noise(1, 3)}) == 24


def test_a_split_never_leaks_but_still_augments_anew():
    rows = numbers(45).random_map(lambda row, rng: {**row, "noise": rng.random()}, 0).shuffle(1)
    train, held = (part.shuffle(2).repeat(3).batch(8) for part in rows.split([0.7, 0.3]))
    assert (len(set(column(train))), len(set(column(held)))) == (32, 13)
    assert not set(column(train)) & set(column(held))
    assert len(set(column(held, "noise"))) == 39


def test_array_record_files(tmp_path):
    for part in range(2):
        writer = ArrayRecordWriter(str(tmp_path / f"d.array_record-0000{part}-of-00002"), "group_size:1")
        for i in range(5):
            writer.write(str(part * 5 + i).encode())
        writer.close()
    batches = js.records(tmp_path / "d.array_record-*").shuffle(0).map(int).batch(4)
    assert column(pickle.loads(pickle.dumps(batches)), "data") == js.RandomSampler(10).epoch(0).tolist()
    assert all(row.files[0].endswith(f"{row.documents[0] // 5}-of-00002") for row in batches.explain(0))


def test_hugging_face_and_grain_sources():
    def hub(last):
        return js.records(datasets.Dataset.from_dict({"x": [1, 2, last], "v": [[1, 2]] * 3, "t": list("abc")})).batch(3)

    assert plain(hub(3)[0]) == {"x": [1, 2, 3], "v": [[1, 2]] * 3, "t": ["a", "b", "c"], "mask": [True] * 3}
    assert restored(hub(3), state_after(hub(3), 1)).step == 1
    with pytest.raises(ValueError, match="fingerprint"):
        restored(hub(4), state_after(hub(3), 1))
    assert column(js.records(grain.MapDataset.range(5).map(lambda i: i * i)).batch(2), "data") == [0, 1, 4, 9, 16]


def write_parquet(path, start, count, **options):
    ids = np.arange(start, start + count)
    table = {
        "x": ids,
        "vector": pa.FixedSizeListArray.from_arrays(pa.array(np.repeat(ids, 3).astype(np.float32)), 3),
        "raw": [b"%d\0" % i for i in ids],
        "text": [f"t{i}" for i in ids],
        "ragged": [[1] * (i % 3) for i in ids],
    }
    pq.write_table(pa.table(table), path, **options)


def test_parquet_columns(tmp_path):
    write_parquet(tmp_path / "a.parquet", 0, 10, row_group_size=4)
    write_parquet(tmp_path / "B.PARQUET", 10, 5)
    batch = js.records(tmp_path, columns=["x", "vector", "raw", "text"]).sample([0, 14, 5]).batch(3)[0]
    assert batch["vector"].dtype == np.float32
    assert plain(batch) == {
        "x": [10, 9, 0],
        "vector": [[10] * 3, [9] * 3, [0] * 3],
        "raw": [b"10\0", b"9\0", b"0\0"],
        "text": ["t10", "t9", "t0"],
        "mask": [True] * 3,
    }
    assert column(js.records(tmp_path / "a.parquet").map(lambda row: {"x": len(row["ragged"])}).batch(5))[:4] == [
        0,
        1,
        2,
        0,
    ]


def test_bad_parquet_is_named(tmp_path):
    pq.write_table(pa.table({"x": [1, None]}), tmp_path / "a.parquet")
    with pytest.raises(js.DataError, match=r"'x' has nulls .*a\.parquet"):
        js.records(tmp_path).batch(2)[0]
    with pytest.raises(js.DataError, match="no column 'y'"):
        js.records(tmp_path, columns=["y"])
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    with pytest.raises(js.DataError, match=r"b\.parquet is not a whole"):
        js.records(tmp_path)


def test_the_block_shuffle_decodes_each_row_group_about_once(tmp_path):
    pq.write_table(pa.table({"x": np.arange(40_000)}), tmp_path / "a.parquet", row_group_size=200)
    rows = js.records(tmp_path, cache_bytes=24 * 1600).shuffle_blocks(0, streams=8)
    with js.Loader(rows.batch(64)) as loader:
        seen = np.concatenate([batch["x"] for batch in loader])
    assert sorted(seen) == list(range(40_000)) != seen.tolist()
    assert 1 <= loader.stats.bytes_read / (40_000 * 8) < 1.15


COMPOUND = np.array(
    [(i, [i, -i], (i / 2,), b"n%d" % i) for i in range(5)],
    [("id", ">i4"), ("pair", "i2", 2), ("inner", [("x", "f4")]), ("name", "S3")],
)
MEMBERS = {"id": [3, 1], "pair": [[3, -3], [1, -1]], "inner/x": [1.5, 0.5], "name": [b"n3", b"n1"]}


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("holder", ["hdf5", "array"])
def test_a_compound_type_gives_a_field_for_each_member(tmp_path, holder, mapped):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["t"] = COMPOUND
        table = file["t"] if holder == "hdf5" else COMPOUND
        for source, prefix in ((table, ""), ({"t": table}, "t/")):
            rows = js.records(source).sample([3, 1])
            batches = (rows.map(lambda row: row) if mapped else rows).batch(2)
            assert plain(batches[0]) == {**{prefix + name: values for name, values in MEMBERS.items()}, "mask": [1, 1]}
            assert batches[0][f"{prefix}id"].dtype == np.int32
            assert plain(batches.select(f"{prefix}id")[0]) == {f"{prefix}id": [3, 1]}
            assert js.sequences(source, 2)[1][f"{prefix}inner/x"].tolist() == [0.5, 1]
        assert js.records(table)[3]["id"] == js.records({"t": table})[3]["t"]["id"] == 3


def test_a_compound_type_may_hold_text_of_any_length(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["t"] = np.array([(1, "one"), (2, "second")], [("id", "i4"), ("name", h5py.string_dtype())])
        for source in (file, file["t"]):
            batches = js.records(source).batch(2)
            assert list(plain(batches[0]).values()) == [[1, 2], [b"one", b"second"], [True, True]]
            assert plain(next(restored(batches, state_after(batches, 0)))) == plain(batches[0])


def test_masked_values_are_refused():
    values = np.ma.array([[1, 2], [3, 4]], mask=[[0, 0], [0, 1]])
    compound = np.ma.array(COMPOUND[["id"]].copy(), mask=[(i == 2,) for i in range(5)])
    for source in (values, {"x": values}, {"x": list(values)}, compound):
        with pytest.raises(ValueError, match=r"has masked values.*filled"):
            js.records(source)
    own = js.records(list(values))
    for rows in (own, js.records(range(2)).map(lambda i: {"data": values[i]})):
        with pytest.raises(ValueError, match=r"'data' of record 1 has masked values.*filled"):
            rows.batch(2)[0]
    assert column(own.map(lambda row: row.filled(0)).batch(2), "data") == [[1, 2], [3, 0]]
    assert column(js.records({"x": np.ma.array([1, 2], mask=False)}).batch(2)) == [1, 2]


def test_a_none_in_a_tuple_is_no_field():
    Step = namedtuple("Step", "x note")
    assert list(js.records([Step(1, None), Step(2, None)]).batch(2)[0]) == ["x", "mask"]
    assert list(js.records([(1, None, 3)]).batch(1)[0]) == ["0", "2", "mask"]
    assert plain(js.records([{"a": Step(1, None)}]).batch(1)[0]) == {"a/x": [1], "mask": [True]}
    assert js.records([Step(1, "a"), Step(2, None)]).batch(2)[0]["note"].tolist() == ["a", None]
    with pytest.raises(ValueError, match=r"record 1 has the fields \['x', 'note'\]"):
        js.records([Step(1, None), Step(2, "a")]).batch(2)[0]
