"""Corpora over a column of ids."""

import contextlib
import json
import pickle
import resource

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from jaxstream.corpus.columns import assembly
from jaxstream.sources.formats import parquet
from tests.storage.servers import Server
from tests.support import command, corpus_in, documents, listed, plain, restored, state_after

DOCS = documents(40, 12)
MASKS = [[token % 3 > 0 for token in doc] for doc in DOCS]
LABELS = [[token if token % 3 else -100 for token in doc] for doc in DOCS]
IDS = pa.list_(pa.int32())


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JAXSTREAM_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def write(path, columns, rows=7):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows)
    else:
        options = pa.ipc.IpcWriteOptions(compression="lz4" if path.suffix == ".feather" else None)
        with (pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file)(
            path, table.schema, options=options
        ) as out:
            out.write_table(table, rows)
    return path


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@js.allow("cut-answers")
def assert_reads_alike(corpus, oracle):
    assert listed(corpus) == listed(oracle)
    for rows in (js.windows, js.packed):
        ours, theirs = (rows(each, 8).shuffle(0).batch(16) for each in (corpus, oracle))
        assert list(map(plain, ours)) == list(map(plain, pickle.loads(pickle.dumps(ours)))) == list(map(plain, theirs))


@pytest.mark.usefixtures("either_gather")
def test_only_tokens_with_a_label_are_trained_on(tmp_path):
    write(tmp_path / "a.parquet", {"input_ids": [[1, 2, 3]], "labels": [[-100, -100, 3]]})
    batch = js.packed(js.open_tokens(tmp_path, column="input_ids", labels="labels"), 4).batch(1)[0]
    assert (batch["targets"][0, :2].tolist(), batch["weights"].tolist()) == ([2, 3], [[0, 1, 0, 0]])


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".ipc", ".feather"])
@pytest.mark.parametrize("large", [False, True])
def test_a_column_is_a_corpus_like_any_other(tmp_path, monkeypatch, suffix, large):
    monkeypatch.setattr(assembly, "_CHECKED_AT_ONCE", 0 if large else 1 << 30)
    monkeypatch.setattr(parquet, "_BATCH_VALUES", 30)
    (folder := tmp_path / "data").mkdir()
    parts = [(slice(0, 25), pa.large_list(pa.int64())), (slice(0), IDS), (slice(25, 40), pa.list_(pa.uint16()))]
    for number, (part, kind) in enumerate(parts):
        columns = {"ids": pa.array(DOCS[part], kind), "labels": pa.array(LABELS[part], IDS)}
        write(folder / f"{number}{suffix}", {"text": pa.array(map(str, DOCS[part]), pa.string()), **columns})
    oracle = corpus_in(tmp_path, DOCS, loss_masks=MASKS)
    corpus = js.open_tokens(folder, column="ids", labels="labels", eos_id=2)
    assert_reads_alike(corpus, oracle)
    assert corpus.eos_id == 2 and js.packed(corpus, 16).batch(1).explain(0)[0].files[0].endswith(suffix)
    with Server(folder) as server:
        remote = js.open_tokens(f"{server.url}/{{0..2}}{suffix}", column="ids", labels="labels")
        assert_reads_alike(remote, oracle)
        assert remote.fingerprint == corpus.fingerprint


def test_fixed_size_lists_and_members_of_structs(tmp_path):
    ids = pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int16(), 2))
    for suffix in (".arrow", ".parquet"):
        path = write(tmp_path / f"a{suffix}", {"a": pa.StructArray.from_arrays([ids], ["b"])}, 2)
        assert listed(js.open_tokens(path, column="a.b")) == ids.to_pylist()


def test_two_columns_of_one_file_are_two_corpora(tmp_path):
    path = write(tmp_path / "a.parquet", {"chosen": [[1, 2], [3]], "rejected": [[4, 5], [6]]})
    chosen, rejected = (js.open_tokens(path, column=name) for name in ("chosen", "rejected"))
    assert listed(js.concat([chosen, rejected.select([1, 0])])) == [[1, 2], [3], [6], [4, 5]]
    with pytest.raises(ValueError, match="fingerprint"):
        restored(js.windows(rejected, 2).batch(1), state_after(js.windows(chosen, 2).batch(1), 1))


@pytest.mark.parametrize("suffix", [".arrow", ".ipc"])
def test_arrow_is_read_in_place_and_passed_over_once(tmp_path, cache, suffix):
    ids = np.arange(400_000, dtype=np.int32)
    path = write(tmp_path / f"a{suffix}", {"ids": pa.FixedSizeListArray.from_arrays(ids, 2000)}, 50)
    with Server(tmp_path) as server:
        for place in (path, f"{server.url}/{path.name}", f"{server.url}/{path.name}"):
            server.sent = 0
            assert js.open_tokens(place, column="ids")[199].tolist() == ids[-2000:].tolist()
        assert server.sent == 8000 and size(cache) < 5000


def test_what_is_cached_follows_the_files_and_mends_itself(tmp_path, cache):
    for number in range(2):
        write(tmp_path / f"{number}.parquet", {"ids": [[number] * 9000]})
    js.open_tokens(tmp_path, column="ids")
    made = {path: path.stat().st_mtime_ns for path in cache.iterdir()}
    write(tmp_path / "1.parquet", {"ids": [[7] * 9000]})
    assert listed(js.open_tokens(tmp_path, column="ids")) == [[0] * 9000, [7] * 9000]
    assert len(list(cache.iterdir())) == 3 and made == {path: path.stat().st_mtime_ns for path in made}
    for path in cache.iterdir():
        path.write_bytes(b"\1" + path.read_bytes()[1:])
    assert listed(js.open_tokens(tmp_path, column="ids")) == [[0] * 9000, [7] * 9000]


def test_more_files_than_descriptors(tmp_path):
    for number in range(150):
        write(tmp_path / f"{number:03}.arrow", {"ids": [[number]]})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:  # The free numbers need not be consecutive.
        free = [stack.enter_context(open(__file__)).fileno() for _ in range(100)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(free) + 1, limits[1]))
    try:
        assert listed(js.open_tokens(tmp_path, column="ids")) == [[number] for number in range(150)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_hugging_face_data_set_gives_the_rows_that_it_shows(tmp_path, cache):
    docs = [list(range(first, first + 900)) for first in range(30)]
    memory = datasets.Dataset.from_dict({"input_ids": docs, "other": docs[::-1]})
    memory.save_to_disk(tmp_path / "saved", num_shards=2)
    saved = datasets.load_from_disk(tmp_path / "saved")
    mapped = saved.map(lambda row: {"input_ids": row["input_ids"][1:]})
    for source in (saved, saved.remove_columns("other").with_format("numpy"), tmp_path / "saved"):
        assert listed(js.open_tokens(source, column="input_ids")) == docs
    assert listed(js.open_tokens(mapped, column="input_ids")) == [doc[1:] for doc in docs]
    assert size(cache) < 5000
    for edited in (
        memory,
        saved.shuffle(0),
        saved.shuffle(1),
        saved.select(range(3, 9)),
        saved.filter(lambda row: False),
        saved.filter(lambda row: row["input_ids"][0] % 2),
        saved.remove_columns("input_ids").rename_column("other", "input_ids"),
        datasets.concatenate_datasets([saved, memory]),
    ):
        corpus = js.open_tokens(edited, column="input_ids")
        assert listed(corpus) == listed(pickle.loads(pickle.dumps(corpus))) == [row["input_ids"] for row in edited]


def test_splits_are_not_opened_as_one_without_a_word(tmp_path):
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict({"ids": [[1], [2]]}) for name in ("train", "test")})
    splits.save_to_disk(tmp_path / "saved", num_shards={"train": 1, "test": 2})
    with pytest.raises(js.DataError, match=r"splits \['test', 'train'\]; open the folder of one"):
        js.open_tokens(tmp_path / "saved", column="ids")
    with pytest.raises(TypeError, match=r"data\['train'\]"):
        js.open_tokens(splits, column="ids")
    with pytest.raises(ValueError, match="column='input_ids'"):
        js.open_tokens(splits["train"])
    next((tmp_path / "saved/test").glob("*.arrow")).unlink()
    with pytest.raises(js.DataError, match=r"\.arrow is missing"):
        js.open_tokens(tmp_path / "saved/test", column="ids")
    for name, split in splits.items():
        split.to_parquet(tmp_path / f"hub/{name}-00000-of-00001.parquet")
    with pytest.raises(ValueError, match="mixed-splits"):
        js.open_tokens(tmp_path / "hub", column="ids")


def test_two_data_sets_of_one_size_are_two_corpora():
    one, other = (js.open_tokens(datasets.Dataset.from_dict({"ids": [[n]]}), column="ids") for n in (1, 2))
    assert listed(js.concat([one, other.select([0])])) == [[1], [2]]


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [
        (None, [1, 2], "has a null for 'ids'"),
        ([1, None], [1, 2], "has a null among its 'ids'"),
        ([1, 2], None, "has a null for 'labels'"),
        ([1, 2], [1], "has 2 ids and 1 labels"),
        ([1, 2], [2, -100], "has the label 2 for the id 1.*not shifted"),
    ],
)
def test_a_bad_row_is_named(tmp_path, suffix, ids, labels, message):
    write(tmp_path / f"a{suffix}", {"ids": [[1]] * 8 + [[], ids], "labels": [[1]] * 8 + [[], labels]})
    with pytest.raises(js.DataError, match=rf"row 9 of .*a\{suffix} {message}"):
        js.open_tokens(tmp_path, column="ids", labels="labels")


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize("bad", [-100, 2**32])
def test_an_id_out_of_range_never_wraps(tmp_path, suffix, bad):
    write(tmp_path / f"a{suffix}", {"ids": [[1, bad]]})
    with pytest.raises(js.DataError, match=rf"a\{suffix}.*{bad}"):
        js.windows(js.open_tokens(tmp_path, column="ids"), 2).batch(1)[0]


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".ipc"])
def test_bad_files_and_columns_are_named(tmp_path, suffix):
    path = write(tmp_path / f"a{suffix}", {"ids": DOCS, "text": list(map(str, DOCS))})
    with pytest.raises(js.DataError, match=r"no column 'input_ids'; it has \['ids', 'text'\]"):
        js.open_tokens(path, column="input_ids")
    with pytest.raises(js.DataError, match=r"is string, not a list of integers.*prepare"):
        js.open_tokens(path, column="text")
    for paths in (path, tmp_path):
        with pytest.raises(js.DataError, match="column="):
            js.open_tokens(paths)
    whole = path.read_bytes()
    for data in (
        whole[:-8],
        whole[: len(whole) // 2],
        whole[:3],
        b"",
        b"text",
        b"version https://git-lfs.github.com/spec/",
    ):
        path.write_bytes(data)
        with pytest.raises(js.DataError, match=rf"a\{suffix} (from row.*truncated|is (not a whole|empty|a Git LFS))"):
            js.open_tokens(path, column="ids")


def test_the_commands_take_columns(tmp_path):
    write(tmp_path / "a.arrow", {"ids": DOCS, "labels": LABELS})
    flags = tmp_path, "--column", "ids", "--labels", "labels"
    about = json.loads(command("info", *flags, "--json").stdout)
    assert (about["documents"], about["tokens"], about["loss_mask"]) == (40, sum(map(len, DOCS)), True)
    assert "all 1 files are sound" in command("verify", *flags).output
    write(tmp_path / "a.arrow", {"ids": [[1, -5]]})
    assert "the id -5" in command("verify", *flags[:3], code=1).output
