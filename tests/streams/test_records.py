"""A stream with no tokenizer gives records, with no index and no first pass."""

import gzip
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from tests.rows.test_shards import number_of, pack, write
from tests.storage.servers import Server
from tests.streams.files import by_epoch, records, spread
from tests.support import refused


def shards(folder, ending, count=6, each=15, padding=0):
    folder.mkdir(exist_ok=True)
    plain = ending.removesuffix(".gz").replace(".tgz", ".tar")
    for part in range(count):
        path = write(folder / f"{part}{plain}", range(each * part, each * part + each), padding)
        if plain != ending:
            (folder / f"{part}{ending}").write_bytes(gzip.compress(path.read_bytes()))
            path.unlink()
    return folder


@pytest.mark.parametrize("ending", [".tar", ".tar.gz", ".tgz", ".tfrecord", ".tfrecord.gz", ".jsonl"])
def test_each_record_comes_once_in_each_epoch(tmp_path, ending, monkeypatch):
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))
    folder = shards(tmp_path / "raw", ending)
    (folder / "README.md").write_text("Some shards.")
    rows = js.records(js.stream(folder, seed=0, streams=3)).map(number_of)
    first, second = by_epoch(rows.batch(3), 2, lambda batch, row: [batch["x"][row]])
    assert sorted(first) == sorted(second) == list(range(90)) != first != second
    assert not list((tmp_path / "cache").glob("*.index"))


@pytest.mark.parametrize("ending", [".tar", ".tfrecord", ".jsonl"])
def test_the_records_are_those_of_records(tmp_path, ending):
    folder = shards(tmp_path, ending)
    indexed = list(js.records(folder))
    rows = js.records(js.stream(folder, seed=0, streams=1))
    assert sorted((rows[i] for i in range(90)), key=lambda record: number_of(record)["x"]) == indexed


def test_a_tables_columns_keep_their_types(tmp_path):
    columns = {
        "small": pa.array(range(50), pa.int8()),
        "vector": pa.array([[n, 1] for n in range(50)], pa.list_(pa.float32(), 2)),
        "name": [str(n) for n in range(50)],
        "score": pa.array([None, 1.5] * 25, pa.float32()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=5)
    options = {"columns": ["small", "vector", "name"]}
    rows = js.records(js.stream(tmp_path, seed=0, streams=2, where=lambda record: record["small"] > 9), **options)
    batch = rows.batch(4)[3]
    assert rows.batch(4).specs == js.records(tmp_path, **options).batch(4).specs
    assert batch["small"].tolist() == batch["vector"][:, 0].tolist() == list(map(int, batch["name"]))
    filled = js.records(js.stream(tmp_path, seed=0, streams=2), columns=["score"], fill_nulls={"score": 0})
    batch = filled.batch(20)[0]
    assert set(batch["score"].tolist()) == {0, 1.5} and batch["score"].dtype == np.float32


def test_a_function_may_edit_its_record(tmp_path):
    def edit(record):
        record["n"] += 1000
        return record

    rows = js.records(js.stream(spread(tmp_path, records(50)), seed=0, streams=2)).map(edit)
    assert rows[0] == rows[0] and 1000 <= rows[0]["n"] < 1050


def test_a_first_batch_fetches_little_of_a_bucket(tmp_path):
    folder = shards(tmp_path, ".tar", count=40, each=20, padding=20_000)
    with Server(folder) as server:
        urls = [f"{server.url}/{name}" for name in os.listdir(folder)]
        assert js.records(js.stream(urls, seed=0, streams=2)).map(number_of).batch(2)[0]["mask"].all()
        assert server.sent < sum(path.stat().st_size for path in folder.iterdir()) / 5


def test_members_that_lie_apart_or_in_no_record_are_refused(tmp_path):
    apart = pack(tmp_path / "apart.tar", [(f"{key}.{field}", b"1") for field in ("jpg", "cls") for key in "ab"])
    with refused("half-records"):
        js.stream(apart, seed=0, streams=1)
    bare = pack(tmp_path / "bare.tar", [("a.jpg", b"1"), ("b", b"2")])
    with refused("skipped-files"):
        js.stream(bare, seed=0, streams=1)
    noted = pack(tmp_path / "noted.tar", [("README", b"2"), ("a.jpg", b"1")])
    assert js.records(js.stream(noted, seed=0, streams=1))[5] == {"__key__": "a", "jpg": b"1"}


@pytest.mark.parametrize("ending", [".tar", ".tar.gz", ".tfrecord"])
@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_shard_is_named(tmp_path, ending, damage):
    path = shards(tmp_path, ending, count=1) / f"0{ending}"
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2 - 5] if damage == "cut" else data[:3] + bytes([data[3] ^ 255]) + data[4:])
    with pytest.raises(js.DataError, match=rf"0{ending} is truncated"):
        js.stream(path, seed=0, streams=1)


@pytest.mark.parametrize("files, rows_in_a_group", [(8, 100), (2, 25), (16, 25)])
def test_an_epochs_worth_of_rows_holds_nearly_every_record_of_large_row_groups(tmp_path, files, rows_in_a_group):
    for number, part in enumerate(np.arange(800).reshape(files, -1)):
        table = pa.table({"n": part, "padding": [os.urandom(200) for _ in part]})
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=rows_in_a_group)
    batches = js.records(js.stream(tmp_path, seed=0, streams=8), columns=["n"]).batch(800)
    assert sorted(batches[0]["n"]) == list(range(800))
