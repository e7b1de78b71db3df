"""Files of records. An oracle lists a file's records, and each is then read alone, so one may fail and not the rest."""

import functools
import io
import json
import re
import struct
import tarfile

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxstream as js
from tests.fuzz import damage
from tests.fuzz.case import REFUSED, UNREADABLE, plainly
from tests.fuzz.texts import from_csv
from tests.fuzz.tokens import damage_cache, placed


def as_text(record):
    """In which NaN equals itself."""
    return ascii(dict(sorted(record.items())) if isinstance(record, dict) else record)


def check_records(case, path, names, *readings, **options):
    rows = case.attempt(lambda: js.records(path, **options), names)
    if rows is not REFUSED:
        case.expect(lambda: len(rows), names, *(plainly(len, reading) for reading in readings))
        texts = rows.map(lambda record: {"text": as_text(record)})
        for index in range(len(rows)):
            right = (plainly(lambda reading, index: reading[index], reading, index) for reading in readings)
            right = [record if record is UNREADABLE else as_text(record) for record in right]
            case.expect(functools.partial(lambda index: str(texts[index]["text"]), index), names, *right)


def check(case, name, sound, ways, oracle, **options):
    data = case.damaged(sound, damage.anywhere, *ways)
    path = f"{placed(case, {name: data})}/{name}"
    check_records(case, path, [name], plainly(oracle, data), oracle(sound), **options)


@functools.cache
def tar_archive(format):
    folder = "d" * 110  # Each format has its own way with a long name.
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=format) as archive:
        (member := tarfile.TarInfo("a")).type = tarfile.DIRTYPE
        archive.addfile(member)
        for number, key in enumerate(["a/0", f"{folder}/1", "a/\xe9"]):
            for field, data in (("txt", b"text %d" % number * 40 * number), ("CLS", b"%d" % number)):
                (member := tarfile.TarInfo(f"{key}.{field}")).size = len(data)
                archive.addfile(member, io.BytesIO(data))
        size = archive.offset + 1024
    return out.getvalue()[:size]


def tar_members(data):
    """Returns the records, each with the members that it has."""
    records = []
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:", ignore_zeros=True) as archive:
        for member in archive:
            named = re.fullmatch(r"((?:.*/)?[^./]+)\.([^/]+)", member.name, re.DOTALL)
            if member.isreg() and named and named[2] != "__key__" and not re.match("__[^/]*__(/|$)", member.name):
                if not records or records[-1]["__key__"] != named[1]:
                    records.append({"__key__": named[1]})
                assert named[2].lower() not in records[-1]
                records[-1][named[2].lower()] = archive.extractfile(member).read()
    return records


def _read_tar(data):
    records = tar_members(data)
    fields = {field: None for record in records for field in record}
    return [{field: record.get(field, b"") for field in fields} for record in records]


def tar(case):
    sound = tar_archive(case.random.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
    options = case.random.choice([{}, {"fill_nulls": {"txt": b"", "cls": b""}}])
    check(case, "a.tar", sound, [damage.tar_header, damage.tar_header, damage.pax_entry], _read_tar, **options)


def summed(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


_TFRECORDS = [summed(struct.pack("<Q", len(data))) + summed(data) for data in (b"first", b"", b"x" * 300, b"last")]


def read_tfrecord(data):
    records = []
    while data:
        (size,) = struct.unpack_from("<Q", data)
        assert data[:12] == summed(data[:8]) and len(data) >= size + 16
        record, data = data[12 : size + 16], data[size + 16 :]
        records.append({"data": record[:-4]} if record == summed(record[:-4]) else UNREADABLE)
    return records


def tfrecord(case):
    def length(random, data):
        """With the right checksum, as a faulty writer would give it."""
        number = random.randrange(len(_TFRECORDS))
        at, size = sum(map(len, _TFRECORDS[:number])), damage.boundary(random, len(_TFRECORDS[number]) - 16)
        return data[:at] + summed(struct.pack("<Q", size % 2**64)) + data[at + 12 :]

    check(case, "a.tfrecord", b"".join(_TFRECORDS), [length], read_tfrecord)


_JSONL = b"".join(b'{"text": "caf\xc3\xa9 %d", "meta": {"n": %d, "x": [1.5, null]}}\n' % (n, n) for n in range(4))


def _read_jsonl(data, chosen=lambda record: record):
    lines = [line.removeprefix(b"\xef\xbb\xbf") for line in data.split(b"\n" if b"\n" in data else b"\r")]
    return [plainly(lambda line: chosen(json.loads(line.decode())), line) for line in lines if line.strip()]


def jsonl(case):
    if case.random.random() < 0.5:
        check(case, "a.jsonl", _JSONL, damage.JSON_LINES, _read_jsonl)
    else:
        oracle = functools.partial(_read_jsonl, chosen=lambda record: {"meta.n": record["meta"]["n"]})
        check(case, "a.jsonl", _JSONL, damage.JSON_LINES, oracle, columns=["meta.n"])


def parquet(case):
    """Arrow parses it, so this tests that its errors reach users with the file's name."""
    table = pa.table({"n": [1, 2, 3], "text": ["a", "b", "c"]})
    pq.write_table(table, out := io.BytesIO(), row_group_size=2, write_page_checksum=True, store_schema=False)
    data = case.damaged(out.getvalue(), damage.anywhere, damage.integers((out.tell() - 8, 4)))
    path = f"{placed(case, {'a.parquet': data})}/a.parquet"
    right = plainly(lambda: pq.ParquetFile(io.BytesIO(data)).read(use_threads=False).to_pylist())

    def read():
        return [{name: np.asarray(cell).item() for name, cell in row.items()} for row in js.records(path)]

    case.expect(read, [path], right, table.to_pylist())


def arrow_records(case):
    table = pa.table({"n": [1, 2, 3], "text": ["a", "b", "c"]})
    new, opened = case.random.choice([(pa.ipc.new_file, pa.ipc.open_file), (pa.ipc.new_stream, pa.ipc.open_stream)])
    with new(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 2)
    data = case.damaged(out.getvalue(), damage.anywhere)
    path = f"{placed(case, {'a.arrow': data})}/a.arrow"

    def oracle():
        whole = opened(data).read_all()
        whole.validate(full=True)
        return whole.to_pylist()

    def read():
        return [{name: np.asarray(cell).item() for name, cell in row.items()} for row in js.records(path)]

    if (ours := case.attempt(read, [path])) is not REFUSED:  # Arrow itself may crash on what jaxstream refuses.
        case.expect(lambda: ours, [], plainly(oracle), table.to_pylist())


def csv_records(case):
    data = case.damaged(b'id,text\n1,the caf\xc3\xa9\n22,"the ""end"",\nat last"\n3,more\n', *damage.TEXT)
    path = f"{placed(case, {'a.csv': data})}/a.csv"
    right = plainly(lambda: [record["text"].split() for record in from_csv(data)])
    case.expect(lambda: [str(row["text"]).split() for row in js.records(path, columns=["text"])], [path], right)


def record_cache(case):
    name, data, oracle = case.random.choice(
        [
            ("a.tar", tar_archive(tarfile.PAX_FORMAT), _read_tar),
            ("a.tfrecord", b"".join(_TFRECORDS), read_tfrecord),
            ("a.jsonl", _JSONL, _read_jsonl),
        ]
    )
    case.write({name: data})
    js.records(case.folder / name)
    damage_cache(case)
    check_records(case, case.folder / name, [], oracle(data))


PARSERS = tar, tfrecord, jsonl, parquet, arrow_records, csv_records, record_cache
