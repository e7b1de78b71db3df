"""Fields that are kept beside the tokens."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from jaxstream.corpus import kept
from tests.support import command
from tests.text.chats import PLAIN, chats, turns
from tests.text.models import jsonl
from tests.text.test_inputs import WRITERS, parquet
from tests.text.test_prepare import contents, prepared

GOLDEN = Path(__file__).parents[1] / "golden" / "corpus-kept"
RECORDS = [
    {"text": "one", "id": 2**40, "meta": {"url": "https://example.org/é", "score": 0.5}},
    {"text": "", "id": 1, "meta": {"url": "empty", "score": 1.0}},
    {"text": None, "id": 2, "meta": {"url": "none", "score": 1.0}},
    {"text": "two", "id": -3, "meta": {"url": None, "score": None}},
]
OPTIONS = {"keep": ["id", "meta.url", "meta.score"], "skip_empty": True, "skip_missing": True}


def assert_as_recorded(corpus):
    fields = corpus.kept
    assert list(fields) == OPTIONS["keep"] and fields["id"].dtype == np.int64
    assert fields["id"].tolist() == [2**40, -3] and fields["meta.url"].tolist() == ["https://example.org/é", None]
    np.testing.assert_array_equal(fields["meta.score"], [0.5, np.nan])


@pytest.mark.parametrize("name", WRITERS)
def test_fields_follow_their_documents_and_leave_the_fingerprint_alone(tmp_path, name):
    bare = prepared(tmp_path, name, WRITERS[name](RECORDS), **{**OPTIONS, "keep": []})
    fingerprint = bare.fingerprint
    assert not bare.kept
    with pytest.raises(KeyError, match="name it in prepare's keep"):
        bare.kept["id"]
    corpus = prepared(tmp_path, name, WRITERS[name](RECORDS), **OPTIONS)
    assert_as_recorded(corpus)
    assert corpus.fingerprint == fingerprint
    prepared(tmp_path, name, WRITERS[name](RECORDS), skip_missing=True)
    assert not list((tmp_path / "out").glob("*.kept.json"))


def test_a_stored_corpus_opens_and_its_fields_are_written_alike(tmp_path):
    assert_as_recorded(js.open_tokens(GOLDEN))
    prepared(tmp_path, "a.jsonl", jsonl(RECORDS), shard_bytes=100, **OPTIONS)
    new, old = contents(tmp_path / "out"), contents(GOLDEN)
    assert json.loads(new.pop("manifest.json"))["kept"] == json.loads(old.pop("manifest.json"))["kept"] and new == old


VALUES = [
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(-9, 9),
    st.text(max_size=2),
    st.just([1]),
]


@given(
    st.sets(st.sampled_from(VALUES), min_size=1, max_size=2).flatmap(
        lambda kinds: st.lists(st.one_of(*kinds), max_size=7)
    )
)
def test_no_value_changes_wherever_the_parts_end(tmp_path, monkeypatch, values):
    data = jsonl({"text": "a", "v": value} for value in values)
    whole = prepared(tmp_path, "a.jsonl", data, keep="v").kept["v"]
    with monkeypatch.context() as patch:
        patch.setattr(kept, "PART_DOCUMENTS", 2)
        corpus = prepared(tmp_path, "a.jsonl", data, keep="v", shard_bytes=100)
    for array in (whole, corpus.kept["v"]):
        assert array.dtype == whole.dtype and [None if value != value else value for value in array.tolist()] == values
    assert [corpus.kept.at(2 * number)["v"] for number in range(len(values))] == values


@pytest.mark.parametrize("values", [[2**64 + 1, 2**64 + 2], [-(2**63) - 1, None], [[10**30], {"a": 10**30}]])
def test_whole_numbers_of_any_size_are_exact(tmp_path, values):
    data = "".join(json.dumps({"text": "a", "id": value}) + "\n" for value in values).encode()
    assert repr(prepared(tmp_path, "a.jsonl", data, keep="id").kept["id"].tolist()) == repr(values)


def test_other_kinds_of_input(tmp_path):
    assert prepared(tmp_path, "a.csv", b"n,text\n07,a\n", keep="n").kept["n"].tolist() == ["07"]
    data = parquet([{"text": "a", "when": datetime.date(2025, 1, 31), "hash": b"\xff"}])
    assert prepared(tmp_path, "a.parquet", data, keep=["when", "hash"]).kept.at(0) == {
        "when": "2025-01-31",
        "hash": "ff",
    }
    records = [{"messages": turns(*said), "id": said} for said in ("a", "ab")]
    assert chats(tmp_path, records, chat_template=PLAIN, keep="id", skip_empty=True).kept["id"].tolist() == ["ab"]
    for name, content in {"a.txt": b"a", "a.csv": b"text\na", "a.parquet": data}.items():
        with pytest.raises(js.DataError, match=r"no (field|column) 'id'"):
            prepared(tmp_path, name, content, keep="id")


def test_corpora_that_are_opened_as_one(tmp_path):
    prepared(tmp_path, "a.jsonl", b'{"text": "a", "id": 7, "other": 0}', keep=["other", "id"])
    both = js.open_tokens([tmp_path / "out", GOLDEN]).kept
    assert list(both) == ["id"] and both["id"].tolist() == [7, 2**40, -3]
    js.write_tokens(tmp_path / "bare", [[1]])
    assert not js.open_tokens([tmp_path / "bare", GOLDEN]).kept


def test_a_view_has_the_fields_of_its_own_documents():
    corpus = js.open_tokens(GOLDEN)
    assert [part.kept["id"].tolist() for part in corpus.split([1, 1])] == [[2**40], [-3]]
    view = js.concat([corpus.select(corpus.kept["id"] < 0), corpus])
    assert view.kept["id"].tolist() == [-3, 2**40, -3] and view.kept.at(0)["id"] == -3


def test_the_commands_and_damage(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl(RECORDS[:1]))
    command("prepare", tmp_path / "a.jsonl", "-o", tmp_path / "out", "--keep", "id", "--keep", "meta.score")
    assert f"id={2**40}  meta.score=0.5" in command("show", tmp_path / "out").stdout
    assert "all 4 files are sound" in command("verify", tmp_path / "out").stdout
    for path in (tmp_path / "out").glob("*.kept.json"):
        path.write_text("[0]")
    assert "2 of 4 files are damaged" in command("verify", tmp_path / "out", code=1).output
    with pytest.raises(js.DataError, match=r"kept\.json is damaged"):
        js.open_tokens(tmp_path / "out").kept["id"]


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda it: it.update(version=2), "upgrade jaxstream"), (lambda it: it["parts"].pop(), "do not add up")],
)
def test_tokens_open_whatever_the_manifest_says_of_fields(tmp_path, change, message):
    manifest = json.loads((shutil.copytree(GOLDEN, tmp_path / "copy") / "manifest.json").read_text())
    change(manifest["kept"])
    (tmp_path / "copy/manifest.json").write_text(json.dumps(manifest))
    corpus = js.open_tokens(tmp_path / "copy")
    assert len(corpus) == 2
    with pytest.raises(ValueError, match=message):
        corpus.kept["id"]
