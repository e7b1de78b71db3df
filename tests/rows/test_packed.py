import os
import pickle
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from jaxstream.cli.forecast import forecast
from jaxstream.definitions.definition import node_of
from tests.support import corpus_in, documents, finish, plain, start_python


def pairs_in(batches):
    found = []
    for batch in batches:
        real = batch["weights"] > 0
        found += zip(batch["inputs"][real].tolist(), batch["targets"][real].tolist(), strict=True)
    return sorted(found)


def pairs_of(docs):
    return sorted(pair for doc in docs for pair in pairwise(doc))


def test_empty_and_one_token_documents_make_no_segment(tmp_path):
    rows = js.packed(corpus_in(tmp_path, [[], [], [9], [1, 2, 3, 4, 5]]), 8)
    assert [row["segment_ids"].tolist() for row in rows] == [[1, 1, 1, 1, 0, 0, 0, 0]]
    assert len(js.packed(corpus_in(tmp_path, [[], [9]]), 8).batch(2)) == 0


def test_no_target_crosses_a_document(tmp_path):
    assert pairs_in(js.packed(corpus_in(tmp_path, [[1, 2, 3], [4, 5]]), 8).batch(1)) == [(1, 2), (2, 3), (4, 5)]


@given(st.integers(0, 60), st.integers(1, 40), st.integers(1, 17), st.sampled_from(["split", "truncate", "drop"]))
def test_every_pair_occurs_once_an_epoch(tmp_path, count, longest, width, overlong):
    docs = documents(count, longest, seed=width)
    rows = js.packed(corpus_in(tmp_path, docs, shard_tokens=90), width, overlong=overlong, pad_id=3)
    kept = {
        "split": docs,
        "truncate": [doc[: width + 1] for doc in docs],
        "drop": [doc for doc in docs if len(doc) <= width + 1],
    }[overlong]
    epochs = rows.batch(4).repeat(2)
    assert pairs_in(epochs[step] for step in range(len(epochs) // 2, len(epochs))) == pairs_of(kept)
    cut = sum(len(doc) > width + 1 for doc in docs) * (overlong != "split")
    assert rows.lost == {"documents": cut, "targets": len(pairs_of(docs)) - len(pairs_of(kept))}
    for row in rows:
        segments, used = row["segment_ids"], int(row["weights"].sum())
        assert segments[0] == 1 and set(np.diff(segments[:used])) <= {0, 1}
        assert row["positions"][:used].tolist() == [list(segments[:i]).count(segments[i]) for i in range(used)]
        assert all(set(np.diff(row["inputs"][segments == s])) <= {1} for s in range(1, segments.max() + 1))
        assert not segments[used:].any() and not row["positions"][used:].any() and (row["inputs"][used:] == 3).all()


def test_what_is_lost_is_shown(tmp_path, caplog):
    corpus = corpus_in(tmp_path, [range(9), range(20), range(30)])
    assert "32 targets lost" in repr(js.packed(corpus, 8, overlong="truncate"))
    assert "2 documents and loses 32 targets" in caplog.text
    with pytest.raises(ValueError, match="2 documents have more than the 9 tokens"):
        js.packed(corpus, 8, overlong="error")


def test_companions_are_new_each_epoch(tmp_path):
    rows = js.packed(corpus_in(tmp_path, documents(600, 20)), 32)
    first, second = (
        {frozenset(row[positions == 0].tolist()) for row, positions in zip(b["inputs"], b["positions"], strict=True)}
        for b in rows.batch(len(rows)).repeat(2)
    )
    assert len(first & second) < len(first) / 20


def test_fill_on_half_a_million_web_like_lengths(tmp_path):
    ends = np.cumsum(np.random.default_rng(0).lognormal(6.2, 1.0, 500_000).astype(np.int64) + 1)
    ends.astype("<u8").tofile(tmp_path / "a.ds.index")
    with open(tmp_path / "a.ds", "wb") as sparse:
        sparse.truncate(2 * int(ends[-1]))
    rows = js.packed(js.open_tokens(tmp_path, dtype="uint16"), 2048)
    assert rows.fill == (ends[-1] - 500_000) / (len(rows) * 2048) >= 0.999


def test_a_documents_loss_is_the_same_packed_and_alone(tmp_path):
    rngs = nnx.Rngs(0)
    tokens, places = nnx.Embed(200, 16, rngs=rngs), nnx.Embed(24, 16, rngs=rngs)
    attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)

    @jax.jit
    def losses(inputs, targets, segments, positions):
        x = tokens(inputs) + places(positions)
        visible = jnp.tril(segments[:, None] == segments[None, :])
        logits = tokens.attend(x + attention(x[None], mask=visible)[0])
        return -jax.nn.log_softmax(logits)[jnp.arange(len(targets)), targets]

    docs = documents(14, 5, shortest=3)
    together = {}
    for row in js.packed(corpus_in(tmp_path, docs), 24):
        each = losses(row["inputs"], row["targets"], row["segment_ids"], row["positions"]) * row["weights"]
        for segment in range(1, row["segment_ids"].max() + 1):
            inside = row["segment_ids"] == segment
            together[int(row["inputs"][inside][0])] = float(each[inside].sum())
    for doc in docs:
        alone = losses(np.array(doc[:-1]), np.array(doc[1:]), np.ones(len(doc) - 1), np.arange(len(doc) - 1))
        assert together[doc[0]] == pytest.approx(float(alone.sum()), rel=1e-4)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_the_index_is_cached_outside_the_corpus_and_is_not_pickled(tmp_path, cache):
    corpus = corpus_in(tmp_path, documents(20_000, 9))
    files = sorted(os.listdir(corpus.name))
    rows = js.packed(corpus, 16)
    (index,) = cache.iterdir()
    written = index.stat().st_mtime_ns
    assert plain(js.packed(corpus, 16)[5]) == plain(rows[5])
    assert index.stat().st_mtime_ns == written and sorted(os.listdir(corpus.name)) == files
    assert len(pickle.dumps(rows)) < index.stat().st_size / 10


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-24], lambda b: b[:300] + b"\x07" + b[301:], lambda b: bytes(len(b))]
)
def test_a_damaged_index_is_rebuilt(tmp_path, cache, damage):
    docs = documents(200, 9)
    corpus = corpus_in(tmp_path, docs)
    js.packed(corpus, 16)
    (index,) = cache.iterdir()
    index.write_bytes(damage(index.read_bytes()))
    assert pairs_in(js.packed(corpus, 16).batch(8)) == pairs_of(docs)


def test_a_cache_that_cannot_be_made_only_warns(tmp_path, cache, caplog):
    cache.write_text("a file is in the way")
    docs = documents(50, 9)
    assert pairs_in(js.packed(corpus_in(tmp_path, docs), 16).batch(8)) == pairs_of(docs)
    assert "JAXSTREAM_CACHE" in caplog.text


def test_hosts_that_start_at_once_share_one_index(tmp_path, cache):
    corpus = corpus_in(tmp_path, documents(50_000, 9))
    script = "import sys, jaxstream as js; print(js.packed(js.open_tokens(sys.argv[1]), 16)[77]['inputs'].tolist())"
    hosts = [start_python("-c", script, corpus.name) for _ in range(4)]
    assert {finish(host).strip() for host in hosts} == {str(js.packed(corpus, 16)[77]["inputs"].tolist())}
    assert len(list(Path(cache).glob("*.index"))) == 1 and not list(Path(cache).glob("*.tmp"))


@given(st.integers(0, 80), st.integers(1, 30), st.integers(1, 24), st.integers(1, 6))
def test_no_row_has_more_than_max_segments(tmp_path, count, longest, width, most):
    docs = documents(count, longest, seed=width)
    batches = js.packed(corpus_in(tmp_path, docs), width, max_segments=most).batch(16)
    assert pairs_in(batches) == pairs_of(docs) and all(batch["segment_ids"].max() <= most for batch in batches)


@pytest.mark.parametrize(("short", "slack"), [(0.5, 1.04), (0.8, 1.01), (0.95, 1.01)])
def test_max_segments_fills_nearly_all_that_the_bound_allows(tmp_path, short, slack):
    """With half of them short, at 4 a row, `fewest` needs nearly every row to be full of both slots and segments."""
    rng = np.random.default_rng(0)
    lengths = np.where(rng.random(6000) < short, rng.integers(4, 40, 6000), rng.integers(100, 900, 6000))
    corpus = corpus_in(tmp_path, (np.ones(n, np.uint8) for n in lengths))
    for most in (3, 4, 8, 16, 32, 64):
        fewest = max((lengths - 1).sum() / 1024, len(lengths) / most)
        assert len(js.packed(corpus, 1024, max_segments=most)) <= slack * np.ceil(fewest), most


def test_a_truncation_that_leaves_nothing_to_train_on_is_counted(tmp_path, caplog):
    docs = [[*b"twelve bytes", *b"ok", 256], [*b"a?", *b"ok", 256], [*b"no prompt here"]]
    corpus = corpus_in(tmp_path, docs, loss_masks=[[0] * 12 + [1] * 3, [0, 0, 1, 1, 1], [1] * 14])
    js.packed(corpus, 8, overlong="truncate")
    (warning,) = caplog.messages
    assert "affects 2 documents" in warning and "leaves 1 with nothing to train on" in warning


def test_a_document_with_no_target_is_counted_and_is_no_fault(tmp_path, caplog):
    batches = js.packed(corpus_in(tmp_path, [[1], [2, 3]]), 8).batch(1)
    assert forecast(node_of(batches), 1, 4)["sources"][0]["lost"] == {"documents with no target": 1}
    assert not caplog.messages
