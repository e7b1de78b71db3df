"""No layout cuts an answer from its prompt, and none is refused that does not."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import corpus_in, refused, refused_if

DOCUMENT, MASK = [1, 1, 1, 1, 1, 2, 2, 2], [0] * 5 + [1] * 3
CUTTING = {
    "windows": lambda c: js.windows(c, 4),
    "sliding windows": lambda c: js.windows(c, 8, stride=3),
    "moving cuts": lambda c: js.windows(c, 8, offset_seed=0),
    "packed": lambda c: js.packed(c, 4),
    "blocks": lambda c: js.packed(c, 4, block=4),
    "short windows": lambda c: js.windows(c, 8).batch(2, seq_len=4),
    "a later length": lambda c: js.packed(c, 8).repeat().batch(2, seq_len={0: 8, 10**6: 4}),
    "lengths of a mixture": lambda c: js.mix({"a": js.packed(c, 16)}, {"a": 1}).shuffle(0).batch(2, seq_len=8),
}


@pytest.mark.parametrize("name", CUTTING)
def test_a_cut_is_refused_unless_the_loss_mask_hides_nothing(name, tmp_path):
    corpus = corpus_in(tmp_path, [DOCUMENT] * 6, loss_masks=[MASK] * 6)
    for view in (corpus, corpus.select([4, 1, 2]), js.concat([corpus, corpus.split([1, 1])[1]])):
        with refused("cut-answers", "from their prompts, as in document"):
            CUTTING[name](view)
    with js.allow("cut-answers"):
        CUTTING[name](corpus)
    for mask in ([1] * 8, [0] + [1] * 7, [1] * 5 + [0] * 3, [0] * 8):  # Nothing, BOS, trailing padding, and no answer.
        CUTTING[name](corpus_in(tmp_path, [DOCUMENT] * 6, loss_masks=[mask] * 6))


def test_rows_that_keep_each_conversation_whole_are_accepted(tmp_path, caplog):
    corpus = corpus_in(tmp_path, [DOCUMENT] * 6, loss_masks=[MASK] * 6)
    (
        js.windows(corpus, 8),
        js.windows(corpus, 16).batch(2, seq_len=8),
        js.packed(corpus, 7),
        js.packed(corpus, 7, block=9),
    )
    js.packed(corpus, 14).batch(2, seq_len=7), js.packed(corpus, 8).batch(6, seq_len={0: 8, 1: 4})
    js.padded(
        corpus_in(tmp_path, [DOCUMENT, [5]], loss_masks=[[0] * 8, [0]]), 8, side="left"
    )  # Prompts to generate from.
    assert not caplog.messages


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=6), st.integers(1, 20), st.booleans()
)
def test_the_refusal_agrees_with_the_rows(tmp_path, shapes, width, packs):
    """Token 100 n + i is token i of document n. A prompt of one token is taken for a BOS."""
    docs = [[100 * n + i for i in range(prompt + answer)] for n, (prompt, answer) in enumerate(shapes, 1)]
    corpus = corpus_in(tmp_path, docs, loss_masks=[[0] * prompt + [1] * answer for prompt, answer in shapes])
    layout = js.packed if packs else js.windows
    with js.allow("cut-answers"):
        rows = layout(corpus, width)
    parted = any(
        shapes[target // 100 - 1][0] > 1 and target // 100 * 100 not in row["inputs"]
        for row in rows
        for target in row["targets"][row["weights"] > 0]
    )
    with refused_if(parted, "cut-answers"):
        layout(corpus, width)


def test_a_large_corpus_is_sampled_and_one_long_conversation_in_it_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxstream.inspecting.answers._LOCAL_STRETCH", 32)
    docs, masks = [DOCUMENT] * 500, [MASK] * 500
    js.windows(corpus_in(tmp_path, docs, loss_masks=masks), 8)
    with refused("cut-answers", "as in document"):
        js.windows(corpus_in(tmp_path, docs, loss_masks=masks), 9)
    with refused("cut-answers", "some answers.*without block="):
        js.packed(corpus_in(tmp_path, docs, loss_masks=masks), 7, block=9)
    docs[321], masks[321] = [1, *DOCUMENT], [0, *MASK]
    with refused("cut-answers", "as in document 321"):
        js.packed(corpus_in(tmp_path, docs, loss_masks=masks), 7)
