"""Corpora over a column of ids, and records from tables other than Parquet."""

import json

import pyarrow as pa
import pyarrow.parquet as pq

import jaxstream as js
from tests.kinds import kind


def table():
    ids = [list(range(10 + 20 * i, 10 + 20 * i + (i * i * 7 + i * 3) % 19)) for i in range(40)]
    return pa.table({"ids": ids, "labels": [[token if token % 3 else -100 for token in row] for row in ids]})


@kind
@js.allow("cut-answers")
def packed_parquet_column(folder):
    pq.write_table(table(), folder / "a.parquet", row_group_size=9)
    return js.packed(js.open_tokens(folder / "a.parquet", column="ids", labels="labels"), 16).shuffle(1).batch(4)


@kind
def windows_of_an_arrow_column(folder):
    with pa.ipc.new_stream(folder / "a.arrow", table().schema) as out:
        out.write_table(table(), 9)
    return js.windows(js.open_tokens(folder / "a.arrow", column="ids", labels=False), 8).shuffle(1).repeat().batch(4)


@kind
def padded_json_lines_column_with_its_masks(folder):
    rows = ({"input_ids": ids, "completion_mask": [token % 3 for token in ids]} for ids in table()["ids"].to_pylist())
    (folder / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return js.padded(js.open_tokens(folder / "a.jsonl", column="input_ids"), 20).shuffle(1).batch(4)


@kind
def csv_records(folder):
    """Three long rows fill a group, so the order shows where the groups are cut."""
    (folder / "lang=en").mkdir()
    rows = (f"{i},{i / 4},{'t' * (400_000 if i % 3 == 0 else i)}\n" for i in range(30))
    (folder / "lang=en/a.csv").write_text("x,score,text\n" + "".join(rows))
    return js.records(folder).shuffle_blocks(1, streams=2).repeat(2).batch(4).select("x", "score", "lang", "mask")


@kind
def arrow_records(folder):
    columns = {"x": range(30), "pair": pa.array([[i, -i] for i in range(30)], pa.list_(pa.int8()))}
    with pa.ipc.new_file(folder / "a.feather", pa.table(columns).schema) as out:
        out.write_table(pa.table(columns), 7)
    return js.records(folder / "a.feather").shuffle_blocks(1, streams=2).repeat(2).batch(4)
