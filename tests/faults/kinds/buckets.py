"""Buckets of sentences and of records."""

import numpy as np

import jaxstream as js
from tests.faults.kinds import FIRST, SECOND, kind
from tests.faults.kinds.functions import counted, cropped, decoded


@kind(since=FIRST)
def buckets(data):
    return js.bucketed(*data.pairs(), tokens_per_batch=512, multiple_of=8, boundaries=[16, 32, 64], seed=1).repeat()


@kind(since=FIRST)
def drawn_buckets(data):
    options = {"boundaries": [16, 32], "overlong": "truncate", "replacement": True}
    return js.bucketed(data.tokens("web"), batch_size=8, seed=2, **options)


@kind(since=FIRST)
def annotated_buckets(data):
    source, target = data.pairs()
    links = [[0] * len(document) if i % 2 else [-1] * len(document) for i, document in enumerate(target)]
    links = [own if len(document) > 1 else [-1] * len(own) for own, document in zip(links, source, strict=True)]
    morphemes = js.Vocabulary({"|".join(str(i)): i for i in range(4, 10_000)}).morphemes("|")
    options = {"alignments": links, "morphemes": morphemes, "boundaries": [32, 64]}
    return js.bucketed(source, target, batch_size=8, seed=3, **options).repeat()


@kind(since=SECOND)
def separate_buckets(data):
    options = {"widths": "separate", "boundaries": [(32, 16), (64, 16), (64, 44)], "sort": False}
    return js.bucketed(*data.pairs(), batch_size=8, seed=1, **options).repeat()


@kind(since=SECOND)
def record_buckets(data):
    lengths = {"audio": np.arange(100) ** 2 % 23, "text": np.arange(100) * 5 % 9}
    rows = data.records("clips.jsonl").map(decoded).random_map(cropped, 1)
    return js.bucketed(rows, lengths=lengths, batch_size=8, boundaries=[(12, 8), (24, 8)], seed=1).repeat()


@kind(since=SECOND)
def mapped_buckets(data):
    return js.bucketed(*data.pairs(), batch_size=8, boundaries=[32, 64], seed=0).map(counted).repeat()


@kind(since=SECOND)
def drawn_record_buckets(data):
    options = {"boundaries": [(8, 8), (16, 8)], "overlong": "drop", "replacement": True, "sort": False}
    lengths = {"audio": np.arange(100) ** 2 % 23, "text": np.arange(100) * 5 % 9}
    return js.bucketed(data.records("clips.jsonl").map(decoded), lengths=lengths, batch_size=8, seed=2, **options)
