import gzip
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import command, eventually, finish, is_running, start_python

LINES = [f"line {i} é" for i in range(400)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
JSONL = "".join(json.dumps({"id": 1, "text": line}) + "\n" for line in LINES).encode()


def texts(corpus):
    assert all(document[-1] == 256 for document in corpus)
    return [bytes(document[:-1].tolist()).decode() for document in corpus]


def prepared(folder, name, data, **options):
    (folder / name).write_bytes(data)
    return js.prepare(folder / name, folder / "out", **{"progress": False, "overwrite": True, "workers": 1, **options})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


SAVED_AS = [lambda b: b, lambda b: b.replace(b"\n", b"\r\n"), lambda b: b"\xef\xbb\xbf" + b, lambda b: b[:-1]]


@pytest.mark.parametrize("saved", SAVED_AS, ids=["clean", "CRLF", "BOM", "no last newline"])
def test_files_as_people_save_them(tmp_path, saved):
    assert texts(prepared(tmp_path, "a.TXT", saved(TEXT))) == LINES
    assert texts(prepared(tmp_path, "a.JSONL", saved(b"\n" + JSONL.replace(b"\n", b"\n \n", 5)))) == LINES
    assert texts(prepared(tmp_path, "a.txt", saved(TEXT), format="files")) == [TEXT.decode()]


@given(
    st.lists(st.text("a é\r\u2028\u2029\x85\x0c", max_size=5).filter(lambda t: not t.endswith("\r")), max_size=9),
    st.integers(1, 30),
)
def test_only_lf_ends_a_line_wherever_the_file_is_cut(tmp_path, lines, shard_bytes):
    data = "".join(f"{line}\n" for line in lines).encode()
    assert texts(prepared(tmp_path, "a.txt", data, shard_bytes=shard_bytes)) == lines


def test_empty_lines_are_kept_and_reported_or_skipped(tmp_path, caplog, capsys):
    assert texts(prepared(tmp_path, "a.txt", b"a\n\n \nb\n", progress=True)) == ["a", "", " ", "b"]
    assert "2 empty lines" in capsys.readouterr().err and not caplog.records
    assert texts(prepared(tmp_path, "a.txt", b"a\n\n \nb\n", skip_empty=True)) == ["a", "b"]
    assert texts(prepared(tmp_path, "a.txt", TEXT, max_lines=7, shard_bytes=20)) == LINES[:7]


def test_parquet(tmp_path):
    def run(values):
        pq.write_table(pa.table({"body": values}), tmp_path / "a.parquet", row_group_size=50)
        return js.prepare(
            tmp_path / "a.parquet",
            tmp_path / "out",
            field="body",
            shard_bytes=999,
            workers=1,
            progress=False,
            overwrite=True,
        )

    assert texts(run(LINES)) == LINES
    with pytest.raises(js.DataError, match=r"a\.parquet, row 400, has no string"):
        run([*LINES, None])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", TEXT + b"caf\xe9\n", "a.txt, line 401 is not UTF-8"),
        ("a.txt", "hi\n".encode("utf-16"), "a.txt, line 1 is not UTF-8"),
        ("a.txt.gz", gzip.compress(TEXT + b"\xff"), "a.txt.gz, line 401"),
        ("a.jsonl", JSONL + b'{"text": "cut', "a.jsonl, line 401 is not JSON"),
        ("a.jsonl", JSONL + b'{"Text": "x"}', r"line 401 has no string field 'text'; it has the fields \['Text'\]"),
        ("a.jsonl", b'{"text": "\\ud800"}', "line 1 escapes half"),
    ],
    ids=range(6),
)
def test_bad_input_names_the_file_and_line(tmp_path, name, data, message):
    with pytest.raises(js.DataError, match=message):
        prepared(tmp_path, name, data, shard_bytes=1000)
    with pytest.raises(js.DataError):
        js.open_tokens(tmp_path / "out")


def test_a_workers_error_reaches_the_command_line(tmp_path):
    (tmp_path / "a\x1b[2J.txt").write_bytes(TEXT + b"\xff")
    report = command(
        "prepare", tmp_path / "*.txt", "-o", tmp_path / "out", "--shard-bytes", 999, "--workers", 2, code=1
    ).output
    assert r"a\x1b[2J.txt, line 401" in report and "Traceback" not in report


def test_inputs_go_in_sorted_order_and_a_corpus_is_not_replaced_unasked(tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    for name in ("in/b.txt", "in/sub/a.txt", "a.md"):
        (tmp_path / name).write_text(name)
    arguments = ["prepare", tmp_path / "in", tmp_path / "*.md", tmp_path / "in/b.txt", "-o", tmp_path / "in/out"]
    assert "100%" in command(*arguments).stderr
    assert "is a corpus already" in command(*arguments, "--max-lines", 1, code=1).output
    command(*arguments, "--overwrite")
    assert texts(js.open_tokens(tmp_path / "in/out")) == ["a.md", "in/b.txt", "in/sub/a.txt"]
    summary = json.loads(command("info", tmp_path / "in/out", "--json").output)
    assert (summary["documents"], summary["tokens"], summary["dtype"], summary["eos_id"]) == (3, 27, "uint16", 256)


def test_only_completions_are_trained_on(tmp_path):
    data = b'{"q": "ab", "a": "C"}\n{"q": "", "a": "DE"}\n'
    corpus = prepared(tmp_path, "a.jsonl", data, prompt_field="q", field="a")
    assert texts(corpus) == ["abC", "DE"] and corpus.loss_mask(0).tolist() == [False, False, True, True]
    row = js.windows(corpus, 8)[0]
    assert row["targets"][row["weights"] > 0].tolist() == [ord("C"), 256, ord("D"), ord("E"), 256]


def word_level_tokenizer(path):
    special = {"id": 3, "content": "</s>", "special": True, "normalized": False}
    special.update(dict.fromkeys(("single_word", "lstrip", "rstrip"), False))
    saved = {
        "version": "1.0",
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "added_tokens": [special],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2, "</s>": 3}, "unk_token": "?"},
    }
    path.write_text(json.dumps(saved))
    return path


@pytest.mark.parametrize("repeats", [1, 99])
def test_a_hugging_face_file_neither_truncates_nor_obeys_special_text(tmp_path, repeats):
    tokenizer = word_level_tokenizer(tmp_path / "tokenizer.json")
    corpus = prepared(tmp_path, "a.txt", b"a b a " * repeats + b"</s>\n", tokenizer=tokenizer)
    assert corpus[0].tolist() == [1, 2, 1] * repeats + [0, 0, 0, 3]
    assert (corpus.eos_id, corpus.vocab_size) == (3, 4)


def test_a_callable_tokenizer(tmp_path):
    corpus = prepared(
        tmp_path, "a.txt", b"a bb\nccc\n", tokenizer=lambda text: [len(w) for w in text.split()], eos_id=9
    )
    assert [document.tolist() for document in corpus] == [[1, 2, 9], [3, 9]]
    with pytest.raises(ValueError, match="one is -1"):
        prepared(tmp_path, "a.txt", b"a\n", tokenizer=lambda text: [-1])


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[tokenizers\]"'):
        prepared(tmp_path, "a.txt", b"a\n", tokenizer="tokenizer.json")


def test_the_output_is_the_same_for_any_workers(tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT)
    with ThreadPoolExecutor(3) as threads:
        for name, options in {"one": {"workers": 1}, "three": {"workers": 3}, "pool": {"executor": threads}}.items():
            js.prepare(
                tmp_path / "a.txt",
                tmp_path / name,
                tokenizer=lambda text: text.encode(),
                shard_bytes=500,
                progress=False,
                **options,
            )
    assert contents(tmp_path / "one") == contents(tmp_path / "three") == contents(tmp_path / "pool")
    assert len(contents(tmp_path / "one")) > 15


@pytest.mark.parametrize(("asked", "threads"), [(None, "1"), ("3", "3")])
def test_a_worker_has_one_blas_thread_unless_told_otherwise(tmp_path, monkeypatch, asked, threads):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    if asked:
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", asked)
    options = {"tokenizer": lambda _: os.environ["OPENBLAS_NUM_THREADS"].encode(), "eos_id": 256}
    assert set(texts(prepared(tmp_path, "a.txt", TEXT, workers=2, shard_bytes=3000, **options))) == {threads}


SCRIPT = """
import os, sys, time, jaxstream as js
def tokenize(text):
    with open("seen", "a") as seen:
        print(os.getpid(), text.split()[1], file=seen)
    while text.startswith("line 300") and not os.path.exists("go"):
        open(f"stuck-{os.getpid()}", "w").close()
        time.sleep(0.05)
    return text.encode()
options = {"workers": 2}
if len(sys.argv) > 2:
    from distributed import Client
    options = {"executor": Client(sys.argv[2]).get_executor(pure=False)}
js.prepare("a.txt", sys.argv[1], tokenizer=tokenize, shard_bytes=500, **options)
"""


def stuck_process(folder):
    eventually(lambda: list(folder.glob("stuck-*")), 120)
    return int(next(folder.glob("stuck-*")).name[6:])


def test_a_killed_run_resumes_and_redoes_only_unfinished_shards(tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT)
    run = start_python("-c", SCRIPT, "out", cwd=tmp_path)
    worker = stuck_process(tmp_path)
    eventually(lambda: " 399\n" in (tmp_path / "seen").read_text())
    run.kill()
    finish(run, -signal.SIGKILL)
    eventually(lambda: not is_running(worker))
    (tmp_path / "seen").rename(tmp_path / "go")
    finish(start_python("-c", SCRIPT, "out", cwd=tmp_path))
    assert 0 < len((tmp_path / "seen").read_text().splitlines()) < 130
    finish(start_python("-c", SCRIPT, "unbroken", cwd=tmp_path))
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_an_input_that_changed_is_not_resumed(tmp_path):
    with pytest.raises(js.DataError):
        prepared(tmp_path, "a.txt", TEXT + b"\xff\n", shard_bytes=500)
    assert texts(prepared(tmp_path, "a.txt", TEXT.upper() + b"!\n", shard_bytes=500))[0] == "LINE 0 é"


def test_a_dask_cluster_that_loses_a_worker(tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT)
    quiet = {"cwd": tmp_path, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    common = [
        "--host",
        "127.0.0.1",
        "--scheduler-file",
        "cluster.json",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    cluster = [start_python("-m", "distributed.cli.dask_scheduler", "--port", 0, *common, **quiet)]
    try:
        cluster += [
            start_python("-m", "distributed.cli.dask_worker", "--no-nanny", "--nthreads", 1, *common, **quiet)
            for _ in range(2)
        ]
        eventually(
            lambda: (tmp_path / "cluster.json").exists() and (tmp_path / "cluster.json").read_text().endswith("}")
        )
        address = json.loads((tmp_path / "cluster.json").read_text())["address"]
        run = start_python("-c", SCRIPT, "out", address, cwd=tmp_path)
        victim = stuck_process(tmp_path)
        assert victim in [process.pid for process in cluster]
        os.kill(victim, signal.SIGKILL)
        (tmp_path / "go").mkdir()  # A file that the tokenizer names would enter the later run's manifest alone.
        finish(run)
        finish(start_python("-m", "jaxstream", "prepare", "a.txt", "-o", "bytes", "--dask", address, cwd=tmp_path))
    finally:
        for process in cluster:
            process.kill()
            process.wait()
    finish(start_python("-c", SCRIPT, "local", cwd=tmp_path))
    assert contents(tmp_path / "out") == contents(tmp_path / "local")
    assert texts(js.open_tokens(tmp_path / "bytes")) == LINES
