from itertools import pairwise

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import column, corpus_in, documents, plain

lengths = st.lists(st.integers(0, 12), max_size=12)


def numbered(sizes, eos=None):
    ids = iter(range(10, 10**6))
    return [[next(ids) for _ in range(n)] + ([] if eos is None else [eos]) for n in sizes]


def oracle(docs, width, pad):
    tokens = [(token, number) for number, doc in enumerate(docs) for token in doc]
    for start in range(0, len(tokens) - 1, width):
        inputs, targets = tokens[start : start + width], tokens[start + 1 : start + width + 1]
        owners = [owner for _, owner in inputs]
        row = {
            "inputs": [token for token, _ in inputs],
            "targets": [token for token, _ in targets],
            "weights": [1.0] * len(targets),
            "segment_ids": [len(set(owners[: i + 1])) for i in range(len(owners))],
            "positions": [owners[:i].count(owner) for i, owner in enumerate(owners)],
        }
        yield {name: v + [pad if name in ("inputs", "targets") else 0] * (width - len(v)) for name, v in row.items()}


def scored(batches):
    return [t for batch in batches for t in batch["targets"][batch["weights"] > 0].tolist()]


def test_the_five_token_case(tmp_path):
    batch = plain(js.windows(corpus_in(tmp_path, [range(5)]), 3, pad_id=9).batch(2)[0])
    assert batch["inputs"] == [[0, 1, 2], [3, 4, 9]]
    assert batch["targets"] == [[1, 2, 3], [4, 9, 9]]
    assert batch["weights"] == [[1, 1, 1], [1, 0, 0]]


@given(
    lengths,
    st.integers(1, 9),
    st.sampled_from([None, 0, 2, 70_000]),
    st.integers(1, 30),
    st.sampled_from([0, 2, 11, -1]),
)
def test_rows_match_the_oracle(tmp_path, sizes, width, eos, shard_tokens, pad):
    docs = numbered(sizes, eos)
    rows = js.windows(corpus_in(tmp_path, docs, eos_id=eos, shard_tokens=shard_tokens), width, pad_id=pad)
    expected = list(oracle(docs, width, pad))
    assert [plain(row) for row in rows] == expected
    for name in expected[0] if expected else ():
        assert column(rows.repeat(2).batch(5), name) == [row[name] for row in expected] * 2


@pytest.mark.parametrize("count", [0, 1, 2, 11, 12, 13, 14, 24, 25, 26])
def test_sizes_around_a_whole_batch(tmp_path, count):
    batches = js.windows(corpus_in(tmp_path, [[0] * count], eos_id=0), 4).batch(3)
    totals = [batch["weights"].sum() for batch in batches]
    assert len(totals) == len(batches) == -(-max(count - 1, 0) // 12)
    assert sum(totals) == max(count - 1, 0) and all(totals)


def test_an_eos_inside_a_document_does_not_cut_it(tmp_path):
    rows = js.windows(corpus_in(tmp_path, [[5, 2, 6, 2], [7, 2]], eos_id=2), 6)
    assert rows[0]["segment_ids"].tolist() == [1, 1, 1, 1, 2, 2]


def test_ids_around_65536_come_back_intact(tmp_path):
    corpus = corpus_in(tmp_path, [[1, 255], [65535], [65536, 2**31 - 1]], shard_tokens=1)
    assert scored(js.windows(corpus, 2).batch(2)) == [255, 65535, 65536, 2**31 - 1]


@given(st.integers(0, 60), st.integers(1, 9), st.integers(1, 9))
def test_a_stride_scores_each_token_once_with_the_most_context(tmp_path, count, width, stride):
    rows = js.windows(corpus_in(tmp_path, [range(count)]), width, stride=min(stride, width))
    assert scored(rows.batch(3)) == list(range(1, count))
    assert [row["inputs"][0] for row in rows] == [i * min(stride, width) for i in range(len(rows))]


@given(st.integers(0, 60), st.integers(1, 9))
@example(3, 2)
def test_a_random_offset_keeps_every_target_once_an_epoch(tmp_path, count, width):
    rows = js.windows(corpus_in(tmp_path, [range(count)]), width, offset_seed=1)
    assert scored(rows.repeat(6).batch(4)) == list(range(1, count)) * 6
    assert all(row["weights"].any() for row in rows.repeat(6))


def test_the_offset_changes_with_the_epoch(tmp_path):
    epochs = js.windows(corpus_in(tmp_path, [range(200)]), 16, offset_seed=1).batch(14).repeat(20)
    assert len({int(batch["inputs"][1, 0]) for batch in epochs}) > 7


@given(st.integers(2, 150), st.integers(1, 6), st.integers(1, 5))
def test_lanes_continue_from_step_to_step(tmp_path, count, width, lanes):
    run = list(js.windows(corpus_in(tmp_path, [range(count)]), width, lanes=lanes).batch(lanes))
    assert sorted(scored(run)) == list(range(1, count))
    for before, after in pairwise(run):
        assert (after["inputs"][:, 0] == before["targets"][:, -1])[after["mask"]].all()


@pytest.mark.parametrize("make", [js.windows, js.packed])
@js.allow("cut-answers")
def test_the_loss_mask_follows_the_targets(tmp_path, make):
    docs = documents(20, 15)
    corpus = corpus_in(tmp_path, docs, loss_masks=[[t % 3 == 0 for t in doc] for doc in docs], shard_tokens=40)
    everything = scored(make(corpus_in(tmp_path, docs), 6).batch(4))
    assert scored(make(corpus, 6).batch(4)) == [t for t in everything if t % 3 == 0]


def subword_rows(tmp_path, text, width, make=js.windows):
    path = tmp_path / "text.txt"
    path.write_text(text)
    vocabulary = js.Vocabulary.build(path)
    corpus = js.prepare(path, tmp_path / "corpus", tokenizer=vocabulary, progress=False, overwrite=True)
    return make(corpus, width, subwords=vocabulary)


def test_subword_weights_follow_the_targets(tmp_path):
    weights = column(subword_rows(tmp_path, "a b@@ c d@@ e@@ f\n", 4).batch(1), "subword_weights")
    np.testing.assert_allclose(weights, [[1 / 2, 1 / 2, 1 / 3, 1 / 3], [1 / 3, 1, 0, 0]])


def test_a_word_ends_with_its_document(tmp_path):
    assert subword_rows(tmp_path, "a y@@ x@@\nb\n", 5)[0]["subword_weights"].tolist() == [0.5, 0.5, 1, 1, 1]
    vocabulary = js.Vocabulary({"x@@": 5, "y": 6})
    rows = js.windows(corpus_in(tmp_path, [[6, 5], [], [5, 6]]), 3, subwords=vocabulary)
    assert rows[0]["subword_weights"].tolist() == [1, 0.5, 0.5]


@given(
    st.lists(st.lists(st.sampled_from([1, 2, 3, 90]), min_size=1, max_size=4), min_size=1, max_size=4),
    st.integers(1, 9),
)
def test_every_word_weighs_one_wherever_rows_cut_it(tmp_path, lines, width):
    text = "".join(" ".join("p@@ " * (m - 1) + "q" for m in line) + "\n" for line in lines)
    shares = [[1 / m for m in line for _ in range(m)] + [1] for line in lines]
    flat = np.ravel(column(subword_rows(tmp_path, text, width).batch(7), "subword_weights"))
    np.testing.assert_allclose(flat[flat > 0], np.concatenate(shares)[1:], rtol=1e-6)
    flat = np.ravel(column(subword_rows(tmp_path, text, width, js.packed).batch(7), "subword_weights"))
    np.testing.assert_allclose(np.sort(flat[flat > 0]), sorted(w for line in shares for w in line[1:]), rtol=1e-6)


@pytest.mark.parametrize("length", [8191, 8192, 8193, 19_000])
def test_positions_count_on_through_a_very_long_document(tmp_path, length):
    corpus = corpus_in(tmp_path, [[5, 2], [7] * (length - 1) + [2], [9] * 20_000], eos_id=2)
    row = js.windows(corpus, 20_000)[0]
    assert row["positions"].tolist() == [0, 1, *range(length), *range(19_998 - length)]
    assert row["segment_ids"].tolist() == [1, 1] + [2] * length + [3] * (19_998 - length)
