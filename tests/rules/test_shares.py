"""Each source of a mixture gets its share, and all its rows get their turn."""

from collections import Counter

import pytest

import jaxstream as js
from tests.support import column, corpus_in, numbers, refused

WEIGHTS = {"a": 0.60, "b": 0.39, "rare": 0.01}


def drifting(periods, every=1, **options):
    sources = {name: numbers(10).repeat() for name in WEIGHTS}
    schedule = {every * step: WEIGHTS for step in range(1, periods)}
    return js.mix(sources, WEIGHTS, schedule=schedule, batch_size=32, **options).batch(32)


def test_periods_that_are_too_short_for_a_rare_source_need_a_seed():
    with refused("starved-source", "source 'rare' would get 0 turns in them where 320 are due; give mix.. a seed"):
        drifting(1000)
    assert 20 < Counter(column(drifting(100, seed=0), "source_id", 100))[2] < 45
    drifting(5), drifting(200, every=100)


def finite(first, second, **options):
    return js.mix({"large": first, "small": second}, {"large": 1, "small": 1}, **options)


@pytest.mark.parametrize(
    "again",
    [
        lambda rows: rows.repeat(50),
        lambda rows: rows.map(dict).shuffle(0).repeat(),
        lambda rows: js.concat([rows]).batch(4).repeat(1.5),
    ],
)
def test_a_repeat_that_would_never_reach_the_rest_of_a_source_is_refused(again):
    large, small = numbers(100), numbers(5, 100)
    with refused("starved-source", "ends after 1. rows.*same . of the 100 in source 'large'; shuffle and repeat each"):
        again(finite(large, small))
    finite(large, small).repeat(1)
    for accepted in [
        finite(large.shuffle(0), small),
        finite(large.repeat(), small),
        finite(large, small, stop="all"),
        finite(numbers(5).repeat(9), small),
        finite(large, numbers(99, 100)),
    ]:
        again(accepted)


def test_a_source_that_gets_no_turn_in_an_epoch_is_refused():
    rows = js.mix({"short": numbers(5), "rare": numbers(9).shuffle(0).repeat()}, {"short": 99, "rare": 1})
    with refused("starved-source", "before source 'rare' has a turn"):
        rows.repeat()


def test_buckets_that_each_have_one_length_can_be_mixed(tmp_path):
    sources = {str(n): js.bucketed(corpus_in(tmp_path, [[5] * n] * 4, eos_id=2), batch_size=2) for n in (3, 7)}
    batches = js.mix(sources, {"3": 1, "7": 1})
    assert [batch["encoder_inputs"].shape for batch in batches] == [(2, 4), (2, 8)] * 2
