"""Rows in the order of a sampler."""

import jaxstream as js
from tests.faults.kinds import FIRST, kind
from tests.faults.kinds.functions import numbers, series


class Rotating:
    """A sampler in PyTorch's style."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((3 * i + self.epoch) % 29 for i in range(29))


@kind(since=FIRST, remote=False)
def wrapped_sampler(data):
    return numbers(29).sample(Rotating()).repeat().batch(8)


@kind(since=FIRST, remote=False)
def nested_samplers(data):
    subset = js.SubsetRandomSampler(js.SequentialSampler(90, start_index=3), indices=[1, *range(1, 80, 3)], seed=2)
    return numbers(90).sample(js.RandomSampler(subset, seed=1, replacement=True)).repeat().batch(8)


@kind(since=FIRST)
def weighted(data):
    rows = js.windows(data.tokens("web"), 16)
    return rows.sample(js.WeightedRandomSampler(len(rows), weights=range(len(rows)), seed=1)).repeat().batch(8)


@kind(since=FIRST)
def pk(data):
    sampler = js.PKSampler(200, labels=series()["sensor"], num_per_class=2, classes_per_batch=4)
    return data.records("series.parquet").sample(sampler).repeat().batch(8)
