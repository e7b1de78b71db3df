"""Skips, masks, ramps and stages, and the one rule that governs restores."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxstream as js
from tests.support import column, corpus_in, documents, numbers, plain, restored, state_after


@given(st.lists(st.integers(0, 19) | st.builds(range, st.integers(0, 19), st.integers(0, 20)), max_size=4))
def test_skipped_steps_leave_the_rest_in_order(skips):
    batches = numbers(40).shuffle(0).batch(2)
    gone = {step for entry in skips for step in (entry if isinstance(entry, range) else [entry])}
    expected = [plain(batch) for step, batch in enumerate(batches) if step not in gone]
    assert [plain(batch) for batch in batches.skip(skips)] == expected


@given(st.sets(st.integers(0, 19), max_size=8), st.sets(st.integers(0, 11), max_size=8))
def test_a_second_skip_counts_the_steps_that_the_first_left(first, second):
    batches = numbers(20).batch(1)
    left = [step for step in range(20) if step not in first]
    left = [step for place, step in enumerate(left) if place not in second]
    twice, once = batches.skip(first).skip(second), batches.skip(set(range(20)) - set(left))
    assert column(twice) == left
    assert restored(twice, state_after(once, len(left))).step == len(left)


def test_a_huge_skip_costs_nothing():
    batches = numbers(40).shuffle(0).repeat().batch(2)
    assert plain(batches.skip(range(3, 10**15))[3]) == plain(batches[10**15])


@pytest.mark.parametrize("make", [js.windows, js.packed])
def test_masking_removes_a_documents_pairs_and_nothing_else(tmp_path, make):
    docs = documents(30, 25, shortest=3)
    batches = make(corpus_in(tmp_path, docs), 8).shuffle(0).batch(4).repeat(3)
    masked, theirs = batches.mask_documents([4, 17], from_step=9), docs[4] + docs[17]
    for step, expected in enumerate(batches):
        if step >= 9:
            expected["weights"][np.isin(expected["inputs"], theirs) | np.isin(expected["targets"], theirs)] = 0
        assert plain(masked[step]) == plain(expected)
    step, row = masked.find(17)[-1]
    assert {span.document for span in masked.explain(step)[row].spans if span.masked} - {4} == {17}


def test_after_a_map_a_masked_document_takes_its_whole_row(tmp_path):
    rows = js.packed(corpus_in(tmp_path, [[1, 2, 3], [4, 5], [6, 7, 8, 9]]), 3)
    backwards = rows.map(lambda row: {name: array[::-1] for name, array in row.items()})
    batch = backwards.batch(2).mask_documents([1], from_step=0)[0]
    assert batch["targets"][batch["weights"] > 0].tolist() == [9, 8, 7]


def test_a_masked_record_or_pair_loses_its_row(tmp_path):
    sources = {"a": numbers(4), "b": numbers(4, 10)}
    mixture = js.mix(sources, {"a": 1, "b": 1}).batch(2)
    assert sorted(column(mixture.mask_documents([1, 2], from_step=0, source="b"))) == [0, 1, 2, 3, 10, 13]
    with pytest.raises(ValueError, match=r"use one of \['a', 'b'\]"):
        mixture.mask_documents([1], from_step=0)
    with pytest.raises(IndexError, match="one is 4"):
        mixture.find(4, source="a")
    corpus = corpus_in(tmp_path, [[5, 6], [7]], bos_id=1, eos_id=2)
    batch = js.bucketed(corpus, corpus, batch_size=2, num_buckets=1).mask_documents([0], from_step=0)[0]
    assert batch["mask"].tolist() == [False, True] and batch["weights"].sum(axis=1).tolist() == [0, 2]


def test_a_ramp_keeps_the_row_order():
    rows = numbers(50).shuffle(0).repeat(2)
    ramp = rows.batch({0: 2, 3: 8, 5: 16, 999: 32})
    assert column(ramp) == column(rows.batch(7))
    assert [len(batch["x"]) for batch in ramp] == [2, 2, 2, 8, 8, 16, 16, 16, 16, 16]
    assert [spec["x"].shape for spec in ramp.specs] == [(2,), (8,), (16,)]
    with pytest.raises(ValueError, match="start at step 0"):
        rows.batch({1: 2})


def test_stages():
    first, later = numbers(9).repeat().batch(2), numbers(6, 100).batch(3)
    assert column(first.then(later, at=2)) == [0, 1, 2, 3, *range(100, 106)]
    assert column(later.then(later)) == [*range(100, 106)] * 2
    with pytest.raises(ValueError, match="at="):
        first.then(later)
    with pytest.raises(ValueError, match="has the field 'x'"):
        later.then(js.records({"y": [1]}).batch(1))


def test_find_inverts_a_billion_rows_and_says_when_it_scans():
    batches = js.records(range(10**9)).shuffle(1).repeat().batch(1000)
    found = batches.find(123_456_789, range(3 * 10**6))
    assert [step // 10**6 for step, _ in found] == [0, 1, 2] and not found.scanned
    assert all(batches.read(step, [row])["data"] == 123_456_789 for step, row in found)
    sampler = js.RandomSampler(10**9, replacement=True)
    drawn = js.records(range(10**9)).sample(sampler).repeat().batch(1000)
    found = drawn.find(sampler.at(5, 1), range(10**6 - 9, 10**6 + 9))
    assert found == [(10**6, 5)] and found.scanned


@st.composite
def recipes(draw):
    few = st.sampled_from
    return {
        "seed": draw(few([0, 1])),
        "epochs": draw(few([1, 2, 5, None])),
        "mix": draw(few([None, (None, "first"), (None, "all"), (1, "first"), (1, "all")])),
        "period": draw(few([None, 5, 16])),
        "outer": draw(few([1, 3])),
        "size": draw(few([3, 4, {0: 3, 4: 5}, {0: 3, 7: 5}])),
        "drop": draw(st.booleans()),
        "again": draw(few([1, 4])),
        "skip": draw(few([[], [0], [2], [5, 6]])),
        "then": draw(few([None, 2, 6])),
        "mask": draw(few([None, ([1], 0), ([1], 3), ([1, 8], 3)])),
    }


def built(recipe):
    rows = numbers(10, 1).shuffle(recipe["seed"]).repeat(recipe["epochs"])
    if recipe["mix"]:
        later = {recipe["period"]: {"a": 1, "b": 5}} if recipe["period"] else None
        seed, stop = recipe["mix"]
        sources = {"a": rows, "b": numbers(14, 100).shuffle(0)}
        rows = js.mix(sources, {"a": 1, "b": 1}, seed=seed, stop=stop, schedule=later, batch_size=1)
    finite = recipe["epochs"] or (recipe["mix"] and recipe["mix"][1] == "first")
    batches = (rows.repeat(recipe["outer"]) if finite else rows).batch(recipe["size"], drop_remainder=recipe["drop"])
    batches = batches.repeat(recipe["again"]) if finite else batches
    batches = batches.skip([step for step in recipe["skip"] if step < (batches.num_steps or 99)])
    if recipe["mask"]:
        batches = batches.mask_documents(recipe["mask"][0], from_step=recipe["mask"][1], source=recipe["mix"] and "a")
    if recipe["then"] and recipe["then"] <= (batches.num_steps or 99):
        batches = batches.then(numbers(50, 500).batch(2), at=recipe["then"])
    return batches


@settings(max_examples=10 * settings.default.max_examples)
@given(recipes(), recipes(), st.data())
def test_a_restore_is_never_accepted_if_a_consumed_step_would_differ(old, other, data):
    changed = data.draw(st.lists(st.sampled_from(sorted(old)), max_size=2))
    before, after = built(old), built({**old, **{name: other[name] for name in changed}})
    step = data.draw(st.integers(1, min(before.num_steps or 30, 30)))
    try:
        restored(after, state_after(before, step))
    except ValueError as error:
        assert "would differ" in str(error) and any(old[name] != other[name] for name in changed)
    else:
        assert [plain(after[s]) for s in range(step)] == [plain(before[s]) for s in range(step)]


ROWS = numbers(40).shuffle(0)
BATCHES = ROWS.repeat().batch(4)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda step: BATCHES.skip([step]), "skipped steps"),
        (lambda step: BATCHES.skip([99]).skip(range(step, 50)), "skipped steps"),
        (lambda step: BATCHES.mask_documents(range(40), from_step=step), "masked"),
        (lambda step: BATCHES.mask_documents([int(BATCHES[step]["x"][0])], from_step=0), "masked"),
        (lambda step: ROWS.repeat().batch({0: 4, step: 8}), "batch size.from step 4 was none and is 8"),
        (lambda step: BATCHES.then(numbers(9).batch(2), at=step), "next stage from step"),
        (lambda step: BATCHES.then(numbers(0).batch(2), at=step), "end at step 4"),
    ],
)
def test_a_change_is_accepted_from_the_saved_step_on_and_refused_before(changed, message):
    state = state_after(BATCHES, 5)
    assert restored(changed(5), state).step == restored(changed(6), state).step == 5
    with pytest.raises(ValueError, match=message):
        restored(changed(4), state)


def test_more_epochs_and_fewer_fields_are_accepted():
    state = state_after(ROWS.batch(4), 10)
    for batches in (ROWS.repeat(3).batch(4), ROWS.batch(4).repeat(), BATCHES.select("x")):
        assert restored(batches, state).step == 10
    with pytest.raises(ValueError, match="last batch"):
        restored(ROWS.repeat().batch(7), state_after(ROWS.batch(7), 6))


def noisy(row, rng):
    return {"x": rng.integers(10**6)}


@pytest.mark.parametrize(
    "define",
    [
        lambda n: ROWS.batch(4).repeat(n).skip([2]).repeat(),
        lambda n: ROWS.repeat(n).random_map(noisy, 0).repeat().batch(4),
        lambda n: ROWS.random_map(noisy, 0).repeat(n).split([1, n - 1])[0].repeat().batch(4),
        lambda n: ROWS.batch(4).repeat(n).then(numbers(4).batch(4), at=10).repeat(),
    ],
)
@js.allow("leak")
def test_moving_epochs_from_one_repeat_to_another_is_refused_once_it_shows(define):
    before, after = define(1), define(2)
    first = next(step for step in range(40) if plain(before[step]) != plain(after[step]))
    assert restored(after, state_after(before, 9)).step == 9
    with pytest.raises(ValueError, match="would differ"):
        restored(after, state_after(before, first + 1))


def test_a_run_on_one_source_can_become_a_mixture():
    def mixed(step):
        sources = {"old": ROWS.repeat(), "new": numbers(9, 100).repeat()}
        return js.mix(sources, {"old": 1}, seed=0, schedule={step: {"new": 1}}, batch_size=4).batch(4)

    assert column(mixed(5), steps=5) == column(BATCHES, steps=5)
    assert restored(mixed(5), state_after(BATCHES, 5)).step == 5
    with pytest.raises(ValueError, match="would differ"):
        restored(mixed(4), state_after(BATCHES, 5))
