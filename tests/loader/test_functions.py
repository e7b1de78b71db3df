"""Users' functions and sources that are not quite pure, or that crash."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import jaxstream as js
from tests.rows.test_records import Logged
from tests.support import column, corpus_in, documents, numbers, plain

Named = namedtuple("Named", "x")


@dataclass(frozen=True)
class Held:
    x: np.ndarray


def reusing(wrap):
    buffer = np.zeros(1, np.int32)

    def fill(row):
        buffer[0] = row["x"]
        return wrap(x=buffer)

    return fill


@pytest.mark.parametrize("wrap", [dict, OrderedDict, Named])
def test_a_function_may_use_one_buffer_for_every_result(wrap):
    rows = numbers(4, 4).map(reusing(wrap))
    expected = [[4], [5], [6], [7]]
    for each in (rows, rows.map(lambda row: row), js.mix({"a": rows}, {"a": 1}).map(dict)):
        assert column(each.batch(4)) == expected
    assert [(row.x if wrap is Named else row["x"]).tolist() for row in list(rows)] == expected


@pytest.mark.parametrize("wrap", [Named, Held])
def test_a_source_may_use_one_buffer_inside_any_record(wrap):
    class Reusing(Logged):
        def __getitem__(self, index):
            return fill({"x": index})

    fill = reusing(wrap)
    assert column(js.records(Reusing(3)).map(lambda record: {"x": record.x}).batch(3)) == [[0], [1], [2]]


def test_a_function_may_edit_what_an_earlier_one_returned():
    def add(row):
        row["x"] += 1
        return row

    table = np.zeros(1, int)
    assert column(numbers(3).map(lambda row: {"x": table}).map(add).batch(3)) == [[1]] * 3 and not table.any()


def test_pure_functions_get_no_warning_and_move_no_generator(caplog):
    np.random.seed(0)
    list(numbers(8).random_map(lambda row, rng: rng.random(), 0).batch(4))
    assert not caplog.messages and np.random.rand() == np.random.RandomState(0).rand()


class Crashing(Logged):
    def __init__(self, bad):
        super().__init__(8)
        self.bad = bad
        self.told = []

    def __getitem__(self, index):
        self.calls.append(index)
        return {"x": 100 + index + 0 // (index != self.bad)}

    def prefetch(self, indices):
        self.told += indices


CRASHES = {
    "source": js.records,
    "source under a map": lambda source: js.records(source).map(dict),
    "map": lambda source: numbers(8).map(lambda row: source[int(row["x"])]),
    "map under a map": lambda source: numbers(8).map(lambda row: source[int(row["x"])]).map(dict),
}


@pytest.mark.parametrize("bad", [0, 5])
@pytest.mark.parametrize("where", CRASHES)
def test_a_masked_record_is_not_read(where, bad):
    source = Crashing(bad)
    batches = CRASHES[where](source).batch(4)
    with pytest.raises(ZeroDivisionError, match=f"record {bad}"):
        list(batches)
    source.calls.clear()
    source.told.clear()
    mended = batches.mask_documents([bad], from_step=0)
    step, row = divmod(bad, 4)
    assert [x for batch in mended for x in batch["x"]] == [0 if i == bad else 100 + i for i in range(8)]
    assert column(mended) == [100 + i for i in range(8) if i != bad]
    assert plain(mended.read(step, [row])) == {"x": [0], "mask": [False]}
    assert bad not in source.calls + source.told
    assert [origin.spans[0].masked for origin in mended.explain(step)] == [i == row for i in range(4)]


def test_a_function_that_fails_on_every_record_still_fails_at_definition():
    with pytest.raises(KeyError, match="record 0"):
        numbers(10**5).map(lambda row: row["y"]).batch(4)


def test_masked_rows_of_arrays_keep_their_values_and_mapped_ones_become_filler(tmp_path):
    mixed = js.mix({"kept": numbers(2, 7), "mapped": numbers(2, 7).map(dict)}, {"kept": 1, "mapped": 1}).batch(4)
    for source in ("kept", "mapped"):
        mixed = mixed.mask_documents([0], from_step=0, source=source)
    assert plain(mixed[0]) == {"x": [7, 0, 8, 8], "source_id": [0, -1, 0, 1], "mask": [False, False, True, True]}
    rows = js.windows(corpus_in(tmp_path, documents(6, 9, shortest=9)), 4, pad_id=3)
    batch = rows.map(dict).batch(4).mask_documents([0], from_step=0)[0]
    assert batch["inputs"][0].tolist() == [3] * 4 and batch["weights"].sum(1).tolist() == [0, 0, 0, 4]
    assert (rows.batch(4).mask_documents([0], from_step=0)[0]["inputs"] == rows.batch(4)[0]["inputs"]).all()
