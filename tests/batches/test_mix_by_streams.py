"""A mixture by streams. The oracle deals each stream's rows of a source out in turn."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from jaxstream.cli.forecast import forecast
from jaxstream.definitions.definition import node_of
from tests.support import assert_same, column, numbers, refused, restored, state_after

weights_of = (
    st.lists(st.integers(0, 9), min_size=4, max_size=4).filter(any).map(lambda w: dict(zip("abcd", w, strict=True)))
)


def counting(names="abcd"):
    """Sources whose rows hold their own positions."""
    return {name: js.records(range(10**15)).repeat() for name in names}


@given(
    st.sampled_from([1, 3, 8, 40]),
    weights_of,
    st.dictionaries(st.integers(1, 12), weights_of, max_size=3),
    st.integers(0, 3),
)
def test_each_stream_reads_its_own_stream_of_each_source_within_its_shares(streams, weights, schedule, seed):
    rows = js.mix(counting(), weights, streams=streams, seed=seed, schedule=schedule, batch_size=streams)
    batches, had, due = rows.batch(streams), np.zeros((streams, 4), int), np.zeros(4)
    places = {}
    for step in range(16):
        if step in schedule:
            weights, due = schedule[step], had.copy()
        due = due + np.array(list(weights.values())) / sum(weights.values())
        batch = batches[step]
        for stream, (source, position) in enumerate(zip(batch["source_id"], batch["data"], strict=True)):
            assert position == had[stream, source] * streams + stream and weights["abcd"[source]]
            had[stream, source] += 1
            places["abcd"[source], position] = step, stream
        assert (abs(had - due) < 4).all()
    for name in "abcd":
        for position in range(0, 16 * streams, 7):
            place = places.get((name, position))
            assert batches.find(position, range(2, 16), source=name) == [place] * (place is not None and place[0] >= 2)
    seen = forecast(node_of(batches), 16, 4)["sources"]
    assert [round(source["epochs"] * 10**15) for source in seen] == had.sum(axis=0).tolist()


def test_a_batchs_shares_vary_no_more_than_independent_draws_do():
    weights = {str(rank): 1 / rank for rank in range(1, 31)}
    batches = js.mix(counting(weights), weights, streams=256).batch(256)
    counts = np.array([np.bincount(batches[step]["source_id"], minlength=30) for step in range(10**9, 10**9 + 100)])
    shares = np.array(list(weights.values())) / sum(weights.values())
    assert (counts.var(axis=0) < 1.5 * 256 * shares * (1 - shares)).all()
    assert np.allclose(counts.mean(axis=0), 256 * shares, atol=0.5)


def in_blocks(start, streams=8):
    return numbers(4000, start).shuffle_blocks(0, streams=streams, block=50).repeat()


def test_a_host_reads_only_its_own_blocks_at_any_batch_size_that_fits():
    rows = js.mix({"a": in_blocks(0), "b": in_blocks(10**4).map(dict)}, {"a": 2, "b": 1}, streams=8)
    for size, own in [(8, [3]), (16, [3, 11])]:
        values = np.concatenate([rows.batch(size).read(step, own)["x"] for step in range(300 // len(own))])
        assert all((np.diff(values[(values < 10**4) == side]) != 1).sum() <= 5 for side in (True, False))
    assert column(rows.batch(4), steps=20) == column(rows.batch(8), steps=10)


def test_a_restore_accepts_later_periods_and_sources_and_refuses_other_streams():
    def run(names="ab", streams=8, **options):
        return js.mix(counting(names), {"a": 2, "b": 1}, streams=streams, batch_size=8, **options).batch(8)

    state = state_after(run(), 10)
    later = run("abc", schedule={10: {"a": 1, "c": 1}})
    assert restored(later, state).step == 10
    assert_same(later[9], run()[9])
    for changed in (run(streams=4), run(streams=None), run(seed=1), run("abc", schedule={9: {"c": 1}})):
        with pytest.raises(ValueError, match="would differ"):
            restored(changed, state)
    alone = js.mix(counting("ab"), {"a": 1, "b": 0}, streams=8, schedule={10: {"b": 1}}, batch_size=8).batch(8)
    assert restored(alone, state_after(counting("a")["a"].batch(8), 10)).step == 10


def test_a_period_at_every_step_keeps_the_shares_or_is_refused(monkeypatch):
    monkeypatch.setattr("jaxstream.order.streammixture._KEPT_COUNTS", 2000)

    def run(weights):
        return js.mix(
            counting(weights), weights, streams=32, schedule=dict.fromkeys(range(1, 300), weights), batch_size=32
        )

    batches = run({"a": 5, "b": 2, "c": 1}).batch(32)
    late = batches[299]
    rows = list(zip(column(batches, "source_id", 300), column(batches, "data", 300), strict=True))
    assert len(set(rows)) == len(rows) and late["data"].tolist() == [position for _, position in rows[-32:]]
    assert abs(Counter(source for source, _ in rows)[2] - 1200) < 60
    with refused("starved-source", "'rare' would get 0 turns.*longer"):
        run({"a": 99, "rare": 1})


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (lambda: numbers(9), {}, "'b' ends.*repeat"),
        (lambda: in_blocks(0, 4), {}, "'b' has 4 streams, but the mixture has 8"),
        (lambda: js.mix({"c": in_blocks(0)}, {"c": 1}), {}, "'b' is a mixture with no streams"),
        (lambda: in_blocks(0), {"schedule": {3: {"a": 1}}, "batch_size": 4}, "period at 3 would begin at row 12"),
        (lambda: in_blocks(0), {"streams": 2**24}, "at most 8388608"),
    ],
)
def test_what_does_not_fit_the_streams_is_an_error(other, options, message):
    with pytest.raises(ValueError, match=message):
        js.mix({"a": in_blocks(0), "b": other()}, {"a": 1, "b": 1}, **{"streams": 8, **options})
    with pytest.raises(ValueError, match="batched already"):
        js.mix({"a": in_blocks(0).batch(8)}, {"a": 1}, streams=8)


def test_streams_are_advised_once_where_they_would_help(caplog):
    sources, weights = {name: in_blocks(0) for name in "abc"}, dict.fromkeys("abc", 1)
    js.mix(sources, weights, streams=8), js.mix(counting("abc"), weights), js.mix(sources, {"a": 1, "b": 0, "c": 0})
    js.mix({name: rows.batch(8) for name, rows in sources.items()}, weights)
    assert not caplog.messages
    js.mix(sources, weights).batch(8)[0]
    (advice,) = caplog.messages
    assert "streams=8" in advice
