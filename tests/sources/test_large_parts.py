"""The large part of a random split is kept as the others' absence. The oracle is a selection of the same documents."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import corpus_in, documents, plain

BASES = {
    "whole": lambda corpus: corpus,
    "run": lambda corpus: corpus.split([1, 5])[1],
    "selection": lambda corpus: corpus.select(range(1, len(corpus), 2)),
    "large part": lambda corpus: corpus.split([1, 9], seed=9)[1],
}


@given(st.sampled_from(list(BASES)), st.sampled_from([None, 2]), st.integers(0, 9), st.integers(1, 30))
def test_a_large_part_is_the_selection_of_its_documents(tmp_path, base, eos, seed, width):
    docs = [
        [1000 + number, *doc] if number % 4 else doc[-1:] * bool(eos)
        for number, doc in enumerate(documents(90, 5, eos=eos))
    ]
    corpus = corpus_in(tmp_path, docs, eos_id=eos, shard_tokens=60)
    source = BASES[base](corpus)
    first, large, last = source.split([1, 14, 2], seed=seed)

    def numbers_in(part):
        return [row.documents[0] for row in js.padded(part, 9).batch(len(part)).explain(0)]

    numbers = numbers_in(large)
    selected = corpus.select(numbers)
    assert numbers == sorted(set(numbers) - {*numbers_in(first), *numbers_in(last)})
    assert len(first) + len(large) + len(last) == len(source) and large.fingerprint == selected.fingerprint
    assert [doc.tolist() for doc in large] == [docs[number] for number in numbers]
    for layout in (js.windows, js.packed):
        ours, theirs = (layout(each, width).batch(8) for each in (large, selected))
        assert list(map(plain, ours)) == list(map(plain, theirs))
        assert ours.explain(0) == theirs.explain(0)
        assert all(ours.find(number) == theirs.find(number) for number in range(0, 90, 9))


def test_memory_follows_the_small_part(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxstream.corpus.remaining._HASHED_AT_ONCE", 1000)
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint16, (5 * 10**6, 2))
    corpus = js.open_tokens(tmp_path / "a.npy")
    tracemalloc.start()
    try:
        train, held_out = corpus.split([999, 1], seed=0)
        fingerprint = train.fingerprint
        js.windows(train, 64).shuffle(0).batch(2).then(js.windows(held_out, 64).shuffle(0).batch(2), at=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(train), train.num_tokens) == (4_995_000, 9_990_000) and peak < 4 * 10**6
    assert corpus.split([999, 1], seed=0)[0].fingerprint == fingerprint != corpus.split([999, 1], seed=1)[0].fingerprint
    with pytest.raises(IndexError):
        train[len(train)]
