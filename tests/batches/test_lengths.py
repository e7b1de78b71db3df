"""A length schedule: the oracle cuts the arrays of the long rows."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from jaxstream.cli.forecast import forecast
from jaxstream.definitions.definition import node_of
from tests.support import assert_same, column, corpus_in, documents, numbers, restored, state_after

WORDS = js.Vocabulary({f"w{i}{'@@' * (i % 3 > 0)}": i for i in range(4, 2000)})


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder, docs = tmp_path_factory.mktemp("lengths"), documents(50, 20)
    masks = [[token % 3 > 0 for token in doc] for doc in docs]
    return corpus_in(folder, docs, loss_masks=masks), corpus_in(folder, documents(40, 30, 1, eos=2), eos_id=2)


ROWS = {
    "windows": lambda a, b: js.windows(a, 12, pad_id=7, subwords=WORDS).shuffle(0),
    "delimited": lambda a, b: js.windows(b, 12, offset_seed=1).repeat(2),
    "strided": lambda a, b: js.windows(b, 12, stride=5),
    "packed": lambda a, b: js.packed(a.select(range(49, 0, -2)), 12, subwords=WORDS).repeat(1.5),
    "blocks": lambda a, b: js.packed(b, 12, block=4).shuffle_blocks(0, streams=2),
    "mixture": lambda a, b: js.mix({"a": js.packed(a, 12), "b": js.windows(b, 12)}, {"a": 1, "b": 2}, stop="all"),
}


def cut(long, length):
    """Segments and positions start again in each part. A part with nothing in it is filler."""
    parts = long["inputs"].shape[1] // length
    out = {name: a.reshape(-1, length) if a.ndim == 2 else a.repeat(parts) for name, a in long.items()}
    segments, positions = out["segment_ids"].copy(), out["positions"].copy()
    out["positions"] = np.where(segments == segments[:, :1], positions - positions[:, :1], positions)
    out["segment_ids"] = np.where(segments > 0, segments - segments[:, :1] + 1, 0)
    out["mask"] = segments.any(axis=1)
    return out | ({"source_id": np.where(out["mask"], out["source_id"], -1)} if "source_id" in out else {})


periods = st.dictionaries(
    st.integers(1, 6), st.tuples(st.integers(1, 4), st.sampled_from([1, 2, 3, 4, 6, 12])), max_size=3
)


@given(st.sampled_from(list(ROWS)), periods, st.booleans())
@pytest.mark.usefixtures("either_gather")
@js.allow("cut-answers")
def test_each_step_is_its_long_rows_cut_up(corpora, name, later, drop):
    rows, periods = ROWS[name](*corpora), {0: (2, 4), **later}
    sizes = {step: count * 12 // length for step, (count, length) in periods.items()}
    batches = rows.batch(sizes, seq_len={step: length for step, (_, length) in periods.items()}, drop_remainder=drop)
    long = rows.batch({step: count for step, (count, _) in periods.items()}, drop_remainder=drop)
    assert len(batches) == len(long)
    for step, (batch, whole) in enumerate(zip(batches, long, strict=True)):
        assert_same(batch, cut(whole, periods[max(first for first in periods if first <= step)][1]))
        assert {name: (array.shape, array.dtype) for name, array in batch.items()} in batches.specs


def test_no_target_is_lost_or_repeated_at_a_change(tmp_path):
    rows = js.windows(corpus_in(tmp_path, [range(1000)]), 16).shuffle(0)
    batches = rows.batch({0: 8, 10: 2}, seq_len={0: 4, 10: 16, 15: 8})
    assert [spec["inputs"].shape for spec in batches.specs] == [(8, 4), (2, 16), (2, 8)]
    assert sorted(np.concatenate([b["targets"][b["weights"] > 0] for b in batches])) == list(range(1, 1000))
    assert forecast(node_of(batches), len(batches), 4)["sources"][0]["tokens"] == 999


@js.allow("cut-answers")
def test_masks_fall_on_the_same_slots(corpora):
    rows, masked = ROWS["mixture"](*corpora), {"documents": [1, 4, 9, 30], "source": "b", "from_step": 0}
    for batch, long in zip(
        rows.batch(6, seq_len=4).mask_documents(**masked), rows.batch(2).mask_documents(**masked), strict=True
    ):
        assert_same(batch, cut(long, 4))


def test_a_restore_accepts_a_later_period_and_no_earlier_one(corpora):
    rows = js.windows(corpora[1], 12).shuffle(0).repeat()
    state = state_after(rows.batch(8, seq_len=3), 5)
    assert restored(rows.batch({0: 8, 5: 2}, seq_len={0: 3, 5: 12}), state).step == 5
    with pytest.raises(ValueError, match=r"seq_len\.from step 4 was none and is 12"):
        restored(rows.batch({0: 8, 4: 2}, seq_len={0: 3, 4: 12}), state)
    with pytest.raises(ValueError, match=r"seq_len\.from step 0 was 3 and is 6"):
        restored(rows.batch(8, seq_len=6), state)
    assert restored(rows.batch(4, seq_len={0: 12, 5: 6}), state_after(rows.batch(4), 5)).step == 5


SIZES, LENGTHS = {0: 8, 3: 4}, {0: 3, 3: 12}


def scheduled(corpora, batch_size, endless=True):
    sources = {name: js.windows(corpus, 12) for name, corpus in zip("ab", corpora, strict=True)}
    sources = {name: rows.repeat() if endless else rows for name, rows in sources.items()}
    return js.mix(sources, {"a": 1}, schedule={2: {"b": 1}, 5: {"a": 1}}, batch_size=batch_size)


@pytest.mark.parametrize("batch_size", [SIZES, {0: 2, 3: 4}])
@pytest.mark.parametrize(
    "build",
    [
        scheduled,
        lambda *args: scheduled(*args, endless=False).repeat(2),
        lambda *args: js.concat([scheduled(*args, endless=False)]),
    ],
)
@js.allow("cut-answers")
def test_a_mixtures_schedule_counts_steps(corpora, batch_size, build):
    batches = build(corpora, batch_size).batch(SIZES, seq_len=LENGTHS)
    assert [set(batches[step]["source_id"].tolist()) for step in range(7)] == [{0}, {0}, {1}, {1}, {1}, {0}, {0}]
    assert column(batches, "targets", 7) == column(
        scheduled(corpora, SIZES).batch(SIZES, seq_len=LENGTHS), "targets", 7
    )


@js.allow("cut-answers")
def test_a_schedule_for_other_steps_is_refused(corpora):
    with pytest.raises(ValueError, match="same size"):
        scheduled(corpora, 5).batch(SIZES, seq_len=LENGTHS)
    with pytest.raises(ValueError, match=r"give mix\(\) batch_size=\{0: 2, 3: 4\}"):
        scheduled(corpora, SIZES, endless=False).split([9, 1])[0].batch(SIZES, seq_len=LENGTHS)


def test_what_cannot_be_cut(corpora):
    rows = js.windows(corpora[1], 12)
    for other, size, seq_len, message in [
        (rows, {0: 8, 5: 6}, 3, "from step 5, 6 rows of 3 do not make whole rows of 12.*batch size of 4 or 8"),
        (rows, 2, {0: 12, 9: 3}, "from step 9, .*batch size of 4$"),
        (rows, 8, 5, "does not divide the rows' length, 12; use 4 or 6"),
        (rows, 8, {0: 12, 4: 24}, "the rows have 12; define them at 24"),
        (rows, 8, {4: 12}, "must start at step 0"),
        (rows, 8, 0, "seq_len is 0"),
        (rows.map(dict), 8, 6, "map the batches"),
        (js.windows(corpora[1], 12, lanes=4), 8, 6, "lanes"),
        (js.padded(corpora[0], 24), 8, 6, "is for windows"),
        (numbers(9), 8, 6, "is for windows"),
        (js.records({"inputs": np.ones((9, 12))}), 8, 6, "is for windows"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.batch(size, seq_len=seq_len)
