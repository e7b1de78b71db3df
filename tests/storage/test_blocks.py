"""The merging of ranges, the cache of blocks, the read-ahead, and state that belongs to one process."""

import os
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxstream.storage.blocks import Blocks, Cache
from jaxstream.storage.footprint import footprint
from jaxstream.storage.ranges import merge
from jaxstream.storage.readahead import ReadAhead
from tests.support import eventually, finish, start_python


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 60), st.integers(1, 9)), max_size=20),
    st.integers(0, 3),
    st.sampled_from([None, 15]),
)
def test_ranges_merge_where_they_touch_and_are_numbered_in_the_order_of_need(ranges, gap, window):
    files, starts, sizes = np.array(ranges, int).reshape(-1, 3).T
    merged = merge(files, starts, starts + sizes, gap=gap, window=window)

    sets = [(file, sum(sizes[:i]) // window if window else 0) for i, file in enumerate(files)]
    covered = {
        (own, at) for own, (_, start, size) in zip(sets, ranges, strict=True) for at in range(start, start + size + gap)
    }
    expected = []
    for own, start in zip(sets, starts.tolist(), strict=True):
        low = high = start
        while (own, low - 1) in covered:
            low -= 1
        while (own, high) in covered:
            high += 1
        expected.append((own, low, high - gap))
    distinct = list(dict.fromkeys(expected))
    assert merged.of.tolist() == [distinct.index(each) for each in expected]
    assert np.column_stack(merged[:3]).tolist() == [[own[0], low, high] for own, low, high in distinct]


class Counted(Blocks):
    """Block i is 10,000 bytes of the value i."""

    def __init__(self, budget):
        self.cache = Cache(budget)
        self.loads = []

    def load(self, number):
        self.loads.append(number)
        return np.full(10_000, number, np.uint8)


@given(st.lists(st.integers(0, 5), max_size=30), st.integers(0, 4))
def test_the_cache_gives_the_right_blocks_and_is_as_full_as_its_budget_allows(numbers, room):
    blocks = Counted(11_000 * room)
    for count, number in enumerate(numbers, 1):
        assert blocks[number][0] == number
        assert len(blocks.cache._contents.blocks) == min(len(set(numbers[:count])), max(room, 1))
    assert len(set(numbers)) > room or blocks.loads == list(dict.fromkeys(numbers))
    assert not pickle.loads(pickle.dumps(blocks)).cache._contents.blocks


class Gated(Counted):
    """Its loads wait until `gate` is set, and the first of block 0 fails."""

    def __init__(self):
        super().__init__(1 << 20)
        self.gate = threading.Event()

    def load(self, number):
        block = super().load(number)
        self.gate.wait(60)
        if self.loads.count(0) == 1 and not number:
            raise OSError("unlucky")
        return block


def test_two_plans_share_a_load_and_one_that_failed_is_tried_again():
    blocks = Gated()
    plans = [ReadAhead(blocks, np.array([0, 1, 1, 2])) for _ in range(2)]
    for plan in plans:
        plan.fetch(0, 4)
    blocks.gate.set()
    for plan in plans:
        parts = {block[0]: places.tolist() for block, places in plan.parts(np.array([3, 1, 2]))}
        assert parts == {1: [1, 2], 2: [0]}
    with pytest.raises(OSError, match="unlucky"):
        blocks[0]
    assert blocks[0][0] == 0 and sorted(blocks.loads) == [0, 0, 1, 2]


def test_the_loads_of_a_plan_that_is_dropped_are_not_begun():
    blocks = Gated()
    plan = ReadAhead(blocks, np.arange(1, 40))
    plan.fetch(0, 39)
    eventually(lambda: len(blocks.loads) == 8)
    del plan
    last = ReadAhead(blocks, np.array([99]))
    last.fetch(0, 1)
    blocks.gate.set()
    assert blocks[99][0] == 99 and sorted(blocks.loads) == [*range(1, 9), 99]


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"x": np.zeros((1000, 50))[:1], "same": np.broadcast_to(1.0, (10**6,))},
        lambda: np.fromiter((f"text {i}" * (i % 9) for i in range(5000)), object),
        lambda: np.fromiter(([i + 0.5 + j for j in range(40)] for i in range(2000)), object),
    ],
)
def test_a_blocks_bytes_are_those_that_it_really_takes(make):
    tracemalloc.start()
    try:
        block = make()
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert 0.8 < footprint(block) / taken < 1.25


FORKING = """
import os
from jaxstream.perprocess import per_process

class Holder:
    @per_process
    def process(self):
        return os.getpid()

holder = Holder()
parent = holder.process
if not os.fork():
    os._exit(holder.process != os.getpid())
print(os.wait()[1], holder.process == parent)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_a_forked_child_makes_its_own_state():
    assert finish(start_python("-c", FORKING)).split() == ["0", "True"]
