"""Corpora that release 0.2.0 prepared, which lie in tests/golden/prepared beside their inputs."""

import json
import shutil

import pytest

import jaxstream as js
from tests.support import ROOT
from tests.text.test_prepare import contents

GOLDEN = ROOT / "tests/golden/prepared"
CHAT = {
    "messages_field": "messages",
    "chat_template": GOLDEN / "template.jinja",
    "template_variables": {"greeting": "Hi"},
    "date": "2025-01-31",
}
WORDS = {"tokenizer": js.Vocabulary.load(GOLDEN / "words.tsv")}
MODEL = {"tokenizer": GOLDEN / "model.json"}
UNCHANGED = {
    "chat": ("talks.jsonl", {**CHAT, "keep": ["id"]}),
    "words": ("words.txt", WORDS),
    "with-bos": ("words.txt", {**MODEL, "add_bos": True}),
    "without-bos": ("words.txt", {**MODEL, "add_bos": False}),
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_stored_corpus_is_up_to_date_and_is_written_alike(tmp_path, name):
    source, options = UNCHANGED[name]
    old = contents(GOLDEN / name)
    js.prepare(GOLDEN / source, shutil.copytree(GOLDEN / name, tmp_path / "old"), **options)
    assert contents(tmp_path / "old") == old
    js.prepare(GOLDEN / source, tmp_path / "new", progress=False, **options)
    new = contents(tmp_path / "new")
    manifest = json.loads(new.pop("manifest.json"))
    manifest["made_from"].pop("revision")
    assert manifest == json.loads(old.pop("manifest.json"))
    assert new == old


@pytest.mark.parametrize(
    ("name", "source", "options", "reason"),
    [
        ("text-arguments", "text-arguments.jsonl", CHAT, "another release made it, with other tokens"),
        ("odd-space", "odd-space.txt", WORDS, "another release made it, with other tokens"),
        ("without-bos", "words.txt", MODEL, "other options, as by add_bos=False"),
    ],
)
def test_a_stored_corpus_that_would_now_be_corrected_opens_but_is_not_reused(tmp_path, name, source, options, reason):
    folder = shutil.copytree(GOLDEN / name, tmp_path / "old")
    with pytest.raises(FileExistsError, match=f"{reason}.*overwrite.*open_tokens"):
        js.prepare(GOLDEN / source, folder, **options)
    old = [document.tolist() for document in js.open_tokens(folder)]
    new = js.prepare(GOLDEN / source, folder, overwrite=True, progress=False, **options)
    assert len(old) == len(new) == 2 and old[1] != new[1].tolist()
