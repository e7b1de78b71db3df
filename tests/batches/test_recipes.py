"""Rows end to end, parts of epochs, weights from sizes, and what `split` and `then` warn of."""

import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from jaxstream.cli.forecast import forecast
from jaxstream.definitions.definition import node_of
from tests.support import column, corpus_in, documents, numbers, restored, state_after


def epochs_of(batches, steps):
    return [(source["source"], source["epochs"]) for source in forecast(node_of(batches), steps, 99)["sources"]]


def test_rows_end_to_end():
    a, b = numbers(5).shuffle(0), numbers(3, 100).shuffle(1)
    twice = column(js.concat([a, numbers(0), b]).repeat(2).batch(4))
    first, second = (column(rows.repeat(2).batch(4)) for rows in (a, b))
    assert twice == first[:5] + second[:3] + first[5:] + second[3:]
    endless = js.concat([a, b.repeat()]).batch(4)
    assert endless.num_steps is None and column(endless, steps=5) == first[:5] + column(b.repeat(5).batch(4))
    assert epochs_of(endless, 5) == [("0", 1), ("1", 5)]


def test_parts_over_different_data_are_sources_and_those_over_one_corpus_are_not(tmp_path):
    batches = js.concat([numbers(5), numbers(3, 100)]).batch(4)
    assert [(row.source, *row.documents) for row in batches.explain(1)] == [("0", 4), ("1", 0), ("1", 1), ("1", 2)]
    assert column(batches.mask_documents([1], source="1", from_step=0)) == [0, 1, 2, 3, 4, 100, 102]
    with pytest.raises(ValueError, match=r"use one of \['0', '1'\]"):
        batches.find(1)
    corpus = corpus_in(tmp_path, [[10, 11, 12], [13, 14, 15]])
    assert js.concat([js.packed(corpus.select([1]), 2), js.windows(corpus, 2)]).batch(9).find(0) == [(0, 1), (0, 2)]


def test_rows_can_be_added_at_the_end_on_restore():
    a, b, c = numbers(8), numbers(8, 100), numbers(8, 200)
    assert restored(js.concat([a, b]).batch(4), state_after(a.batch(4), 2)).step == 2
    state = state_after(js.concat([a, b]).batch(4), 3)
    assert restored(js.concat([a, b, c]).batch(4), state).step == 3
    with pytest.raises(ValueError, match=r"part 1\.data fingerprint"):
        restored(js.concat([a, c]).batch(4), state)
    with pytest.raises(ValueError, match="length"):
        restored(js.concat([a, b, c]).repeat().batch(4), state_after(js.concat([a, b]).repeat().batch(4), 5))


def test_joined_files_keep_their_row_groups(tmp_path):
    for name, start in (("a", 0), ("b", 12)):
        pq.write_table(pa.table({"x": range(start, start + 12)}), tmp_path / f"{name}.parquet", row_group_size=4)
    apart = js.concat([js.records(tmp_path / f"{name}.parquet") for name in "ab"])
    assert len({tuple(column(r.shuffle_blocks(0, streams=2).batch(4))) for r in (apart, js.records(tmp_path))}) == 1


def test_joined_blocks_are_shuffled_whole(tmp_path):
    corpus = corpus_in(tmp_path, documents(60, 30))
    rows = js.concat([js.packed(part, 8, block=4) for part in corpus.split([1, 1])])
    plain, shuffled = (column(each.batch(4), "inputs") for each in (rows, rows.shuffle_blocks(0, streams=1)))
    assert sorted(shuffled) == sorted(plain) != shuffled


def test_rows_that_cannot_be_joined(tmp_path):
    corpus, wide = corpus_in(tmp_path, [range(50)]), js.records({"x": np.ones((2, 3))})
    for parts, error, message in [
        ([numbers(2).repeat(), numbers(2)], ValueError, "part 0 is endless"),
        ([numbers(2), js.records({"y": [1]})], ValueError, "part '0' has the field 'x'"),
        ([js.windows(corpus, 4), js.windows(corpus, 8)], ValueError, r"int32\[8\] in part '1'"),
        ([numbers(2), js.mix({"a": numbers(2)}, {"a": 1})], ValueError, "only some parts have the field 'source_id'"),
        ([numbers(2).batch(1)], TypeError, "then"),
    ]:
        with pytest.raises(error, match=message):
            js.concat(parts)
    ragged = js.concat([wide, js.records({"x": np.ones((2, 5))})])
    assert column(ragged.map(lambda row: {"x": row["x"].sum()}).batch(4)) == [3, 3, 5, 5]
    with pytest.raises(ValueError, match="with map, before batch"):
        ragged.batch(4)
    with pytest.raises(ValueError, match="4 lanes"):
        js.concat([js.windows(corpus, 4), js.windows(corpus, 4, lanes=4)]).batch(8)


def test_two_and_a_half_epochs():
    rows = numbers(10).shuffle(0)
    values = column(rows.repeat(2.5).batch(4))
    assert values == column(rows.repeat(3).batch(4))[:25]
    assert sorted(Counter(values).values()) == [2] * 5 + [3] * 5
    assert column(rows.batch(5).repeat(2.5)) == values
    assert [len(rows.repeat(n)) for n in (0.3, 0.25, 0.04, 2.0, np.float32(1.1), np.int8(3))] == [3, 3, 0, 20, 11, 30]
    for epochs, error in [(-0.5, ValueError), (math.nan, ValueError), (math.inf, ValueError), (1e30, ValueError)]:
        with pytest.raises(error, match="epochs is"):
            rows.repeat(epochs)
    for epochs in ("2", True):
        with pytest.raises(TypeError, match="epochs"):
            rows.repeat(epochs)


def test_part_epochs_that_are_repeated_go_on_to_new_shuffles():
    rows = numbers(10).shuffle(0)
    whole, batches = column(rows.repeat(4).batch(5)), rows.repeat(1.5).repeat().batch(5)
    assert column(batches, steps=6) == whole[:15] + whole[20:35]
    assert epochs_of(batches, 7) == [(None, 3.5)]
    assert restored(rows.repeat(4).batch(5), state_after(batches, 3)).step == 3
    with pytest.raises(ValueError, match="repeated for was 15"):
        restored(rows.repeat(2).repeat().batch(5), state_after(batches, 4))


def test_weights_from_sizes(tmp_path):
    assert js.mixture_weights({"a": 300, "b": 100, "c": 0}) == {"a": 0.75, "b": 0.25, "c": 0}
    assert js.mixture_weights({"a": 8e12, "b": 1e12}, temperature=3) == pytest.approx({"a": 2 / 3, "b": 1 / 3})
    assert js.mixture_weights({"a": 1e12, "b": 1}, temperature=0.01) == {"a": 1, "b": 0}
    corpora = {"a": corpus_in(tmp_path, [range(6)]), "b": corpus_in(tmp_path, [[1], [2]])}
    assert js.mixture_weights(corpora) == {"a": 0.75, "b": 0.25}
    sources = {name: numbers(size).shuffle(0).repeat() for name, size in {"a": 5000, "b": 150, "c": 20}.items()}
    weights = js.mixture_weights(sources, temperature=math.inf, max_epochs=2, budget=1000)
    assert np.bincount(column(js.mix(sources, weights).batch(100), "source_id", 10)).tolist() == [660, 300, 40]


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=9), st.integers(1, 5), st.floats(0.01, 1))
def test_an_infinite_temperature_with_a_cap_is_unimax(sizes, epochs, share):
    budget = left = sum(sizes) * epochs * share
    expected = {}
    for done, (number, size) in enumerate(sorted(enumerate(sizes), key=lambda pair: pair[1])):
        expected[str(number)] = min(left / (len(sizes) - done), size * epochs) / budget
        left -= expected[str(number)] * budget
    named = {str(number): size for number, size in enumerate(sizes)}
    assert js.mixture_weights(named, temperature=math.inf, max_epochs=epochs, budget=budget) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ({"a": 10, "b": 30}, {"max_epochs": 2, "budget": 100}, "come to 80.* raise max_epochs to 2.5"),
        ({"a": 10}, {"max_epochs": 2}, "together"),
        ({"a": 10}, {"temperature": 0}, "temperature is 0"),
        ({"a": 10}, {"temperature": math.nan}, "temperature is nan"),
        ({"a": -1}, {}, "size of source 'a' is -1"),
        ({"a": 0}, {}, "every source is empty"),
        ({"a": js.mix({"b": numbers(2).repeat()}, {"b": 1})}, {}, "no epoch to measure"),
    ],
)
def test_bad_sizes(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        js.mixture_weights(sizes, **options)
