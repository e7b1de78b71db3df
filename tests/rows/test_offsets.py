"""`sequences(offsets=)`."""

import json
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import assert_same, numbers, one_device, plain, refused, restored, state_after

OFFSETS = st.lists(st.integers(-6, 6), min_size=1, max_size=3)
CASES = {
    "sizes": st.lists(st.integers(1, 14), min_size=1, max_size=4),
    "offsets": st.fixed_dictionaries({"a": OFFSETS}, optional={"b": OFFSETS | st.integers(-3, 3)}),
    "stride": st.integers(1, 5),
    "pad": st.sampled_from([None, "edge"]),
}


def expected_rows(sizes, offsets, stride, pad):
    """Each row, for records whose every field is their number."""
    every = [0, *np.hstack(list(offsets.values())).tolist()]
    rows = []
    start = 0
    for size in sizes:
        run = range(start, start + size)
        start += size
        anchors = [at for at in run if pad or all(at + offset in run for offset in every)]
        for anchor in anchors[::stride]:
            row = {}
            for name, own in offsets.items():
                wanted = anchor + np.array(own)
                row[name] = wanted.clip(run[0], run[-1]).tolist()
                if pad:
                    row[f"{name}_mask"] = np.isin(wanted, run).tolist()
            rows.append(row)
    return rows


def held(row):
    return sorted({int(record) for name in ("a", "b") if name in row for record in np.ravel(row[name])})


def same(row):
    return row


def define(sizes, form="arrays", **options):
    count = sum(sizes)
    columns = {name: np.arange(count) for name in ("a", "b", "other")}
    source = {
        "arrays": lambda: columns,
        "table": lambda: pa.table(columns),
        "list": lambda: [dict.fromkeys(columns, number) for number in range(count)],
        "mapped": lambda: js.records(columns).map(same),
    }[form]()
    with js.allow("empty"):
        return js.sequences(source, group=np.arange(len(sizes)).repeat(sizes), **options)


@given(form=st.sampled_from(["arrays", "table", "list", "mapped"]), **CASES)
def test_rows_and_batches_are_those_of_plain_python(form, sizes, **options):
    rows = define(sizes, form, **options)
    expected = expected_rows(sizes, **options)
    assert [plain(row) for row in rows] == expected
    assert rows.lost == {"records unused": sum(sizes) - len({record for row in expected for record in held(row)})}
    for each in (rows, rows.map(same)) if expected else ():
        batch = plain(each.repeat(2).batch(2 * len(expected))[0])
        del batch["mask"]
        assert batch == {name: [row[name] for row in expected * 2] for name in expected[0]}


@given(**CASES)
def test_explain_find_and_masks_go_by_the_records_that_are_read(sizes, **options):
    expected = [held(row) for row in expected_rows(sizes, **options)]
    assume(expected)
    batches = define(sizes, **options).batch(len(expected))
    assert [row.documents for row in batches.explain(0)] == expected
    for record in range(sum(sizes)):
        assert batches.find(record) == [(0, row) for row, records in enumerate(expected) if record in records]
    bad = sum(sizes) // 2
    assert batches.mask_documents([bad], from_step=0)[0]["mask"].tolist() == [bad not in row for row in expected]


@given(**CASES)
def test_the_parts_of_a_split_share_no_record(sizes, **options):
    rows = define([size + 14 for size in sizes], **options)
    assume(len(rows) > 1)
    try:
        early, late = rows.split([1, 1])
    except ValueError as error:
        assert 'js.allow("leak")' in str(error)
    else:
        assert {record for row in early for record in held(row)}.isdisjoint(r for row in late for r in held(row))


def test_a_split_between_episodes_loses_nothing_and_one_after_a_shuffle_is_refused():
    rows = define([10, 10], offsets={"a": [-1, 0, 4]}, pad="edge")
    assert [len(part) for part in rows.split([1, 1])] == [10, 10]
    assert [len(part) for part in rows.split([1, 3])] == [5, 10]
    with refused("leak"):
        rows.shuffle(0).split([1, 1])
    with refused("leak"):
        define([10], offsets={"a": [3]}, pad="edge").shuffle(0).split([1, 1])
    apart = define([20], offsets={"a": [0, 1]}, stride=2).shuffle(0).split([1, 1])
    assert [len(part) for part in apart] == [5, 5]


def test_a_function_before_runs_once_on_each_record_that_is_needed():
    calls = Counter()

    def decode(row):
        calls[int(row["x"])] += 1
        return row

    batches = js.sequences(numbers(40).map(decode), offsets={"x": [-9, 0, 1]}, pad="edge").batch(2)
    calls.clear()
    assert batches[2]["x"].tolist() == [[0, 4, 5], [0, 5, 6]]
    assert calls == dict.fromkeys([0, 4, 5, 6], 1)


def test_only_the_files_at_a_fields_own_offsets_are_read(tmp_path):
    names = tuple(f"a/{number:02}.bin" for number in range(20))
    (tmp_path / "a").mkdir()
    for number in (0, 7, 8):
        (tmp_path / names[number]).write_bytes(bytes([number]))
    frames = js.records(js.FileList(str(tmp_path), names).labelled(), read=True)
    for source in (frames, frames.split([9, 1])[0]):
        rows = js.sequences(source, offsets={"data": [-1, 0], "label": range(10)}, pad="edge")
        assert rows.batch(1)[8]["data"].tolist() == [[b"\7", b"\10"]] == [rows[8]["data"].tolist()]


def test_each_array_is_read_at_its_own_offsets():
    frames = {"image": np.zeros((100, 1000), np.uint8), "action": np.zeros(100, np.uint8), "other": np.zeros((100, 99))}
    batches = js.sequences(frames, offsets={"image": [-1, 0], "action": range(16)}, pad="edge").batch(100)
    with js.Loader(batches, one_device()) as loader:
        next(loader)
        assert loader.stats.bytes_read == 100 * (2 * 1000 + 16)


def test_files_of_records_and_ragged_fields_that_are_not_named(tmp_path):
    records = [{"x": number, "words": [1] * (number + 1)} for number in range(12)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet", row_group_size=5)
    options = {"offsets": {"x": [1, -1]}, "pad": "edge"}
    for name in ("a.jsonl", "a.parquet"):
        batches = js.sequences(tmp_path / name, **options).shuffle(0).batch(4)
        for ours, theirs in zip(batches, js.sequences(numbers(12), **options).shuffle(0).batch(4), strict=True):
            assert_same(ours, theirs)


def test_list_columns_of_a_filtered_table(tmp_path):
    table = pa.table({"x": range(12), "action": [[number, -number] for number in range(12)]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=5)
    for source in (table, tmp_path / "a.parquet"):
        odd = js.records(source).filter(np.arange(12) % 2 == 1)
        batches = js.sequences(odd, offsets={"x": -1, "action": [0, 2]}, pad="edge").batch(2)
        assert batches[2]["x"].tolist() == [7, 9] and batches[2]["action"][0].tolist() == [[9, -9], [11, -11]]
        assert batches.explain(2)[0].documents == [7, 9, 11] and batches.find(9) == [(1, 0), (2, 0), (2, 1)]


def test_a_record_that_fails_takes_only_the_rows_that_read_it():
    def decode(row):
        if row["x"] == 5:
            raise ValueError("damaged")
        return row

    rows = js.sequences(numbers(10).map(decode, on_error="mask"), offsets={"x": [0, 3]}, pad="edge")
    for each in (rows, rows.map(same)):
        batch = each.batch(10)[0]
        assert np.flatnonzero(~batch["mask"]).tolist() == [2, 5] and not batch["x_mask"][[2, 5]].any()


def test_a_state_knows_the_offsets_the_padding_and_the_runs():
    def batches(sizes=(9, 9), offsets=(0, 1), pad="edge"):
        return define(sizes, offsets={"a": offsets}, pad=pad).batch(2)

    state = state_after(batches(), 2)
    assert restored(batches(offsets=range(2)), state).step == 2
    for other in (batches(offsets=[1, 0]), batches(pad=None), batches(sizes=(8, 10))):
        with pytest.raises(ValueError, match="would differ"):
            restored(other, state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either length, or offsets"),
        ({"length": 2, "offsets": {"x": [0]}}, "and not both"),
        ({"length": 2, "pad": "edge"}, r"pad is for offsets.*range\(2\)"),
        ({"offsets": [0, 1]}, "offsets must name one or more fields"),
        ({"offsets": {"y": [0]}}, "a field in offsets is 'y'; use one of 'x'"),
        ({"offsets": {"x": []}}, "the number of offsets of 'x' is 0"),
        ({"offsets": {"x": range(10**12)}}, "the number of offsets of 'x' is 1000000000000"),
        ({"offsets": {"x": [0.1]}}, "an offset of 'x' must be an integer"),
        ({"offsets": {"x": [0]}, "pad": "zero"}, "pad is 'zero'; use one of 'edge'"),
        ({"offsets": {"x": [0], "x_mask": [0]}, "pad": "edge"}, "marks the padding of 'x'"),
        ({"offsets": {"x": [-5, 5]}}, r'no row of 11 fits.*pad="edge".*js.allow\("empty"\)'),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.sequences({"x": np.arange(8), "x_mask": np.ones(8)}, **options)
