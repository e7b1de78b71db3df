"""Rules that hold through every wrapper, and definitions that are valid but get a warning."""

import numpy as np
import pytest

import jaxstream as js
from tests.support import column, corpus_in, numbers


def same(row):
    return row


def scheduled(rows):
    return js.mix({"a": rows, "b": rows}, {"a": 1}, schedule={2: {"b": 1}}, batch_size=4)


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
def test_a_schedules_batch_size_holds_through_every_wrapper(name, caplog):
    rows = WRAPPERS[name](scheduled(numbers(40)))
    with pytest.raises(ValueError, match=r"puts step 2 at row 8.*same size"):
        rows.batch(8)
    rows.batch(4)
    assert ("do not begin at the steps" in caplog.text) == (name in ("later part", "shuffle", "outer mixture"))


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_batch_size_of_lanes_holds_through_every_wrapper(name, tmp_path, caplog):
    rows = WRAPPERS[name](js.windows(corpus_in(tmp_path, [range(200)]), 4, lanes=4))
    with pytest.raises(ValueError, match="4 lanes"):
        rows.batch(8)
    rows.batch(4)
    assert ("no longer continues" in caplog.text) == (name in ("shuffle", "outer mixture"))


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


def test_two_tokenizers_in_one_mixture_are_named(tmp_path, caplog):
    (tmp_path / "text.txt").write_text("a b c\nc b a a\n")

    def rows(name, tokenizer):
        return js.windows(js.prepare(tmp_path / "text.txt", tmp_path / name, tokenizer=tokenizer, workers=1), 2)

    def warnings(**sources):
        caplog.clear()
        js.mix(sources, dict.fromkeys(sources, 1))
        return caplog.messages

    one, other = js.Vocabulary({"a": 4, "b": 5, "c": 6}), js.Vocabulary({"a": 5, "b": 4, "c": 6})
    raw, words, alike, unlike = rows("1", "bytes"), rows("2", one), rows("3", one), rows("4", other)
    unknown = js.windows(corpus_in(tmp_path, [range(9)]), 2)
    assert warnings(a=words, b=alike, c=unknown) == []
    (warning,) = warnings(web=raw, code=unknown, books=words.shuffle(0).repeat(), more=alike)
    assert "source 'web' was tokenized with bytes, and source 'books' with vocabulary" in warning
    (warning,) = warnings(a=words.batch(2), b=unlike.batch(2))
    assert warning.count("vocabulary (vocabulary-") == 2


def test_the_sides_of_a_translation_may_have_a_tokenizer_each(tmp_path, caplog):
    (tmp_path / "text.txt").write_text("a b c\nc b a a\n")
    source, target = (
        js.prepare(tmp_path / "text.txt", tmp_path / name, tokenizer=tokenizer, workers=1)
        for name, tokenizer in (("source", "bytes"), ("target", js.Vocabulary.build(tmp_path / "text.txt")))
    )
    forth, back = js.bucketed(source, target, batch_size=2), js.bucketed(target, source, batch_size=2)
    js.mix({"a": forth, "b": forth}, {"a": 1, "b": 1})
    assert not caplog.records
    js.mix({"a": forth, "b": back}, {"a": 1, "b": 1})
    assert len(caplog.records) == 1


def test_a_part_that_repeats_in_one_order_gets_a_warning(caplog):
    part = numbers(10).shuffle(0).split([8, 2])[0]
    values = column(part.repeat(2).batch(4))
    assert values[:8] == values[8:] == column(part.batch(8))
    (warning,) = caplog.messages
    assert "shuffle the part" in warning
    part.map(same).batch(4).repeat()
    part.repeat(2).batch(4).repeat()
    assert len(caplog.records) == 3
    caplog.clear()
    part.shuffle(1).repeat(2), part.repeat(1), numbers(10).split([8, 2])[0].repeat(2)
    numbers(10).sample(js.RandomSampler(10, reshuffle_each_epoch=False)).split([8, 2])[0].repeat(2)
    assert not caplog.records


def test_a_records_own_weights_are_not_taken_for_those_that_a_mask_zeroes(caplog):
    batches = js.records({"class_weights": np.ones((4, 2)), "a": {"weights": np.ones((4, 2))}}).batch(2)
    masked = batches.mask_documents([1], from_step=0)
    assert masked.select("mask")[0]["mask"].tolist() == [True, False] and not caplog.records
    masked.select("class_weights", "a/weights")
    assert "masked through the field 'mask', which select leaves out" in caplog.text
    with pytest.raises(ValueError, match="through 'mask', which"):
        batches.select("a/weights").mask_documents([1], from_step=0)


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
