"""Padded fields, filters, and buckets whose lengths are in a column."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxstream as js
from tests.kinds import kind
from tests.kinds.ragged import clips, cropped, decoded


def clicks(count=60):
    history = [list(range(i, i + i * i % 7)) for i in range(count)]
    return pa.table({"record": np.arange(count), "history": pa.array(history, pa.list_(pa.int32()))})


def stored_clicks(folder):
    pq.write_table(clicks(), folder / "a.parquet", row_group_size=7)
    return js.records(folder / "a.parquet")


def is_kept(columns):
    return columns["record"] % 3 > 0


@kind
def padded_lists(folder):
    return js.records(clicks()).shuffle(1).repeat().batch(4, pad={"history": 3}, overlong="keep_end")


@kind
def padded_results(folder):
    rows = clips(30)[0].map(decoded).random_map(cropped, 2).shuffle(0)
    return rows.batch(4, pad={"audio": 16, "text": 8}, overlong="truncate").repeat()


@kind
def filtered_parquet(folder):
    rows = stored_clicks(folder).filter(is_kept, columns=["record"])
    return rows.shuffle_blocks(1, streams=4).repeat().batch(4, pad={"history": 6})


@kind
def held_out_parquet(folder):
    part = stored_clicks(folder).split([3, 1], seed=2)[0]
    return part.shuffle_blocks(0, streams=2).batch(4, pad={"history": 4}).repeat()


@kind
def filtered_shuffle(folder):
    return js.records({"record": np.arange(50)}).shuffle(3).filter(is_kept).repeat().batch(4)


@kind
def buckets_by_a_column(folder):
    rows = clips(45)[0].map(decoded)
    return js.bucketed(rows, lengths={"audio": "frames", "text": "letters"}, batch_size=4, num_buckets=3, seed=1)
