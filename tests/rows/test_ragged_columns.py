"""List columns, and `batch(pad=)`."""

import json
import pickle
import tracemalloc

import datasets
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import assert_same, column, corpus_in, restored, state_after

LISTS = [[], [1, 2, 3], [4], [], [5, 6, 7, 8, 9], [10, 11], [12, 13, 14, 15]]


def padded(lists, length, overlong="truncate"):
    cut = [row[-length:] if overlong == "keep_end" else row[:length] for row in lists]
    return [row + [0] * (length - len(row)) for row in cut], [len(row) for row in cut]


def both(batches, name="x"):
    return column(batches, name), column(batches, f"{name}_lengths")


def parquet(folder, rows=3, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=rows)
    return folder / "a.parquet"


def arrow_file(folder):
    table = pa.table({"id": range(len(LISTS)), "x": pa.array(LISTS, pa.large_list(pa.int64()))})
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as out:
        out.write_table(table, 2)
    return js.records(folder / "a.arrow")


def json_lines(folder):
    (folder / "a.jsonl").write_text("".join(json.dumps({"id": i, "x": x}) + "\n" for i, x in enumerate(LISTS)))
    return js.records(folder / "a.jsonl")


def with_list(row):
    return {"id": row["id"], "x": LISTS[row["id"]]}


def parts():
    return [js.records(pa.table({"id": range(a, b), "x": LISTS[a:b]})) for a, b in ((0, 2), (2, 7))]


SOURCES = {
    "parquet": lambda folder: js.records(parquet(folder, id=range(7), x=LISTS)),
    "beside a struct": lambda folder: js.records(parquet(folder, id=range(7), x=LISTS, s=[{"a": 1}] * 7)),
    "arrow": arrow_file,
    "sliced table": lambda folder: js.records(pa.table({"id": range(-1, 7), "x": [[9], *LISTS]})[1:]),
    "json lines": json_lines,
    "list": lambda folder: js.records([with_list({"id": i}) for i in range(7)]),
    "map": lambda folder: js.records({"id": np.arange(7)}).map(with_list),
    "concat": lambda folder: js.concat(parts()),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_is_padded_alike(source, tmp_path, caplog):
    rows = SOURCES[source](tmp_path).shuffle(1)
    batches = rows.batch(4, pad={"x": 6})
    lists = [LISTS[i] for i in column(batches, "id")]
    assert both(batches) == padded(lists, 6) and [list(row["x"]) for row in rows] == lists
    last = batches[1]
    assert (last["x"].dtype, last["x_lengths"].dtype) == (np.int64, np.int32)
    assert not (last["mask"][3] or last["x"][3].any() or last["x_lengths"][3])
    assert_same(batches.select("x_lengths", "mask")[1], {name: last[name] for name in ("x_lengths", "mask")})
    assert not caplog.messages
    for overlong in ("truncate", "keep_end"):
        caplog.clear()
        assert both(rows.batch(4, pad={"x": 2}, overlong=overlong)) == padded(lists, 2, overlong)
        assert len(caplog.messages) == 1
    with pytest.raises(ValueError, match=r"'x' of record [24].* has the length 5, and pad gives it 4"):
        list(rows.batch(4, pad={"x": 4}))


@given(
    lists=st.lists(st.lists(st.integers(1, 100), max_size=9), min_size=1, max_size=30),
    kind=st.sampled_from([pa.int8(), pa.uint16(), pa.float32(), pa.int64()]),
    length=st.integers(1, 12),
    overlong=st.sampled_from(["truncate", "keep_end"]),
)
def test_lists_of_any_lengths_and_types(lists, kind, length, overlong):
    rows = js.records(pa.table({"x": pa.array(lists, pa.list_(kind))}))
    assert both(rows.batch(4, pad={"x": length}, overlong=overlong)) == padded(lists, length, overlong)


def data_set(folder):
    return js.records(datasets.Dataset.from_dict({"x": LISTS}))


def streamed(folder):
    return js.records(js.stream(parquet(folder, x=[[1, 2, 3]] * 9), seed=0, streams=1))


def null_lists(folder):
    return js.records(parquet(folder, x=[[4, None], None]), fill_nulls={"x": [1, 2, 3]})


def extended(ids):
    ids += [9]


TABLES = [SOURCES["parquet"], SOURCES["beside a struct"], arrow_file, data_set, streamed, null_lists]


@pytest.mark.parametrize("source", TABLES)
def test_joining_a_list_with_plus_never_adds_to_its_numbers(source, tmp_path):
    rows = source(tmp_path)
    for join in (lambda ids: ids + [9], lambda ids: [9] + ids, lambda ids: ids[:2] + [9], extended):  # noqa: RUF005
        with pytest.raises(TypeError, match=r"would add \[9\] to each.*np\.append"):
            rows.map(lambda row, join=join: join(row["x"]))[1]
    ids = rows[1]["x"]
    assert np.append(ids, 9).tolist() == [1, 2, 3, 9] and repr(ids) == "array([1, 2, 3])"
    assert (ids + 1).tolist() == (1 + ids).tolist() == (ids + [1, 1, 1]).tolist() == [2, 3, 4]  # noqa: RUF005
    assert type(ids.sum()) is np.int64 and type(ids * 2) is np.ndarray and jnp.sum(ids) == 6
    ids += 1
    assert pickle.loads(pickle.dumps(ids)).tolist() == [2, 3, 4] and rows[1]["x"].tolist() == [1, 2, 3]


def test_nor_does_joining_a_list_of_lists():
    boxes = js.records(pa.table({"boxes": [[[1, 2], [3, 4]]]}))[0]["boxes"]
    with pytest.raises(TypeError, match="would add"):
        boxes += [[0, 0]]


def test_lists_of_vectors_flags_and_strings(tmp_path):
    vectors = pa.array([[[np.nan, 2, 3]], [], [[4, 5, 6], [7, 8, 9]]], pa.list_(pa.list_(pa.float32(), 3)))
    path = parquet(tmp_path, v=vectors, flags=[[True], [True, False, True], []], tags=[["a"], [], ["b", "c"]])
    batch = js.records(path, columns=["v", "flags"]).batch(3, pad={"v": 2, "flags": 3})[0]
    zeros = [0, 0, 0]
    np.testing.assert_array_equal(batch["v"], [[[np.nan, 2, 3], zeros], [zeros, zeros], [[4, 5, 6], [7, 8, 9]]])
    assert batch["flags"].tolist() == [[True, False, False], [True, False, True], [False] * 3]
    tags = js.records(path, columns=["tags"]).batch(3, pad={"tags": 2})[0]["tags"]
    assert tags.tolist() == [["a", ""], ["", ""], ["b", "c"]]


def test_null_lists_need_a_fill(tmp_path):
    path = parquet(tmp_path, 2, x=[None, [1], [2, 3], [4], None])
    assert [row["x"] is None for row in js.records(path)] == [True, False, False, False, True]
    with pytest.raises(ValueError, match=r"'x' of record 0 .* is null.*fill_nulls=\{'x': \[\]\}"):
        js.records(path).batch(4, pad={"x": 2})[0]
    for fill in ([], [7, 7]):
        batches = js.records(path, fill_nulls={"x": fill}).batch(4, pad={"x": 2})
        assert both(batches) == padded([fill, [1], [2, 3], [4], fill], 2)


def test_a_null_inside_a_list_is_an_error_of_its_own_row(tmp_path):
    batches = js.records(parquet(tmp_path, x=[[1], [2, 3], [4, None]])).batch(2, pad={"x": 2})
    assert batches[0]["x"].tolist() == [[1, 0], [2, 3]]
    with pytest.raises(ValueError, match=r"'x' of record 2 .* has a null among its entries"):
        batches[1]


def test_lists_of_one_length_need_no_padding(tmp_path):
    batches = js.records(parquet(tmp_path, x=[[1, 2], [3, 4], [5, 6], [7]])).batch(2)
    assert batches[0]["x"].tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match=r"'x' of record 3 .* is int64\[1\].*batch\(pad=\)"):
        batches[1]


def test_an_array_and_a_mixture_can_be_padded():
    sources = {
        "a": js.records({"x": np.ones((4, 2), int)}).repeat(),
        "b": js.records({"x": np.full((4, 3), 2)}).repeat(),
    }
    batch = js.mix(sources, {"a": 1, "b": 1}).batch(2, pad={"x": 3})[0]
    assert batch["x"].tolist() == [[[1, 1, 0], [2, 2, 2]][source] for source in batch["source_id"]]
    uneven = js.concat([js.records({"x": np.ones((2, n)), "y": np.ones((2, n))}) for n in (2, 3)])
    with pytest.raises(ValueError, match="before batch"):
        uneven.batch(2, pad={"x": 3})


def test_a_row_that_fails_or_is_masked_becomes_filler():
    rows = js.records({"n": [2, -1, 1, 3]}).map(lambda row: {"x": np.ones(row["n"], int)}, on_error="mask")
    batches = rows.batch(4, pad={"x": 2}).mask_documents([3], from_step=0)
    with js.Loader(batches, threads=2) as loader:
        batch = next(loader)
    assert batch["mask"].tolist() == [True, False, True, False] and batch["x_lengths"].tolist() == [2, 0, 1, 0]


def test_a_run_can_go_on_with_more_room_unless_it_has_cut_rows():
    rows = js.concat(parts())
    assert restored(rows.batch(2, pad={"x": 5}), state_after(rows.batch(2, pad={"x": 3}), 1)).step == 1
    state = state_after(rows.batch(2, pad={"x": 2}, overlong="truncate"), 1)
    with pytest.raises(ValueError, match="pad"):
        restored(rows.batch(2, pad={"x": 3}, overlong="truncate"), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pad": 5}, "a length for each ragged field"),
        ({"pad": {"y": 5}}, "a field in pad is 'y'"),
        ({"pad": {"id": 5}}, "no axis to pad"),
        ({"pad": {"x": 0}}, "at least 1"),
        ({"pad": {"x": 5}, "overlong": "drop"}, "leave them out with filter"),
        ({"pad": {"x": 5}, "seq_len": 4}, "give one of them"),
        ({"overlong": "truncate"}, "overlong is for the fields in pad"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        parts()[1].batch(2, **options)


def test_fields_that_cannot_be_padded(tmp_path):
    with pytest.raises(ValueError, match="'x_lengths', the name that pad gives its own"):
        js.records([{"x": [1], "x_lengths": 1}]).batch(2, pad={"x": 2})
    with pytest.raises(ValueError, match="pad is for records"):
        js.windows(corpus_in(tmp_path, [range(99)]), 4).batch(2, pad={"inputs": 8})
    with pytest.raises(ValueError, match="only the first axis may be ragged"):
        js.records([{"x": np.ones((1, 2))}, {"x": np.ones((1, 3))}]).batch(2, pad={"x": 2})[0]


@pytest.mark.parametrize("size", [3, 200])
def test_steps_in_sequence_have_the_strings_of_steps_alone(size, tmp_path):
    texts = [f"é{i}\0" * (i % 3) for i in range(900)]
    path = parquet(tmp_path, 300, id=range(900), text=texts, x=[[i] * (i % 4) for i in range(900)])
    batches = js.records(path).shuffle_blocks(0, streams=2).batch(size, pad={"x": 3})
    for step, batch in enumerate(batches):
        assert batch["text"][batch["mask"]].tolist() == [texts[i] for i in batch["id"][batch["mask"]]]
        if step % 20 < 3:
            assert_same(batch, batches[step])


def test_lists_stay_within_the_caches_budget(tmp_path):
    count = 400_000
    lists = pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * 4, np.arange(4 * count, dtype=np.int32))
    budget = 4 << 20
    rows = js.records(parquet(tmp_path, 10_000, x=lists), cache_bytes=budget)
    batches = rows.shuffle_blocks(0, streams=4).batch(5000, pad={"x": 4})
    tracemalloc.start()
    try:
        total = sum(int(batches[step]["x_lengths"].sum()) for step in reversed(range(len(batches))))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert total == 4 * count and budget / 2 < held < 1.1 * budget and peak < 1.6 * budget
