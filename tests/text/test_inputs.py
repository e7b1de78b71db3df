"""Which files `prepare` reads, and how."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import sys
import tarfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from jaxstream.preparing import inputs
from jaxstream.sources.text import jsonarray
from tests.storage.servers import Server
from tests.support import command
from tests.text.models import jsonl
from tests.text.test_prepare import JSONL, LINES, SAVED_AS, TEXT, contents, prepared, texts

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

QUIET = {"progress": False, "workers": 1}


def written(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return [folder / name for name in files]


def parquet(records, **options):
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), stream, **options)
    return stream.getvalue()


def test_a_list_that_is_sorted_or_keeps_its_order(tmp_path, caplog):
    paths = written(tmp_path, {"b.en": "b", "a.en": "a"})
    assert texts(js.prepare(paths, tmp_path / "given", sort=False, **QUIET)) == ["b", "a"]
    assert texts(js.prepare(paths[::-1], tmp_path / "same", **QUIET)) == ["a", "b"] and not caplog.records
    assert texts(js.prepare(paths, tmp_path / "sorted", **QUIET)) == ["a", "b"]
    assert not caplog.records
    command("prepare", *paths, "-o", tmp_path / "flag", "--no-sort")
    assert texts(js.open_tokens(tmp_path / "flag")) == ["b", "a"]
    assert "b" in js.Vocabulary.build(paths, max_lines=1, sort=False)


def test_a_file_that_is_named_twice_is_read_once(tmp_path):
    assert texts(js.prepare(written(tmp_path, {"a.txt": "a"}) * 2, tmp_path / "out", **QUIET)) == ["a"]


def test_clutter_is_passed_over(tmp_path, caplog):
    record = '{"text": "x"}'
    written(tmp_path / "in", {"x.jsonl": record, "README.md": "hello", "_SUCCESS": "", "_temporary/0/y.jsonl": record})
    assert texts(js.prepare(tmp_path / "in", tmp_path / "out", **QUIET)) == ["x"]
    assert not caplog.records
    assert "hello" not in js.Vocabulary.build(tmp_path / "in")
    assert texts(js.prepare(tmp_path / "in/README.md", tmp_path / "named", **QUIET)) == ["hello"]


def tar():
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return stream.getvalue()


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
OTHERS = [
    ("a.tar", tar(), "is a tar archive"),
    ("a.tar.gz", gzip.compress(tar()), "is a tar archive"),
    *((name, POINTER, "is a Git LFS pointer.*git lfs pull") for name in ("a.txt", "a.jsonl", "a.json.gz", "a.parquet")),
    ("a.txt", "hello\n".encode("utf-16"), "is UTF-16"),
    ("a.txt", gzip.compress(b"hello"), r"is a gzip file.*with \.gz"),
    ("a.pq", parquet([{"text": "a"}]), "is a Parquet file.*format='parquet'"),
]


@pytest.mark.parametrize(("name", "data", "message"), OTHERS, ids=range(len(OTHERS)))
def test_a_file_that_is_plainly_something_else(tmp_path, name, data, message):
    for read in (lambda path: js.prepare(path, tmp_path / "out"), js.Vocabulary.build, js.Vocabulary.load):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(js.DataError, match=message):
            read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("x.txt", b"a\n", "plain text, which has no field 'body'"),
        ("x.parquet", parquet([{"text": "a"}]), "no column 'body'"),
        ("x.json", b'[{"body": "a"},\n {"text": "b"}]', "item 1, has no string field 'body'"),
        ("x.json", b'[{"body": "a"},\n {"body": "b"}', "line 2 is not JSON"),
        ("x.json", b'[{"body": "a"}\n {"body": "b"}]', "line 2 is not JSON"),
        ("x.json", b'[{"body": "a"},\n]', "line 2 is not JSON"),
        ("x.json", b'[{"body": "a"}]\n[{"body": "b"}]', "line 2 is not JSON .Extra data"),
        ("x.json", b'[{"body": "\\ud800"}]', "item 0, escapes half"),
        ("x.json", b"[" * 10**5, "is not JSON"),
    ],
    ids=range(9),
)
def test_a_field_that_cannot_apply_or_a_broken_file(tmp_path, name, data, message):
    with pytest.raises(js.DataError, match=message):
        prepared(tmp_path, name, data, field="body")


@given(st.lists(st.text('a é"\\],\n😀', max_size=9), max_size=6), st.sampled_from([None, 2]), st.integers(1, 60))
def test_a_json_array_wherever_its_blocks_end(tmp_path, monkeypatch, wanted, indent, block):
    monkeypatch.setattr(jsonarray, "_READ", block)
    data = json.dumps([{"n": [-1.5e300, None, True], "text": text} for text in wanted], indent=indent).encode()
    for saved in SAVED_AS:
        assert texts(prepared(tmp_path, "a.json", saved(b"\n" + data + b"\n"))) == wanted


def test_a_json_array_is_streamed(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a", "other": "x" * 10_000}] * 4000))
    tracemalloc.start()
    try:
        assert len(js.prepare(tmp_path / "a.json", tmp_path / "out", **QUIET)) == 4000
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "a.json").stat().st_size / 3
    finally:
        tracemalloc.stop()


WRITERS = {"a.jsonl": jsonl, "a.json": lambda records: json.dumps(records).encode(), "a.parquet": parquet}


@pytest.mark.parametrize("name", WRITERS)
def test_nested_fields(tmp_path, name):
    data = WRITERS[name]([{"pair": {"en": "one", "all": ["x", "y"]}, "a.b": "dotted"}])
    for field, wanted in {"pair.en": "one", "pair.all.1": "y", "a.b": "dotted"}.items():
        assert texts(prepared(tmp_path, name, data, field=field)) == [wanted]
    with pytest.raises(js.DataError, match=r"'pair.de'; it has the fields \['en', 'all'\]"):
        prepared(tmp_path, name, data, field="pair.de")


@pytest.mark.parametrize("name", WRITERS)
def test_records_with_no_text_stop_the_run_or_are_skipped_and_counted(tmp_path, caplog, name):
    data = WRITERS[name]([{"text": "a", "n": 1}, {"text": None}, {"n": 2}, {"text": "b"}])
    with pytest.raises(js.DataError, match="skip_missing=True"):
        prepared(tmp_path, name, data)
    assert texts(prepared(tmp_path, name, data, skip_missing=True)) == ["a", "b"]
    assert "2 records with no text were skipped" in caplog.text
    assert json.loads(command("info", tmp_path / "out", "--json").output)["skipped_missing"] == 2
    command("prepare", tmp_path / name, "-o", tmp_path / "x", "--skip-missing", "--build-vocabulary", tmp_path / "v")
    assert len(js.open_tokens(tmp_path / "x")) == 2
    with pytest.raises(js.DataError, match="none of the records has text in 'n'"):
        prepared(tmp_path, name, data, field="n", skip_missing=True)


@pytest.mark.parametrize(
    ("ending", "pack"), [("gz", gzip.compress), ("zst", zstd.compress), ("xz", lzma.compress), ("bz2", bz2.compress)]
)
def test_compressed_files(tmp_path, ending, pack):
    assert texts(prepared(tmp_path, f"a.jsonl.{ending}", pack(JSONL[:99]) + pack(JSONL[99:]))) == LINES
    for broken in (pack(TEXT)[:-9], TEXT):
        with pytest.raises(js.DataError, match=rf"b\.txt\.{ending} is truncated or damaged"):
            prepared(tmp_path, f"b.txt.{ending}", broken)


def test_zstd_with_a_long_window(tmp_path):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    data = packer.compress(TEXT) + packer.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(data)
    assert texts(prepared(tmp_path, "a.txt.zst", data)) == LINES


def times(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_an_output_that_is_up_to_date_is_reused(tmp_path):
    (path,), out = written(tmp_path, {"a.txt": "one\n"}), tmp_path / "out"
    first, before = js.prepare(path, out, **QUIET).fingerprint, times(out)
    os.utime(path, (0, 0))
    assert js.prepare(path, out, workers=2).fingerprint == first
    command("prepare", path, "-o", out)
    assert times(out) == before
    for options, reason in [
        ({"eos_id": 0}, "other options"),
        ({"format": "files"}, "other options"),
        ({"tokenizer": lambda text: [1], "eos_id": 256}, "another tokenizer"),
    ]:
        with pytest.raises(FileExistsError, match=f"made with {reason}.*pass overwrite"):
            js.prepare(path, out, **options)
    path.write_text("two\n")
    os.utime(path, (0, 0))
    with pytest.raises(FileExistsError, match="made with other inputs;"):
        js.prepare(path, out)
    assert texts(js.prepare(path, out, overwrite=True, **QUIET)) == ["two"]
    js.write_tokens(tmp_path / "written", [[1]])
    with pytest.raises(FileExistsError, match="does not say what it was made from"):
        js.prepare(path, tmp_path / "written")


def test_a_large_input_goes_by_its_version_and_its_signed_url_reaches_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_HASHED", 0)
    (path,), out = written(tmp_path, {"a.txt": "one\n"}), tmp_path / "out"
    with Server(tmp_path) as server:
        assert texts(js.prepare(f"{server.url}/a.txt?Signature=SECRET", out, **QUIET)) == ["one"]
        assert not any(b"SECRET" in data or b"127.0.0.1" in data for data in contents(out).values())
        assert texts(js.prepare(f"{server.url}/a.txt?Signature=LATER", out, **QUIET)) == ["one"]
        os.utime(path, (0, 0))
        with pytest.raises(FileExistsError, match="other inputs"):
            js.prepare(f"{server.url}/a.txt?Signature=LATER", out, **QUIET)
        with pytest.raises(ValueError, match="cannot be a URL") as error:
            js.prepare(path, out, tokenizer=f"{server.url}/tokenizer.json?Signature=SECRET")
        assert "SECRET" not in str(error.value)


def test_a_signed_url_reaches_no_message(tmp_path):
    written(tmp_path, {"empty.txt": "", "bad.jsonl": "{ {"})
    reads = [js.Vocabulary.load, lambda url: js.prepare(url, tmp_path / "out", field="body", **QUIET)]
    with Server(tmp_path) as server:
        for read, name in itertools.product(reads, ["empty.txt", "bad.jsonl", "absent.txt"]):
            with pytest.raises((js.DataError, FileNotFoundError), match=name) as error:
                read(f"{server.url}/{name}?Signature=SECRET")
            assert "SECRET" not in str(error.value)


def test_pairs_from_prepared_corpora(tmp_path):
    data = jsonl([{"text": "a"}, {"text": "b"}, {}])
    corpus = prepared(tmp_path, "a.jsonl", data, add_bos=True, max_lines=2)
    batch = js.bucketed(corpus, corpus, batch_size=2)[0]
    assert sorted(batch["decoder_inputs"][:, :2].tolist()) == [[257, 97], [257, 98]] and 257 not in batch["targets"]
    corpus = prepared(tmp_path, "a.jsonl", data, skip_missing=True)
    with pytest.raises(ValueError, match="may shift the pairing"):
        js.bucketed(corpus, corpus, batch_size=2)
