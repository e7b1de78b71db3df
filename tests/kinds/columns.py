"""Corpora over a column of ids."""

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
