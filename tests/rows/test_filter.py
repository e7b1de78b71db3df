"""`Rows.filter`, and a split with a seed."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from jaxstream.sources.tables.declared import DeclaredGroups
from tests.support import column, numbers, refused, restored, state_after

X = np.arange(400)


def write(folder, x=X):
    table = pa.table({"x": x, "name": [f"n{i}" for i in x], "items": [[1] * (i % 5) for i in x]})
    pq.write_table(table, folder / "a.parquet", row_group_size=20)
    return folder / "a.parquet"


def below(limit):
    return lambda columns: columns["x"] < limit


def third(columns):
    return columns["x"] % 3 == 0


@pytest.fixture
def decoded(monkeypatch):
    """The columns of each row group that is decoded."""
    log = []
    decode = DeclaredGroups.decode
    monkeypatch.setattr(DeclaredGroups, "decode", lambda self, *a: log.append(list(self.specs)) or decode(self, *a))
    return log


@given(keep=st.lists(st.booleans(), min_size=1, max_size=40).filter(any), shuffled=st.booleans())
def test_the_kept_rows_come_in_every_epoch_and_are_found(keep, shuffled):
    rows = numbers(len(keep)).shuffle(3) if shuffled else numbers(len(keep))
    wanted = [int(row["x"]) for row, kept in zip(rows, keep, strict=True) if kept]
    batches = rows.filter(keep).repeat(2).batch(3)
    seen = column(batches)
    assert seen[: len(wanted)] == wanted and sorted(seen[len(wanted) :]) == sorted(wanted)
    assert [row.documents[0] for row in batches.explain(0)] == seen[:3]
    for record in range(len(keep)):
        assert batches.find(record) == [divmod(at, 3) for at, x in enumerate(seen) if x == record]


def test_a_shuffle_before_the_filter_is_new_in_each_epoch():
    seen = column(numbers(90).shuffle(0).filter(third).repeat(2).batch(30))
    assert seen[:30] != seen[30:] and sorted(seen[:30]) == sorted(seen[30:]) == list(range(0, 90, 3))


def test_a_function_gets_columns_of_every_kind_of_rows(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"x": i, "uneven": [[1], [2, 3]]}) for i in range(100)))
    table = js.records(write(tmp_path))
    for rows in (
        table,
        js.records(tmp_path / "a.jsonl"),
        js.records([{"x": i, "other": {"y": "text"}} for i in range(100)]),
        js.concat([numbers(70).shuffle(0), numbers(300, 70)]),
        js.records(range(100)).map(lambda i: {"x": i, "audio": np.zeros(i)}),
    ):
        for columns in (None, ["x"]):
            kept = [row["x"] for row in rows.filter(third, columns=columns)]
            assert kept == [row["x"] for row in rows if row["x"] % 3 == 0]
    long = table.filter(
        lambda c: [len(each) > 3 and name < "n2" for each, name in zip(*c.values(), strict=True)],
        columns=["items", "name"],
    )
    assert [row["x"] for row in long] == [i for i in X if i % 5 == 4 and f"n{i}" < "n2"]
    mixed = js.mix({"a": numbers(9), "b": numbers(9, 100)}, {"a": 1, "b": 1})
    assert column(mixed.filter(lambda c: c["source_id"] == 1).batch(9)) == list(range(100, 109))


def test_a_later_filter_gets_only_the_rows_that_are_left():
    rows = js.records([{"x": x} for x in ("ab", None, "c", None)]).filter(lambda c: [x is not None for x in c["x"]])
    assert [row["x"] for row in rows.filter(lambda c: [len(x) > 1 for x in c["x"]])] == ["ab"]


def test_a_row_on_which_a_map_fails_stays_as_filler():
    rows = js.records(range(6)).map(lambda i: {"x": 6 // (i - 1)}, on_error="mask").filter(below(3))
    assert rows.batch(4)[0]["mask"].tolist() == [True, False, True, True] and len(rows) == 4


@pytest.mark.parametrize("shuffled", [False, True])
def test_the_pass_decodes_its_columns_once_and_is_cached(shuffled, tmp_path, decoded):
    def kept(keep):
        rows = js.records(path, cache_bytes=1 << 20)
        rows = rows.shuffle(0) if shuffled else rows
        rows.batch(1)
        decoded.clear()
        return len(rows.filter(keep, columns=["x"]))

    path = write(tmp_path)
    assert kept(below(300)) == 300 and decoded == [["x"]] * 20
    assert kept(below(300)) == 300 and len(decoded) <= 4
    assert kept(below(301)) == 301
    write(tmp_path, np.where(X == 200, 333, X))
    os.utime(path, (1, 1))
    assert kept(below(301)) == 300


@pytest.mark.parametrize("kind", [str, Path])
def test_the_cache_sees_a_file_that_the_function_reads(tmp_path, kind):
    blocklist = kind(tmp_path / "blocked.json")
    rows = js.records(write(tmp_path))

    def is_allowed(columns):
        return ~np.isin(columns["x"], json.loads(Path(blocklist).read_text()))

    for blocked in ([300], [300, 301, 399]):
        Path(blocklist).write_text(json.dumps(blocked))
        assert len(rows.filter(is_allowed, columns=["x"])) == 400 - len(blocked)


def test_a_pass_over_shuffled_rows_goes_through_the_file_in_order(tmp_path, decoded, caplog):
    rows = js.records(write(tmp_path), columns=["x"], cache_bytes=1).shuffle(0)
    assert len(rows.filter(third)) == 134 and len(decoded) <= 2 * 24 and not caplog.messages


@pytest.mark.parametrize("subset", [lambda rows: rows.filter(third), lambda rows: rows.split([1, 1], seed=5)[0]])
def test_a_subset_keeps_its_row_groups(subset, tmp_path, decoded):
    rows = subset(js.records(write(tmp_path), columns=["x"], cache_bytes=1))
    decoded.clear()
    order = [int(row["x"]) for row in rows.shuffle_blocks(1, streams=1)]
    assert len(decoded) <= 20 and order != sorted(order)
    assert sorted(order) == [row["x"] for row in rows]


def test_a_split_with_a_seed_holds_the_rows_of_a_shuffled_one():
    for ordered, shuffled in zip(numbers(50).split([3, 1], seed=2), numbers(50).shuffle(2).split([3, 1]), strict=True):
        assert column(ordered.batch(5)) == sorted(column(shuffled.batch(5)))


def test_a_state_knows_the_rows_and_not_the_function():
    state = state_after(numbers(30).filter(third).batch(2), 2)
    assert restored(numbers(30).filter(X[:30] % 3 == 0).batch(2), state).step == 2
    with pytest.raises(ValueError, match="filter"):
        restored(numbers(30).filter(X[:30] % 3 == 1).batch(2), state)


def test_a_record_is_masked_by_its_original_number():
    assert column(numbers(12).filter(third).batch(4).mask_documents([6, 7], from_step=0)) == [0, 3, 9]


def test_leaks_are_seen_through_a_filter():
    assert [len(part) for part in numbers(30).shuffle(0).filter(third).split([1, 1])] == [5, 5]
    with refused("leak"):
        numbers(30).repeat(2).filter(third).split([1, 1])
    overlapping = js.sequences({"x": X[:40]}, 4)
    with refused("leak"):
        overlapping.split([1, 1], seed=0)
    train, held_out = overlapping.filter(X[:37] % 2 == 0).split([1, 1])
    assert train[len(train) - 1]["x"].max() < held_out[0]["x"].min()
    rows = numbers(30)
    assert len(js.concat([rows.filter(third), rows.filter(X[:30] % 3 == 1)]).split([1, 1])) == 2
    with refused("leak"):
        js.concat([rows.filter(third), rows.filter(below(10))]).split([1, 1])


@pytest.mark.parametrize(
    "staged",
    [
        lambda rows, keep: rows.filter(keep),
        lambda rows, keep: rows.filter(keep).shuffle(0).repeat(),
        lambda rows, keep: rows.shuffle(0).map(dict).filter(keep),
        lambda rows, keep: rows.filter(below(80)).filter(keep).shuffle_blocks(0, streams=2),
    ],
)
def test_a_replay_is_seen_through_a_filter(staged):
    rows = numbers(90)
    first = staged(rows, third).batch(2)
    first.then(staged(rows, lambda columns: ~third(columns)).batch(2), at=5)
    for again in (third, below(90)):
        with refused("replay"):
            first.then(staged(rows, again).batch(2), at=5)


@pytest.mark.parametrize(
    "keep",
    [
        lambda columns: np.random.random(len(columns["x"])) < 0.5,
        lambda columns: np.random.default_rng().random(len(columns["x"])) < 0.5,
        lambda columns: np.random.default_rng(0).random(len(columns["x"])) < 0.5,
        lambda columns: columns["x"] > columns["x"].mean(),
        lambda columns: np.isin(np.arange(len(columns["x"])), np.unique(columns["x"] // 2, return_index=True)[1]),
    ],
)
def test_a_function_of_more_than_each_row_is_refused(keep):
    with refused("impure"):
        numbers(100).filter(keep)
    with js.allow("impure"):
        assert 0 < len(numbers(100).filter(keep)) < 100


def test_a_filter_after_random_map_may_use_only_what_is_not_drawn():
    rows = numbers(90).random_map(lambda row, rng: row | {"noise": rng.random()}, 0)
    kept = rows.filter(third).repeat(2)
    assert kept[1]["noise"] == rows[3]["noise"] != kept[31]["noise"]
    with refused("impure", "filter before random_map"):
        rows.filter(lambda columns: columns["noise"] < 0.5)


@pytest.mark.parametrize(
    ("keep", "columns", "message"),
    [
        ([True] * 5, None, "a boolean for each of 6 rows"),
        ([0, 1, 0, 1, 0, 1], None, "To take rows by their numbers, use sample"),
        ([True] * 6, ["x"], "keep is not one"),
        (lambda columns: True, None, "a boolean for each of 6 rows"),
        (lambda columns: columns["x"], None, "compare the values"),
        (third, "x", "a list of names"),
        (third, ["y"], "a field in columns is 'y'"),
        (third, [], "columns is empty"),
        (below(0), None, r'keeps none of the 6 rows.*allow\("empty"\)'),
    ],
)
def test_bad_arguments(keep, columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        numbers(6).filter(keep, columns=columns)


def test_endless_rows_and_streams_cannot_be_filtered(tmp_path):
    with pytest.raises(ValueError, match="filter them before repeat"):
        numbers(6).repeat().filter(third)
    stream = js.records(js.stream(write(tmp_path), seed=0, streams=2))
    with pytest.raises(ValueError, match="filter cannot work on a stream"):
        stream.filter(third)
    batch = stream.batch(2, pad={"items": 4})[0]
    assert batch["items_lengths"].tolist() == (batch["x"] % 5).tolist()
