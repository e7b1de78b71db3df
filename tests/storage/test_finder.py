"""A folder or a pattern means the same files to every reader, and is refused where those would be the wrong data."""

import gzip
import os

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js


def write_table(path):
    pq.write_table(pa.table({"text": ["a"], "ids": [[1, 2]]}), path)


def write_tokens(path):
    np.array([1, 2], "<u2").tofile(path)


def prepared(paths, out, **options):
    return js.prepare(paths, out, workers=1, progress=False, overwrite=True, **options)


READERS = {
    "open_tokens": (".bin", write_tokens, lambda paths, out: js.open_tokens(paths, dtype="uint16")),
    "columns": (".parquet", write_table, lambda paths, out: js.open_tokens(paths, column="ids")),
    "records": (".parquet", write_table, lambda paths, out: js.records(paths)),
    "prepare": (".parquet", write_table, prepared),
    "whole files": (".parquet", write_table, lambda paths, out: js.records(paths, read=True)),
    "file list": (".parquet", write_table, lambda paths, out: js.records(js.FileList.find(paths))),
}


class Reader:
    """Writes files of one record each under `root`, and counts the records that a path stands for."""

    def __init__(self, name, folder):
        self.ending, self._write, self._read = READERS[name]
        self.root = folder / "in"
        self._out = folder / "out"

    def write(self, names, ending=None):
        paths = [self.root / (name + (self.ending if ending is None else ending)) for name in names.split()]
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._write(path)
        return paths

    def count(self, paths=""):
        return len(self._read(self.root / paths if isinstance(paths, str) else paths, self._out))

    def assert_refused(self, rule, message, paths=""):
        with pytest.raises(ValueError, match=rf'{message}.*js\.allow\("{rule}"\)'):
            self.count(paths)


@pytest.fixture(params=READERS)
def reader(request, tmp_path):
    return Reader(request.param, tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "train val",
        "train-0 train-1 validation-0",
        "train/0 test/0",
        "train/0 val",
        "data/c4-train.0 data/c4-validation.0",
        "fineweb_train_000001 fineweb_val_000000",
        "en/train en/dev de/train",
        "split=train/0 split=test/0",
        "Train2017/a Val2017/a other/a",
    ],
)
def test_training_files_beside_held_out_ones_are_refused(reader, names):
    paths = reader.write(names)
    for pattern in ("", "*", f"**/*{reader.ending}"):
        reader.assert_refused("mixed-splits", "held-out data would be read with the training data", pattern)
    assert reader.count(paths) == len(paths)
    with js.allow("mixed-splits"):
        assert reader.count() == len(paths)


@pytest.mark.parametrize(
    "names",
    [
        "train-0 train-1",
        "val test",
        "train latest contest interval",
        "blood_test train_station",
        "a/train a/test b/other",
        "train/cat train/test_tube",
    ],
)
def test_names_that_only_look_like_splits_are_accepted(reader, names, caplog):
    paths = reader.write(names)
    assert reader.count() == len(paths) and not caplog.records


def test_one_split_can_be_chosen_by_a_pattern_or_from_a_file_list(tmp_path):
    reader = Reader("prepare", tmp_path)
    reader.write("train-0 train-1 test-0")
    assert reader.count("train-*") == 2
    files = js.FileList.find(reader.root)
    assert reader.count(files.where(lambda path: "/train-" in path)) == 2
    for read in (js.records, js.open_tokens, reader.count):
        with pytest.raises(ValueError, match="mixed-splits"):
            read(files.sample(seed=1))
    with js.allow("mixed-splits"):
        files = js.FileList.find(reader.root)
    assert reader.count(files) == 3


def test_corpora_for_training_and_validation_are_not_opened_as_one(tmp_path):
    for name in ("train", "val"):
        js.write_tokens(tmp_path / name, [[1]])
    with pytest.raises(ValueError, match="'train' beside 'val'"):
        js.open_tokens(tmp_path)


def test_a_tree_of_source_code_has_no_splits(tmp_path):
    for name in ("train.py", "test/test_a.py", "test/fixture.txt", "train/config.yaml", "src/a.py"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text("x = 1")
    assert len(prepared(tmp_path / "in", tmp_path / "out", format="files")) == 5


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("a-00000-of-00003 a-00002-of-00003", "a-00001-of-00003"),
        ("a-00000-of-00003 a-00001-of-00003", "a-00002-of-00003"),
        ("a-00002-of-00003 a-00003-of-00003", "a-00001-of-00003"),
        ("x/a-00000-of-00002 x/a-00001-of-00002 y/a-00000-of-00002", "a-00001-of-00002"),
    ],
)
def test_a_missing_shard_is_named(reader, names, missing):
    paths = reader.write(names)
    for pattern in ("", "*", "**/a-*"):
        reader.assert_refused("missing-shards", f"lacks '{missing}{reader.ending}'", pattern)
    assert reader.count(paths) == len(paths)
    with js.allow("missing-shards"):
        assert reader.count() == len(paths)


def test_some_of_the_shards_may_be_asked_for(reader):
    reader.write("a-00000-of-00020 a-00001-of-00020")
    assert reader.count(f"a-{{00000..00001}}-of-00020{reader.ending}") == reader.count("a-0000[01]-*") == 2
    reader.write(" ".join(f"a-{number:05d}-of-00020" for number in range(2, 10)))
    assert reader.count("a-0000*") == 10


@pytest.mark.parametrize(
    "names",
    [
        "a-00001-of-00002 a-00002-of-00002",
        "a-00000-of-00002-3fa1 a-00001-of-00002-77b0 b-00000-of-00001",
        "x/a-00000-of-00002 y/a-00001-of-00002",
        "page-1-of-3 best-10-of-2020",
    ],
)
def test_whole_sets_of_shards_are_accepted(reader, names):
    paths = reader.write(names)
    assert reader.count() == len(paths)


@pytest.mark.parametrize("name", ["open_tokens", "columns", "records"])
@pytest.mark.parametrize("other", ["000001_0", "b.dat", "b{}.1", "b{}.gz"])
def test_a_file_like_the_data_is_not_passed_over(tmp_path, name, other):
    reader = Reader(name, tmp_path)
    reader.write("a")
    [path] = reader.write(other.format(reader.ending), ending="")
    reader.assert_refused("skipped-files", f"{path.name} may be data")
    assert reader.count(f"*{reader.ending}") == 1
    with js.allow("skipped-files"):
        assert reader.count() == 1


@pytest.mark.parametrize("name", ["open_tokens", "columns", "records"])
def test_what_is_plainly_not_data_is_passed_over_in_silence(tmp_path, name, caplog):
    reader = Reader(name, tmp_path)
    [path] = reader.write("a")
    others = {"meta.pkl": b"\x80\x04\0", "prepare.py": b"x = 1", "input.txt": b"hi", "stats.json": b"{}", "DONE": b""}
    others |= {"Makefile": b"all:", "README.md": b"#", f"{path.name}.gz": gzip.compress(path.read_bytes())}
    for other, content in others.items():
        (reader.root / other).write_bytes(content)
    assert reader.count() == 1 and not caplog.records


@pytest.mark.parametrize("name", [name for name in READERS if name != "open_tokens"])
@pytest.mark.parametrize(
    ("log", "data", "kind"),
    [
        ("_delta_log/0.json", "year=2020/a", "Delta"),
        (".hoodie/hoodie.properties", "a", "Hudi"),
        ("metadata/v1.metadata.json", "data/a", "Iceberg"),
    ],
)
def test_the_files_of_a_table_with_a_log_are_refused(tmp_path, name, log, data, kind):
    reader = Reader(name, tmp_path)
    [path] = reader.write(data)
    (reader.root / log).parent.mkdir()
    (reader.root / log).write_text("{}")
    for pattern in ("", "**/*.parquet", str(path.parent)):
        reader.assert_refused("table-log", f"{kind} table", pattern)
    assert reader.count([path]) == 1
    with js.allow("table-log"):
        assert reader.count("**/*.parquet") == 1


def test_the_rules_hold_in_an_object_store(tmp_path):
    for rule, names in {
        "table-log": ["a.parquet", "_delta_log/0.json"],
        "missing-shards": ["a-00001-of-00003.parquet"],
        "mixed-splits": ["train.parquet", "test.parquet"],
    }.items():
        fsspec.filesystem("memory").pipe({f"{tmp_path}/{rule}/{name}": b"x" for name in names})
        with pytest.raises(ValueError, match=f'allow."{rule}'):
            js.records(f"memory://{tmp_path}/{rule}/*.parquet")


def test_a_link_beside_its_target_is_read_once_unless_both_are_named(reader, caplog):
    _, target = reader.write("v1/a v1/b")
    (reader.root / "latest").symlink_to("v1")
    (reader.root / f"best{reader.ending}").symlink_to(f"latest/{target.name}")
    assert reader.count() == reader.count("*") == 2 and not caplog.records
    assert js.FileList.find(reader.root).names == (f"v1/a{reader.ending}", f"v1/b{reader.ending}")
    assert reader.count([reader.root / "latest" / target.name, target]) == 2


def test_links_that_only_share_a_target_are_all_read(reader):
    [blob] = reader.write("../blob")
    reader.root.mkdir(exist_ok=True)
    for name in "ab":
        (reader.root / f"{name}{reader.ending}").symlink_to(blob)
    os.link(blob, reader.root / f"c{reader.ending}")
    assert reader.count() == 3


def test_the_results_of_map_in_a_cache_folder_are_other_data(tmp_path):
    for name in ("wiki-train.arrow", "cache-0123456789abcdef.arrow"):
        with pa.ipc.new_stream(tmp_path / name, pa.schema({"ids": pa.list_(pa.int32())})) as writer:
            writer.write(pa.table({"ids": pa.array([[1]], pa.list_(pa.int32()))}))
    with pytest.raises(ValueError, match="another data set that `map`"):
        js.open_tokens(tmp_path, column="ids")
    (tmp_path / "state.json").write_text('{"_data_files": [{"filename": "wiki-train.arrow"}]}')
    assert len(js.open_tokens(tmp_path, column="ids")) == 1
