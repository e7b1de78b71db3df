"""`on_error="mask"`."""

import io
import json
from urllib.error import URLError

import jax
import numpy as np
import pytest
from PIL import Image

import jaxstream as js
from tests.loader.test_functions import Crashing
from tests.support import column, numbers, plain, restored, state_after


def failing_on(*bad):
    def decode(row):
        if row["x"] in bad:
            raise ValueError("bad \x1b[2J bytes")
        return {"x": row["x"] + 100, "name": f"n{row['x']}"}

    return decode


@pytest.mark.parametrize("options", [{"prefetch": 0}, {"prefetch": 8, "threads": 3}, {"workers": 2}], ids=str)
def test_a_failed_row_is_filler_and_is_logged_and_counted(options, caplog):
    bad = (0, 1, 6, 9)
    with js.Loader(numbers(11).map(failing_on(*bad), on_error="mask").map(dict).batch(4), **options) as loader:
        first = plain(next(loader))
        assert first == {"x": [0, 0, 102, 103], "name": ["", "", "n2", "n3"], "mask": [False, False, True, True]}
        assert loader.stats.failed_rows == 2
        assert [plain(batch)["x"] for batch in loader] == [[104, 105, 0, 107], [108, 0, 110, 0]]
    assert loader.stats.failed_rows == 4
    assert caplog.messages == [
        rf"record {i} is a filler row, because decode raised ValueError('bad \x1b[2J bytes')" for i in bad
    ]


def test_damaged_jpegs_are_masked():
    saved = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(saved, "JPEG")
    good = saved.getvalue()
    rows = js.records([good, good[:-40], b"<html>", good])
    decoded = rows.random_map(
        lambda data, rng: np.asarray(Image.open(io.BytesIO(data)).convert("L")), 0, on_error="mask"
    )
    assert decoded.batch(4)[0]["mask"].tolist() == [True, False, False, True]


def test_failures_in_a_mixture_are_filler_whichever_rows_a_host_reads(caplog):
    sources = {"a": numbers(4).map(failing_on(1), on_error="mask"), "b": numbers(4).map(failing_on())}
    mixed = js.mix(sources, {"a": 1, "b": 1})
    for batches in (mixed.batch(4), mixed.map(dict).batch(4)):
        assert batches[0]["source_id"].tolist() == [0, 1, -1, 1]
        assert plain(batches.read(0, [2])) == {"x": [0], "name": [""], "source_id": [-1], "mask": [False]}
    assert all("record 1 of source 'a'" in message for message in caplog.messages)


def test_a_failed_row_of_tokens_weighs_nothing(tmp_path):
    def picky(row):
        return row if row["inputs"][0] != 4 else 1 // 0

    batch = js.windows(js.write_tokens(tmp_path, [range(9)]), 4, pad_id=9).map(picky, on_error="mask").batch(2)[0]
    assert batch["inputs"].tolist() == [[0, 1, 2, 3], [9] * 4] and batch["weights"].sum(1).tolist() == [4, 0]


def test_only_the_functions_own_errors_are_masked():
    with pytest.raises(ZeroDivisionError, match="reading record 5"):
        list(js.records(Crashing(5)).map(dict, on_error="mask").batch(4))
    for rows in (
        numbers(8).map(failing_on(5)).map(dict, on_error="mask"),
        numbers(8).map(dict, on_error="mask").map(failing_on(5)),
    ):
        with pytest.raises(ValueError, match="bad"):
            list(rows.batch(4))
    with pytest.raises(ValueError, match="'data' of record 3 is float64"):
        list(numbers(8).map(lambda row: np.zeros(1 + (row["x"] == 3)), on_error="mask").batch(4))
    with pytest.raises(ValueError, match="bad"):
        numbers(8).map(failing_on(5), on_error="mask")[5]
    with pytest.raises(ValueError, match="use one of 'raise', 'mask'"):
        numbers(8).map(dict, on_error="skip")


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    "error",
    [FileNotFoundError("a"), OSError(5, "a"), TimeoutError(), js.DataError("a"), MemoryError(), URLError("a")],
    ids=repr,
)
def test_a_read_that_fails_inside_the_function_is_not_masked(error, wrapped):
    def read(row):
        if row["x"] == 5 and wrapped:
            raise LookupError from error
        if row["x"] == 5:
            raise error
        return row

    with pytest.raises(LookupError if wrapped else type(error)):
        list(numbers(8).map(read, on_error="mask").batch(4))


class DecoderError(RuntimeError):
    """What an audio library raises for a file that is missing, as for one that is damaged."""


def decoding(count, is_bad):
    def decode(row):
        if is_bad(int(row["x"])):
            raise DecoderError("cannot open it")
        return row

    return numbers(count).map(decode, on_error="mask")


@pytest.mark.parametrize("options", [{"prefetch": 0}, {"threads": 2}, {"workers": 2}], ids=str)
def test_a_run_stops_if_half_of_the_files_are_missing(options):
    with js.Loader(decoding(10**6, lambda x: x % 2).batch(8), **options) as loader:
        with pytest.raises(ValueError, match=r"failed on \d+ of its last \d+ rows.*DecoderError.*25%.*\"failures\""):
            list(loader)
        assert loader.step < 16


@pytest.mark.parametrize("count", [10, 40, 1200])
@pytest.mark.parametrize("half", ["odd", "first", "last"])
def test_any_half_of_any_data_is_too_many_unless_it_is_allowed(count, half):
    is_bad = {"odd": lambda x: x % 2, "first": lambda x: 0 < x <= count // 2, "last": lambda x: x >= count // 2}[half]
    with pytest.raises(ValueError, match="too many"):
        column(decoding(count, is_bad).batch(4))
    batches = decoding(count, is_bad).batch(8)
    with js.allow("failures"):
        loader = js.Loader(batches)
    with loader:
        assert sum(int(np.sum(batch["mask"])) for batch in map(jax.device_get, loader)) == count // 2


@pytest.mark.parametrize(
    ("count", "is_bad"),
    [(8, lambda x: x in (1, 2, 3)), (10**6, lambda x: 0 < x <= 20), (10**6, lambda x: x % 10 == 5)],
    ids=["small data", "a bad start", "a tenth"],
)
def test_a_few_bad_records_do_not_stop_a_run(count, is_bad):
    kept = column(decoding(count, is_bad).repeat().batch(8), steps=150)
    assert kept == [x % count for x in range(1200) if not is_bad(x % count)]


def test_a_source_that_goes_bad_stops_a_mixture():
    late = decoding(10**6, lambda x: x >= 2000)
    with pytest.raises(ValueError, match="too many"):
        column(js.mix({"bad": late, "good": numbers(10**6)}, {"bad": 1, "good": 1}).batch(64), steps=100)
    with pytest.raises(ZeroDivisionError):
        numbers(99).map(lambda row: 1 // 0, on_error="mask").batch(4)


def test_a_run_that_crashed_restores_with_masking_turned_on():
    state = json.loads(json.dumps(state_after(numbers(8).map(failing_on(5)).batch(4), 1)))
    with restored(numbers(8).map(failing_on(5), on_error="mask").batch(4), state) as loader:
        assert next(loader)["mask"].tolist() == [True, False, True, True]


def test_a_bad_record_is_logged_once_and_counted_each_time(caplog):
    rows = js.records(range(8)).map(lambda number: 1 // (7 - int(number)), on_error="mask")
    with js.Loader(rows.repeat(5).batch(4)) as loader:
        assert sum(int(batch["mask"].sum()) for batch in loader) == 35
    assert loader.stats.failed_rows == 5
    assert ["record 7 is a filler row" in message for message in caplog.messages] == [True]
