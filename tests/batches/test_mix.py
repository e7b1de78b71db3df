from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import column, corpus_in, numbers, restored, state_after


class Counting:
    """As good as endless, and each record is its own position."""

    def __len__(self):
        return 2**62

    def __getitem__(self, index):
        return {"x": index}


def named(values):
    return {f"s{i}": value for i, value in enumerate(values)}


def drawn(rows, count):
    batch = rows.batch(count)[0]
    return batch["source_id"][batch["mask"]], batch["x"][batch["mask"]]


def assert_in_order(sources, values):
    assert all(values[sources == s].tolist() == list(range((sources == s).sum())) for s in set(sources.tolist()))


def test_a_rare_source_gets_its_exact_share():
    rows = js.mix(named([numbers(100).repeat()] * 2), named([0.999, 0.001]))
    assert np.bincount(drawn(rows, 10_000)[0]).tolist() == [9990, 10]


@pytest.mark.parametrize("seed", [None, 1])
def test_counts_stay_within_two_for_hundreds_of_uneven_sources(seed):
    weights = 10 ** np.random.default_rng(0).uniform(-6, 0, 300)
    sources, values = drawn(js.mix(named([numbers(50_000)] * 300), named(weights), seed=seed), 49_152)
    assert_in_order(sources, values)
    ends = np.arange(1, 49_153) if seed is None else np.arange(4096, 49_153, 4096)
    for source, share in enumerate(weights / weights.sum()):
        assert np.abs(np.cumsum(sources == source)[ends - 1] - ends * share).max() < 2


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=8), st.integers(2**30, 2**55))
def test_counts_are_exact_at_far_positions(weights, step):
    batch = js.mix(named([js.records(Counting())] * len(weights)), named(weights)).batch(16)[step]
    for row, (source, count) in enumerate(zip(batch["source_id"].tolist(), batch["x"].tolist(), strict=True)):
        assert abs(count - Fraction((step * 16 + row) * weights[source], sum(weights))) < 2


def test_a_seed_makes_it_look_like_independent_draws():
    sources = drawn(js.mix(named([numbers(99).repeat()] * 2), named([1, 1]), seed=0), 80_000)[0].reshape(-1, 8)
    assert np.abs(sources.mean(axis=0) - 0.5).max() < 0.02
    assert sources.sum(axis=1).var() == pytest.approx(2, rel=0.06)


def test_each_half_of_a_batch_gets_both_sources():
    batches = js.mix(named([numbers(99).repeat()] * 2), named([1, 1])).batch(8)
    assert [set(batches.read(3, rows)["source_id"]) for rows in (range(4), range(4, 8))] == [{0, 1}] * 2


sized = st.lists(st.tuples(st.integers(1, 40) | st.integers(1, 6000), st.integers(1, 9)), min_size=1, max_size=5)


@given(sized, st.sampled_from([None, 5]))
def test_stopping(parts, seed):
    sizes, weights = zip(*parts, strict=True)
    rows = named(map(numbers, sizes))
    unbounded = drawn(js.mix({name: r.repeat() for name, r in rows.items()}, named(weights)), sum(sizes) + 1)[0]
    first_over = min(np.append(np.flatnonzero(unbounded == s)[size:], 10**9)[0] for s, size in enumerate(sizes))
    for stop, length in (("first", first_over), ("all", sum(sizes))):
        mixture = js.mix(rows, named(weights), stop=stop, seed=seed)
        sources, values = drawn(mixture, 40_000)
        assert len(mixture) == len(sources) == length
        assert_in_order(sources, values)
    assert np.bincount(sources).tolist() == list(sizes)


def test_an_endless_source_carries_on_when_the_mixture_repeats():
    mixture = js.mix({"a": numbers(3), "b": numbers(100).repeat()}, {"a": 1, "b": 1})
    sources, values = drawn(mixture.repeat(3), 99)
    assert values[sources == 0].tolist() == [0, 1, 2] * 3
    assert values[sources == 1].tolist() == list(range(len(mixture) * 3 - 9))
    assert js.mix({"a": numbers(3), "b": numbers(9).repeat()}, {"a": 1, "b": 1}, stop="all").batch(2).num_steps is None


@pytest.mark.parametrize("seed", [None, 2])
@pytest.mark.parametrize("period", [7, 9])
def test_a_period_and_a_source_can_be_added_on_restore(seed, period):
    sources = {"a": numbers(9000), "b": numbers(9000)}
    before = js.mix(sources, {"a": 1, "b": 1}, seed=seed).batch(8)
    later = {period: {"a": 1, "c": 3}}
    after = js.mix({**sources, "c": numbers(9000)}, {"a": 1, "b": 1}, seed=seed, schedule=later, batch_size=8).batch(8)
    assert restored(after, state_after(before, 7)).step == 7
    assert column(after, steps=period) == column(before, steps=period)
    ids = np.array(column(after, "source_id", 700))
    assert_in_order(ids, np.array(column(after, steps=700)))
    assert np.bincount(ids[period * 8 :][:4096]).tolist() == [1024, 0, 3072]
    with pytest.raises(ValueError, match=rf"from position {period * 8}.*schedule=\{{{period + 1}: .*repeat or skip"):
        restored(after, state_after(before, period + 1))


def test_changing_the_past_is_refused():
    a, b = numbers(99).repeat(), numbers(99, 100).repeat()
    state = state_after(js.mix({"a": a, "b": b}, {"a": 1, "b": 1}).batch(4), 5)
    assert restored(js.mix({"a": a, "b": b}, {"a": 50, "b": 50}).batch(4), state).step == 5
    with pytest.raises(ValueError, match=r"weights\.a was 0\.5 and is 0\.75"):
        restored(js.mix({"a": a, "b": b}, {"a": 3, "b": 1}).batch(4), state)
    with pytest.raises(ValueError, match="source_id was 0 and is 1"):
        restored(js.mix({"b": b, "a": a}, {"a": 1, "b": 1}).batch(4), state)
    with pytest.raises(ValueError, match=r"sources\.b\.data fingerprint"):
        restored(js.mix({"a": a, "b": a}, {"a": 1, "b": 1}).batch(4), state)


def test_periods_follow_a_batch_size_ramp():
    sizes, sources = {0: 2, 3: 8}, {"a": numbers(99), "b": numbers(99)}
    rows = js.mix(sources, {"a": 1}, schedule={5: {"b": 1}}, batch_size=sizes)
    assert [set(rows.batch(sizes)[step]["source_id"]) for step in (4, 5)] == [{0}, {1}]
    with pytest.raises(ValueError, match="same size"):
        rows.batch(8)


def test_batches_mix_step_by_step():
    sources = {"a": numbers(99).batch(4), "b": numbers(99).batch(4)}
    run = list(js.mix(sources, {"a": 3, "b": 1}, schedule={8: {"b": 1}}))
    assert [batch["source_id"].tolist() for batch in run[:12]].count([1] * 4) == 2 + 4
    assert [x for batch in run if batch["source_id"][0] for x in batch["x"][batch["mask"]]] == list(range(99))


def test_sources_that_disagree_are_named(tmp_path):
    corpus, two = corpus_in(tmp_path, [range(50)]), {"a": 1, "b": 1}
    for other, message in [
        (numbers(0), "source 'b' is empty"),
        (js.records({"y": [1]}), "source 'a' has the field 'x', and source 'b' does not"),
        (js.records({"x": [0.5]}), r"field 'x' is float64\[\] in source 'b'"),
        (numbers(4).batch(2), "'a' and 'b' must both be rows or both be batches"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            js.mix({"a": numbers(4), "b": other}, two)
    with pytest.raises(ValueError, match=r"field 'inputs' is int32\[8\] in source 'b'"):
        js.mix({"a": js.windows(corpus, 4), "b": js.windows(corpus, 8)}, two)
    for weights, message in [
        ({"a": 1}, "'b' has no weight"),
        ({**two, "c": 1}, "'c'"),
        ({"a": -1, "b": 2}, "negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            js.mix({"a": numbers(4), "b": numbers(4)}, weights)


def test_token_sources_are_read_together_without_change(tmp_path):
    corpora = [corpus_in(tmp_path, [range(s, s + n) for n in (3, 9, 1, 14)]) for s in (10, 50, 100)]
    sources = named([js.windows(corpora[0], 5), js.packed(corpora[1], 5), js.windows(corpora[2], 5, stride=2)])
    batch = js.mix(sources, named([1, 1, 1]), stop="all").batch(64)[0]
    for number, source in enumerate(sources.values()):
        for name, alone in source.batch(len(source))[0].items():
            assert batch[name][batch["source_id"] == number].tolist() == alone.tolist()


def test_a_users_own_source_id_is_not_overwritten():
    with pytest.raises(ValueError, match="source 'a' has a field 'source_id'"):
        js.mix({"a": js.records({"source_id": [7]})}, {"a": 1})


def test_a_run_whose_later_stage_is_a_mixture_can_be_mixed():
    inner = js.mix({"a": numbers(8), "b": numbers(12)}, {"a": 1, "b": 1}).batch(4)
    staged = numbers(20).batch(4).then(inner, at=2)
    mixture = js.mix({"staged": staged, "plain": numbers(40).batch(4)}, {"staged": 1, "plain": 1})
    own = [batch["x"].tolist() for batch in mixture if batch["source_id"][0] == 0]
    assert own == [batch["x"].tolist() for batch in staged]
