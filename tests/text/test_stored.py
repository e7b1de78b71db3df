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
    manifest["made_from"].pop("revision", None)
    assert manifest == json.loads(old.pop("manifest.json"))
    assert new == old
