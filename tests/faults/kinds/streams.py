"""Raw streams. A stream's bookmarks reach the cache after 84 of its rows, which few streams and large batches soon
pass.
"""

import jaxstream as js
from tests.faults.kinds import BY_STREAMS, RAW, kind
from tests.faults.kinds.functions import jittered, number_of


def scores_well(record):
    return record["score"] > 0


def turned(record, rng):
    cut = rng.integers(len(record["text"]) + 1)
    return {"text": record["text"][cut:] + record["text"][:cut]}


@kind(families=(RAW,))
def streamed_ramp(data):
    text = data.stream("raw/*.parquet", tokenizer="bytes", streams=16, where=scores_well, random_map=turned)
    return js.packed(text, 32, max_segments=3).batch({0: 8, 5: 16, 25: 32}).skip([2, range(8, 30)])


@kind(families=(RAW,))
def streamed_packed(data):
    return js.packed(data.stream("raw/*.jsonl.gz", tokenizer="bytes", streams=2), 16).batch(32)


@kind(families=(RAW,))
def streamed_windows(data):
    return js.windows(data.stream("raw/*.txt", tokenizer="bytes", streams=4), 8).batch(64)


@kind(families=(RAW,))
def streamed_records(data):
    return js.records(data.stream("tar/*", streams=2)).map(number_of).batch(8)


@kind(families=(RAW,))
def streamed_tar_gz(data):
    return js.records(data.stream("tar.gz/*", streams=2)).map(number_of).random_map(jittered, 1).batch(16)


@kind(families=(RAW,))
def streamed_tfrecords(data):
    return js.records(data.stream("tfrecord/*", streams=1)).map(number_of).batch(8)


@kind(families=(RAW,))
def streamed_columns(data):
    return js.records(data.stream("raw/*.parquet", streams=8, where=scores_well), columns=["score"]).batch(16)


@kind(families=(RAW, BY_STREAMS))
def streamed_mixture(data):
    raw = js.windows(data.stream("raw/*.jsonl", tokenizer="bytes", streams=8), 16)
    sources = {"raw": raw, "web": js.windows(data.tokens("web"), 16).shuffle(0).repeat()}
    return js.mix(sources, {"raw": 2, "web": 1}, schedule={7: {"raw": 1, "web": 3}}, batch_size=8).batch(8)


@kind(families=(RAW, BY_STREAMS))
def two_streams_and_blocks(data):
    sources = {
        "lines": js.packed(data.stream("raw/*.jsonl", tokenizer="bytes", streams=4), 16),
        "groups": js.packed(data.stream("raw/*.parquet", tokenizer="bytes", streams=4, where=scores_well), 16),
        "web": js.packed(data.tokens("web"), 16, block=4).shuffle_blocks(1, streams=4).repeat(),
    }
    later = {4: {"groups": 1, "web": 1}, 12: {"lines": 3, "groups": 1, "web": 1}}
    return js.mix(sources, {"lines": 2, "groups": 1, "web": 1}, seed=1, schedule=later, batch_size=32).batch(32)
