"""What rows need of their batches, which holds through every wrapper."""

import numpy as np
import pytest

import jaxstream as js
from tests.support import column, corpus_in, numbers, refused_if


def same(row):
    return row


def scheduled(rows):
    return js.mix({"a": rows, "b": numbers(40, 100)}, {"a": 1}, schedule={2: {"b": 1}}, batch_size=4)


WRAPPERS = {
    "split": lambda rows: rows.split([3, 1])[0],
    "later part": lambda rows: rows.split([1, 3])[1],
    "repeat": lambda rows: rows.repeat(2),
    "map": lambda rows: rows.map(same),
    "prefix": lambda rows: rows.sample(js.SequentialSampler(len(rows), num_samples=20)),
    "shuffle": lambda rows: rows.shuffle(0),
    "alone in a mixture": lambda rows: js.mix({"inner": rows}, {"inner": 1}),
    "outer mixture": lambda rows: js.mix({"inner": rows, "other": rows}, {"inner": 1, "other": 2}),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_schedules_batch_size_holds_through_every_wrapper(name):
    rows = WRAPPERS[name](scheduled(numbers(40)))
    with pytest.raises(ValueError, match=r"puts step 2 at row 8.*same size"):
        rows.batch(8)
    with refused_if(name in ("later part", "shuffle", "outer mixture"), "moved-rows", "do not begin at the steps"):
        rows.batch(4)


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_batch_size_of_lanes_holds_through_every_wrapper(name, tmp_path):
    rows = WRAPPERS[name](js.windows(corpus_in(tmp_path, [range(200)]), 4, lanes=4))
    with pytest.raises(ValueError, match="4 lanes"):
        rows.batch(8)
    with refused_if(name in ("shuffle", "outer mixture"), "moved-rows", "no longer continues"):
        rows.batch(4)


def test_rules_bind_no_source_that_is_left_out_and_no_schedule_in_rows(caplog):
    js.mix({"unused": scheduled(numbers(40)), "used": numbers(40)}, {"unused": 0, "used": 1}).batch(8)
    in_rows = js.mix({"a": numbers(40), "b": numbers(40)}, {"a": 1}, schedule={8: {"b": 1}}, batch_size=1)
    assert column(in_rows.split([3, 1])[0].batch(8), "source_id")[:9] == [0] * 8 + [1]
    assert not caplog.records


def padded(row):
    return {"x": np.pad(row["x"], (0, 5 - len(row["x"]))), "source_id": row["source_id"]}


def test_records_of_unequal_shape_can_be_padded_after_the_mixture():
    short, long = (js.records({"x": np.arange(1, 2 * n + 1).reshape(2, n)}) for n in (2, 3))
    rows = js.mix({"short": short, "long": long}, {"short": 1, "long": 1})
    batch = rows.map(padded).batch(4)[0]
    assert batch["x"].tolist() == [[1, 2, 0, 0, 0], [1, 2, 3, 0, 0], [3, 4, 0, 0, 0], [4, 5, 6, 0, 0]]
    assert batch["source_id"].tolist() == [0, 1, 0, 1]
    nested = js.mix({"both": rows.shuffle(0).repeat(), "short": short.repeat()}, {"both": 1, "short": 1})
    assert nested.map(padded).batch(4)[5]["x"].shape == (4, 5)
    for unpadded in (rows, nested):
        with pytest.raises(ValueError, match=r"int64\[3\] in source 'long', but int64\[2\] in source 'short'; pad"):
            unpadded.batch(4)


def test_arguments_of_the_wrong_form_are_named():
    batches = numbers(8).batch(2)
    with pytest.raises(TypeError, match=r"a list of documents, such as \[5\]"):
        batches.mask_documents(5, from_step=0)
    with pytest.raises(ValueError, match="source is 'web', but these batches are not a mixture"):
        batches.find(5, source="web")
    with pytest.raises(TypeError, match="a weight for each part"):
        numbers(8).split(0.9)
    with pytest.raises(TypeError, match=r"a list of widths, such as \[8\]"):
        js.bucketed(js.records({"x": np.ones((1, 2))}), lengths={"x": [2]}, batch_size=1, boundaries=8)
    with pytest.raises(ValueError, match=r"format is \['tar'\]; use one of"):
        js.records("a.tar", format=["tar"])
    with pytest.raises(TypeError, match="schedule must be a dict"):
        js.mix({"a": batches}, {"a": 1}, schedule=[(2, {"a": 1})])
