"""Records from tar shards, TFRecord and JSON Lines, and from whole files."""

import contextlib
import gzip
import io
import json
import pickle
import struct
import subprocess
import tarfile
import tracemalloc
import zlib
from functools import partial

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tqdm
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from tfrecord.reader import tfrecord_iterator
from tfrecord.writer import TFRecordWriter

import jaxstream as js
from jaxstream.sources import spans
from tests.storage.servers import Server
from tests.support import column, eventually, plain, restored, state_after

# The two packages leave their files open.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
FORMATS = ["tar", "tfrecord", "jsonl"]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("JAXSTREAM_CACHE", str(folder))
    return folder


def write(path, numbers, padding=0):
    """A record for each number, by the format's usual writer."""
    texts = [f"<{number}>" + "." * (number % 7 + padding) for number in numbers]
    if path.suffix == ".tar":
        with webdataset.TarWriter(str(path), mtime=1.5) as out:
            for number, text in zip(numbers, texts, strict=True):
                out.write({"__key__": f"a/{number:04}", "cls": number, "txt": text})
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    else:
        with contextlib.closing(TFRecordWriter(str(path))) as out:
            for text in texts:
                out.write({"text": (text.encode(), "byte")})
    return path


def number_of(record):
    text = record.get("txt") or record.get("data") or record["text"].encode()
    return {"x": int(text.rpartition(b"<")[2].partition(b">")[0])}


def pack(path, members, format=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w", format=format) as out:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size, info.type = (0, tarfile.DIRTYPE) if data is None else (len(data), tarfile.REGTYPE)
            out.addfile(info, io.BytesIO(data or b""))
    return path


def by_webdataset(path):
    records = webdataset.WebDataset(str(path), shardshuffle=False)
    return [{name: value for name, value in r.items() if name == "__key__" or name[:2] != "__"} for r in records]


@pytest.mark.parametrize("format", FORMATS)
def test_shards_get_an_exact_shuffle_and_restart_wherever_they_are(tmp_path, format):
    for shard, numbers in enumerate((range(20), range(0), range(20, 50))):
        write(tmp_path / f"{shard}.{format}", numbers)
    with Server(tmp_path) as server:
        local, remote = (js.records(f"{place}/{{0..2}}.{format}") for place in (tmp_path, server.url))
        local, remote = (rows.shuffle(3).map(number_of).batch(8) for rows in (local, remote))
        order = js.RandomSampler(50, seed=3).epoch(0).tolist()
        assert column(local) == column(remote) == column(pickle.loads(pickle.dumps(remote))) == order
        with restored(remote, state_after(local, 5)) as loader:
            assert next(loader)["x"].tolist() == order[40:48]
    assert [row.files[0][-len(format) - 2] for row in local.explain(0)] == ["02"[x >= 20] for x in order[:8]]
    state = state_after(local, 1)
    write(tmp_path / f"0.{format}", range(100, 120))
    changed = js.records(tmp_path).shuffle(3).map(number_of).batch(8)
    assert column(changed) == [x + 100 * (x < 20) for x in order]
    with pytest.raises(ValueError, match="fingerprint"):
        restored(changed, state)


def test_records_are_those_that_the_formats_own_readers_give(tmp_path):
    path = write(tmp_path / "a.tar", range(9))
    assert list(js.records(path)) == by_webdataset(path)
    path = write(tmp_path / "a-train.tfrecord-00000-of-00001", range(9))
    assert list(js.records(path)) == [{"data": bytes(data)} for data in tfrecord_iterator(str(path))]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_keys_and_fields_of_long_and_dotted_names(tmp_path, format):
    keys = ["a/x", "v1.2/é", f"{'long/' * 24}{'n' * 60}"]
    members = [
        (f"{key}.{field}", key.encode() * size) for key in keys for field, size in (("1.seg.PNG", 200), ("b", 0))
    ]
    path = pack(tmp_path / "A.TAR", [("a", None), *members[:2], ("v1.2", None), *members[2:]], format)
    expected = [{"__key__": key, "1.seg.png": key.encode() * 200, "b": b""} for key in keys]
    assert list(js.records(path)) == expected == by_webdataset(path)


def test_archives_from_the_tar_command_and_from_cat(tmp_path, caplog):
    folder = tmp_path / "in"
    folder.mkdir()
    for name in ("1.a", "1.b", "2.a", "2.b", "LICENSE", "._1.a"):
        (folder / name).write_text(name)
    subprocess.run(["tar", "cf", "../a.tar", "1.a", "._1.a", "1.b", "LICENSE", "2.a", "2.b"], cwd=folder, check=True)
    (tmp_path / "b.tar").write_bytes((tmp_path / "a.tar").read_bytes() * 2)
    assert list(js.records(tmp_path / "b.tar")) == [
        {"__key__": k, "a": f"{k}.a".encode(), "b": f"{k}.b".encode()} for k in "1212"
    ]
    assert not caplog.messages
    (folder / "3").write_text("data")
    subprocess.run(["tar", "cf", "../c.tar", "1.a", "LICENSE", "3"], cwd=folder, check=True)
    with pytest.raises(ValueError, match=r"'3' in .*c\.tar has no extension.*columns=.*skipped-files"):
        js.records(tmp_path / "c.tar")
    with js.allow("skipped-files"):
        assert len(js.records(tmp_path / "c.tar")) == 1
    assert len(js.records(tmp_path / "c.tar", columns=["a"])) == 1
    (folder / "3.a").hardlink_to(folder / "1.a")
    subprocess.run(["tar", "cf", "../a.tar", "1.a", "3.a"], cwd=folder, check=True)
    with pytest.raises(js.DataError, match=r"'3\.a' is a link.*--hard-dereference"):
        js.records(tmp_path / "a.tar")


@pytest.mark.parametrize("step", [1, -1])
def test_a_record_that_lacks_a_member(tmp_path, step):
    whole = pack(tmp_path / "a.tar", [("k.jpg", b"1"), ("k.cls", b"2")])
    lacking = pack(tmp_path / "b.tar", [("l.cls", b"3"), ("l.jpg", b"4"), ("m.jpg", b"5")])
    records = partial(js.records, [whole, lacking][::step], format="tar")
    with pytest.raises(js.DataError, match=r"record 1 of .*b\.tar, with the key 'm', lacks the member 'cls'.*columns="):
        records()
    assert {"__key__": "m", "jpg": b"5"} in list(records(columns=["jpg"]))
    assert {"__key__": "m", "jpg": b"5", "cls": b"-1"} in list(records(fill_nulls={"cls": b"-1"}))
    with pytest.raises(ValueError, match="no column 'png'"):
        records(columns=["png"])
    with pytest.raises(js.DataError, match=r"a\.tar .*'k' has the member 'jpg' twice"):
        js.records(pack(whole, [("k.jpg", b"1"), ("k.JPG", b"2")]))


@pytest.mark.parametrize("format", FORMATS)
def test_a_truncated_shard_is_named_with_its_record(tmp_path, format):
    path = write(tmp_path / f"a.{format}", range(9))
    whole = path.read_bytes()
    at = whole.index(b"<5>")
    cuts = {"tar": [at - 512, at - 300, at + 1, at + 512], "tfrecord": [at - 25, at + 1], "jsonl": [at - 4, at + 1]}
    for cut in cuts[format]:
        path.write_bytes(whole[:cut])
        with pytest.raises(js.DataError, match=rf"a\.{format} is truncated or damaged at record 5 .*Copy or write"):
            js.records(path)
    path.write_bytes(whole[: at + 512 * (format == "tar")] + bytes(2 << 20))
    with pytest.raises(js.DataError, match=r"truncated or damaged at record [56]"):
        js.records(path)


@pytest.mark.parametrize("format", ["tar", "tfrecord"])
def test_a_damaged_header_is_named_and_its_length_is_not_allocated(tmp_path, format):
    path = write(tmp_path / f"a.{format}", range(5))
    whole = path.read_bytes()
    if format == "tar":
        good = whole[: whole.index(b"<4>") + 512]
        info = tarfile.TarInfo("a/0004.x")
        info.size = 2**40
        info.type = tarfile.XHDTYPE
        header = info.tobuf(tarfile.GNU_FORMAT)
    else:
        good = whole
        crc = google_crc32c.value(struct.pack("<Q", 2**40))
        header = struct.pack("<QI", 2**40, ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
    for data, cause in ((header, f"claims {2**40} bytes"), (b"?" + header[1:], "fails its checksum")):
        path.write_bytes(good + data + whole)
        with pytest.raises(js.DataError, match=rf"a\.{format} is truncated or damaged at record [45] .*{cause}"):
            js.records(path)


@pytest.mark.parametrize(("format", "line"), [("tfrecord", ""), ("jsonl", r" \(line 3\)")])
def test_a_damaged_record_is_named_and_can_be_masked(tmp_path, format, line):
    write(tmp_path / f"a.{format}", range(3))
    path = write(tmp_path / f"b.{format}", range(3, 8))
    path.write_bytes(path.read_bytes().replace(b"<5>", b'<">'))
    for rows in (js.records(tmp_path), js.records(tmp_path).map(number_of)):
        with pytest.raises(js.DataError, match=rf"record 2 of .*b\.{format}{line} is damaged.*mask_documents\(\[5\]"):
            rows.batch(4)[1]
        assert rows.batch(4).mask_documents([5], from_step=0)[1]["mask"].tolist() == [True, False, True, True]


@pytest.mark.parametrize("format", FORMATS)
def test_a_shard_that_is_compressed_or_is_something_else(tmp_path, format):
    whole = write(tmp_path / f"a.{format}", range(9)).read_bytes()
    for name, data, message in (
        (f"b.{format}.gz", gzip.compress(whole), "is compressed as a whole.*gunzip"),
        (f"b.{format}", gzip.compress(whole), "is compressed as a whole.*gunzip"),
        (f"b.{format}", zlib.compress(whole), "is compressed as a whole.*zlib"),
        (f"b.{format}", b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer.*git lfs pull"),
    ):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(js.DataError, match=f"{name} {message}"):
            js.records(tmp_path)
        (tmp_path / name).unlink()


JSON = st.recursive(
    st.none() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


@given(st.lists(st.tuples(JSON, st.sampled_from(["\n", "\r\n", "\n\n", " \n \t\r\n"]))), st.booleans(), st.booleans())
def test_json_lines_as_people_save_them(tmp_path_factory, lines, bom, last):
    text = "".join(json.dumps({"v": value}, ensure_ascii=False) + ending for value, ending in lines)
    path = tmp_path_factory.mktemp("lines") / "a.JSONL"
    path.write_bytes(("\ufeff" * bom + (text if last else text.rstrip())).encode())
    assert list(js.records(path)) == [{"v": value} for value, _ in lines]


def test_keys_of_json_lines(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"x": 1, "a": {"b": NaN}}\n\n{"x": null, "a": {"b": 0.5}}\n{"a": {"b": 1.5}}\n')
    batch = js.records(path, columns=["x", "a.b"], fill_nulls={"x": 0}).batch(3)[0]
    assert batch["x"].tolist() == [1, 0, 0] and np.array_equal(batch["a.b"], [np.nan, 0.5, 1.5], equal_nan=True)
    assert js.records(path, fill_nulls={"x": 0})[2] == {"a": {"b": 1.5}, "x": 0}
    with pytest.raises(js.DataError, match=r"record 2 of .*a\.jsonl \(line 4\) lacks the key 'x'.*fill_nulls"):
        js.records(path, columns=["x"])[2]
    with pytest.raises(ValueError, match=r"record 2 \(in .*a\.jsonl\) has the fields"):
        js.records(path).sample([0, 2]).batch(2)[0]
    for text in ('[{"x": 1}, {"x": 2}]', '[\n{"x": 1},\n{"x": 2}\n]'):
        path.write_text(text)
        with pytest.raises(js.DataError, match="one JSON array"):
            js.records(path)


@pytest.mark.parametrize("format", FORMATS)
def test_a_list_of_paths_is_opened(tmp_path, caplog, format):
    paths = [str(write(tmp_path / f"{number}.{format}", [number])) for number in (1, 0)]
    files = js.FileList.find(tmp_path)
    assert column(js.records(paths).map(number_of).batch(2)) == [1, 0]
    assert list(js.records(paths, format="paths")) == paths
    assert [row["path"] for row in js.records(files, format="paths")] == paths[::-1]
    assert not caplog.messages
    assert column(js.records(paths, format=format).map(number_of).batch(2)) == [1, 0]
    assert column(js.records(files, format=format).map(number_of).batch(2)) == [0, 1]
    (tmp_path / f"1.{format}").rename(tmp_path / "train-00001")
    assert column(js.records(tmp_path / "train-*", format=format).map(number_of).batch(2)) == [1]


def test_a_folder_of_several_formats(tmp_path):
    write(tmp_path / "a.tar", [1])
    write(tmp_path / "a.jsonl", [2])
    pq.write_table(pa.table({"x": [3]}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"holds .*jsonl.*tar files; choose with format="):
        js.records(tmp_path)
    assert list(js.records(tmp_path, format="parquet")) == [{"x": 3}]
    assert js.records(tmp_path, format="tar")[0]["cls"] == b"1"
    with pytest.raises(ValueError, match="format is 'zip'"):
        js.records(tmp_path, format="zip")
    with pytest.raises(TypeError, match="for paths or a FileList"):
        js.records({"x": [1]}, read=True)


@pytest.mark.parametrize("format", FORMATS)
def test_one_pass_serves_every_later_opening(tmp_path, monkeypatch, capsys, format):
    folder = tmp_path / "data"
    folder.mkdir()
    sizes = [write(folder / f"{shard}.{format}", range(30), 3000).stat().st_size for shard in range(4)]
    monkeypatch.setattr(tqdm, "tqdm", lambda bar=tqdm.tqdm, **options: bar(**options | {"delay": 0}))
    with Server(folder) as server:
        server.delay = 0.05
        store = js.Store(index_dir=f"memory://{tmp_path.name}")
        js.records(f"{server.url}/{{0..2}}.{format}", store=store)
        assert "100%" in capsys.readouterr().err and server.sent < 1.1 * sum(sizes[:3])
        monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "another host"))
        server.sent = 0
        assert len(js.records(f"{server.url}/{{0..2}}.{format}", store=store)) == 90
        assert server.sent == 0 and not capsys.readouterr().err
        assert len(js.records(f"{server.url}/{{0..3}}.{format}", store=store)) == 120
        assert server.sent < 1.1 * sizes[3]


@pytest.mark.parametrize("format", FORMATS)
def test_reads_are_made_ahead_and_a_block_shuffle_merges_them(tmp_path, format):
    size = write(tmp_path / f"a.{format}", range(512)).stat().st_size
    with Server(tmp_path) as server:
        rows = js.records(f"{server.url}/a.{format}").map(number_of)
        batches = rows.shuffle_blocks(0, streams=8, block=64).batch(8)
        server.requests = server.sent = 0
        assert sorted(x for batch in batches for x in batch["x"].tolist()) == list(range(512))
        assert server.requests < 30 and server.sent <= size
        batches = rows.sample(range(0, 512, 2)).batch(4)
        server.requests = 0
        held = iter(batches)
        assert next(held)["x"].tolist() == [0, 2, 4, 6]
        eventually(lambda: server.requests >= 24)
        assert next(held)["x"].tolist() == [8, 10, 12, 14]


def test_what_is_fetched_is_let_go_once_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "_WINDOW", 1 << 20)
    write(tmp_path / "a.tfrecord", range(300), 100_000)
    batches = js.records(tmp_path).shuffle(0).repeat(2).map(number_of).batch(4)
    tracemalloc.start()
    try:
        assert sorted(x for batch in batches for x in batch["x"].tolist()) == sorted([*range(300)] * 2)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_read_gives_each_files_bytes(tmp_path):
    contents = {"cat/a.parquet": b"a\0", "cat/b c.jpg": b"", "dog/a.tar": bytes(range(256))}
    for name, data in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    with Server(tmp_path) as server:
        for root in (str(tmp_path), server.url):
            files = js.FileList(root, tuple(contents)).labelled()
            expected = {"path": list(files), "label": [0, 0, 1], "data": [*contents.values()], "mask": [True] * 3}
            assert plain(js.records(files, read=True).batch(3)[0]) == expected
            assert column(js.records(list(files)[::-1], read=True).batch(3), "data") == expected["data"][::-1]
            assert js.records(f"{root}/dog/*", read=True)[0] == {"path": files[2], "data": bytes(range(256))}
            with pytest.raises(js.DataError, match=r"gone\.jpg is missing"):
                js.records([f"{root}/gone.jpg"], read=True)[0]
        rows = js.records(files, read=True, store=js.Store(cache_dir=tmp_path / "pages"))
        for sent in (258, 0):
            server.sent = 0
            assert (column(rows.batch(3), "data"), server.sent) == (expected["data"], sent)


def test_whole_files_are_fetched_ahead_in_one_request_each(tmp_path):
    names = tuple(map(str, range(24)))
    for name in names:
        (tmp_path / name).write_text(name)
    with Server(tmp_path) as server:
        batches = iter(js.records(js.FileList(server.url, names), read=True).batch(4))
        first = next(batches)
        eventually(lambda: server.requests == 24)
        assert [data.decode() for batch in (first, *batches) for data in batch["data"]] == list(names)
        assert len(server.log) == 24


@pytest.mark.parametrize(
    "archives",
    [["a.wav b.wav a.txt b.txt"], ["a.wav b.wav c.wav b.txt c.txt a.txt"], ["a.wav b.wav", "a.txt b.txt"]],
)
def test_members_of_one_key_that_lie_apart_are_refused(tmp_path, archives):
    for number, names in enumerate(archives):
        pack(tmp_path / f"{number}.tar", [(name, b"1") for name in names.split()], tarfile.USTAR_FORMAT)
    fills = {"wav": b"", "txt": b""}
    with pytest.raises(ValueError, match=r"the key 'a' lie apart.*\['wav'\] in record 0.*--sort=name.*half-records"):
        js.records(tmp_path, fill_nulls=fills)
    with js.allow("half-records"):
        rows = js.records(tmp_path, fill_nulls=fills)
    assert len(pickle.loads(pickle.dumps(rows))) == len(" ".join(archives).split())


def test_records_that_reuse_a_key_or_have_other_members_are_whole(tmp_path):
    names = ["a.wav", "a.txt", "b.wav", "c.txt", "a.wav"]
    for number in range(2):
        pack(tmp_path / f"{number}.tar", [(name, b"1") for name in names], tarfile.USTAR_FORMAT)
    rows = js.records(tmp_path, fill_nulls={"wav": b"", "txt": b""})
    assert [row["__key__"] for row in rows] == list("abca") * 2
