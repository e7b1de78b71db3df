import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import column, corpus_in, documents, plain


def oracle(number, doc, length, side, pad):
    doc = doc[:length]
    row = {
        "inputs": doc,
        "targets": [*doc[1:], pad][: len(doc)],
        "weights": [*(float(token % 3 > 0) for token in doc[1:]), 0][: len(doc)],
        "segment_ids": [1] * len(doc),
        "positions": list(range(len(doc))),
    }
    padding = {name: [pad if name in ("inputs", "targets") else 0] * (length - len(doc)) for name in row}
    return {"index": number} | {n: padding[n] + v if side == "left" else v + padding[n] for n, v in row.items()}


@pytest.mark.usefixtures("either_gather")
@given(st.integers(0, 9), st.integers(1, 8), st.sampled_from(["left", "right"]), st.sampled_from(["truncate", "drop"]))
def test_rows_match_the_oracle(tmp_path, count, length, side, overlong):
    docs = documents(count, 9, seed=length)
    corpus = corpus_in(tmp_path, docs, loss_masks=[[token % 3 > 0 for token in doc] for doc in docs], shard_tokens=12)
    rows = js.padded(corpus, length, side=side, overlong=overlong, pad_id=3)
    kept = [(number, doc) for number, doc in enumerate(docs) if overlong == "truncate" or len(doc) <= length]
    expected = [oracle(number, doc, length, side, 3) for number, doc in kept]
    assert [plain(row) for row in rows] == expected
    assert column(rows.batch(4), "targets") == [row["targets"] for row in expected]
    targets = sum(len(doc[1:]) for doc in docs) - sum(len(doc[1:length]) for _, doc in kept)
    assert rows.lost == {"documents": sum(len(doc) > length for doc in docs), "targets": targets}
    assert rows.fill == sum(len(doc[:length]) for _, doc in kept) / max(len(kept) * length, 1)


def test_the_three_token_case(tmp_path):
    corpus, fields = corpus_in(tmp_path, [[5, 6, 7]]), ("inputs", "targets", "weights", "positions")
    right, left = (plain(js.padded(corpus, 4, side=side)[0]) for side in ("right", "left"))
    assert [right[name] for name in fields] == [[5, 6, 7, 0], [6, 7, 0, 0], [1, 1, 0, 0], [0, 1, 2, 0]]
    assert [left[name] for name in fields] == [[0, 5, 6, 7], [0, 6, 7, 0], [0, 1, 1, 0], [0, 0, 1, 2]]
    assert js.padded(corpus, 4).batch(2)[0]["index"].tolist() == [0, -1]


def test_a_pair_has_a_loss_mask_on_each_side_and_is_dropped_or_masked_whole(tmp_path, caplog):
    chosen = corpus_in(tmp_path, [[1, 2, 3], [4, 5, 6], [7, 8]], loss_masks=[[0, 0, 1], [0, 0, 1], [0, 1]])
    rejected = corpus_in(tmp_path, [range(9), [4, 5, 9, 9], [7, 3]])
    rows = js.padded({"chosen": chosen, "rejected": rejected}, 4, overlong="drop")
    assert rows.lost == {"documents": 1, "targets": 10} and "affects 1 documents" in caplog.text
    batch = plain(rows.batch(2)[0])
    assert batch["index"] == [1, 2] and batch["rejected/inputs"] == [[4, 5, 9, 9], [7, 3, 0, 0]]
    assert batch["chosen/weights"][0] == [0, 1, 0, 0] and batch["rejected/weights"][0] == [1, 1, 1, 0]
    assert plain(rows.map(dict).batch(2)[0]) == batch
    masked = rows.batch(2).mask_documents([1], from_step=0)[0]
    assert masked["mask"].tolist() == [False, True]
    assert [masked[f"{name}/weights"].sum(axis=1).tolist() for name in ("chosen", "rejected")] == [[0, 1], [0, 1]]


def test_one_corpuss_weights_are_enough_to_mask_through(tmp_path, caplog):
    corpus = corpus_in(tmp_path, [range(3), range(4)])
    batches = js.padded({"a": corpus, "b": corpus}, 4).batch(2, mask_field="real")
    before = batches.select("b/weights").mask_documents([1], from_step=0)
    after = batches.mask_documents([1], from_step=0).select("b/weights")
    assert before[0]["b/weights"].tolist() == after[0]["b/weights"].tolist() == [[1, 1, 0, 0], [0, 0, 0, 0]]
    assert not caplog.records
    with pytest.raises(ValueError, match="through 'a/weights' or 'b/weights' or 'real', which these batches lack"):
        batches.select("a/inputs").mask_documents([1], from_step=0)


def test_mistakes_are_refused(tmp_path):
    corpus = corpus_in(tmp_path, [range(3), range(9)])
    with pytest.raises(ValueError, match=r"1 documents have more than 8 tokens \(the first is document 1\)"):
        js.padded(corpus, 8)
    with pytest.raises(ValueError, match="'a' has 2 lines and the corpus 'b' 1"):
        js.padded({"a": corpus, "b": corpus_in(tmp_path, [range(3)])}, 9)
    with pytest.raises(ValueError, match="side is 'top'"):
        js.padded(corpus, 9, side="top")
    with pytest.raises(TypeError, match="one or more"):
        js.padded({}, 9)


@pytest.mark.parametrize("layout", [js.windows, js.packed, js.padded])
def test_padding_can_be_the_corpuss_own(tmp_path, layout):
    (tmp_path / "a.txt").write_text("a b\n")
    words = js.Vocabulary({"<s>": 0, "<pad>": 1, "</s>": 2, "a": 3, "b": 4})
    corpus = js.prepare(tmp_path / "a.txt", tmp_path / "a", tokenizer=words, progress=False)
    assert np.array_equal(layout(corpus, 4, pad_id=None).batch(2)[0]["targets"], [[4, 2, 1, 1], [1] * 4])
    with pytest.raises(ValueError, match="records no pad_id"):
        layout(corpus_in(tmp_path, [range(3)]), 4, pad_id=None)
