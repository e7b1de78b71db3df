"""`Loader(threads=N)`."""

import threading
import time
from itertools import islice

import numpy as np
import pytest

import jaxstream as js
from tests.loader.test_functions import reusing
from tests.loader.test_loader import our_threads
from tests.rows.test_records import Logged
from tests.support import eventually, numbers, plain


@pytest.mark.parametrize(
    "options", [{"threads": 1}, {"threads": 3, "prefetch": 0}, {"threads": 40}, {"threads": 2, "workers": 1}], ids=str
)
def test_any_number_of_threads_gives_the_same_batches(options):
    def slow(row, rng):
        time.sleep(rng.random() / 500)
        return {**row, "noise": rng.integers(99, size=3), "name": f"n{row['x']}"}

    sources = {"a": numbers(30).random_map(slow, 0).shuffle(0), "b": numbers(40, 100).random_map(slow, 1)}
    rows = js.mix(sources, {"a": 1, "b": 1}, stop="all")
    batches = rows.batch(24).then(rows.random_map(slow, 2).batch(24)).mask_documents([3], from_step=0, source="b")
    with js.Loader(batches, **options) as loader:
        assert [plain(batch) for batch in loader] == [plain(batch) for batch in batches]
    eventually(lambda: not our_threads())


def test_functions_run_at_once_and_the_source_is_read_by_one_thread():
    class Watched(Logged):
        def __getitem__(self, index):
            self.calls.append(threading.current_thread())
            return index

    meeting = threading.Barrier(4, timeout=30)
    source = Watched(32)
    rows = js.records(source).map(lambda row: row if row < 16 else meeting.wait())
    batches = rows.map(int).batch(16)
    with js.Loader(batches, start_step=1, threads=4, prefetch=0) as loader:
        assert sorted(next(loader)["data"].tolist()) == sorted([0, 1, 2, 3] * 4)
    assert set(source.calls) == {threading.current_thread()}


def test_the_error_is_that_of_the_first_row_that_fails():
    def fragile(row):
        time.sleep(0.1 * (row["x"] == 9))
        return {"x": 1 // int(row["x"] < 9)}

    with js.Loader(numbers(16).map(fragile).batch(8), threads=4) as loader:
        next(loader)
        with pytest.raises(ZeroDivisionError, match=r"(?s)record 9\b.*step 1"):
            next(loader)
        assert loader.step == 1


def test_close_abandons_the_rest_of_a_batch():
    seen = []
    loader = js.Loader(
        numbers(4004).map(lambda row: seen.append(time.sleep(0.01)) or row).batch({0: 4, 1: 4000}), threads=2
    )
    next(loader)
    eventually(lambda: len(seen) > 10)
    loader.close()
    eventually(lambda: not our_threads())
    assert len(seen) < 1000


def test_a_buffer_that_threads_share_is_refused_but_a_table_or_a_buffer_for_each_is_not():
    def slowly(fn):
        return numbers(32).map(lambda row: time.sleep(0.005) or fn(row)).batch(16)

    def own(row):
        return local.__dict__.setdefault("fill", reusing(dict))(row)

    with js.Loader(slowly(reusing(dict)), threads=2) as loader, pytest.raises(ValueError, match=r"'x' .* one buffer"):
        next(loader)
    table = np.array([[0.0, np.nan], [1.0, np.nan]], np.float32)
    local = threading.local()
    for fn in (lambda row: {"x": table[row["x"] // 8 % 2]}, own):
        with js.Loader(slowly(fn), threads=2) as loader:
            for step, batch in enumerate(islice(loader, 2)):
                np.testing.assert_array_equal(batch["x"], slowly(fn)[step]["x"])
