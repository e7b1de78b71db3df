"""`max_segments` on windows and blocks, `documents=True` and `segment_offsets`."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.rows.test_block_packing import bare
from tests.rows.test_packed import pairs_in, pairs_of
from tests.support import command, corpus_in, documents, plain, restored, state_after


def merged(row, most):
    """The row with its segments from the `most`-th on as one."""
    row = plain(row)
    ids = [min(number, most) for number in row["segment_ids"]]
    positions = [column - ids.index(number) if number else 0 for column, number in enumerate(ids)]
    return {**row, "segment_ids": ids, "positions": positions}


@given(
    st.integers(1, 30),
    st.integers(1, 12),
    st.integers(1, 4),
    st.sampled_from(["index", "eos_id", "bos_id"]),
    st.sampled_from([{}, {"shift": False}, {"offset_seed": 1}, {"stride": 1}]),
)
def test_windows_merge_their_surplus_and_count_it(tmp_path_factory, count, width, most, marked, options):
    folder = tmp_path_factory.mktemp("corpus")
    docs = documents(count, 4, seed=width)
    if marked == "index":
        corpus = corpus_in(folder, docs, shard_tokens=9)
    else:
        docs = [[2, *doc] if marked == "bos_id" else [*doc, 2] for doc in [[5, 6, 7], *docs]]
        corpus = bare(folder, docs, **{marked: 2})
    free = list(js.windows(corpus, width, **options))
    rows = js.windows(corpus, width, max_segments=most, **options)
    assert [plain(row) for row in rows] == [merged(row, most) for row in free]
    assert rows.lost["documents merged"] == sum(max(row["segment_ids"].max() - most, 0) for row in free)


@given(st.integers(0, 60), st.sampled_from([3, 9, 40]), st.integers(2, 12), st.integers(2, 6), st.integers(1, 4))
def test_blocks_keep_to_the_bound_and_lose_no_target(tmp_path, count, longest, width, block, most):
    docs = documents(count, longest, seed=width)
    rows = js.packed(corpus_in(tmp_path, docs), width, block=block, max_segments=most)
    batches = rows.batch(max(len(rows), 1))
    assert pairs_in(batches) == pairs_of(docs)
    surplus = 0
    for row, origin in zip(rows, batches.explain(0) if len(rows) else (), strict=False):
        assert plain(row) == merged(row, most)
        surplus += max(len(origin.spans) - most, 0)
    if len(rows) <= 17 * block and all(row["segment_ids"].any() for row in rows):
        assert rows.lost["documents merged"] == surplus


@pytest.mark.parametrize(("most", "share"), [(4, 0), (8, 0), (2, 0.4)])
def test_blocks_spread_web_like_documents_before_they_merge_any(tmp_path, most, share):
    lengths = np.random.default_rng(0).lognormal(6.2, 1.0, 3000).astype(int) + 2
    corpus = corpus_in(tmp_path, (np.arange(n) for n in lengths))
    rows = js.packed(corpus, 2048, block=256, max_segments=most)
    assert js.packed(corpus, 2048, block=256).batch(256)[0]["segment_ids"].max() > 8
    assert len(rows) <= 5 * 256 and rows.lost["documents merged"] <= share * len(lengths)


def test_the_shortest_documents_are_the_ones_to_share_a_segment(tmp_path):
    docs = [[10, 11], [20, 21, 22, 23, 24], [30, 31]] * 8
    for row in js.packed(corpus_in(tmp_path, docs), 18, block=2, max_segments=2):
        assert row["inputs"][0] == 20 or 20 not in row["inputs"]


def test_the_count_is_logged_and_planned_and_a_large_corpus_is_sampled(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    np.tile(np.array([5, 2], "<u2"), 400_000).tofile(tmp_path / "a.bin")
    rows = "js.windows(js.open_tokens('a.bin', dtype='uint16', eos_id=2), 4, max_segments=1)"
    (tmp_path / "bounded.py").write_text(f"import jaxstream as js\nrun = {rows}.batch(4)")
    (source,) = json.loads(command("plan", "bounded.py:run", "--json").stdout)["sources"]
    assert source["lost"] == {"documents merged": 200_000} and "merges about 200000 documents" in caplog.text
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("block", [None, 4])
@pytest.mark.parametrize("shift", [True, False])
def test_documents_names_each_segment_as_explain_does(tmp_path, block, shift):
    docs = documents(60, 14)
    owner = {token: number for number, doc in enumerate(docs) for token in doc}
    view = corpus_in(tmp_path, docs).select(range(7, 60))
    rows = js.packed(view, 12, block=block, max_segments=3, documents=True, shift=shift)
    batches = rows.batch(len(rows) + 2)
    batch = batches[0]
    tokens = batch["inputs" if shift else "tokens"]
    for held, ids, listed in zip(tokens, batch["segment_ids"], batch["documents"], strict=True):
        assert listed.tolist() == [owner[held[ids == n][0]] if n in ids else -1 for n in (1, 2, 3)]
    for row in batches.explain(0):
        numbers = [span.document for span in row.spans]
        assert batch["documents"][row.row].tolist() == [*numbers, -1, -1][:3]


def test_documents_names_each_pair(tmp_path):
    source = corpus_in(tmp_path, [[10 + n] * (n % 4) + [2] for n in range(20)], eos_id=2)
    target = corpus_in(tmp_path, [[10 + n] * (1 + n % 3) + [2] for n in range(20)], eos_id=2, bos_id=1)
    batch = js.packed(source, 10, target=target, max_segments=3, documents=True).batch(20)[0]
    for targets, ids, listed in zip(batch["targets"], batch["segment_ids"], batch["documents"], strict=True):
        assert listed.tolist() == [targets[ids == n][0] - 10 if n in ids else -1 for n in (1, 2, 3)]


def test_a_mixture_lists_each_sources_own_documents(tmp_path):
    corpora = [corpus_in(tmp_path, [[first + n] * 3 for n in range(9)]) for first in (100, 200)]
    a, b = (js.packed(corpus, 4, max_segments=2, documents=True).repeat() for corpus in corpora)
    batch = js.mix({"a": a, "b": b}, {"a": 1, "b": 1}).batch(8)[0]
    assert (batch["documents"][:, 0] + 100 * (1 + batch["source_id"])).tolist() == batch["inputs"][:, 0].tolist()


@pytest.mark.parametrize("make", [js.windows, lambda *given, **options: js.packed(*given, block=4, **options)])
def test_a_state_knows_the_bound(tmp_path, make):
    corpus = corpus_in(tmp_path, documents(40, 5))
    state = state_after(make(corpus, 8, max_segments=2).batch(2), 1)
    with pytest.raises(ValueError, match="max_segments"):
        restored(make(corpus, 8, max_segments=3).batch(2), state)
    with pytest.raises(ValueError, match="max_segments is 0"):
        make(corpus, 8, max_segments=0)


def test_documents_needs_a_bound(tmp_path):
    with pytest.raises(ValueError, match="needs max_segments"):
        js.packed(corpus_in(tmp_path, [[5, 6]]), 4, documents=True)


@given(st.lists(st.integers(1, 4), max_size=5), st.integers(0, 2), st.integers(0, 2), st.integers(1, 4))
def test_offsets_match_the_oracle(sizes, before, after, most):
    ids = [0] * before + [number for number, size in enumerate(sizes, 1) for _ in range(size)] + [0] * after
    sizes = [*sizes[: most - 1], sum(sizes[most - 1 :])] if len(sizes) > most else sizes
    starts = [before + sum(sizes[:n]) for n in range(len(sizes) + 1)] if sizes else []
    lengths, offsets = js.segment_offsets(np.array([ids], np.int32), most)
    assert lengths.tolist() == [sizes + [-1] * (most - len(sizes))]
    assert offsets.tolist() == [starts + [-1] * (most + 1 - len(starts))]
    assert (type(lengths), lengths.dtype, offsets.dtype) == (np.ndarray, np.int32, np.int32)


def test_offsets_work_under_jit_on_sharded_microbatches(tmp_path):
    ids = js.packed(corpus_in(tmp_path, documents(99, 9)), 12, max_segments=3).batch(16)[0]["segment_ids"]
    ids = ids.reshape(2, 8, 12)
    sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P(None, "data"))
    found = jax.jit(js.segment_offsets, static_argnums=1)(jax.device_put(ids, sharding), 3)
    for array, expected in zip(found, js.segment_offsets(ids, 3), strict=True):
        assert array.dtype == np.int32 and array.tolist() == expected.tolist()
        assert array.sharding.is_equivalent_to(sharding, 3)


@pytest.mark.parametrize("ids", [np.ones((2, 3)), np.int32(1), np.ones((2, 3), bool)])
def test_offsets_need_rows_of_integers(ids):
    with pytest.raises(TypeError, match="segment_ids must be integers"):
        js.segment_offsets(ids, 2)
