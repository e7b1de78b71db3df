"""Slots at the edges of pieces, worked out by hand. Most tests of rows run on the kernel alone; these run on both."""

import numpy as np
import pytest

import jaxstream as js
from tests.support import column, corpus_in

pytestmark = pytest.mark.usefixtures("either_gather")


def test_the_context_of_a_strided_window_weighs_nothing(tmp_path):
    batches = js.windows(corpus_in(tmp_path, [range(8)]), 4, stride=2).batch(3)
    assert column(batches, "weights") == [[1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 1, 0]]


def test_an_eos_that_ends_a_short_row_starts_no_segment_in_the_padding(tmp_path):
    np.save(tmp_path / "a.npy", np.array([5, 2, 6, 7, 8, 2], np.uint16))
    batches = js.windows(js.open_tokens(tmp_path, eos_id=2), 4).batch(2)
    assert column(batches, "segment_ids") == [[1, 1, 2, 2], [1, 1, 0, 0]]
    assert column(batches, "positions") == [[0, 1, 0, 1], [0, 1, 0, 0]]


def test_an_eos_that_is_added_to_a_masked_target_is_trained_on(tmp_path):
    source = corpus_in(tmp_path, [[5, 6]])
    target = corpus_in(tmp_path, [[8, 9]], loss_masks=[[1, 0]])
    batches = js.packed(source, 4, target=target, bos_id=1, eos_id=2).batch(1)
    assert column(batches, "targets") == [[8, 9, 2, 0]] and column(batches, "weights") == [[1, 0, 1, 0]]


@js.allow("cut-answers")
def test_corpora_with_and_without_loss_masks_share_a_batch(tmp_path):
    corpora = corpus_in(tmp_path, [range(7)]), corpus_in(tmp_path, [range(7)], loss_masks=[[0, 0, 1, 0, 1, 0, 0]])
    sources = {name: js.windows(corpus, 3) for name, corpus in zip("ab", corpora, strict=True)}
    batch = js.mix(sources, {"a": 1, "b": 1}).batch(4)[0]
    assert batch["weights"][batch["source_id"] == 0].tolist() == [[1, 1, 1], [1, 1, 1]]
    assert batch["weights"][batch["source_id"] == 1].tolist() == [[0, 1, 0], [1, 0, 0]]


def test_a_masked_document_leaves_the_subword_weights_too(tmp_path):
    corpus = corpus_in(tmp_path, [[6, 5, 6], [5, 6], [6, 5, 6]])
    words = js.Vocabulary({"x@@": 5, "y": 6})
    batches = js.windows(corpus, 7, subwords=words).batch(1)
    assert column(batches, "subword_weights") == [[0.5, 0.5, 0.5, 0.5, 1, 0.5, 0.5]]
    assert column(batches.mask_documents([1], from_step=0), "subword_weights") == [[0.5, 0.5, 0, 0, 0, 0.5, 0.5]]
