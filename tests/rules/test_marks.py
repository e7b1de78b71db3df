"""What must not count in a loss stays marked: through `select`, and through functions."""

import numpy as np
import pytest

import jaxstream as js
from tests.support import corpus_in, numbers, plain, refused


@pytest.fixture
def full(tmp_path):
    """Eight documents that each fill a packed row of 4, and that together fill ten windows of 4 but for one slot."""
    return corpus_in(tmp_path, [range(10 * n, 10 * n + 5) for n in range(1, 9)], eos_id=2, bos_id=1)


def prompts(folder):
    return corpus_in(folder, [range(10, 15)] * 4, loss_masks=[[0, 0, 0, 1, 1]] * 4)


def failing(row):
    return row


UNMARKED = {
    "a loss mask": (lambda c, f: js.packed(prompts(f), 4).repeat().batch(2), "loss mask"),
    "in a mixture": (
        lambda c, f: js.mix({"a": js.packed(c, 4), "b": js.packed(prompts(f), 4)}, {"a": 2, "b": 1}).batch(2),
        "loss mask",
    ),
    "in a later stage": (lambda c, f: js.packed(c, 4).batch(2).then(js.packed(prompts(f), 4).batch(2)), "loss mask"),
    "after functions": (lambda c, f: js.packed(prompts(f), 4).map(dict).batch(2).map(dict), "loss mask"),
    "masked documents": (lambda c, f: js.windows(c, 4).repeat().batch(2).mask_documents([1], from_step=9), "masked"),
    "overlaps": (lambda c, f: js.windows(c, 4, stride=2).repeat().batch(2), "overlapping"),
    "the last window": (lambda c, f: js.windows(c, 4).batch(2), "padding"),
    "packed rows": (lambda c, f: js.packed(c, 5).repeat().batch(2), "padding"),
    "padded rows": (lambda c, f: js.padded(c, 5).repeat().batch(2), "padding"),
    "buckets": (lambda c, f: js.bucketed(c, c, batch_size=2).repeat(), "padding"),
    "a last batch": (lambda c, f: js.packed(c, 4).batch(3).repeat(), "filler rows"),
    "rows that may fail": (lambda c, f: js.packed(c, 4).map(failing, on_error="mask").batch(2), "filler rows"),
    "records": (lambda c, f: js.records({"targets": np.ones((3, 2)), "weights": np.ones(3)}).batch(2), "filler rows"),
}


@pytest.mark.parametrize("name", UNMARKED)
def test_targets_are_refused_without_a_field_that_marks_what_must_not_count(name, full, tmp_path):
    define, reason = UNMARKED[name]
    batches = define(full, tmp_path)
    with refused("lost-mask", f"{reason}.*keep 'weights' too"):
        batches.select("targets")
    with refused("lost-mask"):
        batches.select("targets", "weights").select("targets")
    batches.select(next(name for name in batches.specs[0] if name != "targets"))
    with js.allow("lost-mask"):
        assert plain(batches.select("targets")[0]) == {"targets": batches[0]["targets"].tolist()}


def test_any_field_that_marks_them_will_do_and_none_is_needed_where_all_counts(full, tmp_path):
    all_trained = corpus_in(tmp_path, [range(9)], loss_masks=[[1] * 9])
    for batches, marks in [
        (js.windows(full, 4).shuffle(0).repeat().batch(4), []),
        (js.windows(full, 4, offset_seed=0).repeat().batch(4).skip([3]), []),
        (js.windows(full, 4).batch(3, drop_remainder=True), []),
        (js.windows(all_trained, 4).batch(2), []),
        (js.packed(full, 4).batch(2), []),
        (js.packed(full, 4).batch(3), ["mask"]),
        (js.packed(full, 5).batch(3), ["segment_ids"]),
        (js.packed(full, 5, pad_id=-100).batch(3), []),
        (js.padded(full, 6).batch(3).mask_documents([1], from_step=0), ["segment_ids", "mask"]),
        (js.packed(prompts(tmp_path), 5).batch(3).map(lambda b: {**b, "targets": labelled(b)["labels"]}), []),
    ]:
        batches.select("inputs", "targets", *marks)


def test_masked_records_keep_the_field_that_masks_them():
    batches = js.records({"x": np.ones(4), "a": {"weights": np.ones((4, 2))}}).batch(2, mask_field="real")
    masked = batches.mask_documents([1], from_step=0)
    assert masked.select("real")[0]["real"].tolist() == [True, False]
    with refused("lost-mask", "keep 'real' too"):
        masked.select("x", "a/weights")
    with pytest.raises(ValueError, match="through 'real', which"):
        batches.select("a/weights").mask_documents([1], from_step=0)
    numbers(3).batch(2).select("x")


def labelled(rows):
    return {"ids": rows["inputs"], "labels": np.where(rows["weights"] > 0, rows["targets"], -100)}


def flipped(rows):
    return {name: np.flip(values, -1) if name in ("ids", "labels") else values for name, values in rows.items()}


def one(source):
    return js.mix({"only": source}, {"only": 1})


LABELLED = {
    "batches": lambda rows: rows.batch(3).map(labelled),
    "rows": lambda rows: rows.map(labelled).batch(3),
    "rows twice": lambda rows: rows.map(dict).map(labelled).batch(3),
    "rows and batches": lambda rows: rows.map(dict).batch(3).map(labelled),
    "moved and moved back": lambda rows: rows.map(labelled).map(flipped).batch(3).map(flipped),
    "selected": lambda rows: rows.batch(3).map(labelled).select("labels").repeat(1),
    "in mixtures": lambda rows: one(one(rows).batch(3).map(labelled).map(dict)),
}


@pytest.mark.parametrize("name", LABELLED)
@pytest.mark.parametrize("layout", [js.packed, js.windows, js.padded])
def test_a_mask_acts_before_a_function_that_makes_labels(name, layout, full):
    rows, source = layout(full, 9), "only/only" if name == "in mixtures" else None
    batches = LABELLED[name](rows).mask_documents([1], from_step=0, source=source)
    batches = batches.select(*batches.specs[0]).mask_documents([6], from_step=0, source=source)
    expected = rows.batch(3).mask_documents([1, 6], from_step=0)
    assert [batch["labels"].tolist() for batch in batches] == [labelled(batch)["labels"].tolist() for batch in expected]
    for step, batch in enumerate(batches):
        assert plain(batches.read(step, [2, 0])) == plain({name: values[[2, 0]] for name, values in batch.items()})
        marked = {span.document for row in batches.explain(step) for span in row.spans if span.masked}
        assert marked == {d for row in batches.explain(step) for d in row.documents} & {1, 6}


def test_a_row_is_masked_whole_if_the_function_would_not_show_the_mask(full):
    def own_weights(rows):
        return {"targets": rows["targets"], "weights": np.float32(rows["targets"] > 0)}

    rows = js.packed(full, 8)
    for batches in (rows.batch(4).map(own_weights), rows.map(own_weights).batch(4), rows.map(dict).batch(4)):
        ((_, row),) = batches.find(1)
        batch = batches.mask_documents([1], from_step=0)[0]
        assert batch["mask"].tolist() == batch["weights"].any(axis=1).tolist() == [at != row for at in range(4)]
