import errno
import hashlib
import json
import os
import pickle
import resource
import shutil
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from jaxstream.corpus.formats import native
from tests.support import column, command, corpus_in, documents, finish, listed, start_python


def files(folder, kind):
    return sorted(folder.glob(f"*.{kind}.npy"))


@given(st.lists(st.lists(st.integers(0, 300) | st.integers(0, 2**31 - 1), max_size=6), max_size=9), st.integers(1, 20))
def test_documents_come_back_as_given(tmp_path, docs, shard_tokens):
    corpus = js.write_tokens(tmp_path / "c", iter(docs), eos_id=2, shard_tokens=shard_tokens)
    assert listed(corpus) == listed(pickle.loads(pickle.dumps(corpus))) == docs
    assert (len(corpus), corpus.num_tokens, corpus.eos_id) == (len(docs), sum(map(len, docs)), 2)
    plain = [
        np.split(np.load(t), np.load(o)[1:-1])
        for t, o in zip(files(tmp_path / "c", "tokens"), files(tmp_path / "c", "offsets"), strict=True)
    ]
    assert [part.tolist() for shard in plain for part in shard] == docs


@pytest.mark.parametrize(("largest", "dtype"), [(255, "uint8"), (256, "uint16"), (65535, "uint16"), (65536, "uint32")])
def test_the_smallest_dtype_is_used_even_if_a_large_id_comes_late(tmp_path, largest, dtype):
    corpus = js.write_tokens(tmp_path, [np.full(1_500_000, 7), [largest]])
    assert corpus.dtype == dtype and corpus[1].tolist() == [largest] and set(corpus[0]) == {7}


def test_a_generator_may_reuse_its_buffer(tmp_path):
    def reused(buffer):
        for value in range(3):
            buffer[:] = value
            yield buffer

    assert listed(js.write_tokens(tmp_path, reused(np.empty(2, int)))) == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("bad", [[-1], [2**31], [2**70], np.array([2**63], np.uint64), [1.0], "text", [[1]], 5])
def test_a_bad_document_is_named_and_the_old_corpus_survives(tmp_path, bad):
    js.write_tokens(tmp_path, [[1, 2]])
    before = sorted(os.listdir(tmp_path))
    with pytest.raises((ValueError, TypeError), match="document 2"):
        js.write_tokens(tmp_path, [np.ones(2_000_000, int), [3], bad], shard_tokens=1)
    assert listed(js.open_tokens(tmp_path)) == [[1, 2]] and sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("old", [None, [[1, 2]]])
def test_a_killed_write_never_opens_and_destroys_nothing(tmp_path, old):
    if old:
        js.write_tokens(tmp_path, old)
    script = (
        "import os, sys, numpy as np, jaxstream as js\n"
        "documents = (np.full(2**21, i) if i < 3 else os.kill(os.getpid(), 9) for i in range(9))\n"
        "js.write_tokens(sys.argv[1], documents, shard_tokens=9)"
    )
    finish(start_python("-c", script, tmp_path), -signal.SIGKILL)
    assert len(files(tmp_path, "tokens")) >= 2
    if old:
        assert listed(js.open_tokens(tmp_path)) == old
    else:
        with pytest.raises(js.DataError, match="never finished"):
            js.open_tokens(tmp_path)
    assert listed(js.write_tokens(tmp_path, [[7]])) == [[7]] and len(os.listdir(tmp_path)) == 3


def test_a_large_shard_has_its_checksum_and_is_not_published_if_the_disk_fails(tmp_path, monkeypatch):
    ids = np.random.default_rng(0).integers(0, 256, 2_000_000, np.uint8)
    js.write_tokens(tmp_path / "c", [ids])
    [shard] = files(tmp_path / "c", "tokens")
    assert hashlib.sha256(shard.read_bytes()).hexdigest()[:12] in shard.name
    failures, fsync = [OSError(errno.EIO, "the disk failed")], os.fsync

    def fails_once(descriptor):  # As Linux does: the next call succeeds, though the data is lost.
        if os.fstat(descriptor).st_size > len(ids) and failures:
            raise failures.pop()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fails_once)
    with pytest.raises(OSError, match="the disk failed"):
        js.write_tokens(tmp_path / "c", [ids[::-1]])
    assert files(tmp_path / "c", "tokens") == [shard]
    assert np.array_equal(js.open_tokens(tmp_path / "c")[0], ids)


def test_a_folder_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(FileExistsError, match=r"thesis\.tex"):
        js.write_tokens(tmp_path, [[1]])
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_a_corpus_from_prepare_is_left_alone(tmp_path):
    (tmp_path / "a.txt").write_text("hi\n")
    js.prepare(tmp_path / "a.txt", tmp_path / "out", workers=1)
    with pytest.raises(FileExistsError, match="is a corpus from prepare, which write_tokens would destroy"):
        js.write_tokens(tmp_path / "out", [[1]])
    assert listed(js.open_tokens(tmp_path / "out")) == [[104, 105, 256]]


def test_a_manifest_of_ours_opens_and_is_replaced_however_large_it_is(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "_LARGE_MANIFEST", 100)
    assert listed(js.write_tokens(tmp_path / "a", [[1], [2]], shard_tokens=1)) == [[1], [2]]
    assert listed(js.write_tokens(tmp_path / "a", [])) == []
    os.truncate(tmp_path / "a/manifest.json", 2**40)
    with pytest.raises(js.DataError, match=r"manifest\.json is damaged"):
        js.open_tokens(tmp_path / "a")
    with open(tmp_path / "a/manifest.json", "r+b") as another_programs:
        another_programs.write(b"[")
    np.save(tmp_path / "a/b.npy", [7])
    assert listed(js.open_tokens(tmp_path / "a")) == [[7]]
    (tmp_path / "a/manifest.json").unlink()


def flip(path):
    data = bytearray(path.read_bytes())
    data[-8] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("kind", ["tokens", "offsets", "mask"])
@pytest.mark.parametrize(
    ("damage", "word"), [(os.unlink, "missing"), (lambda p: os.truncate(p, 130), "truncated"), (flip, "damaged")]
)
def test_a_damaged_shard_is_named_by_open_and_by_verify(tmp_path, kind, damage, word):
    docs = documents(30, 9)
    js.write_tokens(tmp_path, docs, shard_tokens=40, loss_masks=[[1] * len(doc) for doc in docs])
    assert "are sound" in command("verify", tmp_path).output
    damage(victim := files(tmp_path, kind)[1])
    with pytest.raises(js.DataError, match=f"{victim.name} is {word}"):
        js.open_tokens(tmp_path)
    report = command("verify", tmp_path, code=1).output
    assert f"{victim.name} is {word}" in report and "1 of" in report


def test_a_large_shard_that_was_swapped_is_caught_on_first_use(tmp_path):
    js.write_tokens(tmp_path / "a", [np.arange(3_000_000) % 999])
    js.write_tokens(tmp_path / "b", [np.arange(3_000_000) % 300])
    shutil.copy(*files(tmp_path / "b", "tokens"), *files(tmp_path / "a", "tokens"))
    with pytest.raises(js.DataError, match="was replaced"):
        js.open_tokens(tmp_path / "a")[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade jaxstream"),
        ({"tokens": 9}, "damaged"),
        ({"shards": 5}, "damaged"),
        ({"eos_id": "x"}, "damaged"),
    ],
)
def test_a_bad_manifest(tmp_path, change, message):
    js.write_tokens(tmp_path, [[1]])
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), **change}))
    with pytest.raises(ValueError, match=message):
        js.open_tokens(tmp_path)


def test_several_corpora_open_as_one(tmp_path):
    js.write_tokens(tmp_path / "a", [[1, 2]], eos_id=2)
    js.write_tokens(tmp_path / "b", [[300], [4, 2]], eos_id=2)
    assert listed(js.open_tokens(tmp_path)) == listed(js.open_tokens(tmp_path / "*")) == [[1, 2], [300], [4, 2]]
    assert listed(js.open_tokens([tmp_path / "b", tmp_path / "a"])) == [[300], [4, 2], [1, 2]]
    js.write_tokens(tmp_path / "c", [[1]], eos_id=3)
    with pytest.raises(js.DataError, match="eos_id is 2, but"):
        js.open_tokens(tmp_path)


def test_a_corpus_splits_into_views(tmp_path):
    docs = documents(45, 9, shortest=1)
    train, held = corpus_in(tmp_path, docs, shard_tokens=50).split([0.7, 0.3])
    assert (listed(train), listed(held), listed(held.split([1, 1])[1])) == (docs[:32], docs[32:], docs[39:])
    targets = np.ravel(column(js.windows(held, 7).batch(2), "targets"))
    assert targets[targets > 0].tolist() == list(
        range(docs[32][1 % len(docs[32])] + (len(docs[32]) == 1), docs[-1][-1] + 1)
    )
    assert train.fingerprint != held.fingerprint


def test_ten_thousand_files_under_a_low_limit_on_open_files(tmp_path):
    for number in range(10_000):
        np.full(8, number, "<u2").tofile(tmp_path / f"{number:05d}.bin")
    script = (
        f"import resource, sys; resource.setrlimit({resource.RLIMIT_NOFILE}, (256, 256))\n"
        "import jaxstream as js\n"
        "corpus = js.open_tokens(sys.argv[1], dtype='uint16')\n"
        "print(sum(int(batch['inputs'].sum()) for batch in js.windows(corpus, 8).shuffle(0).batch(100)))"
    )
    assert int(finish(start_python("-c", script, tmp_path))) == 8 * sum(range(10_000))


def test_tokens_far_past_four_gigabytes(tmp_path):
    with open(tmp_path / "huge.bin", "wb") as sparse:
        sparse.seek(2 * 10**11)
        sparse.write(np.arange(1, 10, dtype="<u2").tobytes())
    rows = js.windows(js.open_tokens(tmp_path, dtype="uint16", eos_id=4), 8)
    assert len(rows) == 10**11 // 8 + 1
    last = rows[len(rows) - 1]
    assert last["targets"].tolist() == list(range(2, 10)) and last["segment_ids"].tolist() == [1] * 4 + [2] * 4
    (tmp_path / "huge.bin").unlink()
