"""What a stream cannot do is refused, and bad files and filters give errors, never a hang."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from jaxstream.streams import walk
from tests.streams.files import first_batches, records, save, spread, streamed
from tests.support import refused

NEEDS_COUNTS = {
    "len of the stream": lambda text: len(text),
    "a document": lambda text: text[0],
    "split of the stream": lambda text: text.split([9, 1], seed=0),
    "padded": lambda text: js.padded(text, 8),
    "bucketed": lambda text: js.bucketed(text, batch_size=4, seed=0),
    "blocks": lambda text: js.packed(text, 8, block=4),
    "pairs": lambda text: js.packed(text, 8, target=text),
    "stride": lambda text: js.windows(text, 8, stride=4),
    "lanes": lambda text: js.windows(text, 8, lanes=4),
    "len": lambda text: len(js.windows(text, 8)),
    "len of batches": lambda text: len(js.windows(text, 8).batch(4)),
    "len of a loader": lambda text: len(js.Loader(js.windows(text, 8).batch(4))),
    "repeat": lambda text: js.windows(text, 8).repeat(),
    "repeat of batches": lambda text: js.windows(text, 8).batch(4).repeat(2),
    "shuffle": lambda text: js.packed(text, 8).shuffle(0),
    "shuffle_blocks": lambda text: js.packed(text, 8).map(dict).shuffle_blocks(0, streams=4),
    "split": lambda text: js.packed(text, 8).split([1, 1]),
    "sequences": lambda text: js.sequences(js.packed(text, 8), 2),
    "find": lambda text: js.packed(text, 8).batch(4).find(0),
    "find in steps": lambda text: js.packed(text, 8).batch(4).find(10**10, range(9)),
}


@pytest.fixture
def folder(tmp_path):
    return spread(tmp_path, records(200))


@pytest.mark.parametrize("call", NEEDS_COUNTS)
def test_what_needs_counts_names_prepare(folder, call):
    with pytest.raises((TypeError, ValueError), match=r"js\.prepare"):
        NEEDS_COUNTS[call](streamed(folder))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda folder: js.packed(streamed(folder), 8).batch(6), "neither divides its 4 streams .* use streams=3"),
        (lambda folder: js.packed(streamed(folder), 8).batch({0: 2, 9: 3}), "takes 3 rows"),
        (lambda folder: js.packed(streamed(folder), 8, overlong="keep"), "overlong"),
        (lambda folder: js.records(streamed(folder)), "has a tokenizer"),
        (lambda folder: js.packed(js.stream(folder, seed=0, streams=4), 8), "has no tokenizer"),
        (lambda folder: js.stream(folder, seed=0, streams=4, field="text"), "field is for text"),
        (lambda folder: streamed(folder, field="body"), "no string field 'body'"),
        (lambda folder: streamed(folder, streams=0), "streams"),
        (lambda folder: streamed(folder, where="score > 3"), "where must be a function"),
        (lambda folder: streamed(folder, random_map=lambda record, rng: None), "random_map gives None for .*line"),
        (lambda folder: streamed(records(5)), r"reads files.*js\.prepare"),
    ],
)
def test_bad_arguments(folder, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(folder)


def test_the_sources_of_a_mixture_have_one_number_of_streams(folder):
    sources = {"a": js.windows(streamed(folder, 4), 8), "b": js.windows(streamed(folder, 2), 8)}
    with pytest.raises(ValueError, match="'b' has 2 streams, but the mixture has 4"):
        js.mix(sources, {"a": 1, "b": 1})


def test_fewer_units_than_streams(tmp_path):
    listed = records(3000)
    with pytest.raises(ValueError, match=r"3 files make only 3 units, fewer than the 4 streams.*js\.prepare"):
        streamed(spread(tmp_path, listed, ".jsonl.gz", 3))
    pq.write_table(pa.Table.from_pylist(listed), tmp_path / "a.parquet", row_group_size=1000)
    with pytest.raises(ValueError, match="only 3 units"):
        streamed(tmp_path / "a.parquet")
    assert streamed(tmp_path / "a.parquet", 3)


def test_a_filter_that_passes_nothing_is_an_error(folder, monkeypatch):
    with pytest.raises(js.DataError, match="where passes none of the records in the files"):
        streamed(folder, where=lambda record: False)
    monkeypatch.setattr(walk, "MOST_BARREN", 5000)
    with pytest.raises(js.DataError, match="MiB that a stream has read in a row"):
        streamed(folder, where=lambda record: False)


def test_a_filter_that_passes_one_record_gives_it_in_every_stream(folder):
    batch = js.packed(streamed(folder, where=lambda record: record["n"] == 77), 64).batch(4)[3]
    assert batch["inputs"][:, 0].tolist() == [87] * 4


def test_documents_that_give_no_row_are_an_error(folder):
    with pytest.raises(js.DataError, match="give no row"):
        js.packed(
            streamed(folder, 1, where=lambda record: record["n"] < 9 and len(record["text"]) > 9), 2, overlong="drop"
        )[0]


@pytest.mark.parametrize("ending", [".jsonl", ".jsonl.gz", ".parquet"])
def test_a_damaged_file_is_named_each_time_that_it_is_reached(tmp_path, ending):
    folder = spread(tmp_path, records(600), ending, 30)
    before = first_batches(js.packed(streamed(folder), 64).batch(4), 1)
    sound = {file for origin in js.packed(streamed(folder), 64).batch(4).explain(0) for file in origin.files}
    for path in (path for path in sorted(folder.iterdir()) if str(path) not in sound):
        whole = path.read_bytes()
        path.write_bytes(whole[:-30] + bytes(30))
        try:
            batches = js.packed(streamed(folder), 64).batch(4)
            assert first_batches(batches, 1) == before
            break
        except js.DataError:  # It is among the first few, which are read at once.
            path.write_bytes(whole)
    for _ in range(2):
        with pytest.raises(js.DataError, match=path.name):
            first_batches(batches, 200)


def test_a_file_that_is_not_text_is_named(tmp_path):
    save(tmp_path / "a.parquet", records(50))
    with pytest.raises(js.DataError, match="is a Parquet file, not text"):
        streamed((tmp_path / "a.parquet").rename(tmp_path / "a.txt"), 1)


def test_an_error_in_a_function_names_the_record(folder):
    with pytest.raises(ZeroDivisionError) as raised:
        first_batches(js.packed(streamed(folder, where=lambda record: 1 / (record["n"] - 9)), 64).batch(4), 50)
    assert f"the record at {folder}/1.jsonl, line 3" in raised.value.__notes__[0]


def test_a_filter_that_draws_its_own_numbers_is_refused(folder):
    for chance in (random, random.SystemRandom()):
        with refused("impure"):
            streamed(folder, where=lambda record, chance=chance: chance.random() < 0.5)


def test_answers_are_not_cut_from_their_prompts(tmp_path):
    folder = spread(tmp_path, [{"q": "3 4 5", "text": " 6 7" * (1 + n % 5)} for n in range(200)])
    text = streamed(folder, prompt_field="q")
    for define in (
        lambda: js.windows(text, 10**5),
        lambda: js.packed(text, 8),
        lambda: js.packed(text, 16).batch(8, seq_len=8),
    ):
        with refused("cut-answers"):
            define()
    assert js.packed(text, 16).batch(4)[9]["weights"].any()
    with js.allow("cut-answers"):
        allowed = js.windows(text, 8).batch(4)
    assert len(first_batches(allowed, 30)) == 30


def test_special_tokens_in_most_records_are_refused_as_in_prepare(tmp_path):
    folder = spread(tmp_path, [{"text": f"{n}<eos>"} for n in range(200)])
    with pytest.raises(js.DataError, match="special_tokens='ids'"):
        js.stream(folder, tokenizer="bytes", seed=0, streams=2)
    assert js.stream(folder, tokenizer="bytes", seed=0, streams=2, special_tokens="ids")


@pytest.mark.parametrize(
    "name, text",
    [
        ("array.jsonl", json.dumps(records(500), indent=1)),
        ("cr.txt", "5 6 7\r" * 2000),
        ("long.txt", "5\n" + "6 " * 5000),
    ],
)
def test_text_that_cannot_be_cut_is_one_unit(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    with pytest.raises(ValueError, match="only 1 units"):
        streamed(tmp_path / name)
    assert js.windows(streamed(tmp_path / name, 1), 8)[3]["weights"].any()


def test_an_empty_file_is_an_error_unless_its_format_allows_it(tmp_path):
    folder = spread(tmp_path, records(200), ".parquet")
    (folder / "empty.jsonl").touch()
    assert streamed(list(folder.iterdir()))
    with pytest.raises(js.DataError, match="is empty, and so is every other"):
        streamed(folder / "empty.jsonl")
    (folder / "4.parquet").touch()
    with pytest.raises(js.DataError, match=r"4\.parquet is empty"):
        streamed(list(folder.iterdir()))
