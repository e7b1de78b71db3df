"""The parts of a split share no record or document, and each has a new order in every epoch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import column, corpus_in, documents, numbers, refused, restored, state_after


def held(rows):
    """The records or documents in the rows."""
    return {d for row in rows.batch(len(rows)).explain(0) for d in row.documents} if len(rows) else set()


def one(rows):
    return js.mix({"only": rows}, {"only": 1})


DOCUMENTS_LEAK = {
    "shuffled windows": lambda c: js.windows(c, 8).shuffle(0),
    "in blocks": lambda c: js.windows(c, 8).shuffle_blocks(0, streams=2, block=4),
    "through a map and a mixture": lambda c: one(js.windows(c, 8).map(dict)).shuffle(0).map(dict),
    "packed rows that cut": lambda c: js.packed(c, 8),
    "blocks that cut": lambda c: js.packed(c, 8, block=4),
    "a view with copies": lambda c: js.padded(c.select([*range(60), 0]), 32),
    "two layouts of one corpus": lambda c: js.concat([js.windows(c, 32), js.packed(c, 32)]),
    "views that meet": lambda c: js.concat([js.padded(c, 32), js.padded(c.select(range(9)), 32)]),
}
RECORDS_LEAK = {
    "shuffled sequences": lambda r: js.sequences(r, 25).shuffle(0),
    "two epochs": lambda r: r.repeat(2),
    "a little more than one": lambda r: r.shuffle(0).repeat(1.05).map(dict),
    "draws": lambda r: r.sample(js.RandomSampler(400, replacement=True)),
    "weighted draws": lambda r: r.sample(js.WeightedRandomSampler(400, weights=range(400))).shuffle(0),
    "listed twice": lambda r: r.sample([*range(400), 0]),
    "joined to itself": lambda r: js.concat([r, numbers(400)]).shuffle(0),
    "mixed with itself": lambda r: js.mix({"a": r.shuffle(0), "b": r.shuffle(1)}, {"a": 1, "b": 1}),
    "mixed with its own epochs": lambda r: js.mix({"a": numbers(900, 1000), "b": r.repeat()}, {"a": 1, "b": 1}),
}


@pytest.mark.parametrize("name", DOCUMENTS_LEAK)
def test_a_split_that_would_share_documents_is_refused(name, corpus):
    rows = DOCUMENTS_LEAK[name](corpus)
    with refused("leak", r"corpus\.split\(weights"):
        rows.split([9, 1])
    assert list(map(len, rows.split([1, 0]))) == [len(rows), 0]
    with js.allow("leak"):
        assert sum(map(len, rows.split([9, 1]))) == len(rows)


@pytest.mark.parametrize("name", RECORDS_LEAK)
def test_a_split_that_would_share_records_is_refused(name):
    with refused("leak", "split first"):
        RECORDS_LEAK[name](numbers(400)).split([9, 1])


def test_a_split_that_shares_nothing_is_accepted_whole(corpus, tmp_path):
    short = corpus_in(tmp_path, documents(40, 3, shortest=3))
    halves = numbers(400).shuffle(0).split([1, 1])
    for rows in [
        js.packed(corpus, 32).shuffle(0),
        js.packed(short, 8, block=4),
        js.padded(corpus.select(range(59, -1, -1)), 32).shuffle(0),
        js.concat([js.padded(part, 32) for part in corpus.split([1, 1], seed=0)]).shuffle(0),
        js.concat([halves[1].map(dict), halves[0]]).shuffle(1),
        js.sequences(numbers(400), 4, stride=4).shuffle(0),
        numbers(400).repeat(0.5).sample(js.WeightedRandomSampler(200, weights=range(200), replacement=False)),
    ]:
        first, second = rows.split([3, 1])
        assert len(first) + len(second) == len(rows) and held(first).isdisjoint(held(second))
    for rows in (js.windows(corpus, 8), one(js.windows(corpus, 8, offset_seed=0)).map(dict)):
        first, second = rows.split([3, 1])
        assert len(first) + len(second) == len(rows) and len(held(first) & held(second)) <= 1


@given(st.integers(1, 6), st.integers(1, 4), st.lists(st.integers(1, 3), min_size=2, max_size=3), st.integers(0, 2))
def test_a_later_part_of_sequences_leaves_out_the_rows_that_overlap_an_earlier_one(
    caplog, length, stride, weights, via
):
    rows = js.sequences(numbers(300), length, stride=stride, group=np.arange(300) // 100)
    rows = [rows, rows.map(dict), one(rows)][via]
    caplog.clear()
    with js.allow("leak"):
        plain = rows.split(weights)
    used = set()
    for part, whole in zip(rows.split(weights), plain, strict=True):
        expected = [row["x"].tolist() for row in whole if used.isdisjoint(row["x"].tolist())]
        assert [row["x"].tolist() for row in part] == expected
        used.update(record for row in expected for record in row)


def test_a_part_of_sequences_that_would_have_no_row_left_is_refused():
    with refused("leak", "each of the 8 rows of part 1"):
        js.sequences(numbers(100), 25).split([9, 1])


SHUFFLED = {
    "shuffle": lambda rows: rows.shuffle(0),
    "blocks": lambda rows: rows.shuffle_blocks(0, streams=2, block=4),
    "map": lambda rows: rows.shuffle(0).map(dict),
    "mixture": lambda rows: one(rows.shuffle(0)),
    "part": lambda rows: rows.shuffle(0).split([1, 9])[1],
}


@pytest.mark.parametrize("name", SHUFFLED)
@pytest.mark.parametrize("count", [8, 300])
def test_a_shuffled_part_keeps_its_rows_and_its_first_epoch_and_then_has_new_orders(name, count):
    rows = SHUFFLED[name](numbers(count))
    part = rows.split([3, 1])[0]
    first = [int(row["x"]) for row in rows][: len(part)]
    for batches in (part.repeat(3).batch(5), part.map(dict).batch(5).repeat(3)):
        values = column(batches)
        epochs = [values[at : at + len(part)] for at in range(0, len(values), len(part))]
        assert epochs[0] == first and len(set(map(tuple, epochs))) == 3
        assert all(sorted(epoch) == sorted(first) for epoch in epochs)
        source = "only" if name == "mixture" else None
        assert [batches[s]["x"][r] for s, r in batches.find(first[1], source=source)] == [first[1]] * 3


def test_a_part_keeps_one_order_if_it_was_given_one_and_its_old_states_restore():
    rows = numbers(40).shuffle(0)
    with js.allow("leak"):
        as_before = rows.split([3, 1])[0]
    part = rows.split([3, 1])[0]
    assert column(as_before.repeat(2).batch(5)) == 2 * column(part.batch(5))
    assert restored(part.repeat().batch(5), state_after(as_before.repeat().batch(5), 20)).step == 20
    for order in (lambda r: r.shuffle(1), lambda r: r.sample([4, 2, 9])):
        assert column(order(part).repeat(3).batch(5)) == column(order(as_before).repeat(3).batch(5))
    assert column(numbers(8).split([3, 1])[0].repeat(2).batch(3)) == 2 * list(range(6))


def test_later_epochs_of_a_part_keep_blocks_and_classes_together():
    part = numbers(8000).shuffle_blocks(0, streams=1, block=50).split([3, 1])[0]
    later = column(part.repeat(2).batch(1000))[len(part) :]
    assert (np.diff(later) != 1).sum() < len(part) / 20
    classes = js.PKSampler(400, labels=np.arange(400) // 4, num_per_class=4)
    later = np.reshape(column(numbers(400).sample(classes).split([1, 3])[1].repeat(2).batch(4)), (-1, 4)) // 4
    assert (later == later[:, :1]).all() and later[:75].tolist() != later[75:].tolist()
