import gzip
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from datatrove.pipeline.tokens.megatron_tokenizer import MegatronTokenizedFile
from datatrove.pipeline.tokens.tokenizer import TokenizedFile
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxstream as js
from tests.storage.test_kinds import OTHER_FILES
from tests.support import command, corpus_in, documents, listed, plain, restored, state_after

# Written by each format's own project.
MEGATRON_INDEX = (
    "4d4d49444944580000 0100000000000000 08 0300000000000000 0300000000000000 02000000 01000000 02000000"
    "0000000000000000 0400000000000000 0600000000000000 0000000000000000 0200000000000000 0300000000000000"
)
FIVE = "01000200030004000500"


def put(folder, contents):
    for name, text in contents.items():
        (folder / name).write_bytes(bytes.fromhex(text))


def megatron(folder, part, docs, width=2):
    writer = MegatronTokenizedFile(str(folder), f"p{part}", token_size=width)
    for doc in docs:
        writer.write(doc)
    writer.close()


def datatrove(folder, part, docs, width=2):
    writer = TokenizedFile(
        str(folder), f"p{part}.ds", tokenizer_name_or_path="odd|name", save_final_metadata=True, token_size=width
    )
    for doc in docs:
        writer.write(doc, None)
    writer.close()


def npy(folder, part, docs):
    np.save(folder / f"p{part}.npy", np.concatenate(docs))


def headerless(folder, part, docs):
    np.concatenate(docs).astype("<u2").tofile(folder / f"p{part}.npy")


def dolma(folder, part, docs):
    headerless(folder, part, docs)
    ends = np.cumsum([len(doc) for doc in docs])
    rows = "".join(f'{end - len(doc)},{end},"id, {end}",source\r\n' for end, doc in zip(ends, docs, strict=True))
    (folder / f"p{part}.csv.gz").write_bytes(gzip.compress(rows.encode()))


def llmc(folder, part, docs):
    tokens = np.concatenate(docs).astype("<u2")
    (folder / f"p{part}.bin").write_bytes(
        struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0") + tokens.tobytes()
    )


WRITERS = {
    "megatron": (megatron, {}),
    "megatron, 4 bytes": (lambda *a: megatron(*a, width=4), {}),
    "datatrove": (datatrove, {}),
    "datatrove, 4 bytes": (lambda *a: datatrove(*a, width=4), {}),
    "npy": (npy, {"eos_id": 2}),
    "headerless": (headerless, {"dtype": "uint16", "eos_id": 2}),
    "dolma": (dolma, {"dtype": "uint16"}),
    "llm.c": (llmc, {"bos_id": 2}),
}


def written(folder, name, count=60):
    write, options = WRITERS[name]
    docs = [doc[::-1] if name == "llm.c" else doc for doc in documents(count, 20, eos=2)]
    folder.mkdir(exist_ok=True)
    for part in range(3):
        write(folder, part, docs[part * count // 3 : (part + 1) * count // 3])
    return docs, options


def everything(corpus):
    return [
        js.windows(corpus, 16).shuffle(0).batch(8),
        js.packed(corpus, 16).batch(8),
        js.bucketed(corpus, batch_size=8, seed=0, eos_id=2),
    ]


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_batches_as_our_own(tmp_path, name):
    docs, options = written(tmp_path / "theirs", name)
    theirs = js.open_tokens(tmp_path / "theirs", **options)
    assert listed(theirs) == docs
    for one, other in zip(everything(theirs), everything(corpus_in(tmp_path, docs)), strict=True):
        assert [plain(batch) for batch in one] == [plain(batch) for batch in other]
    flags = [part for key, value in options.items() for part in (f"--{key.replace('_', '-')}", value)]
    assert "are sound" in command("verify", tmp_path / "theirs", *flags).output
    assert f"{theirs.num_tokens:,}" in command("info", tmp_path / "theirs", *flags).output


@pytest.mark.parametrize("name", WRITERS)
def test_the_fingerprint_survives_a_move_but_not_an_edit(tmp_path, name):
    _, options = written(tmp_path / "here", name)
    state = state_after(everything(js.open_tokens(tmp_path / "here", **options))[0], 2)
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert restored(everything(js.open_tokens(moved / "*", **options))[0], state).step == 2
    victim = next(path for path in moved.glob("p1.*") if path.suffix in (".bin", ".ds", ".npy"))
    data = bytearray(victim.read_bytes())
    data[-40] ^= 64
    victim.write_bytes(data)
    with pytest.raises(ValueError, match="data fingerprint"):
        restored(everything(js.open_tokens(moved, **options))[0], state)


@pytest.mark.parametrize("path", ["a", "a.idx", "a.bin", "", "*.idx", "a.*"])
@pytest.mark.parametrize("modes", ["", "000000"])
def test_megatrons_own_bytes(tmp_path, path, modes):
    put(tmp_path, {"a.bin": FIVE, "a.idx": MEGATRON_INDEX + modes})
    assert listed(js.open_tokens(tmp_path / path)) == [[1, 2, 3], [4, 5]]


@given(st.lists(st.lists(st.integers(0, 4) | st.just(300), max_size=3), max_size=60))
def test_megatron_documents_of_several_sequences_or_none(tmp_path, shapes):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    lengths = np.array([n for shape in shapes for n in shape], "<i4")
    firsts = np.cumsum([0, *map(len, shapes)], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(lengths), len(firsts))
    offsets = 4 * (np.cumsum(lengths, dtype="<i8") - lengths)
    (folder / "a.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    np.arange(lengths.sum(), dtype="<i4").tofile(folder / "a.bin")
    ids = iter(range(10**6))
    docs = [[next(ids) for _ in range(sum(shape))] for shape in shapes]
    corpus = js.open_tokens(folder)
    assert listed(corpus) == docs
    assert list(map(plain, js.windows(corpus, 50))) == list(map(plain, js.windows(corpus_in(tmp_path, docs), 50)))


@pytest.mark.parametrize(
    ("header", "body"),
    [("88d834010100000003000000", "010002000300"), ("a1d934010700000003000000", "010000000200000003000000")],
)
def test_llmc_documents_start_at_the_delimiter_and_straddle_files(tmp_path, header, body):
    put(tmp_path, dict.fromkeys(["a.bin", "b.bin"], header.ljust(2048, "0") + body))
    assert listed(js.open_tokens(tmp_path, eos_id=2)) == [[1], [2, 3, 1], [2, 3]]
    assert listed(js.open_tokens(tmp_path)) == [[1, 2, 3, 1, 2, 3]]


def test_datatroves_own_bytes_and_loss_file(tmp_path):
    put(tmp_path, {"a.ds": FIVE, "a.ds.index": "03000000000000000500000000000000", "a.ds.loss": "0001010001"})
    with pytest.raises(js.DataError, match="pass dtype"):
        js.open_tokens(tmp_path)
    (tmp_path / "a.ds.metadata").write_bytes(b"a|b|2\r\n5\r\n")
    corpus = js.open_tokens(tmp_path)
    assert listed(corpus) == [[1, 2, 3], [4, 5]] and corpus.tokenizer == "a|b"
    assert js.windows(corpus, 4)[0]["weights"].tolist() == [1, 1, 0, 1]


@pytest.mark.parametrize("write", [megatron, datatrove])
def test_a_list_of_every_file_counts_each_once(tmp_path, write):
    write(tmp_path, 0, [[5, 6], [7]])
    assert listed(js.open_tokens(sorted(tmp_path.iterdir()))) == [[5, 6], [7]]
    with pytest.raises(ValueError, match="no path"):
        js.open_tokens([])


@pytest.mark.parametrize("path", ["p-00001-of-00003", "p-00001-of-00003.idx", "p-0000[1]-*.idx"])
def test_one_of_several_shards_can_be_named_by_its_index_or_its_stem(tmp_path, path):
    megatron(tmp_path, "-00001-of-00003", [[5, 6]])
    assert listed(js.open_tokens(tmp_path / path)) == [[5, 6]]


def test_headerless_files(tmp_path):
    put(tmp_path, {"train.bin": FIVE})
    assert listed(js.open_tokens(tmp_path, dtype=np.uint16)) == [[1, 2, 3, 4, 5]]
    for options, message in [
        ({}, r"train\.bin has no header.*dtype"),
        ({"dtype": "uint32"}, "not a whole number"),
        ({"dtype": "uint16", "eos_id": 100_257}, "cannot occur"),
    ]:
        with pytest.raises(js.DataError, match=message):
            js.open_tokens(tmp_path, **options)


def test_windows_find_delimiters_without_a_scan(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))
    _, options = written(tmp_path / "data", "headerless")
    corpus = js.open_tokens(tmp_path / "data", **options)
    assert js.windows(corpus, 64)[0]["segment_ids"].max() > 2 and not (tmp_path / "cache").exists()
    js.packed(corpus, 64)
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_npy_matrices_and_wrong_contents(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.arange(6, dtype=np.int16).reshape(2, 3))
    assert listed(js.open_tokens(path)) == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(js.DataError, match="says that it holds int16"):
        js.open_tokens(path, dtype="uint32")
    for array in (np.ones(3), np.array([{}]), np.ones(3, ">u2"), np.ones((2, 2, 2), int)):
        np.save(path, array)
        with pytest.raises(js.DataError, match=r"a\.npy"):
            js.open_tokens(path)
    for bad in (-100, 2**32 + 5):
        np.save(path, np.array([1, 2, bad]))
        with pytest.raises(js.DataError, match=rf"a\.npy holds the id {bad}"):
            js.windows(js.open_tokens(path), 2)[0]


@pytest.mark.parametrize("name", ["megatron", "datatrove", "npy", "llm.c"])
def test_a_truncated_token_file_is_named(tmp_path, name):
    _, options = written(tmp_path, name)
    victim = next(path for path in tmp_path.glob("p1.*") if path.suffix in (".bin", ".ds", ".npy"))
    victim.write_bytes(victim.read_bytes()[:-8])
    with pytest.raises(js.DataError, match=victim.name):
        js.open_tokens(tmp_path, **options)


@settings(max_examples=3 * settings.default.max_examples)
@pytest.mark.parametrize(
    ("name", "victim"),
    [
        ("megatron", "p1.idx"),
        ("datatrove", "p1.ds.index"),
        ("npy", "p1.npy"),
        ("llm.c", "p1.bin"),
        ("dolma", "p1.csv.gz"),
    ],
)
@given(st.integers(0, 130), st.binary(min_size=1, max_size=8) | st.just(b"\xff" * 8), st.booleans())
def test_fuzzed_headers_give_a_named_error_or_a_consistent_corpus(tmp_path, name, victim, place, noise, cut):
    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    _, options = written(folder, name, 12)
    data = (folder / victim).read_bytes()
    place %= min(len(data), 12 if name == "llm.c" else 999)
    (folder / victim).write_bytes(data[:place] + (b"" if cut else noise + data[place + len(noise) :]))
    try:
        corpus = js.open_tokens(folder, **options)
        lengths = [len(document) for document in corpus]
        totals = [sum(batch["mask"].sum() for batch in batches) for batches in everything(corpus)]
    except js.DataError as error:
        assert "p1." in str(error)
    else:
        assert sum(lengths) == corpus.num_tokens and totals[2] == len(corpus)


@pytest.mark.parametrize(("kind", "data"), OTHER_FILES, ids=[kind for kind, _ in OTHER_FILES])
@pytest.mark.parametrize("name", ["a.bin", "a.ds", "a.data"])
def test_a_file_that_is_plainly_something_else_is_not_read_as_tokens(tmp_path, name, kind, data):
    (tmp_path / name).write_bytes(data + b" " * (len(data) % 2))
    for options in ({"dtype": "uint16"}, {}):
        with pytest.raises(js.DataError, match=rf"{name} is .*{kind}"):
            js.open_tokens(tmp_path / name, **options)


@pytest.mark.parametrize("name", ["megatron", "npy", "ours"])
def test_a_clone_without_git_lfs_says_so(tmp_path, name):
    js.write_tokens(tmp_path, [[1]]) if name == "ours" else written(tmp_path, name)
    for path in tmp_path.iterdir():
        path.write_bytes(dict(OTHER_FILES)["Git LFS"])
    with pytest.raises(js.DataError, match="is a Git LFS pointer"):
        js.open_tokens(tmp_path)


def test_text_is_tokens_only_as_bytes(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    assert listed(js.open_tokens(tmp_path / "a.txt", dtype="uint8")) == [list(b"text")]
    with pytest.raises(js.DataError, match=r"is text.*prepare"):
        js.open_tokens(tmp_path / "a.txt", dtype="uint16")


@pytest.mark.parametrize(("path", "ending"), [("", ".bin"), ("*", ".bin"), ("**", ".bin"), ("*", "")])
def test_what_a_spark_job_leaves_beside_the_tokens_is_passed_over(tmp_path, caplog, path, ending):
    (tmp_path / "_temporary").mkdir()
    put(tmp_path, {f"a{ending}": FIVE, f"_temporary/a{ending}": FIVE, "README.md": "2323", "_SUCCESS": ""})
    assert listed(js.open_tokens(tmp_path / path, dtype="uint16")) == [[1, 2, 3, 4, 5]]
    assert not caplog.records


@pytest.mark.parametrize(("tokens", "index"), [("p0.bin", "p0.idx"), ("p0.BIN", "p0.IDX")])
def test_an_index_stands_for_its_tokens_and_is_refused_without_them(tmp_path, tokens, index):
    megatron(tmp_path, 0, [[1, 2], [3]]), megatron(tmp_path, 1, [[4]])
    (tmp_path / "p0.bin").rename(tmp_path / tokens), (tmp_path / "p0.idx").rename(tmp_path / index)
    assert listed(js.open_tokens(tmp_path / index)) == [[1, 2], [3]] and len(js.open_tokens(tmp_path)) == 3
    (tmp_path / tokens).unlink()
    with pytest.raises(js.DataError, match=r"p0\.bin is missing"):
        js.open_tokens(tmp_path)
