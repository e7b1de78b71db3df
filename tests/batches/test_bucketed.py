import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import column, corpus_in, documents, plain, restored, state_after

IDS = {"bos_id": 1, "eos_id": 2}


def sentences(folder, lengths):
    return corpus_in(folder, [[5] * n for n in lengths], **IDS)


@pytest.mark.parametrize("stored_eos", [[], [2]])
def test_the_worked_example(tmp_path, stored_eos):
    source = corpus_in(tmp_path, [[4, 5, *stored_eos], [6, 7, 8, *stored_eos]], **IDS)
    target = corpus_in(tmp_path, [[9, 10, 11, *stored_eos], [12]], **IDS)
    batch = js.bucketed(source, target, batch_size=2, boundaries=[4], alignments=[[0, 1, 1], [2]])[0]
    assert plain(batch) == {
        "index": [1, 0],
        "encoder_lengths": [4, 3],
        "encoder_inputs": [[6, 7, 8, 2], [4, 5, 2, 0]],
        "decoder_inputs": [[1, 12, 0, 0], [1, 9, 10, 11]],
        "targets": [[12, 2, 0, 0], [9, 10, 11, 2]],
        "weights": [[1, 1, 0, 0], [1, 1, 1, 1]],
        "alignments": [[2, 3, -1, -1], [0, 1, 1, 2]],
        "mask": [True, True],
    }
    assert batch["weights"].sum() == 6 and source[batch["index"][0]].tolist()[:3] == [6, 7, 8]


@given(st.integers(0, 70), st.integers(1, 6), st.integers(1, 7), st.sampled_from([None, 3]), st.sampled_from([None, 2]))
def test_each_pair_comes_once_and_whole(tmp_path, count, buckets, size, seed, eos):
    sources, targets = documents(count, 14, 1), documents(count, 9, 2)
    stored = ([doc + [eos] * bool(eos) for doc in docs] for docs in (sources, targets))
    corpora = [corpus_in(tmp_path, docs, shard_tokens=99, **IDS) for docs in stored]
    batches = js.bucketed(*corpora, batch_size=size, num_buckets=buckets, seed=seed, pad_id=3)
    assert sorted(column(batches, "index")) == list(range(count))
    widths, real = [], 0
    for batch in map(plain, batches):
        widths.append(width := len(batch["targets"][0]))
        assert batch["encoder_lengths"] == sorted(batch["encoder_lengths"], reverse=True)
        for row, index in enumerate(batch["index"]):
            source, target = (sources[index], targets[index]) if index >= 0 else (None, None)
            filled = [[*source, 2], [1, *target], [*target, 2]] if index >= 0 else [[], [], []]
            got = [batch[name][row] for name in ("encoder_inputs", "decoder_inputs", "targets")]
            assert got == [ids + [3] * (width - len(ids)) for ids in filled]
            assert (batch["encoder_lengths"][row], sum(batch["weights"][row])) == (len(filled[0]), len(filled[2]))
            real += len(filled[0]) + len(filled[2])
    assert sorted(set(widths)) == batches.boundaries == [spec["targets"].shape[1] for spec in batches.specs]
    assert seed is not None or widths == sorted(widths)
    assert batches.fill == pytest.approx(real / max(2 * size * sum(widths), 1))


@given(st.lists(st.integers(0, 25), min_size=1, max_size=25), st.integers(1, 4))
def test_the_boundaries_have_the_least_padding(tmp_path, lengths, count):
    def slots(boundaries):
        return sum(min(b for b in boundaries if b > n) for n in lengths)

    *widths, last = sorted({n + 1 for n in lengths})
    best = min(slots([*some, last]) for some in itertools.combinations(widths, min(count - 1, len(widths))))
    chosen = js.bucketed(sentences(tmp_path, lengths), batch_size=1, num_buckets=count).boundaries
    assert len(chosen) <= count and slots(chosen) == best


def test_empty_buckets_and_empty_sentences(tmp_path):
    assert js.bucketed(sentences(tmp_path, [5, 6]), batch_size=2, boundaries=[2, 8]).boundaries == [8]
    batch = js.bucketed(sentences(tmp_path, [5, 0]), batch_size=2, boundaries=[2, 8])[0]
    assert batch["encoder_inputs"].tolist() == [[2, 0], [0, 0]] and batch["index"].tolist() == [1, -1]


def test_a_token_budget_sets_each_buckets_size(tmp_path):
    corpus = sentences(tmp_path, [3, 20, 400])
    batches = js.bucketed(corpus, tokens_per_batch=2100, boundaries=[7, 30, 512], multiple_of=4)
    assert [spec["encoder_inputs"].shape for spec in batches.specs] == [(300, 7), (68, 30), (4, 512)]
    with pytest.raises(ValueError, match=r"256 cannot hold 1 row.* 512 wide"):
        js.bucketed(corpus, tokens_per_batch=256, boundaries=[7, 512])


def test_a_seed_shuffles_records_and_steps_anew_each_epoch(tmp_path):
    batches = js.bucketed(corpus_in(tmp_path, documents(400, 30), **IDS), batch_size=8, seed=0)
    run = list(batches.repeat(2))
    first, second = run[: len(batches)], run[len(batches) :]
    assert sorted(i for batch in second for i in batch["index"] if i >= 0) == list(range(400))
    assert not {frozenset(b["index"]) for b in first} & {frozenset(b["index"]) for b in second}
    assert [b["encoder_inputs"].shape for b in first] != [b["encoder_inputs"].shape for b in second]


def test_the_endless_stream_draws_buckets_by_size(tmp_path):
    corpus = sentences(tmp_path, [1] * 30 + [6] * 10)
    batches = js.bucketed(corpus, batch_size=16, boundaries=[2, 8], seed=0, replacement=True)
    run = list(itertools.islice(batches, 2000))
    assert batches.num_steps is None and all(batch["mask"].all() for batch in run)
    assert np.mean([batch["encoder_inputs"].shape[1] == 2 for batch in run]) == pytest.approx(0.75, abs=0.03)
    assert np.bincount(np.concatenate([batch["index"] for batch in run])).min() > 600


def test_overlong_records(tmp_path, caplog):
    corpus = sentences(tmp_path, [2, 9, 3, 4])

    def rows(overlong):
        return column(js.bucketed(corpus, batch_size=1, boundaries=[4], overlong=overlong), "encoder_inputs")

    with pytest.raises(ValueError, match="2 records are longer than the last boundary, 4"):
        rows("error")
    assert rows("drop") == [[5, 5, 2, 0], [5, 5, 5, 2]] and "affects 2 records" in caplog.text
    assert rows("truncate") == [[5, 5, 2, 0], *[[5, 5, 5, 2]] * 3]
    assert rows("keep")[2:] == [[5] * 4 + [2] + [0] * 5, [5] * 9 + [2]]


def test_what_is_cut_or_dropped_is_counted(tmp_path, caplog):
    source = sentences(tmp_path, [2, 9, 3, 1])
    masks = [[1], [1, 1], [0, 0, 0, 1, 1], [0, 0, 1, 1]]
    target = corpus_in(tmp_path, [[7] * len(mask) for mask in masks], loss_masks=masks, **IDS)
    for overlong, words in {
        "truncate": "6 source tokens and 3 targets, which leaves 1 with nothing but EOS to train on;",
        "drop": "16 source tokens and 14 targets;",
    }.items():
        caplog.clear()
        js.bucketed(source, target, batch_size=1, boundaries=[4], overlong=overlong)
        (message,) = caplog.messages
        assert f"affects 3 records longer than 4, and loses {words}" in message


def test_loss_masks_that_would_be_dropped_are_refused(tmp_path, caplog):
    masked, bare = corpus_in(tmp_path, [[5, 6, 7]], loss_masks=[[0, 1, 1]], **IDS), sentences(tmp_path, [3])
    for corpora in [masked], [masked, bare]:
        with pytest.raises(ValueError, match=r'loss masks.*js.padded.*js.allow\("lost-mask"\)$'):
            js.bucketed(*corpora, batch_size=1)
    js.bucketed(corpus_in(tmp_path, [[5, 6, 7]], loss_masks=[[1, 1, 1]], **IDS), batch_size=1)
    assert js.bucketed(bare, masked, batch_size=1)[0]["weights"].tolist() == [[0, 1, 1, 1]] and not caplog.messages


@pytest.mark.usefixtures("either_gather")
def test_a_targets_own_eos_weighs_what_its_loss_mask_says(tmp_path):
    eos, source = IDS["eos_id"], sentences(tmp_path, [3, 2, 1])
    masks = [[1, 0, 0], [0, 0, 1], [1, 0]]
    target = corpus_in(tmp_path, [[5, 6, eos], [7, 8, eos], [9, 10]], loss_masks=masks, **IDS)
    expected = {5: [1, 0, 0], 7: [0, 0, 1], 9: [1, 0, 1]}  # The last has no EOS of its own.
    batch = js.bucketed(source, target, batch_size=3, num_buckets=1)[0]
    assert {
        row[0]: weights[:3].tolist() for row, weights in zip(batch["targets"], batch["weights"], strict=True)
    } == expected
    (row,) = js.packed(source, 9, target=target)
    assert {row["targets"][at]: row["weights"][at : at + 3].tolist() for at in (0, 3, 6)} == expected


@pytest.mark.parametrize("order", [{}, {"seed": 1}, {"seed": 1, "replacement": True}])
def test_unsorted_batches_hold_the_same_rows(tmp_path, order):
    corpora = [corpus_in(tmp_path, documents(75, 20, seed), **IDS) for seed in (1, 2)]
    usual, unsorted = (js.bucketed(*corpora, batch_size=8, num_buckets=3, sort=sort, **order) for sort in (True, False))
    assert plain(usual[0]) != plain(unsorted[0])
    for step in range(10):
        batch = unsorted[step]
        rows = np.argsort(-batch["encoder_lengths"], kind="stable")
        assert plain({name: array[rows] for name, array in batch.items()}) == plain(usual[step])
    with pytest.raises(ValueError, match="sort was none and is false"):
        restored(unsorted, state_after(usual, 2))


def test_parallel_files_keep_their_pairing(tmp_path):
    def prepared(name, text, **options):
        (tmp_path / name).write_text(text)
        return js.prepare(tmp_path / name, tmp_path / f"{name}.corpus", progress=False, **options)

    source, target = prepared("s", "a\n\nc\n"), prepared("t", "x\r\ny\r\n\r\n")
    batch = js.bucketed(source, target, batch_size=3)[0]
    rows = zip(batch["encoder_inputs"][:, 0].tolist(), batch["targets"][:, 0].tolist(), strict=True)
    assert set(rows) == {(ord("a"), ord("x")), (256, ord("y")), (ord("c"), 256)}
    with pytest.raises(ValueError, match="source has 3 lines and the target 2"):
        js.bucketed(source, prepared("short", "x\ny\n"), batch_size=1)
    with pytest.raises(ValueError, match="source has 3 lines and the target 4"):
        js.bucketed(source.split([1, 1])[0], prepared("long", "w\nx\ny\nz\n").split([1, 1])[0], batch_size=1)
    with pytest.raises(ValueError, match="may shift the pairing"):
        js.bucketed(source, prepared("skipped", "x\n\ny\nz\n", skip_empty=True), batch_size=1)


def test_link_files(tmp_path):
    pair, path = (sentences(tmp_path, [4, 3, 2]), sentences(tmp_path, [3, 2, 2])), tmp_path / "links"

    def aligned(text, **options):
        path.write_bytes(text.encode())
        return column(js.bucketed(*pair, batch_size=3, alignments=path, **options), "alignments")

    expected = [[1, -1, 3, 4, -1], [-1, -1, 3, -1, -1], [1, 1, 2, -1, -1]]
    assert aligned("2-0 3-2 1-0\n\n1-1 1-0\n", boundaries=[5]) == expected
    assert aligned("\ufeff2-0\t3p2 1-0 \r\n\r\n1-1 1-0", boundaries=[5]) == expected
    assert aligned("2-0 3-2 1-0\n\n1-1 1-0\n\n\n", boundaries=[5]) == expected
    assert aligned("3-0 1-1\n\n\n", boundaries=[3], overlong="truncate")[-1] == [-1, 1, 2]
    for text, message in [
        ("\n\n", "2 lines of alignments for 3"),
        ("\n\n\n\n0-0\n", "5 lines of alignments for 3"),
        ("\n0-2\n\n", "line 2 has the link 0-2"),
        ("0:1\n", "line 1 has '0:1'"),
    ]:
        with pytest.raises(js.DataError, match=message):
            aligned(text)


@pytest.mark.parametrize("first", [[], [1]])
def test_a_bos_that_delimits_the_targets_is_not_doubled(tmp_path, first):
    np.save(tmp_path / "target.npy", np.array([*first, 5, 6, 1, 7, 1], np.uint16))
    target = js.open_tokens(tmp_path / "target.npy", bos_id=1)
    batches = js.bucketed(corpus_in(tmp_path, [[9]] * 3), target, batch_size=3, boundaries=[3], eos_id=2)
    batch = batches[0]
    rows = np.argsort(batch["index"])
    assert batch["decoder_inputs"][rows].tolist() == [[1, 5, 6], [1, 7, 0], [1, 0, 0]]
    assert batch["targets"][rows].tolist() == [[5, 6, 2], [7, 2, 0], [2, 0, 0]]
    assert [batches.explain(0)[row].spans[1].tokens().tolist() for row in rows] == [[5, 6], [7], []]


def test_morphemes(tmp_path):
    (tmp_path / "text").write_text("un|do|ing do\nun|tie\n")
    vocabulary = js.Vocabulary.build(tmp_path / "text")
    corpus = js.prepare(tmp_path / "text", tmp_path / "corpus", tokenizer=vocabulary, progress=False)
    morphemes = vocabulary.morphemes("|")
    batches = js.bucketed(corpus, batch_size=3, num_buckets=1, morphemes=morphemes)
    batch = batches[0]
    assert batch["morphemes"].shape == batches.specs[0]["morphemes"].shape == (3, 3, 3)
    decoded = [morphemes.vocabulary.decode(ids) for ids in batch["morphemes"][0]]
    assert decoded == ["un do ing", "do <pad> <pad>", "<eos> <pad> <pad>"]
    assert batch["morpheme_weights"][1].tolist() == [[0.5, 0.5, 0], [1, 0, 0], [0, 0, 0]]
    assert plain(batches[0]) == plain(batch) and vocabulary.decode(corpus[1]) == "un|tie <eos>"


def test_a_step_compiles_once_for_each_shape_and_never_in_the_loop(tmp_path):
    corpus = corpus_in(tmp_path, documents(300, 30), **IDS)
    traces = []

    @jax.jit
    def step(batch):
        traces.append(batch["targets"].shape)
        return batch["weights"].sum()

    batches = js.bucketed(corpus, corpus, tokens_per_batch=256, multiple_of=4, num_buckets=5, seed=0)
    with js.Loader(batches.repeat(2)) as loader:
        compiled = {spec["targets"].shape: step.lower(spec).compile() for spec in loader.specs}
        assert len(traces) == 5
        total = sum(float(compiled[batch["targets"].shape](batch)) + float(step(batch)) for batch in loader)
    assert len(traces) == 5 and total == 4 * (corpus.num_tokens + 300)
