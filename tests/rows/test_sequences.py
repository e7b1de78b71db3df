import datetime
import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import column, command, plain, restored, state_after

TIMES = np.array([10, 11, 12, 13, 50, 51, 52, 90])
ROWS = [[0, 1, 2], [1, 2, 3], [4, 5, 6]]


def listed(rows, name="x"):
    return [row[name].tolist() for row in rows]


def numbered(times, length=3, **options):
    return js.sequences({"x": np.arange(len(times))}, length, time=times, **options)


def test_the_worked_examples(caplog):
    rows = js.sequences({"x": TIMES}, 3, time="x", max_gap=1)
    assert listed(rows) == [[10, 11, 12], [11, 12, 13], [50, 51, 52]] and rows.lost == {"records unused": 1}
    assert len(caplog.messages) == 1 and "1 of 8 records are in no row" in caplog.text
    rows = js.sequences({"x": TIMES}, 3, stride=3, time="x", max_gap=1)
    assert listed(rows) == [[10, 11, 12], [50, 51, 52]] and rows.lost == {"records unused": 2}
    caplog.clear()
    assert listed(js.sequences({"x": range(5), "g": list("aabbb")}, 2, group="g")) == [[0, 1], [2, 3], [3, 4]]
    assert not caplog.messages


def test_times_may_fall_only_between_groups():
    times = [5, 6, 1, 3, 2]
    with pytest.raises(ValueError, match="record 4 has the time 2, which is before the 3"):
        numbered(times, 2, group=list("aabbb"))
    with pytest.raises(ValueError, match="record 2 has the time 1"):
        numbered(times, 2)
    assert listed(numbered(times, 2, group=list("aabbc"))) == [[0, 1], [2, 3]]


def as_it_is(row):
    return row


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 1, 1, 2, 5]), st.sampled_from([0] * 7 + [1])), min_size=1, max_size=90),
    st.integers(1, 5),
    st.integers(1, 7),
    st.sampled_from(["arrays", "objects", "mapped", "parquet"]),
)
@js.allow("empty")
def test_against_a_plain_loop(tmp_path, steps, length, stride, kind):
    times, groups = np.cumsum(steps, axis=0).T
    expected, start = [], 0
    for end in range(len(times)):
        if end and (times[end] - times[end - 1] > 2 or groups[end] != groups[end - 1]):
            start = end
        if end + 1 - length >= start and (end + 1 - length - start) % stride == 0:
            expected.append(list(range(end + 1 - length, end + 1)))
    source = {"x": np.arange(len(times)), "t": times, "g": groups}
    if kind == "parquet":
        pq.write_table(pa.table(source), source := tmp_path / "a.parquet", row_group_size=4)
    elif kind != "arrays":
        source = list(js.records(source)) if kind == "objects" else js.records(source).map(as_it_is)
    rows = js.sequences(source, length, stride=stride, time="t", max_gap=2, group="g")
    batches = rows.batch(4)
    assert listed(rows) == column(batches) == column(rows.map(as_it_is).batch(3)) == expected
    assert rows.lost == {"records unused": len(times) - len({record for row in expected for record in row})}
    for record in range(0, len(times), 5):
        assert batches.find(record) == [divmod(n, 4) for n, row in enumerate(expected) if record in row]


def test_each_field_gets_a_new_axis():
    frames = np.arange(60, dtype=np.uint8).reshape(5, 3, 4)
    for stored in frames, np.asfortranarray(frames):
        batch = js.sequences({"frame": stored, "name": list("abcde")}, 4).batch(3)[0]
        assert batch["frame"].dtype == np.uint8 and batch["mask"].tolist() == [True, True, False]
        assert batch["frame"][:2].tolist() == [frames[:4].tolist(), frames[1:].tolist()]
        assert batch["name"][:2].tolist() == [list("abcd"), list("bcde")]
    assert listed(js.sequences(np.arange(3), 2), "data") == [[0, 1], [1, 2]]


def test_rows_cross_row_groups_and_files(tmp_path):
    start = datetime.datetime(2024, 3, 31, tzinfo=datetime.UTC)  # Berlin's clocks go forward in the second hour.
    for part in range(3):
        times = [start + datetime.timedelta(minutes=10 * n) for n in range(10 * part, 10 * part + 10)]
        table = pa.table(
            {"x": range(10 * part, 10 * part + 10), "t": pa.array(times, pa.timestamp("s", "Europe/Berlin"))}
        )
        pq.write_table(table, tmp_path / f"{part}.parquet", row_group_size=3)
    rows = js.sequences(tmp_path, 5, time="t", max_gap=datetime.timedelta(minutes=10))
    expected = [list(range(first, first + 5)) for first in range(26)]
    assert listed(rows) == sorted(column(rows.shuffle_blocks(0, streams=2).batch(2))) == expected


@pytest.mark.parametrize(
    ("times", "max_gap"),
    [
        (TIMES.astype(np.uint8), 1),
        (TIMES + 2**62, 1.5),
        (np.where(TIMES < 50, TIMES - 2**62, TIMES + 2**62), 1),
        (TIMES * 0.1, 0.1),
        ((TIMES * 0.1 + 3600).astype(np.float32), 0.1),
        (TIMES.astype("M8[D]"), datetime.timedelta(days=1)),
        (TIMES.astype("M8[D]").tolist(), np.timedelta64(24, "h")),
        (TIMES.astype("m8[s]"), np.timedelta64(1, "s")),
        (TIMES.astype("M8[s]").tolist(), pd.Timedelta("1s")),
        (pd.Series(pd.to_datetime(TIMES, unit="ns", utc=True)), pd.Timedelta(1, "ns")),
    ],
)
def test_kinds_of_time(times, max_gap):
    assert listed(numbered(times, max_gap=max_gap)) == ROWS


def test_a_data_frame():
    frame = pd.DataFrame({"x": range(8), "t": pd.to_datetime(TIMES, unit="h"), "site": "a"})
    assert listed(js.sequences(frame, 3, time="t", max_gap=pd.Timedelta("1h"), group="site")) == ROWS


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_gap": 1}, ValueError, "max_gap needs the records' times"),
        ({"time": "y"}, ValueError, "time is 'y'; use one of 'x', 'pair'"),
        ({"group": "pair"}, ValueError, r"group has the shape \(3, 2\)"),
        ({"time": [1, 2]}, ValueError, "one value for each of 3 records"),
        ({"time": [1.0, np.nan, 3.0]}, ValueError, "record 1 has no time"),
        ({"time": [1, 2, None]}, ValueError, "record 2 has no time"),
        ({"time": np.array([1, "NaT", 3], "M8[s]")}, ValueError, "record 1 has no time"),
        ({"time": ["1", "2", "3"]}, TypeError, "integers, floats or datetimes, not such as '1'"),
        ({"time": np.arange(3).astype("M8[s]"), "max_gap": 1}, TypeError, "must be a timedelta"),
        ({"time": np.arange(3).astype("M8[M]"), "max_gap": np.timedelta64(31, "D")}, TypeError, "must be a timedelta"),
        ({"time": "x", "max_gap": datetime.timedelta(1)}, TypeError, "must be a number"),
        ({"time": "x", "max_gap": "1h"}, TypeError, "a number or a timedelta"),
        ({"time": "x", "max_gap": -1}, ValueError, "at least 0"),
        ({"time": "x", "max_gap": np.nan}, ValueError, "at least 0"),
        ({"stride": 0}, ValueError, "stride is 0"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        js.sequences({"x": np.arange(3), "pair": np.ones((3, 2))}, 2, **options)


def test_too_few_records_and_endless_ones():
    with pytest.raises(ValueError, match=r'no row of 3 fits.* has 2; lower length.*js.allow\("empty"\)$'):
        js.sequences(np.arange(2), 3)
    assert len(js.sequences(np.arange(0), 3, time="data").batch(2)) == 0
    with pytest.raises(ValueError, match="takes finite rows"):
        js.sequences(js.records(np.arange(5)).repeat(), 2)


def test_a_frame_is_decoded_once_a_batch_and_augmented_anew_each_epoch():
    decoded = []

    def decode(row, rng):
        decoded.append(int(row))
        return {"x": row, "noise": rng.random()}

    batches = js.sequences(js.records(np.arange(9)).random_map(decode, 0), 4).repeat(2).batch(6)
    decoded.clear()
    first = batches[0]
    assert decoded == list(range(9))
    assert first["x"].tolist() == batches[1]["x"].tolist() and not np.isin(first["noise"], batches[1]["noise"]).any()
    with js.Loader(js.sequences(js.records(np.arange(9)).random_map(decode, 0), 2).batch(4), threads=2) as loader:
        assert [row for batch in loader for row in batch["x"].tolist()] == [[n, n + 1] for n in range(8)]


def test_masking_a_record_masks_each_row_that_holds_it():
    batches = js.sequences({"x": np.arange(8)}, 3).batch(6).mask_documents([3], from_step=0)
    assert batches[0]["mask"].tolist() == [True, False, False, False, True, True]
    assert [row.documents for row in batches.explain(0)] == [[n, n + 1, n + 2] for n in range(6)]


def all_but_3(row):
    return {"x": 1 + int(row) + 0 // (int(row) - 3)}


def test_a_record_that_fails_can_take_its_rows_out():
    rows = js.sequences(js.records(np.arange(7)).map(all_but_3, on_error="mask"), 3)
    for each in rows, rows.map(as_it_is):
        assert plain(each.batch(5)[0]) == {"x": [[1, 2, 3], *[[0] * 3] * 3, [5, 6, 7]], "mask": [1, 0, 0, 0, 1]}


def test_memory_follows_the_runs(tmp_path):
    np.save(tmp_path / "times.npy", np.arange(4_000_000) * 1001 // 1000)
    times = np.load(tmp_path / "times.npy", mmap_mode="r")
    tracemalloc.start()
    try:
        rows = js.sequences({"t": times}, 500, time="t", max_gap=1)
        batches = iter(rows.shuffle(0).batch(64))
        assert all((np.diff(next(batches)["t"]) == 1).all() for _ in range(200))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(rows) == 4000 * 501 and peak < times.nbytes / 2 and len(pickle.dumps(rows)) < 100 * 4000


def test_a_state_knows_the_runs():
    one, same, other = (numbered(TIMES, 2, max_gap=gap).batch(1) for gap in (1, 2, 37))
    assert plain(next(restored(same, state_after(one, 2)))) == plain(one[2])
    with pytest.raises(ValueError, match="runs was"):
        restored(other, state_after(one, 2))


def test_the_commands(tmp_path):
    (tmp_path / "run.py").write_text(
        f"import jaxstream as js\nbatches = js.sequences({{'t': {TIMES.tolist()}}}, 3, time='t', max_gap=1).batch(2)"
    )
    run = f"{tmp_path}/run.py:batches"
    report = json.loads(command("plan", run, "--json", "--plot", tmp_path / "plan.png").stdout)
    (line,) = report["sources"]
    assert (line["kind"], line["epochs"], line["lost"]) == ("sequences", 1, {"records unused": 1})
    assert command("explain", run, "--step", 1).stdout.split()[4:] == "record 4 record 5 record 6".split()  # noqa: SIM905
    found = json.loads(command("find", run, "--document", 2, "--json").stdout)["found"]
    assert found == [{"step": 0, "row": 0}, {"step": 0, "row": 1}]
