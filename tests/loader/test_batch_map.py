"""`Batches.map`."""

import numpy as np
import pytest

import jaxstream as js
from tests.kinds import KINDS
from tests.loader.test_functions import Crashing
from tests.support import assert_same, column, numbers, plain, restored, state_after


def shifted(batch):
    return {f"new {name}": array + 1 for name, array in batch.items() if array.dtype.kind in "if"} | {
        "mask": batch["mask"]
    }


@pytest.mark.parametrize(
    "kind", ["windows", "records", "mixed_batches", "ramp", "stages", "edited", "annotated_buckets"]
)
def test_each_batch_is_the_function_of_the_old_one(kind, tmp_path, caplog):
    batches = KINDS[kind](tmp_path)
    caplog.clear()
    mapped = batches.map(shifted)
    for step in range(min(batches.num_steps or 12, 12)):
        assert_same(mapped[step], shifted(batches[step]))
        assert_same(mapped.read(step, [3]), shifted(batches.read(step, [3])))
        assert mapped.explain(step) == batches.explain(step)
        assert {name: (array.shape, array.dtype) for name, array in mapped[step].items()} in mapped.specs
    assert not caplog.messages


def test_the_function_gets_only_the_rows_that_are_read():
    seen = []
    batches = numbers(16).batch(8).map(lambda batch: seen.append(batch["x"].tolist()) or batch)
    batches.read(1, slice(2, 6))
    assert seen[-1] == [10, 11, 12, 13]


def test_the_function_can_mask_rows_but_cannot_make_filler_real():
    assert column(numbers(7).batch(4).map(lambda batch: {**batch, "mask": batch["x"] % 2 == 0})) == [0, 2, 4, 6]
    assert list(numbers(7).batch(4).select("x").map(dict)[0]) == ["x"]


def test_a_buffer_that_is_used_again_does_not_reach_jax():
    buffer = np.zeros((4, 2**15), np.int32)

    def fill(batch):
        buffer[: len(batch["x"])] = batch["x"][:, None]
        return {"x": buffer[: len(batch["x"])]}

    with js.Loader(numbers(12).batch(4).map(fill)) as loader:
        assert [int(batch["x"][0, 0]) for batch in list(loader)] == [0, 4, 8]


@pytest.mark.parametrize("bad", [0, 5])
def test_masks_work_before_and_after_and_the_record_is_not_read(bad):
    def tenfold(batch):
        return {"x": 10 * batch["x"]}

    source = Crashing(bad)
    batches = js.records(source).batch(4)
    before = batches.mask_documents([bad], from_step=0).map(tenfold)
    after = batches.map(tenfold).mask_documents([bad], from_step=0)
    source.told.clear()
    for mended in (before, after):
        assert [x for batch in mended for x in batch["x"]] == [0 if i == bad else 1000 + 10 * i for i in range(8)]
        assert len(column(mended)) == 7 and mended.explain(bad // 4)[bad % 4].spans[0].masked
    assert bad not in source.told


def test_mapped_batches_mix_and_an_outer_source_id_wins():
    inner = js.mix({"p": numbers(3), "q": numbers(3)}, {"p": 1, "q": 1}).batch(4).map(dict)
    mixed = js.mix({"a": inner, "b": inner}, {"a": 1, "b": 1})
    assert [batch["source_id"].tolist() for batch in mixed] == [[0] * 4, [1] * 4] * 2
    assert plain(mixed.read(3, [3])) == {"x": [0], "source_id": [1], "mask": [False]}


@pytest.mark.parametrize("fn", [lambda b: {"x": b["x"] - b["x"].mean()}, lambda b: {"x": b["x"][::-1]}])
def test_a_function_that_works_across_rows_is_refused(fn):
    with pytest.raises(ValueError, match=r"'x' alone than beside others.*js.allow\(.impure.\)$"):
        numbers(8).batch(4).map(fn)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda batch: None, "must return the new batch"),
        (lambda batch: {}, "no fields"),
        (lambda batch: {"sum": batch["x"].sum()}, r"'sum' the shape \[\] for 3 rows"),
        (lambda batch: {"x": batch["x"][:, None] * batch["x"]}, r"was int64\[3\] at first and is now int64\[1\]"),
        (lambda batch: {"mask": batch["x"]}, "mask_field"),
        (3, "needs a function"),
    ],
)
def test_bad_functions_are_refused_at_definition(fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        numbers(8).batch(4).select("x").map(fn)


def test_a_later_change_of_dtype_is_an_error_and_a_state_knows_the_function():
    with pytest.raises(ValueError, match=r"(?s)is now float64.*step 1"):
        list(numbers(8).batch(4).map(lambda batch: {"x": batch["x"] * (1 if batch["x"][0] < 4 else 0.5)}))
    with pytest.raises(ValueError, match='map batches was "dict" and is "shifted"'):
        restored(numbers(8).batch(4).map(shifted), state_after(numbers(8).batch(4).map(dict), 1))
