"""`shift=False`, and prompts that keep their ends."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.rows.test_block_packing import bare
from tests.support import column, corpus_in, documents, plain, refused, refused_if, restored, state_after

LAYOUTS = {
    "windows": js.windows,
    "packed": js.packed,
    "blocks": lambda corpus, width, **options: js.packed(corpus, width, block=3, **options),
}
kernels = pytest.mark.parametrize("kernel", ["0", "1"])


def masks_of(docs):
    return [[token % 3 > 0 for token in doc] for doc in docs]


def trained(batches):
    return [token for batch in batches for token in batch["tokens"][batch["weights"] > 0].tolist()]


def windows_oracle(docs, width):
    tokens = [(token, number) for number, doc in enumerate(docs) for token in doc]
    for start in range(0, len(tokens), width):
        held, owners = zip(*tokens[start : start + width], strict=True)
        padding = [0] * (width - len(held))
        yield {
            "tokens": [*held, *padding],
            "weights": [1] * len(held) + padding,
            "segment_ids": [len(set(owners[: i + 1])) for i in range(len(owners))] + padding,
            "positions": [owners[:i].count(owner) for i, owner in enumerate(owners)] + padding,
        }


@kernels
@given(st.integers(1, 12), st.integers(1, 9), st.sampled_from(["index", "eos_id", "bos_id"]), st.integers(0, 2))
def test_windows_match_the_oracle(tmp_path_factory, monkeypatch, kernel, count, width, marked, mark):
    monkeypatch.setenv("JAXSTREAM_KERNEL", kernel)
    folder = tmp_path_factory.mktemp("corpus")
    docs = documents(count, 9, seed=width)
    if marked == "index":
        corpus = corpus_in(folder, docs, shard_tokens=7)
    else:
        docs = [[mark, *doc] if marked == "bos_id" else [*doc, mark] for doc in [[5, 6, 7], *docs]]
        corpus = bare(folder, docs, **{marked: mark})
    rows = js.windows(corpus, width, shift=False)
    expected = list(windows_oracle(docs, width))
    assert [plain(row) for row in rows] == expected
    for name in ("segment_ids", "positions"):
        assert column(rows.batch(5).select(name, "mask"), name) == [row[name] for row in expected]


@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 9))
def test_strides_and_offsets_weigh_each_token_once(tmp_path, count, width, stride):
    corpus = corpus_in(tmp_path, [range(count)])
    assert trained(js.windows(corpus, width, stride=min(stride, width), shift=False).batch(3)) == list(range(count))
    assert trained(js.windows(corpus, width, offset_seed=1, shift=False).repeat(3).batch(3)) == list(range(count)) * 3


@kernels
@pytest.mark.parametrize("layout", LAYOUTS)
@given(st.integers(0, 30), st.sampled_from([1, 9, 30]), st.integers(1, 9))
@js.allow("cut-answers")
def test_every_token_comes_once_with_its_own_weight(tmp_path, monkeypatch, kernel, layout, count, longest, width):
    monkeypatch.setenv("JAXSTREAM_KERNEL", kernel)
    docs = documents(count, longest, seed=width)
    owner = {token: number for number, doc in enumerate(docs) for token in doc}
    rows = LAYOUTS[layout](corpus_in(tmp_path, docs, loss_masks=masks_of(docs), shard_tokens=50), width, shift=False)
    assert sorted(trained(rows.batch(16))) == [token for token in owner if token % 3]
    held = []
    for row in rows:
        assert list(row) == ["tokens", "weights", "segment_ids", "positions"]
        for number in range(1, row["segment_ids"].max() + 1):
            own = row["segment_ids"] == number
            tokens = row["tokens"][own]
            assert (tokens - tokens[0]).tolist() == row["positions"][own].tolist() == list(range(own.sum()))
            assert owner[tokens[0]] == owner[tokens[-1]]
            held += tokens.tolist()
    assert sorted(held) == list(owner)
    assert rows.fill == pytest.approx(len(owner) / max(len(rows) * width, 1)) or layout == "blocks"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_masked_document_loses_exactly_its_own_tokens(tmp_path, layout):
    docs = documents(20, 9)
    batches = LAYOUTS[layout](corpus_in(tmp_path, docs), 6, shift=False).batch(4)
    for number in range(len(docs)):
        others = [token for doc in docs[:number] + docs[number + 1 :] for token in doc]
        assert sorted(trained(batches.mask_documents([number], from_step=0))) == others


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_length_schedule_cuts_the_rows_between_tokens(tmp_path, layout):
    rows = LAYOUTS[layout](corpus_in(tmp_path, documents(20, 9)), 8, shift=False)
    for name in ("tokens", "weights"):
        assert rows.batch(8, seq_len=2)[1][name].ravel().tolist() == rows.batch(2)[1][name].ravel().tolist()


@given(st.integers(1, 6), st.sampled_from(["left", "right"]), st.sampled_from(["truncate", "keep_end", "drop"]))
@js.allow("cut-answers")
def test_padded_matches_the_oracle(tmp_path, length, side, overlong):
    docs = documents(12, 8, seed=length)
    corpus = corpus_in(tmp_path, docs, loss_masks=masks_of(docs))
    rows = js.padded(corpus, length, side=side, overlong=overlong, pad_id=3, shift=False)
    kept = [doc[-length:] if overlong == "keep_end" else doc[:length] for doc in docs]
    if overlong == "drop":
        kept = [doc for doc in docs if len(doc) <= length]
    padded = [[3] * (length - len(doc)) + doc if side == "left" else doc + [3] * (length - len(doc)) for doc in kept]
    assert [row["tokens"].tolist() for row in rows] == padded
    assert [row["weights"].tolist() for row in rows] == masks_of(padded)
    lost = sum(map(len, docs)) - sum(map(len, kept))
    assert rows.lost == {"documents": sum(len(doc) > length for doc in docs), "targets": lost}
    shifted = js.padded(corpus, length, side=side, overlong=overlong, pad_id=3)
    assert [row["inputs"].tolist() for row in shifted] == padded


def test_parallel_corpora_each_have_their_tokens(tmp_path):
    corpora = {"chosen": corpus_in(tmp_path, [[5, 6]]), "rejected": corpus_in(tmp_path, [[7, 8, 9]])}
    row = js.padded(corpora, 3, shift=False)[0]
    assert (row["chosen/tokens"].tolist(), row["rejected/tokens"].tolist()) == ([5, 6, 0], [7, 8, 9])


def test_a_document_fits_if_it_has_as_many_tokens_as_the_row(tmp_path):
    corpus = corpus_in(tmp_path, [[5, 6, 7, 8]])
    assert len(js.packed(corpus, 3, overlong="error")) == len(js.packed(corpus, 4, overlong="error", shift=False)) == 1
    with pytest.raises(ValueError, match="more than the 3 tokens"):
        js.packed(corpus, 3, overlong="error", shift=False)


def test_subword_weights_line_up_with_the_tokens(tmp_path):
    vocabulary = js.Vocabulary({"x@@": 5, "y": 6})
    for layout in LAYOUTS.values():
        row = layout(corpus_in(tmp_path, [[5, 6, 6]]), 4, subwords=vocabulary, shift=False)[0]
        assert row["subword_weights"].tolist() == [0.5, 0.5, 1, 0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [3, 4])
def test_an_answer_of_one_token_is_not_cut_from_its_prompt(tmp_path, layout, width):
    corpus = corpus_in(tmp_path, [[5, 6, 7, 8]], loss_masks=[[0, 0, 0, 1]])
    with refused_if(width == 3, "cut-answers"):
        LAYOUTS[layout](corpus, width, shift=False)


@pytest.mark.parametrize("shift", [True, False])
def test_an_end_is_kept_only_if_it_holds_no_answer_without_its_prompt(tmp_path, shift):
    with refused("cut-answers", "last 3 tokens"):
        js.padded(corpus_in(tmp_path, [range(5)], loss_masks=[[0, 0, 0, 1, 1]]), 3, overlong="keep_end", shift=shift)
    for mask in ([0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [0, 1, 1, 1, 1]):
        rows = js.padded(corpus_in(tmp_path, [range(5)], loss_masks=[mask]), 3, overlong="keep_end", shift=shift)
        assert rows[0]["inputs" if shift else "tokens"].tolist() == [2, 3, 4]


def test_select_keeps_what_marks_the_tokens_that_count(tmp_path):
    docs = [[5, 6], [7, 8, 9]]
    batches = js.padded(corpus_in(tmp_path, docs), 4, shift=False).batch(2)
    with refused("lost-mask", "padding"):
        batches.select("tokens")
    assert list(batches.select("tokens", "segment_ids")[0]) == ["tokens", "segment_ids"]
    masked = js.padded(corpus_in(tmp_path, docs, loss_masks=[[0, 1], [0, 0, 1]]), 4, shift=False).batch(2)
    with refused("lost-mask", "loss mask"):
        masked.select("tokens", "segment_ids")
    assert list(masked.select("tokens", "weights")[0]) == ["tokens", "weights"]
    assert list(js.records({"tokens": np.ones((3, 2))}).batch(2).select("tokens")[0]) == ["tokens"]


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), js.padded])
def test_shifted_rows_and_others_neither_mix_nor_share_a_state(tmp_path, layout):
    corpus = corpus_in(tmp_path, documents(20, 6))
    shifted = layout(corpus, 8)
    unshifted = layout(corpus, 8, shift=False)
    with pytest.raises(ValueError, match="has the field 'inputs'"):
        js.mix({"a": shifted, "b": unshifted}, {"a": 1, "b": 1})
    with pytest.raises(ValueError, match="shift"):
        restored(unshifted.batch(2), state_after(shifted.batch(2), 1))
    assert "shift=False" in repr(unshifted)


def test_pairs_are_always_shifted(tmp_path):
    corpus = corpus_in(tmp_path, [[5, 2]], eos_id=2, bos_id=1)
    with pytest.raises(ValueError, match="shift=False"):
        js.packed(corpus, 4, target=corpus, shift=False)
