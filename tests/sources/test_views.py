"""A view is a corpus: the oracle is a corpus that was written with the view's documents."""

import functools
import pickle
import tracemalloc
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.storage.servers import Server
from tests.support import corpus_in, documents, listed, plain, restored, state_after

WORDS = js.Vocabulary({f"w{i}{'@@' * (i % 3 > 0)}": i for i in range(4, 2000)})
LAYOUTS = {
    "windows": lambda corpus: js.windows(corpus, 7).shuffle(0).batch(3),
    "strided": lambda corpus: js.windows(corpus, 9, stride=4, subwords=WORDS).batch(3),
    "packed": lambda corpus: js.packed(corpus, 7, seed=1).batch(3),
    "blocks": lambda corpus: js.packed(corpus, 7, seed=1, block=3).batch(3),
    "padded": lambda corpus: js.padded({"a": corpus, "b": corpus}, 8, overlong="drop").shuffle(0).batch(3),
    "pairs": lambda corpus: js.packed(corpus, 32, target=corpus, target_len=24, bos_id=1, eos_id=2).batch(2),
    "shortened": lambda corpus: js.packed(corpus, 8, block=2).batch(4, seq_len={0: 2, 2: 4}),
    "bucketed rows": lambda corpus: js.bucketed(
        rows := js.windows(corpus, 5), lengths={"inputs": [5] * len(rows)}, batch_size=3
    ),
    "buckets": lambda corpus: js.bucketed(corpus, corpus, batch_size=3, num_buckets=2, bos_id=1, eos_id=2, seed=0),
}


def run(batches):
    return [plain(batch) for batch in batches]


def written(folder, docs, masked=False, **options):
    masks = [[token % 3 > 0 for token in doc] for doc in docs] if masked else None
    return corpus_in(folder, docs, loss_masks=masks, **options)


def headerless(folder, tokens, **marks):
    folder.mkdir()
    for part, ids in enumerate(np.array_split(np.array(tokens, "<u2"), 2)):
        ids.tofile(folder / f"{part}.bin")
    return js.open_tokens(folder, dtype="uint16", **marks)


@given(data=st.data(), eos=st.sampled_from([None, 2]), masked=st.booleans(), layout=st.sampled_from(list(LAYOUTS)))
@js.allow("cut-answers", "empty")
def test_any_nesting_of_views_reads_as_its_documents_do(tmp_path_factory, data, eos, masked, layout):
    folder, texts = tmp_path_factory.mktemp("views"), documents(40, 12, eos=eos)
    corpus, other = (written(folder, part, masked, eos_id=eos, shard_tokens=40) for part in (texts[:25], texts[25:]))
    view, held, joined = corpus, list(range(25)), False
    for change in data.draw(st.lists(st.sampled_from(["indices", "mask", "part", "random", "concat"]), max_size=4)):
        if change == "indices":
            picks = data.draw(st.lists(st.integers(0, len(held) - 1), min_size=1, max_size=30))
            with js.allow("mask-as-indices"):
                view, held = view.select(picks), [held[i] for i in picks]
        elif change == "mask":
            view, held = view.select(np.arange(len(held)) % 3 != 1), [n for i, n in enumerate(held) if i % 3 != 1]
        elif change == "part" and len(held) > 3:
            with js.allow("leak"):
                view = view.split([1, 3])[1]
            held = held[-len(view) :]
        elif change == "random":
            view = view.split([3, 1], seed=5)[0]
            held = [next(n for n in held if texts[n] == doc) for doc in listed(view)]
        elif change == "concat":
            view = js.concat([view, other.select([3, 0]) if joined else other])
            held, joined = held + ([28, 25] if joined else list(range(25, 40))), True
    docs = [texts[number] for number in held]
    oracle = written(folder, docs, masked, eos_id=eos)
    assert (listed(view), view.lengths.tolist(), view.num_tokens) == (docs, list(map(len, docs)), oracle.num_tokens)
    assert [view.loss_mask(i).tolist() for i in range(len(view))] == [
        oracle.loss_mask(i).tolist() for i in range(len(docs))
    ]
    assert run(LAYOUTS[layout](pickle.loads(pickle.dumps(view)))) == run(LAYOUTS[layout](oracle))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.usefixtures("either_gather")
def test_explain_find_and_masks_use_the_whole_corpus_numbers(tmp_path, layout):
    docs, picks = documents(30, 9, shortest=2), [17, 4, 29, 4, 0, 11, 12, 23]
    view = corpus_in(tmp_path, docs, shard_tokens=40).split([0, 1])[1].select(range(29, -1, -1))
    batches = LAYOUTS[layout](view.select([29 - number for number in picks]))
    oracle = LAYOUTS[layout](corpus_in(tmp_path, [docs[number] for number in picks]))
    for step in range(len(batches)):
        for row, same in zip(batches.explain(step), oracle.explain(step), strict=True):
            assert [span.document for span in row.spans] == [picks[span.document] for span in same.spans]
            for span in row.spans:
                assert span.tokens().tolist() == docs[span.document][span.start : span.stop] and span.files
    assert batches.find(4) == sorted({*oracle.find(1), *oracle.find(3)}) != []
    assert (batches.find(29), batches.find(5)) == (oracle.find(2), [])
    masked = batches.mask_documents([4, 5, 29], from_step=0)
    assert run(masked) == run(oracle.mask_documents([1, 2, 3], from_step=0)) != run(batches)
    assert {s.document for step in range(len(masked)) for r in masked.explain(step) for s in r.spans if s.masked} == {
        4,
        29,
    }
    with pytest.raises(ValueError, match="masked"):
        restored(batches, state_after(masked, len(masked)))
    with pytest.raises(IndexError, match="below 30"):
        batches.find(30)


def test_a_selection_keeps_its_order_and_a_plain_split_its_own_numbers(tmp_path):
    corpus = corpus_in(tmp_path, [[10, 11], [12], [13, 14, 15], [16, 17]])

    def named(view):
        return js.windows(view, 16).batch(1).explain(0)[0].documents

    assert listed(corpus.select([2, 0])) == [[13, 14, 15], [10, 11]] and named(corpus.select([2, 0])) == [2, 0]
    later = corpus.split([1, 1])[1]
    assert (named(later), named(later.select([1, 0])), named(corpus.select([3, 2]).split([1, 1])[1])) == (
        [0, 1],
        [3, 2],
        [2],
    )


def test_a_random_split_holds_whole_documents_out(tmp_path):
    docs = documents(100, 9, shortest=1)
    corpus, resharded = corpus_in(tmp_path, docs), corpus_in(tmp_path, docs, shard_tokens=30)
    train, held = map(listed, corpus.split([9, 1], seed=0))
    assert (len(train), len(held)) == (90, 10) and sorted(train + held) == docs
    assert (train, held) == (sorted(train), sorted(held)) == tuple(map(listed, resharded.split([0.9, 0.1], seed=0)))
    assert held != docs[90:] and held != listed(corpus.split([9, 1], seed=1)[1])
    counts = np.bincount([docs.index(d) for seed in range(60) for d in listed(corpus.split([3, 1], seed=seed)[1])])
    assert len(counts) == 100 and counts.min() > 3 and counts.max() < 29
    nothing = corpus.split([1, 0], seed=0)[1]
    assert [len(nothing), nothing.num_tokens, len(js.windows(nothing, 4)), len(js.packed(nothing, 4))] == [0] * 4


def test_the_copies_of_a_document_fall_in_one_part(tmp_path):
    corpus = corpus_in(tmp_path, [[number] for number in range(20)])
    train, held = (np.ravel(listed(p)) for p in js.concat([corpus, corpus.select(range(10))]).split([3, 1], seed=0))
    assert (len(set(train)), len(set(held)), len(train) + len(held)) == (15, 5, 30)


def test_a_split_that_would_part_the_copies_of_a_document_is_refused(tmp_path):
    corpus = corpus_in(tmp_path, [[number] for number in range(4)])
    twice = js.open_tokens([corpus.name, corpus.name])
    for repeated, seed in [(js.concat([corpus, corpus.select([1])]), None), (twice, None), (twice, 0)]:
        with pytest.raises(ValueError, match=r'allow\("leak"\)'):
            repeated.split([3, 1], seed=seed)
        with js.allow("leak"):
            assert len(repeated.split([3, 1], seed=seed)) == 2
    assert list(map(listed, corpus.select([2, 2, 0, 3]).split([3, 1]))) == [[[2], [2], [0]], [[3]]]


def test_the_documents_are_the_fingerprint(tmp_path):
    corpus = corpus_in(tmp_path, documents(20, 9, shortest=2))
    even = corpus.select(range(0, 20, 2))
    assert even.fingerprint == corpus.select(np.arange(20) % 2 == 0).fingerprint
    assert even.select([1, 3]).fingerprint == corpus.select(np.array([2, 6], np.uint8)).fingerprint
    other = corpus_in(tmp_path, documents(20, 9, seed=1))
    views = [corpus, even, corpus.select([2, 6]), corpus.select([6, 2]), js.concat([corpus, other])]
    views += [js.concat([other, corpus]), js.concat([corpus, corpus]), other.select([2, 6])]
    assert len({view.fingerprint for view in views}) == len(views)
    state = state_after(js.packed(views[2], 4).batch(1), 1)
    assert restored(js.packed(js.open_tokens(corpus.name).select([2, 6]), 4).batch(1), state).step == 1
    with pytest.raises(ValueError, match="data fingerprint"):
        restored(js.packed(views[3], 4).batch(1), state)


@pytest.mark.parametrize(
    ("selection", "error", "message"),
    [
        ([0, 5], IndexError, "below 5, but one is 5"),
        ([-1], IndexError, "at least 0 and below 5, but one is -1"),
        ([True] * 4, ValueError, "got 4 booleans, but there are 5 documents"),
        ([0.0, 1.0], TypeError, "not values of type float64"),
        (["1"], TypeError, "integer indices"),
        ([], ValueError, "leaves none of the 5"),
        (range(0), ValueError, "leaves none of the 5"),
        ([False] * 5, ValueError, "leaves none of the 5"),
        (np.nonzero([1, 1, 0, 0, 0]), ValueError, r"shape \(1, 2\)"),
        (3, TypeError, "flat list"),
        ({1, 2}, TypeError, "sorted"),
        (slice(2), TypeError, "range"),
        (np.ma.array([True] * 5, mask=[1, 0, 0, 0, 0]), ValueError, "masked entries"),
    ],
)
def test_bad_selections(tmp_path, selection, error, message):
    with pytest.raises(error, match=message):
        corpus_in(tmp_path, documents(5, 3)).select(selection)


def test_a_selection_is_copied(tmp_path):
    corpus, picks = corpus_in(tmp_path, [[5], [6], [7]]), np.array([2, 1], np.uint32)
    view = corpus.select(picks)
    picks[:] = 0
    assert listed(view) == listed(corpus.select(n for n in (2, 1))) == [[7], [6]]


def test_zeros_and_ones_in_place_of_booleans_are_refused(tmp_path):
    def corpus(count):
        return corpus_in(tmp_path, [[number] for number in range(count)])

    for count, mask in [(4, [0, 0, 1, 1]), (3, [0, 0, 0]), (2, [1, 1]), (30, np.arange(29, dtype="u1") % 2)]:
        with pytest.raises(ValueError, match=r'are 0 or 1.*pass booleans.*allow\("mask-as-indices"\)'):
            corpus(count).select(mask)
    for count, indices in [(2, [1, 0]), (1, [0]), (4, [0, 1, 1]), (30, [0] * 40), (2, [0, 1] * 20), (3, [0, 0, 2])]:
        assert np.ravel(listed(corpus(count).select(indices))).tolist() == indices


def test_what_is_made_from_a_corpus_remembers_what_it_was_allowed(tmp_path):
    with js.allow("mask-as-indices"):
        corpus = corpus_in(tmp_path, [[5], [6], [7], [8]])
    for made in (corpus, corpus.select(range(4)), corpus.split([1, 0])[0], pickle.loads(pickle.dumps(corpus))):
        assert listed(made.select([0, 0, 1, 1])) == [[5], [5], [6], [6]]


def test_a_view_takes_at_most_16_bytes_a_document(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((2_000_000, 2), np.uint8))
    corpus = js.open_tokens(tmp_path / "rows.npy")
    for selection in (np.arange(len(corpus)) % 2 == 0, np.arange(len(corpus), 0, -2) - 1):
        tracemalloc.start()
        view = corpus.select(selection)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held <= 16 * len(view) and view.num_tokens == 2_000_000


@pytest.mark.parametrize("marks", [{"eos_id": 2}, {"bos_id": 1}])
@pytest.mark.usefixtures("either_gather")
def test_a_document_without_its_delimiter_stays_one_wherever_it_goes(tmp_path, marks):
    docs = [[10, 11, 2], [12, 2], [13, 14]] if "eos_id" in marks else [[10, 11], [1, 12], [1, 13, 14]]
    one, two = (headerless(tmp_path / name, np.concatenate(docs), **marks) for name in ("one", "two"))
    for view, held in [
        (one.select([2, 0, 1]), [2, 0, 1]),
        (one.select([0, 2]), [0, 2]),
        (js.concat([one, two]), [0, 1, 2] * 2),
        (js.concat([one, two]).select([3, 1, 5]), [0, 1, 2]),
        (js.concat([one, two]).split([1, 2])[1], [2, 0, 1, 2]),
    ]:
        oracle = corpus_in(tmp_path, [docs[number] for number in held], eos_id=marks.get("eos_id"))
        assert listed(view) == listed(oracle)
        for layout in ("strided", "blocks"):
            assert run(LAYOUTS[layout](view)) == run(LAYOUTS[layout](oracle))
        bare = corpus_in(tmp_path, [[token for token in docs[number] if token != 1] for number in held])
        ids = {"batch_size": 9, "num_buckets": 1, "bos_id": 1, "eos_id": 2}
        with js.allow("unpaired"):
            assert run(js.bucketed(oracle, view, **ids)) == run(js.bucketed(oracle, bare, **ids))


def test_joined_corpora_number_their_documents_through_the_distinct_ones(tmp_path):
    a, b = corpus_in(tmp_path, [[10, 11], [12, 13], [14, 15]]), corpus_in(tmp_path, [[70_000, 21], [22, 23]])

    def named(*parts):
        return [span.document for span in js.windows(js.concat(parts), 32).batch(1).explain(0)[0].spans]

    assert named(a, b) == [0, 1, 2, 3, 4] and js.concat([a, b]).dtype == np.uint32
    assert named(a.select([2]), b.split([1, 1])[1]) == [2, 4]
    assert named(a, js.open_tokens(a.name).select([1])) == [0, 1, 2, 1]
    assert named(b, js.concat([a, b])) == [0, 1, 2, 3, 4, 0, 1]
    assert (
        listed(js.concat([corpus_in(tmp_path, []), b, corpus_in(tmp_path, [])])) == listed(js.concat([b])) == listed(b)
    )


def test_kept_fields_follow_views_and_joins(tmp_path):
    def prepared(name, ids):
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"text": "line {n}", "id": {n}}}\n' for n in ids))
        return js.prepare(tmp_path / f"{name}.jsonl", tmp_path / name, keep="id", workers=1)

    a, b = prepared("a", range(10, 16)), prepared("b", range(20, 24))
    both = js.concat([b.select([3, 0]), a.split([1, 1])[1], b.select([1])])
    assert both.kept["id"].tolist() == [23, 20, 13, 14, 15, 21]
    assert both.select(both.kept["id"] % 2 == 1).kept["id"].tolist() == [23, 13, 15, 21]


def test_windows_over_joined_files_need_no_scan(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))
    both = js.concat([headerless(tmp_path / name, [5, 6, 2, 7, 2], eos_id=2) for name in "ab"])
    batches = js.windows(both, 9).batch(1)
    assert batches.then(batches)[0]["segment_ids"].tolist() == [[1, 1, 1, 2, 2, 3, 3, 3, 4]]
    assert not list((tmp_path / "cache").rglob("*.*"))


def test_corpora_that_cannot_be_joined(tmp_path):
    one = corpus_in(tmp_path, [[5, 2]], eos_id=2)
    for parts, error, message in [
        ([one, corpus_in(tmp_path, [[5, 3]], eos_id=3)], ValueError, "eos_id is 2 in .* and 3 in"),
        ([one, written(tmp_path, [[5]], masked=True)], ValueError, "has a loss mask .* concat their rows"),
        ([one, js.windows(one, 2)], TypeError, "part 1 is .*Rows"),
        ([], ValueError, "nothing to concat"),
        (one, TypeError, r"concat\(\[a, b\]\)"),
    ]:
        with pytest.raises(error, match=message):
            js.concat(parts)


@pytest.mark.parametrize("view", [lambda corpus: corpus, lambda corpus: corpus.select([1])])
def test_concat_nests_to_a_limit_and_then_names_the_call_that_gives_the_same_corpus(tmp_path, view):
    parts = []
    for number in range(202):
        np.save(tmp_path / f"{number}.npy", [[number], [number + 1]])
        parts.append(view(js.open_tokens(tmp_path / f"{number}.npy")))
    nested = functools.reduce(lambda one, other: js.concat([one, other]), parts[:201])
    assert nested.fingerprint == js.concat(parts[:201]).fingerprint
    with pytest.raises(ValueError, match=r"nested more than 200 deep.*concat them once"):
        js.concat([nested, parts[201]])


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("eos", [None, 2])
def test_views_of_remote_files(tmp_path, eos):
    docs = documents(60, 20, eos=eos)
    js.write_tokens(tmp_path / "far", docs[:40], shard_tokens=150, eos_id=eos)
    near = corpus_in(tmp_path, docs[40:], eos_id=eos)
    with Server(tmp_path) as server:
        far, local = (
            js.concat([js.open_tokens(place).select(range(39, 0, -2)), near]).split([3, 1], seed=0)[0]
            for place in (f"{server.url}/far", tmp_path / "far")
        )
        assert far.fingerprint == local.fingerprint and far.lengths.tolist() == local.lengths.tolist()
        for layout in LAYOUTS.values():
            assert run(islice(layout(far), 6)) == run(islice(layout(local), 6))
