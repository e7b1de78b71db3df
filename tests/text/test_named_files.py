"""`prepare` tells when a file that a user's function reads has changed."""

import argparse
import dataclasses
import functools
import os
import runpy
import threading
from pathlib import Path

import pytest

import jaxstream as js
from tests.text.test_prepare import texts

RECORDS = [{"text": text, "language": "en"} for text in "abc"]
FOLDER = "lists"
BY_LANGUAGE = {"en": "lists/blocked.txt"}


def passes(record, path):
    return record["text"] not in Path(path).read_text()


@dataclasses.dataclass
class Settings:
    blocklist: str = "lists/blocked.txt"
    metrics: Path = Path("lists/metrics.txt")

    def __call__(self, record):
        return passes(record, self.blocklist)


SETTINGS = Settings()
ARGS = argparse.Namespace(**vars(SETTINGS))
CONFIG = {"data": {"blocklist": "lists/blocked.txt"}, "outputs": ["lists/metrics.txt"]}
WAYS = {
    "whole": lambda record: passes(record, "lists/blocked.txt"),
    "joined": lambda record: passes(record, Path(FOLDER) / "blocked.txt"),
    "formatted": lambda record: passes(record, f"{FOLDER}/blocked.txt"),
    "by a field": lambda record: passes(record, BY_LANGUAGE[record["language"]]),
    "partial": functools.partial(passes, path=Path("lists/blocked.txt")),
    "object": SETTINGS,
    "dataclass": lambda record: passes(record, SETTINGS.blocklist),
    "arguments": lambda record: passes(record, ARGS.blocklist),
    "config": lambda record: passes(record, CONFIG["data"]["blocklist"]),
}


@pytest.fixture(autouse=True)
def blocklist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lists").mkdir()
    Path("lists/blocked.txt").write_text("a")
    return Path("lists/blocked.txt")


def prepared(**options):
    return texts(js.prepare(RECORDS, "out", workers=1, progress=False, **options))


@pytest.mark.parametrize("where", WAYS.values(), ids=WAYS)
def test_only_a_change_to_the_content_of_its_own_file_counts(blocklist, where):
    assert prepared(where=where) == ["b", "c"]
    os.utime(blocklist, (0, 0))
    SETTINGS.metrics.write_text("loss 2.5")
    assert prepared(where=where) == ["b", "c"]
    blocklist.write_text("b")
    with pytest.raises(FileExistsError, match=r"has changed since it was made \('lists/blocked.txt'\)"):
        prepared(where=where)
    assert prepared(where=where, overwrite=True) == ["a", "c"]
    assert "blocked" not in Path("out/manifest.json").read_text()


@pytest.mark.parametrize(
    "options",
    [
        {"map": lambda record: {"text": Path("lists/blocked.txt").read_text()}},
        {"tokenizer": lambda text: list(Path("lists/blocked.txt").read_bytes())},
    ],
)
def test_a_map_and_a_tokenizer_are_watched_too(blocklist, options):
    js.prepare(RECORDS, "out", progress=False, **options)
    blocklist.unlink()
    with pytest.raises(FileExistsError, match="one that is gone"):
        js.prepare(RECORDS, "out", progress=False, **options)


def test_a_file_beside_the_script_counts_and_the_script_does_not(blocklist):
    script = (
        "from pathlib import Path\n"
        "where = lambda record: record['text'] not in (Path(__file__).parent / 'blocked.txt').read_text()"
    )

    def where(comment):
        Path("lists/script.py").write_text(script + comment)
        return runpy.run_path("lists/script.py")["where"]

    assert prepared(where=where("")) == prepared(where=where("  # A comment.")) == ["b", "c"]
    blocklist.write_text("b")
    with pytest.raises(FileExistsError, match=r"blocked\.txt"):
        prepared(where=where(""))


def test_a_function_may_write_to_a_file():
    def where(record):
        with open("seen.txt", "a") as seen:
            return seen.write(record["text"])

    assert prepared(where=where) == prepared(where=where) == ["a", "b", "c"]
    assert Path("seen.txt").read_text() == "abc"


def test_a_function_may_load_what_cannot_be_pickled():
    loaded = []

    def where(record):
        loaded.append(threading.Lock())
        return passes(record, "lists/blocked.txt")

    assert prepared(where=where) == ["b", "c"]


@pytest.mark.parametrize(("blocked", "seen", "kept"), [("a", "abc d", "bcd"), ("b", "abc abcd", "acd")])
def test_a_resumed_run_keeps_its_tasks_unless_the_file_has_changed(blocklist, monkeypatch, blocked, seen, kept):
    def where(record):
        if record["text"] == os.getenv("FAIL_AT"):
            raise RuntimeError("interrupted")
        with open("seen.txt", "a") as log:
            log.write(record["text"])
        return passes(record, blocklist)

    Path("a.txt").write_text("a\nb\nc\nd\n")
    Path("seen.txt").touch()
    run = functools.partial(js.prepare, "a.txt", "out", where=where, shard_bytes=2, workers=1, progress=False)
    monkeypatch.setenv("FAIL_AT", "d")
    with pytest.raises(RuntimeError, match="interrupted"):
        run()
    monkeypatch.delenv("FAIL_AT")
    blocklist.write_text(blocked)
    with open("seen.txt", "a") as log:
        log.write(" ")
    assert texts(run()) == list(kept) and Path("seen.txt").read_text() == seen
