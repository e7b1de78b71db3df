"""Columns of ids, views, and parts end to end."""

import jaxstream as js
from tests.faults.kinds import FIRST, SECOND, kind


@kind(since=SECOND, allow="cut-answers")
def parquet_column(data):
    return js.packed(data.tokens("ids.parquet", column="ids", labels="labels"), 16).shuffle(1).repeat().batch(8)


@kind(since=SECOND)
def arrow_column(data):
    unmasked = {"labels": False} if hasattr(js, "allow") else {}  # The releases took no labels unasked.
    return js.windows(data.tokens("ids.arrow", column="ids", **unmasked), 16).shuffle(1).repeat().batch(8)


@kind()
def json_lines_column(data):
    return js.padded(data.tokens("ids.jsonl", column="ids"), 40).shuffle(1).repeat().batch(8)


@kind(since=FIRST, allow="leak")
def splits(data):
    return js.packed(data.tokens("web").split([1, 2, 1])[1], 16).shuffle(3).split([1, 1])[1].repeat().batch(8)


@kind(since=SECOND, allow="cut-answers")
def selection(data):
    corpus = data.tokens("chat")
    return js.windows(corpus.select(corpus.lengths > 9).split([3, 1], seed=4)[0], 16).shuffle(0).repeat().batch(8)


@kind(since=SECOND)
def joined_corpora(data):
    web = data.tokens("web")
    return js.packed(js.concat([web.split([1, 2])[1], web.select([5, 9, 200])]), 16).repeat().batch(8)


@kind(since=SECOND, allow="cut-answers")
def joined_rows(data):
    parts = [js.windows(data.tokens("web"), 16).split([1, 9])[0], js.packed(data.tokens("chat"), 16).repeat(0.25)]
    return js.concat(parts).shuffle(2).repeat().batch(8)
