"""`prepare` from a data set, or from any iterable of records."""

import tracemalloc

import datasets
import pandas as pd
import pytest

import jaxstream as js
from tests.text.chats import CALLS, answers, turns
from tests.text.test_prepare import LINES, contents, texts

RECORDS = [{"text": line, "id": number} for number, line in enumerate(LINES)]
QUIET = {"progress": False, "workers": 1}


def reusing_one_dict():
    record = {}
    for each in RECORDS:
        record.update(each)
        yield record


def in_files(folder):
    datasets.Dataset.from_list(RECORDS).save_to_disk(folder / "saved")
    return datasets.load_from_disk(folder / "saved")


KINDS = {
    "list": lambda folder: RECORDS,
    "generator": lambda folder: reusing_one_dict(),
    "data set": lambda folder: datasets.Dataset.from_list(RECORDS).with_format("numpy"),
    "data set in files": in_files,
    "selection": lambda folder: datasets.Dataset.from_list(RECORDS[::-1]).select(range(399, -1, -1)),
    "transform": lambda folder: datasets.Dataset.from_dict({"id": range(400)}).with_transform(
        lambda rows: {**rows, "text": [LINES[number] for number in rows["id"]]}
    ),
    "stream": lambda folder: datasets.Dataset.from_list(RECORDS).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_input_is_read_whole_and_is_then_up_to_date(tmp_path, kind):
    options = {"keep": "id", "shard_bytes": 3000, **QUIET}
    corpus = js.prepare(KINDS[kind](tmp_path / "a"), tmp_path / "out", **options)
    assert texts(corpus) == LINES and corpus.kept["id"].tolist() == list(range(400))
    assert js.prepare(KINDS[kind](tmp_path / "b"), tmp_path / "out", **options).fingerprint == corpus.fingerprint
    assert texts(js.prepare(KINDS[kind](tmp_path / "c"), tmp_path / "few", max_lines=7, **QUIET)) == LINES[:7]


@pytest.mark.parametrize("make", [iter, datasets.Dataset.from_list])
def test_any_workers_give_the_same_corpus_and_any_change_is_noticed(tmp_path, make):
    options = {"shard_bytes": 1000, "progress": False, "where": lambda record: record["id"] % 2}
    for workers in (1, 2):
        assert texts(js.prepare(make(RECORDS), tmp_path / str(workers), workers=workers, **options)) == LINES[1::2]
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    for changed in (RECORDS[:-1], RECORDS * 2, [*RECORDS[:200], {**RECORDS[200], "id": 1}, *RECORDS[201:]]):
        with pytest.raises(FileExistsError, match="other inputs"):
            js.prepare(make(changed), tmp_path / "1", **options)


def test_an_iterator_that_was_read_or_half_read_is_refused(tmp_path):
    records = iter(RECORDS)
    js.prepare(records, tmp_path / "out", **QUIET)
    for output in ("out", "other"):
        with pytest.raises(ValueError, match=r"make .* again"):
            js.prepare(records, tmp_path / output, **QUIET)
    records = iter(RECORDS)
    with pytest.raises(js.DataError, match="the input, record 0, has no string field 'body'"):
        js.prepare(records, tmp_path / "other", field="body", shard_bytes=100, **QUIET)
    with pytest.raises(ValueError, match="had read a part of this iterator"):
        js.prepare(records, tmp_path / "other", **QUIET)


def test_a_generator_that_fails_leaves_no_corpus_and_the_next_run_resumes(tmp_path):
    def failing():
        yield from RECORDS[:300]
        raise ConnectionError

    def tokenize(text):
        with open(tmp_path / "seen", "a") as seen:
            seen.write(".")
        return text.encode()

    options = {"tokenizer": tokenize, "eos_id": 256, "shard_bytes": 1000, **QUIET}
    with pytest.raises(ConnectionError):
        js.prepare(failing(), tmp_path / "out", **options)
    with pytest.raises(js.DataError):
        js.open_tokens(tmp_path / "out")
    changed = [{**RECORDS[0], "text": "LINE 0 é"}, *RECORDS[1:]]
    assert texts(js.prepare(changed, tmp_path / "out", **options)) == ["LINE 0 é", *LINES[1:]]
    assert len((tmp_path / "seen").read_text()) < 450


@pytest.mark.parametrize("workers", [1, 2])
def test_memory_does_not_follow_the_length_of_an_iterable(tmp_path, workers):
    records = ({"text": "a", "other": f"{number:50000}"} for number in range(800))
    tracemalloc.start()
    try:
        assert len(js.prepare(records, tmp_path / "out", shard_bytes=1 << 20, workers=workers, progress=False)) == 800
        assert tracemalloc.get_traced_memory()[1] < 15 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("streamed", [False, True])
def test_calls_in_a_data_set_get_no_arguments_of_other_calls(tmp_path, streamed):
    def record(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [*turns("Q"), {"role": "assistant", "content": "", "tool_calls": [call]}]}

    data = datasets.Dataset.from_list([record({"a": 1}), record({"b": 2})])
    options = {"messages_field": "messages", "chat_template": CALLS, **QUIET}
    corpus = js.prepare(data.to_iterable_dataset() if streamed else data, tmp_path / "out", **options)
    assert answers(corpus, 1) == ['<call>{"name": "f", "arguments": {"b": 2}}<|im_end|>']


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS[:1])), {}, r"has the splits \['train'\]"),
        (pd.DataFrame(RECORDS), {}, "is a DataFrame; give"),
        ({"text": ["a"]}, {}, "is a dict; give"),
        (["two\nlines"], {}, r"give each as \{'text': text\}"),
        ([RECORDS[0], ("a", 1)], {}, r"record 1 of inputs is \('a', 1\)"),
        (RECORDS, {"format": "jsonl"}, "records and not files"),
    ],
    ids=range(6),
)
def test_inputs_of_another_kind(tmp_path, inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.prepare(inputs, tmp_path / "out", **options, **QUIET)


def test_a_generator_of_paths_is_still_paths(tmp_path):
    (tmp_path / "a.txt").write_text("one\n")
    assert texts(js.prepare(tmp_path.glob("*.txt"), tmp_path / "out", **QUIET)) == ["one"]
