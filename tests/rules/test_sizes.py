"""A definition that is far too large is refused at once, and one at the limit works."""

import itertools
import pickle

import numpy as np
import pytest

import jaxstream as js
from tests.support import column, numbers, restored, state_after


@pytest.mark.parametrize(
    "edit",
    [
        lambda batches: batches.skip(range(0, 10**9, 2)),
        lambda batches: batches.skip([range(0, 10**12, 10**5)] * 4),
        lambda batches: batches.mask_documents(range(10**9), from_step=0),
        lambda batches: batches.mask_documents(itertools.repeat(0), from_step=0),
    ],
)
def test_too_many_steps_or_documents_are_refused(edit):
    with pytest.raises(ValueError, match="takes at most 33,554,432"):
        edit(js.records(range(10**9)).repeat().batch(1))


def test_many_separate_steps_can_be_skipped():
    batches = numbers(10).repeat().batch(1).skip([range(2 * 10**6, 0, -2), range(10**9, 10**15)])
    assert column(batches, steps=4) == [0, 1, 3, 5] and batches[10**9 - 10**6]["x"].tolist() == [0]


JOINS = {
    "concat": lambda so_far, more: js.concat([so_far, more]),
    "then": lambda so_far, more: so_far.then(more),
}


@pytest.mark.parametrize("name", JOINS)
def test_calls_nest_up_to_a_limit(name):
    parts = [numbers(1, n) if name == "concat" else numbers(1, n).batch(1) for n in range(400)]
    joined = [parts[0]]
    with pytest.raises(ValueError, match="nests more than 256 calls"):
        for part in parts[1:]:
            joined.append(JOINS[name](joined[-1], part))
    batches = joined[-2].batch(1) if name == "concat" else joined[-1]
    assert len(batches) > 250 and repr(batches).count(name) == len(batches) - 1
    copy = pickle.loads(pickle.dumps(batches))
    assert np.array_equal(column(copy), np.arange(len(batches)))
    assert restored(copy, state_after(batches, len(batches) - 1)).step == len(batches) - 1
    assert batches.find(0, source=batches.explain(0)[0].source)[0] == (0, 0)
