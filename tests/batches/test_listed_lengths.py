"""`bucketed` with lengths from a column."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from tests.support import column, plain

SAMPLES = np.arange(40) * 7 % 23 + 1
OPTIONS = {"batch_size": 4, "num_buckets": 3, "seed": 0}


@pytest.fixture
def manifest(tmp_path):
    columns = {"samples": SAMPLES, "seconds": SAMPLES / 16, "ids": [[5] * n for n in SAMPLES]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=9)
    return js.records(tmp_path / "a.parquet")


def assert_as_with(lengths, rows, field, name):
    named = js.bucketed(rows, lengths={field: name}, **OPTIONS)
    assert list(map(plain, named)) == list(map(plain, js.bucketed(rows, lengths={field: lengths}, **OPTIONS)))


@pytest.mark.parametrize("passed_on", [False, True])
def test_a_column_is_read_without_decoding_the_clips(passed_on, manifest):
    calls = []

    def decode(row):
        calls.append(1)
        return {"audio": np.ones(row["samples"])} | ({"samples": row["samples"]} if passed_on else {})

    clips = manifest.map(decode).filter(SAMPLES > 2).shuffle(1)
    js.bucketed(clips, lengths={"audio": "samples"}, **OPTIONS)
    assert len(calls) < 12
    assert_as_with([len(row["audio"]) for row in clips], clips, "audio", "samples")


@pytest.mark.parametrize("name", ["samples", "frames", "audio"])
def test_a_field_that_a_function_makes_or_changes_is_read_after_it(name, manifest):
    def resample(row):
        count = row["samples"] // 2
        return {"audio": np.ones(count), "samples": count, "frames": count}

    assert_as_with(SAMPLES // 2, manifest.map(resample), "audio", name)


def test_a_list_column_gives_its_own_lengths(manifest):
    assert_as_with(SAMPLES, manifest, "ids", "ids")
    assert sorted(column(js.bucketed(manifest, lengths="ids", **OPTIONS), "ids_lengths")) == sorted(SAMPLES)


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ({"ids": "none"}, "a column in lengths is 'none'"),
        ({"ids": "seconds"}, "not seconds"),
        ("samples", "field: 'sa"),
    ],
)
def test_a_column_that_will_not_do(lengths, message, manifest):
    with pytest.raises((TypeError, ValueError), match=message):
        js.bucketed(manifest, lengths=lengths, **OPTIONS)


def test_a_clip_may_be_longer_than_listed_if_its_bucket_has_room():
    def buckets(more):
        clips = js.records({"n": [2, 6]}).map(lambda row: {"audio": np.ones(row["n"] + more)})
        return js.bucketed(clips, lengths={"audio": "n"}, batch_size=1, boundaries=[4, 8])

    assert [(batch["audio"].sum(), *batch["audio_lengths"]) for batch in buckets(2)] == [(4, 4), (8, 8)]
    with pytest.raises(ValueError, match="has the length 5, but its stated length is 2, and its bucket holds 4"):
        buckets(3)[0]
