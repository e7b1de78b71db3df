"""`where` and `map`, and how `prepare` tells that a user's function has changed."""

import json
import os
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxstream as js
from tests.support import command, finish, start_python
from tests.text.chats import PLAIN, answers, turns
from tests.text.models import jsonl
from tests.text.test_inputs import WRITERS
from tests.text.test_prepare import contents, prepared, texts

RECORDS = [{"id": number, "word": f"w{number}", "meta": {"score": number % 3}} for number in range(30)]
GOOD = {"where": lambda record: record["meta"]["score"] > 0, "map": lambda record: {"text": record["word"].upper()}}


@pytest.mark.parametrize("name", WRITERS)
def test_records_are_filtered_then_mapped_and_counted(tmp_path, caplog, capsys, name):
    corpus = prepared(tmp_path, name, WRITERS[name](RECORDS), keep="id", shard_bytes=300, progress=True, **GOOD)
    wanted = [number for number in range(30) if number % 3]
    assert texts(corpus) == [f"W{number}" for number in wanted] and corpus.kept["id"].tolist() == wanted
    assert "10 records left out by where; 20 records mapped" in capsys.readouterr().err and not caplog.records
    summary = json.loads(command("info", tmp_path / "out", "--json").output)
    assert (summary["filtered_out"], summary["mapped"]) == (10, 20)


def test_lines_rows_and_conversations(tmp_path):
    assert texts(prepared(tmp_path, "a.txt", b"a\nbb\n", where=lambda record: record == {"text": "bb"})) == ["bb"]
    assert texts(prepared(tmp_path, "a.csv", b"a,b\nx,y\n", map=lambda row: {"text": row["a"] + row["b"]})) == ["xy"]
    options = {"messages_field": "m", "chat_template": PLAIN, "map": lambda row: {"m": turns(row["a"], row["b"])}}
    assert answers(prepared(tmp_path, "a.csv", b"a,b\nx,y\n", **options)) == ["y<EOS>"]


def test_they_run_on_the_workers_and_the_corpus_is_the_same(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl(RECORDS))
    options = {"shard_bytes": 300, "progress": False, "where": GOOD["where"]}
    for workers in (1, 2):
        js.prepare(tmp_path / "a.jsonl", tmp_path / str(workers), workers=workers, map=GOOD["map"], **options)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    pids = js.prepare(
        tmp_path / "a.jsonl", tmp_path / "p", workers=2, map=lambda _: {"text": str(os.getpid())}, **options
    )
    assert str(os.getpid()) not in texts(pids)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"where": lambda record: 1 / (record["id"] - 4), "field": "word"},
            ZeroDivisionError,
            r"`where` .*a\.jsonl, line 5",
        ),
        ({"map": lambda record: None}, TypeError, r"map gives None for .*line 1; it must return a record.*use where"),
        ({"map": lambda record: {"txt": "a"}}, js.DataError, r"what map gives for .*line 1 has no string field 'text'"),
        ({"where": lambda record: None, "field": "word"}, ValueError, r'where passes none of the 30.*allow\("empty"\)'),
        ({"where": "score > 3"}, TypeError, "where must be a function"),
        ({**GOOD, "keep": "url"}, js.DataError, "keep names the field 'url', which none"),
    ],
)
def test_mistakes_are_named(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        prepared(tmp_path, "a.jsonl", jsonl(RECORDS), **options)


def test_the_command_takes_functions_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "a.txt").write_text("a\nbb\ncc\n")
    (tmp_path / "clean.py").write_text(
        "def long(r): return len(r['text']) > 1\ndef loud(r): return {'text': r['text'].upper()}"
    )
    flags = ["--where", f"{tmp_path}/clean.py:long", "--map", f"{tmp_path}/clean.py:loud", "--shard-bytes", 4]
    for _ in range(2):
        command("prepare", tmp_path / "a.txt", "-o", tmp_path / "out", "--workers", 2, *flags)
    assert texts(js.open_tokens(tmp_path / "out")) == ["BB", "CC"]


PROGRAM = """
import dataclasses, functools, logging, re
import numpy as np
import helpers

LEAST = 1
STOP = {"the", "of", "a"}
TABLE = np.arange(3)
SPACE = re.compile(" +")
log = logging.getLogger("mine")

@functools.lru_cache
def cached(text):
    return text * 1

@dataclasses.dataclass
class Cleaner:
    ending: str
    def __call__(self, text):
        return self.inner(text) + self.ending
    @staticmethod
    def inner(text):
        return text.strip()

def again(text, depth=2):
    return again(text, depth - 1) if depth else text

def make(captured):
    clean = functools.partial(Cleaner("!"))
    def function(value):
        from later import imported
        log.debug("%s", [STOP, TABLE, LEAST, captured])
        text = value if isinstance(value, str) else value["text"]
        text = imported(helpers.tidy(SPACE.sub(" ", again(cached(clean(text))))))
        return text.encode() if isinstance(value, str) else {"text": text}
    return function

function = make("one")
"""
FILES = {"mine.py": PROGRAM, "helpers.py": "def tidy(text): return text.lower()", "later.py": "imported = str.title"}
CHANGES = [
    ("LEAST = 1", "LEAST = 2"),
    ('"of"', '"to"'),
    ("arange(3)", "arange(4)"),
    ('" +"', '" *"'),
    ("text * 1", "text * 2"),
    ("text.strip()", "text.lstrip()"),
    ('"!"', '"?"'),
    ("depth=2", "depth=3"),
    ('"one"', '"two"'),
    ("text.lower()", "text.upper()"),
    ("str.title", "str.upper"),
]


@pytest.mark.parametrize(("option", "reason"), [("tokenizer", "another tokenizer"), ("map", "another where or map")])
def test_a_change_to_anything_that_a_function_uses_makes_the_corpus_out_of_date(tmp_path, monkeypatch, option, reason):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def prepare(old, new):
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        try:
            js.prepare([{"text": "a"}], tmp_path / "out", progress=False, **{option: __import__("mine").function})
        finally:
            for name in FILES:
                sys.modules.pop(name.removesuffix(".py"), None)

    prepare("", "")
    prepare("import helpers\n", "import helpers\n\n# A comment, and something unused.\nUNUSED = 1\n")
    for old, new in CHANGES:
        with pytest.raises(FileExistsError, match=reason):
            prepare(old, new)


def test_a_helper_that_a_package_imports_late(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("def keep(record):\n from . import late\n return late.LEAST")

    def prepare(least):
        (tmp_path / "package/late.py").write_text(f"LEAST = {least}")
        try:
            for _ in range(2):
                js.prepare([{"text": "a"}], tmp_path / "out", progress=False, where=__import__("package").keep)
        finally:
            del sys.modules["package"], sys.modules["package.late"]

    prepare(1)
    with pytest.raises(FileExistsError, match="another where or map"):
        prepare(2)


def test_a_function_is_the_same_in_another_process(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    script = PROGRAM + "import jaxstream\njaxstream.prepare([{'text': 'a'}], 'out', map=function, progress=False)"
    for seed in "12":
        finish(start_python("-c", script, cwd=tmp_path, env={"PYTHONHASHSEED": seed}))
    assert texts(js.open_tokens(tmp_path / "out")) == ["A!"]


def test_a_function_that_cannot_be_compared_is_never_up_to_date(tmp_path):
    lock = threading.Lock()
    options = {"where": lambda record: lock is not None, "overwrite": False}
    prepared(tmp_path, "a.txt", b"a\n", **options)
    with pytest.raises(FileExistsError, match="cannot be compared"):
        prepared(tmp_path, "a.txt", b"a\n", **options)


@settings(max_examples=10)
@given(st.sets(st.integers(0, 29), max_size=9), st.integers(200, 900))
def test_filtered_corpora_pair_up_only_if_the_same_records_were_left_out(tmp_path, one, shard_bytes):
    def side(name, gone, size):
        options = {"field": "word", "workers": 1, "overwrite": True, "progress": False, "shard_bytes": size}
        return js.prepare(RECORDS, tmp_path / name, where=lambda record: record["id"] not in gone, **options)

    chosen = side("a", one, 10**6)
    assert len(js.padded({"a": chosen, "b": side("b", one, shard_bytes)}, 9)) == 30 - len(one)
    moved = set(sorted(set(range(30)) - one)[: len(one)])
    if moved:
        with pytest.raises(ValueError, match=r'left different records out.*allow\("unpaired"\)'):
            js.padded({"a": chosen, "b": side("b", moved, shard_bytes)}, 9)
