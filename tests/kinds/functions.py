"""Kinds that go through users' functions."""

from dataclasses import dataclass

import numpy as np

import jaxstream as js
from tests.kinds import kind
from tests.kinds.first import doubled, pairs, text
from tests.support import numbers


@dataclass
class Example:
    x: int
    views: tuple


def structured(row):
    return Example(row["x"], (np.full(2, row["x"]), {"crop": np.full((1, 3), row["x"])}))


def with_lengths(batch):
    return {**batch, "count": (batch["weights"] > 0).sum(1, dtype=np.int32) + 1}


@kind
def mapped_batches(folder):
    return js.packed(text(folder), 12).shuffle(0).batch({0: 4, 2: 8}).map(with_lengths).repeat(2).skip([1])


@kind
def mapped_buckets(folder):
    return js.bucketed(*pairs(folder), batch_size=4, num_buckets=3, seed=0).map(with_lengths)


@kind
def pytree_records(folder):
    return numbers(18).shuffle(0).map(structured).batch(4)


@kind
def masking_map(folder):
    return numbers(18).map(doubled, on_error="mask").shuffle(0).batch(4)


@kind
def own_mask(folder):
    return js.records({"x": np.arange(18), "mask": np.arange(1, 19)}).shuffle(0).batch(4, mask_field="real")
