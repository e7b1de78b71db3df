"""One reader of tables serves `prepare`, `records` and `open_tokens(column=)`, whatever the format."""

import csv
import gzip
import json
import pickle
import sys

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from jaxstream.sources import formats
from jaxstream.sources.formats import parquet
from jaxstream.sources.tables import block
from jaxstream.storage.blocks import Cache
from tests.storage.servers import Server
from tests.support import column, finish, plain, restored, start_python, state_after
from tests.text.test_prepare import texts

RECORDS = [{"x": i, "text": f'"line" {i},\né', "ids": list(range(i, i + 1 + i % 3))} for i in range(30)]
NESTED = [".jsonl", ".json", ".parquet", ".arrow", ".feather"]
ENDINGS = [*NESTED, ".csv", ".tsv"]


def write(path, records, rows=4):
    """By the format's usual writer. `.arrow` is a stream, as `datasets` writes it, and `.feather` a compressed file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            out = csv.DictWriter(file, list(records[0]), delimiter="," if path.suffix == ".csv" else "\t")
            out.writeheader()
            out.writerows(records)
    elif path.suffix in (".json", ".jsonl"):
        path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    else:
        table = pa.Table.from_pylist(records) if isinstance(records, list) else records
        if path.suffix == ".parquet":
            pq.write_table(table, path, row_group_size=rows)
        else:
            new, packing = (pa.ipc.new_stream, None) if path.suffix == ".arrow" else (pa.ipc.new_file, "lz4")
            with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=packing)) as out:
                out.write_table(table, rows)
    return path


def prepare(inputs, folder, **options):
    return js.prepare(inputs, folder / "out", **{"progress": False, "overwrite": True, "workers": 1, **options})


def assert_all_three_read(paths, folder):
    assert texts(prepare(paths, folder, shard_bytes=200)) == [record["text"] for record in RECORDS]
    assert [ids.tolist() for ids in js.open_tokens(paths, column="ids")] == [record["ids"] for record in RECORDS]
    batches = js.records(paths, columns=["text", "x"]).shuffle(3).batch(8)
    order = js.RandomSampler(30, seed=3).epoch(0).tolist()
    assert column(batches) == column(pickle.loads(pickle.dumps(batches))) == order
    assert column(batches, "text") == [RECORDS[x]["text"] for x in order]


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_format_works_in_all_three(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(block, "BATCH", 60)
    write(tmp_path / f"in/0{ending}", RECORDS[:19])
    write(tmp_path / f"in/1{ending}", RECORDS[19:])
    assert_all_three_read(tmp_path / "in", tmp_path)
    with Server(tmp_path / "in") as server:
        assert_all_three_read(f"{server.url}/{{0..1}}{ending}", tmp_path)
    rows = js.records(tmp_path / "in", columns=["x"])
    assert sorted(column(rows.shuffle_blocks(0, streams=2).batch(2))) == list(range(30))
    state = state_after(rows.batch(2), 1)
    write(tmp_path / f"in/1{ending}", RECORDS[19:][::-1])
    with pytest.raises(ValueError, match="fingerprint"):
        restored(js.records(tmp_path / "in", columns=["x"]).batch(2), state)


TOY = '''
"""Files named .toy, which hold a TOML array of records."""

import tomllib

from jaxstream.sources.formats import Format
from jaxstream.sources.tables.block import RecordBlock, numbered
from jaxstream.sources.tables.table import FileTable


class Toy(FileTable):
    def read(self, fields):
        with self.file.open() as stream:
            records = tomllib.load(stream)["record"]
        yield RecordBlock.of(records, fields, numbered(self.name, "record", 0), self.size)


FORMATS = [Format("toy", r"\\.toy$", Toy)]
'''


@pytest.fixture
def toy_format(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("formats")
    (folder / "toy.py").write_text(TOY)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(folder)])
    formats.modules_defining.cache_clear()
    yield
    formats.modules_defining.cache_clear()
    sys.modules.pop(f"{formats.__name__}.toy", None)


@pytest.mark.usefixtures("toy_format")
def test_a_new_format_is_one_file(tmp_path):
    entries = ("[[record]]\n" + "".join(f"{key} = {json.dumps(r[key])}\n" for key in r) for r in RECORDS)
    (tmp_path / "a.toy").write_text("".join(entries))
    assert_all_three_read([tmp_path / "a.toy"], tmp_path)
    assert js.records(tmp_path / "a.toy")[2] == RECORDS[2]


def test_text_formats_need_no_pyarrow(tmp_path):
    for ending in (".csv", ".jsonl"):
        write(tmp_path / f"lang=en/a{ending}", RECORDS)
    script = f"""
import sys, jaxstream as js
sys.modules["pyarrow"] = None
for ending in (".csv", ".jsonl"):
    paths = {str(tmp_path)!r} + "/*/a" + ending
    assert len(js.prepare(paths, {str(tmp_path)!r} + "/out" + ending, keep="lang", workers=1)) == 30
    assert (js.records(paths)[7]["x"], js.records(paths)[7]["lang"]) == (7, "en")
"""
    finish(start_python("-c", script))


PATHS = {"m/t": "deep", "m.t": "deep", "l.0": "first", "l/1": "second", "r.0.t": "inner", "a.b": "dotted", "lang": "en"}


@pytest.mark.parametrize("ending", NESTED)
def test_prepare_and_records_agree_on_every_field(tmp_path, ending):
    record = {"m": {"t": "deep"}, "l": ["first", "second"], "r": [{"t": "inner"}], "a.b": "dotted", "a": {"b": "no"}}
    write(tmp_path / f"in/lang=en/a{ending}", [record])
    assert js.records(tmp_path / "in", columns=list(PATHS))[0] == PATHS
    assert js.records(tmp_path / "in")[0] == record | {"lang": "en"}
    for field, wanted in PATHS.items():
        assert texts(prepare(tmp_path / "in", tmp_path, field=field)) == [wanted]
    write(tmp_path / f"in/lang=en/b{ending}", [record | {"l": ["only"]}])
    assert column(js.records(tmp_path / "in", columns=["l.1"], fill_nulls={"l.1": "-"}).batch(2), "l.1") == [
        "second",
        "-",
    ]


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_folders_field_yields_to_the_files_own_and_a_restore_checks_it(tmp_path, ending):
    for label in range(2):
        write(tmp_path / f"in/x=9/label={label}/a{ending}", [{"x": label, "text": "a"}])
    kept = prepare(tmp_path / "in", tmp_path, keep=["x", "label"]).kept
    assert kept["label"].tolist() == list(map(int, kept["x"])) == [0, 1]
    batches = js.records(tmp_path / "in").batch(1)
    assert column(batches, "label") == column(batches) == [0, 1]
    state = state_after(batches, 1)
    unlabelled = state_after(js.records(tmp_path / "in", columns=["x"]).batch(1), 1)
    (tmp_path / "in").rename(tmp_path / "moved")
    assert restored(js.records(tmp_path / "moved").batch(1), state).step == 1
    (tmp_path / "moved/x=9/label=1").rename(tmp_path / "moved/x=9/label=7")
    with pytest.raises(ValueError, match="fingerprint"):
        restored(js.records(tmp_path / "moved").batch(1), state)
    assert restored(js.records(tmp_path / "moved", columns=["x"]).batch(1), unlabelled).step == 1


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_list_of_record_files_is_opened(tmp_path, ending):
    paths = [str(write(tmp_path / f"{name}/a{ending}", [{"x": x}])) for x, name in enumerate("ba")]
    files = js.FileList.find(tmp_path)
    options = {"format": "json"} if ending == ".json" else {}
    assert column(js.records(paths, **options).batch(2)) == [0, 1]
    assert column(js.records(files, **options).batch(2)) == [1, 0]
    assert list(js.records(paths, format="paths")) == paths
    assert column(js.records(files, format="paths").batch(2), "path") == paths[::-1]
    assert plain(js.records(files.labelled()).batch(2)[0]) == {"path": paths[::-1], "label": [0, 1], "mask": [1, 1]}
    assert column(js.records(files.labelled(), columns=["x"], **options).batch(2)) == [1, 0]


@pytest.mark.parametrize("paths", [["a.jpg", "b.png"], ["a.json", "b.json"], ["a.txt"], ["a.tar", "a.jpg"], ["a b"]])
def test_a_list_of_other_paths_is_records_of_paths(paths):
    assert list(js.records(paths)) == paths


def test_labels_and_notes_beside_the_data_are_not_taken_for_it(tmp_path):
    write(tmp_path / "stats.json", [{"n": 1}])
    write(tmp_path / "labels.csv", [{"x": 1}])
    assert list(js.records(tmp_path)) == [{"x": 1}]
    write(tmp_path / "a.parquet", [{"x": 2}])
    assert list(js.records(tmp_path)) == [{"x": 2}]


def test_json_columns_are_read_as_the_lines_that_they_came_from(tmp_path):
    tools = [{"name": "f", "arguments": {"a": None}}, {"name": "g", "arguments": {"b": [1, "c"]}}]
    records = [{"meta": {"text": "a", "n": None}, "tools": tools, "ids": [1, 2]}, {"meta": {"text": "b"}, "ids": [3]}]
    records[1]["tools"] = []
    kinds = {"meta": datasets.Json(), "tools": datasets.List(datasets.Json()), "ids": datasets.Json()}
    data = datasets.Dataset.from_list(records, datasets.Features(kinds))
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    for source in (tmp_path / "a.parquet", tmp_path / "saved"):
        assert texts(prepare(source, tmp_path, field="meta.text")) == ["a", "b"]
    for source in (tmp_path / "a.parquet", tmp_path / "saved", data, data.data.table):
        assert list(js.records(source)) == records
    assert js.records(tmp_path / "a.parquet", columns=["meta/text", "tools.1.arguments.b.1"])[0] == {
        "meta/text": "a",
        "tools.1.arguments.b.1": "c",
    }
    assert [ids.tolist() for ids in js.open_tokens(tmp_path / "a.parquet", column="ids")] == [[1, 2], [3]]


def test_a_conversation_in_json_columns_has_the_tokens_of_its_json_lines(tmp_path):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    records = [{"messages": messages, "tools": [{"name": "f", "default": None}, {"name": "g", "takes": {"a": 1}}]}]
    kinds = datasets.Features(messages=datasets.List(datasets.Json()), tools=datasets.List(datasets.Json()))
    datasets.Dataset.from_list(records, kinds).to_parquet(tmp_path / "a.parquet")
    template = "{{ tools | tojson }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    read = [
        prepare(path, tmp_path, messages_field="messages", chat_template=template)[0].tolist()
        for path in (tmp_path / "a.parquet", write(tmp_path / "a.jsonl", records))
    ]
    assert read[0] == read[1]


def test_integers_of_any_size_are_exact_in_json_lines(tmp_path):
    from jaxstream.sources.tables.extents import open_tables, read_records
    from jaxstream.storage.finder import Finder

    records = [{"id": 2**64 + 1, "m": {"n": [-(2**63) - 1]}}, {"id": 2**64 + 2, "m": 0.00012345678901234567}]
    files = Finder(write(tmp_path / "a.jsonl", records), js.Store()).files()
    assert list(js.records(tmp_path / "a.jsonl")) == records
    for name in ("id", "m"):
        fields = block.Fields((name,))
        (read,) = read_records(open_tables(files, None, fields), fields)
        assert repr(read.columns[name]) == repr([record[name] for record in records])


def test_a_stream_with_dictionaries_is_read_whole(tmp_path):
    towns = [pa.record_batch({"text": pa.array([name]).dictionary_encode()}) for name in ("Oslo", "Lima", "Oslo")]
    write(tmp_path / "a.arrow", pa.Table.from_batches(towns))
    assert js.records(tmp_path / "a.arrow")[1] == {"text": "Lima"}
    assert texts(prepare(tmp_path / "a.arrow", tmp_path, shard_bytes=1)) == ["Oslo", "Lima", "Oslo"]


@pytest.mark.parametrize("ending", [".arrow", ".feather"])
def test_a_truncated_arrow_file_is_named(tmp_path, ending):
    path = write(tmp_path / f"a{ending}", RECORDS)
    whole = path.read_bytes()
    for data in (whole[:-8], whole[: len(whole) // 2]):
        path.write_bytes(data)
        for read in (js.records, lambda path: prepare(path, tmp_path)):
            with pytest.raises(js.DataError, match=rf"a\{ending} from row .*truncated"):
                read(path)


def test_the_types_of_a_csv_file_are_those_of_all_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(block, "BATCH", 1)
    (tmp_path / "a.csv").write_text(f"n,x,flag,zip,id,late,gap\n1,2,true,01234,{2**64},3,\n-2, 3,FALSE,99,1,4,5\n")
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(b"gap,n,x,flag,zip,id,late\nNA,3,1e-1,True,7,2,five\n"))
    batch = js.records(tmp_path, fill_nulls={"gap": -1}).batch(3)[0]
    assert {name: (array.tolist(), array.dtype) for name, array in batch.items() if name != "mask"} == {
        "n": ([1, -2, 3], np.int64),
        "x": ([2, 3, 0.1], np.float64),
        "flag": ([True, False, True], bool),
        "zip": (["01234", "99", "7"], object),
        "id": ([str(2**64), "1", "2"], object),
        "late": (["3", "4", "five"], object),
        "gap": ([-1, 5, -1], np.int64),
    }
    assert np.isnan(js.records(tmp_path, fill_nulls={"gap": np.nan})[0]["gap"])
    with pytest.raises(js.DataError, match=r"'gap' has nulls in .*a\.csv, line 2; .*fill_nulls"):
        js.records(tmp_path)[0]
    with pytest.raises(ValueError, match="give a value that it can hold"):
        js.records(tmp_path, fill_nulls={"gap": "none"})


def test_of_many_parquet_footers_only_the_row_counts_are_held(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet._Footer, "cache", cache := Cache(1))
    for number in range(6):
        write(tmp_path / f"{number}.parquet", [dict.fromkeys("abcdefgh", 20 * number + i) for i in range(20)], 1)
    batches = js.records(tmp_path, columns=["a"]).shuffle_blocks(0, streams=4).batch(8)
    pickled = pickle.dumps(batches)
    assert sorted(column(pickle.loads(pickled), "a")) == list(range(120)) and len(cache._contents.blocks) == 1
    assert len(pickled) < pq.read_metadata(tmp_path / "0.parquet").serialized_size
