"""Tables, through each call that reads them in a way of its own: `records`, `prepare` and `open_tokens(column=)`."""

import bz2
import csv
import functools
import gzip
import io
import itertools
import json
import lzma
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from array_record.python.array_record_module import ArrayRecordWriter

import jaxstream as js
from tests.fuzz import damage
from tests.fuzz.case import REFUSED, UNREADABLE, plainly
from tests.fuzz.texts import from_csv, from_json, lines_of
from tests.fuzz.tokens import DOCUMENTS, Reading, check_uses, placed

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

RECORDS = [{"id": number, "text": f'the caf\xe9, "{number}"' + " and on" * (number % 4)} for number in range(24)]
COMPRESSIONS = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}


def compressed(ending, data):
    """With a checksum, as each format's own command writes it, and with no date."""
    options = {"gz": {"mtime": 0}, "zst": {"options": {zstd.CompressionParameter.checksum_flag: 1}}}
    return COMPRESSIONS[ending].compress(data, **options.get(ending, {}))


def _read_lines(data):
    lines = lines_of(data)
    return [{"text": line} for line in (lines if lines[-1] else lines[:-1])]


def _csv_of(records, **options):
    writer = csv.DictWriter(out := io.StringIO(), list(records[0]), **options)
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue().encode()


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


# Each has its bytes, the ways to damage them, and an oracle.
TEXT_FILES = {
    "a.txt": ("".join(record["text"] + "\n" for record in RECORDS).encode(), damage.TEXT, _read_lines),
    "a.jsonl": (json_lines(RECORDS), damage.JSON_LINES, from_json),
    "a.json": (json.dumps(RECORDS, indent=1).encode(), damage.JSON, from_json),
    "a.csv": (_csv_of(RECORDS), damage.TEXT, from_csv),
}


def parquet_file(table):
    out = io.BytesIO()
    pq.write_table(table, out, row_group_size=-(-len(table) // 3), write_page_checksum=True, store_schema=False)
    return out.getvalue()


def read_parquet(data):
    return pq.ParquetFile(io.BytesIO(data)).read(use_threads=False).to_pylist()


def arrow_file(case, table):
    out = io.BytesIO()
    with case.random.choice([pa.ipc.new_file, pa.ipc.new_stream])(out, table.schema) as writer:
        writer.write_table(table, -(-len(table) // 3))
    return out.getvalue()


def read_arrow(data):
    table = (pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream)(data).read_all()
    table.validate(full=True)
    return table.to_pylist()


def _check(case, name, sound, ways, oracle, read, expected):
    """`read` takes the file's path, and `expected` says what it must give for the oracle's records."""
    data = case.damaged(sound, damage.anywhere, *ways)
    path = f"{placed(case, {name: data})}/{name}"
    ours = case.attempt(lambda: read(path), [name])
    if ours is not REFUSED:  # Arrow itself may crash on what jaxstream refuses.
        case.expect(lambda: ours, [], plainly(lambda: expected(oracle(data))), expected(oracle(sound)))


def _check_binary(case, format, table, read, expected):
    if format == "parquet":
        sound = parquet_file(table)
        _check(case, "a.parquet", sound, [damage.integers((len(sound) - 8, 4))], read_parquet, read, expected)
    else:
        sound = arrow_file(case, table)
        ways = [damage.integers(*damage.array(0, len(sound), width)) for width in (4, 8)]
        _check(case, "a.arrow", sound, ways, read_arrow, read, expected)


def _check_compressed(case, read, expected):
    name = case.random.choice(["a.jsonl", "a.json", "a.csv"])
    ending = case.random.choice(list(COMPRESSIONS))
    sound, _, oracle = TEXT_FILES[name]

    def unpacked(data):
        return oracle(COMPRESSIONS[ending].decompress(data))

    if read is _texts_of_records and name == "a.jsonl":  # Its records are read by their ranges, unless it is a table.
        read = functools.partial(read, format="json")
    _check(case, f"{name}.{ending}", compressed(ending, sound), [], unpacked, read, expected)


# records


def _texts(records):
    """For `records`, an object that lacks the field has a null there."""
    return [record.get("text") if isinstance(record, dict) else None for record in records]


def _texts_of_records(path, **options):
    return [row["text"] for row in js.records(path, columns=["text"], **options)]


def json_array_records(case):
    _check(case, "a.json", *TEXT_FILES["a.json"], _texts_of_records, _texts)


def line_records(case):
    _check(case, "a.txt", *TEXT_FILES["a.txt"], functools.partial(_texts_of_records, format="lines"), _texts)


def compressed_records(case):
    _check_compressed(case, _texts_of_records, _texts)


def tsv_numbers(case):
    """A column is of numbers if all its cells are, so each cell must come as its text or as its number."""

    def oracle(data):
        rows = csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter="\t")
        rows = [row for row in rows if "".join(row).strip()]
        return [row[: len(rows[0])] for row in rows if row != rows[0]]

    def meaning(cell):
        number = plainly(float, cell if str(cell).strip() else "nan")
        return str(cell).strip() if number is UNREADABLE else str(number)

    def read(path):
        return [[meaning(cell) for cell in row.values()] for row in js.records(path)]

    sound = _csv_of([{"n": 3**number, "x": number / 8 - 1} for number in range(12)], delimiter="\t")
    _check(case, "a.tsv", sound, damage.TEXT, oracle, read, lambda rows: [list(map(meaning, row)) for row in rows])


def _check_lists(case, format):
    def read(path):
        rows = js.records(path, columns=["ids", "pair", "meta.n"])
        batch = rows.batch(max(len(rows), 1), pad={"ids": 16})[0]
        padded = [ids[:length].tolist() for ids, length in zip(batch["ids"], batch["ids_lengths"], strict=True)]
        return padded, batch["pair"].tolist(), [row["ids"].tolist() for row in rows], batch["meta.n"].tolist()

    def expected(records):
        ids = [record["ids"] for record in records]
        return ids, [record["pair"] for record in records], ids, [record["meta"]["n"] for record in records]

    columns = {
        "ids": pa.array(DOCUMENTS, pa.list_(pa.int32())),
        "pair": pa.array([[n, -n] for n in range(5)], pa.list_(pa.int16(), 2)),
        "meta": [{"n": n, "name": f"name {n}"} for n in range(5)],
    }
    _check_binary(case, format, pa.table(columns), read, expected)


def parquet_lists(case):
    _check_lists(case, "parquet")


def arrow_lists(case):
    _check_lists(case, "arrow")


@functools.cache
def _array_record():
    with tempfile.TemporaryDirectory() as folder:
        writer = ArrayRecordWriter(f"{folder}/a", "group_size:1")
        for record in RECORDS[:4]:
            writer.write(record["text"].encode())
        writer.close()
        return Path(folder, "a").read_bytes()


def array_record(case):
    """Its own library parses it, so this tests that its errors reach users with the file's name."""
    sound = _array_record()
    # Most of the file is padding, so the damage goes to the ends of the stretches that are not.
    edges = [at for at in range(0, len(sound), 64) if any(sound[at : at + 64])]
    fields = damage.integers(*(field for at in edges for field in damage.array(at, at + 64, 8)))
    case.write({"a.array_record": case.damaged(sound, damage.anywhere, fields, fields)})
    right = [record["text"].encode() for record in RECORDS[:4]]
    case.expect(lambda: list(js.records(case.folder / "a.array_record")), ["a.array_record"], right)


# prepare


def _prepared(case, path):
    """The tasks are small, so that a file is cut into parts where it can be."""
    corpus = js.prepare(path, case.folder / "out", shard_bytes=300, workers=1, progress=False)
    return [bytes(document[:-1].tolist()).decode() for document in corpus]


def prepared_text(case):
    name = case.random.choice(list(TEXT_FILES))
    _check(case, name, *TEXT_FILES[name], functools.partial(_prepared, case), _texts)


def prepared_compressed(case):
    _check_compressed(case, functools.partial(_prepared, case), _texts)


def prepared_parquet(case):
    _check_binary(case, "parquet", pa.Table.from_pylist(RECORDS), functools.partial(_prepared, case), _texts)


def prepared_arrow(case):
    _check_binary(case, "arrow", pa.Table.from_pylist(RECORDS), functools.partial(_prepared, case), _texts)


# open_tokens(column=)

LABELLED = [{"ids": ids, "labels": [id if id % 3 else -100 for id in ids]} for ids in DOCUMENTS]


def _reading(records):
    ids = [id for record in records for id in record["ids"]]
    flags = [label != -100 for record in records for label in record["labels"]]
    return Reading(ids, [0, *itertools.accumulate(len(record["ids"]) for record in records)], flags)


def _check_column(case, name, sound, ways, oracle):
    data = case.damaged(sound, damage.anywhere, *ways)
    path = f"{placed(case, {name: data})}/{name}"
    corpus = case.attempt(lambda: js.open_tokens(path, column="ids", labels="labels"), [name])
    check_uses(case, corpus, [name], [plainly(lambda: _reading(oracle(data))), _reading(LABELLED)])


def parquet_column(case):
    sound = parquet_file(pa.Table.from_pylist(LABELLED))
    _check_column(case, "a.parquet", sound, [damage.integers((len(sound) - 8, 4))], read_parquet)


def jsonl_column(case):
    _check_column(case, "a.jsonl", json_lines(LABELLED), damage.JSON_LINES, from_json)


def csv_column(case):
    def oracle(data):
        rows = csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""))
        rows = [{name.strip().lower(): cell for name, cell in row.items() if name} for row in rows]
        return [{name: json.loads(row[name]) for name in LABELLED[0]} for row in rows if row["ids"] != "ids"]

    _check_column(case, "a.csv", _csv_of(LABELLED), damage.TEXT, oracle)


PARSERS = (
    json_array_records,
    line_records,
    compressed_records,
    tsv_numbers,
    parquet_lists,
    arrow_lists,
    array_record,
    prepared_text,
    prepared_compressed,
    prepared_parquet,
    prepared_arrow,
    parquet_column,
    jsonl_column,
    csv_column,
)
