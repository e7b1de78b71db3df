import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.rows.test_packed import pairs_in, pairs_of
from tests.sources.test_formats import written
from tests.storage.servers import Server
from tests.support import command, corpus_in, documents, plain, restored, state_after


def segments(rows):
    """Each segment's tokens."""
    return [
        [*row["inputs"][own].tolist(), int(row["targets"][own][-1])]
        for row in rows
        for own in (row["segment_ids"] == number for number in range(1, row["segment_ids"].max() + 1))
    ]


def bare(folder, docs, **marks):
    tokens = np.array([token for doc in docs for token in doc], "<u4")
    for number, part in enumerate(np.array_split(tokens, 3)):
        part.tofile(folder / f"{number}.bin")
    return js.open_tokens(folder / "*.bin", dtype="uint32", **marks)


@given(st.integers(0, 40), st.sampled_from([2, 9, 40, 400]), st.integers(1, 9), st.integers(2, 6), st.booleans())
@js.allow("cut-answers")
def test_every_pair_comes_once_an_epoch_with_its_loss_mask(tmp_path, count, longest, width, block, shuffled):
    docs = documents(count, longest, seed=width)
    masks = [[token % 3 > 0 for token in doc] for doc in docs]
    rows = js.packed(corpus_in(tmp_path, docs, loss_masks=masks, shard_tokens=300), width, block=block, seed=1)
    epochs = (rows.shuffle_blocks(0, streams=3) if shuffled else rows).batch(64).repeat(2)
    for first in (0, len(epochs) // 2):
        found = pairs_in(epochs[first + step] for step in range(len(epochs) // 2))
        assert found == [pair for pair in pairs_of(docs) if pair[1] % 3]
    assert sorted(pair for tokens in segments(rows) for pair in pairs_of([tokens])) == pairs_of(docs)
    assert rows.lost == {"documents": 0, "targets": 0}


@pytest.mark.parametrize("longest", [7, 900])
@pytest.mark.parametrize("leads", [False, True])
def test_delimiters_give_the_rows_that_an_index_gives(tmp_path, longest, leads):
    docs = [[2, *doc] if leads else [*doc, 2] for doc in documents(40, longest)]
    scanned = bare(tmp_path, docs, **{"bos_id" if leads else "eos_id": 2})
    one, other = (js.packed(corpus, 4, block=5).batch(50) for corpus in (scanned, corpus_in(tmp_path, docs)))
    assert [plain(batch) for batch in one] == [plain(batch) for batch in other]


@pytest.mark.parametrize("name", ["megatron", "datatrove", "npy", "dolma", "llm.c"])
def test_every_format(tmp_path, name):
    _, options = written(tmp_path, name, 30)
    corpus = js.open_tokens(tmp_path, **options)
    assert pairs_in(js.packed(corpus, 8, block=4).batch(16)) == pairs_of(doc.tolist() for doc in corpus) != []


def test_a_long_document_is_split_at_every_row_of_its_targets(tmp_path):
    docs = [range(10, 13), range(100, 121), range(200, 203)]
    found = sorted(segments(js.packed(corpus_in(tmp_path, docs), 4, block=2)))
    assert found == [[10, 11, 12], *(list(range(start, start + 5)) for start in range(100, 120, 4)), [200, 201, 202]]


def test_web_like_lengths_fill_the_rows_and_are_rarely_cut(tmp_path):
    lengths = np.random.default_rng(0).lognormal(6.2, 1.0, 8000).astype(int) + 2
    rows = js.packed(corpus_in(tmp_path, (np.arange(n) for n in lengths)), 2048, block=256)
    batches = list(rows.batch(256))
    fill = np.concatenate([batch["weights"][batch["mask"]] for batch in batches]).mean()
    assert fill >= 0.994 and rows.fill == pytest.approx(fill) and sum(b["mask"].sum() for b in batches) == len(rows)
    # A token is its place in its document, so a segment that starts off the grid of rows is the rest of a cut piece.
    cut = sum(((b["positions"] == 0) & (b["segment_ids"] > 0) & (b["inputs"] % 2048 > 0)).sum() for b in batches)
    assert cut < 0.001 * (lengths <= 2049).sum()


def test_a_trillion_tokens_with_no_delimiter_start_at_once_and_build_no_index(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSTREAM_CACHE", str(tmp_path / "cache"))
    with open(tmp_path / "a.bin", "wb") as sparse:
        sparse.truncate(2 * 10**12)
    rows = js.packed(js.open_tokens(tmp_path / "a.bin", dtype="uint16", eos_id=2), 2048, block=256)
    batches = rows.shuffle_blocks(0, streams=4).repeat().batch(4)
    assert batches[10**9]["weights"].mean() >= 0.75 and 0.99 < rows.fill < 1
    assert restored(batches, state_after(batches, 10**9)).step == 10**9 and not (tmp_path / "cache").exists()


@js.allow("leak")
def test_each_stream_reads_one_block_and_epochs_differ(tmp_path):
    rows = js.packed(corpus_in(tmp_path, documents(900, 12)), 8, block=6)
    for part in (rows, rows.map(dict), rows.split([1, 7])[1]):
        epochs = part.shuffle_blocks(0, streams=4).batch(4).repeat(2)
        first = np.stack([epochs[step]["inputs"] for step in range(6)], axis=1)
        assert all(np.ptp(stream[stream > 0]) <= 6 * 8 for stream in first)
        assert plain(epochs[0]) != plain(epochs[len(epochs) // 2])


@pytest.mark.parametrize("part", [0, 1])
@js.allow("leak")
def test_sequences_of_such_rows_reach_the_partial_blocks_at_both_ends(tmp_path, part):
    rows = js.packed(corpus_in(tmp_path, documents(90, 12)), 8, block=6).split([2, 3])[part]
    tagged = rows.map(lambda row: {"sum": row["inputs"].sum(), "group": row["inputs"][0] % 2})
    groups = np.array([row["group"] for row in tagged])
    expected = [row["sum"].tolist() for row in js.sequences(tagged, 2, group=groups)]
    assert [row["sum"].tolist() for row in js.sequences(tagged, 2, group="group")] == expected
    pairs = js.sequences(tagged, 2)
    shuffled = pairs.shuffle_blocks(0, streams=2)
    assert sorted(row["sum"].tolist() for row in shuffled) == sorted(row["sum"].tolist() for row in pairs)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("delimited", [True, False])
@js.allow("cut-answers")
def test_a_store_is_asked_for_each_block_once(tmp_path, delimited):
    docs = documents(9000, 60, eos=2)
    masks = [[token % 3 > 0 for token in doc] for doc in docs]
    near = js.write_tokens(tmp_path / "c", docs, eos_id=2 if delimited else None, loss_masks=masks)
    with Server(tmp_path) as server:
        far, local = (
            js.packed(corpus, 64, block=256).shuffle_blocks(0, streams=4).batch(4)
            for corpus in (js.open_tokens(f"{server.url}/c"), near)
        )
        assert all(plain(a) == plain(b) for a, b in zip(far, local, strict=True))
        assert server.requests < len(far) / 8 and server.sent < 1.2 * 5 * near.num_tokens


def test_the_plan_says_that_it_estimates(tmp_path, monkeypatch):
    js.write_tokens(tmp_path / "c", documents(300, 12))
    (tmp_path / "blocks.py").write_text(
        "import jaxstream as js\nrun = js.packed(js.open_tokens('c'), 8, block=4).batch(4)"
    )
    monkeypatch.chdir(tmp_path)
    assert "packed (estimated)" in command("plan", "blocks.py:run").stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 1}, "block is 1; it must be at least 2"),
        ({"block": 4, "overlong": "drop"}, "overlong='drop' needs a pass"),
    ],
)
def test_what_blocks_cannot_do_is_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        js.packed(corpus_in(tmp_path, [range(9)]), 4, **options)
