"""Raw files that `stream` reads. An oracle lists a file's records, and each epoch must give each of those once."""

import struct
import tarfile

import numpy as np
import pyarrow as pa

import jaxstream as js
from tests.fuzz import damage
from tests.fuzz.case import REFUSED, UNREADABLE, Finding, plainly
from tests.fuzz.records import as_text, read_tfrecord, summed, tar_archive, tar_members
from tests.fuzz.tables import (
    COMPRESSIONS,
    RECORDS,
    TEXT_FILES,
    arrow_file,
    compressed,
    parquet_file,
    read_arrow,
    read_parquet,
)
from tests.fuzz.tokens import placed


def _described(record):
    if isinstance(record, dict):
        record = {name: value.item() if isinstance(value, np.generic) else value for name, value in record.items()}
    return {"text": as_text(record)}


def _check(case, name, data, readings, whole=True):
    """`readings` are the lists of records that would be right. Unless `whole`, only their field `text` is read."""
    path = f"{placed(case, {name: data})}/{name}"
    chosen = (lambda record: record) if whole else (lambda record: {"text": record["text"]})
    epochs = [plainly(lambda each: sorted(as_text(chosen(record)) for record in each), each) for each in readings]
    epochs = [epoch for epoch in epochs if epoch is not UNREADABLE]

    def read():
        if whole:
            rows = js.records(js.stream(path, seed=case.seed, streams=1, map=_described))
        else:
            rows = js.records(js.stream(path, seed=case.seed, streams=1), columns=["text"]).map(_described)
        return rows.batch(2 * max(map(len, epochs)))[0]["text"].tolist()

    texts = case.attempt(read, [name])
    if texts is REFUSED:
        return
    for epoch in epochs:
        count = len(epoch)
        if count and sorted(texts[:count]) == epoch == sorted(texts[count : 2 * count]):
            return
    raise Finding(f"its epochs differ from the file in {set(texts) ^ set(epochs[0])!a:.900}")


def _check_file(case, name, sound, ways, oracle, whole=True):
    data = case.damaged(sound, damage.anywhere, *ways)
    _check(case, name, data, [plainly(oracle, data), oracle(sound)], whole)


def _check_compressed(case, name, sound, oracle, endings, whole=True):
    ending = case.random.choice(endings)
    data = case.damaged(compressed(ending, sound), damage.anywhere)
    unpacked = plainly(COMPRESSIONS[ending].decompress, data)
    _check(case, f"{name}.{ending}", data, [plainly(oracle, unpacked), oracle(sound)], whole)


def streamed_lines(case):
    """The file is cut into ranges of bytes, as the next is."""
    _check_file(case, "a.txt", *TEXT_FILES["a.txt"])


def streamed_jsonl(case):
    _check_file(case, "a.jsonl", *TEXT_FILES["a.jsonl"], whole=case.random.random() < 0.5)


def streamed_json_array(case):
    _check_file(case, "a.json", *TEXT_FILES["a.json"], whole=case.random.random() < 0.5)


def streamed_csv(case):
    _check_file(case, "a.csv", *TEXT_FILES["a.csv"], whole=False)


def streamed_compressed_text(case):
    name = case.random.choice(list(TEXT_FILES))
    sound, _, oracle = TEXT_FILES[name]
    _check_compressed(case, name, sound, oracle, list(COMPRESSIONS), whole=False)


def streamed_parquet(case):
    sound = parquet_file(pa.Table.from_pylist(RECORDS))
    footer_size = damage.integers((len(sound) - 8, 4))
    _check_file(case, "a.parquet", sound, [footer_size], read_parquet, whole=case.random.random() < 0.5)


def streamed_arrow(case):
    sound = arrow_file(case, pa.Table.from_pylist(RECORDS))
    _check_file(case, "a.arrow", sound, [], read_arrow, whole=case.random.random() < 0.5)


def _tar(case):
    return tar_archive(case.random.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))


def streamed_tar(case):
    _check_file(case, "a.tar", _tar(case), [damage.tar_header, damage.tar_header, damage.pax_entry], tar_members)


def streamed_compressed_tar(case):
    _check_compressed(case, "a.tar", _tar(case), tar_members, list(COMPRESSIONS))


def streamed_tfrecord(case):
    def length(random, data):
        """With the right checksum, as a faulty writer would give it."""
        return summed(struct.pack("<Q", damage.boundary(random, 5) % 2**64)) + data[12:]

    sound = b"".join(summed(struct.pack("<Q", len(data))) + summed(data) for data in (b"first", b"", b"x" * 300))
    if case.random.random() < 0.3:
        _check_compressed(case, "a.tfrecord", sound, read_tfrecord, ["gz", "zst"])
    else:
        _check_file(case, "a.tfrecord", sound, [length], read_tfrecord)


PARSERS = (
    streamed_lines,
    streamed_jsonl,
    streamed_json_array,
    streamed_csv,
    streamed_compressed_text,
    streamed_parquet,
    streamed_arrow,
    streamed_tar,
    streamed_compressed_tar,
    streamed_tfrecord,
)
