import json
import pickle
import random
from pathlib import Path

import pytest

from tests.support import numbers, plain, restored, state_after

SAVED = json.loads((Path(__file__).parent.parent / "golden/masked-states.json").read_text())


def records():
    return numbers(500).shuffle(0).repeat().batch(10)


def masked():
    return records().skip([3]).mask_documents(range(0, 500, 10), from_step=7)


def chained():
    batches = records()
    for edit in range(40):
        batches = batches.mask_documents([edit], from_step=edit).skip([2 * edit])
    return batches


def test_a_thousand_edits_follow_the_oracle_and_pickle_and_restore():
    rng, batches, steps, since = random.Random(0), records(), list(range(900)), {}
    for _ in range(500):
        document, start, skipped = rng.randrange(500), rng.randrange(300), rng.randrange(300)
        batches = batches.mask_documents([document], from_step=start).skip([skipped])
        since[document] = min(since.get(document, 900), steps[start])
        del steps[skipped]
    copy = pickle.loads(pickle.dumps(batches))
    for step in range(0, 400, 7):
        values = records()[steps[step]]["x"].tolist()
        assert plain(copy[step]) == {"x": values, "mask": [since.get(x, 900) > steps[step] for x in values]}
    state = state_after(batches, 350)
    assert len(json.dumps(state)) < 1000 and restored(copy.mask_documents([1], from_step=350), state).step == 350


def test_a_state_can_be_saved_at_any_step_and_still_guards_the_past():
    state = state_after(masked(), 10**15)
    assert state["version"] == 2 and state_after(masked(), 500)["version"] == 1
    later = masked().skip([10**15]).mask_documents([1], from_step=10**15)
    assert restored(later, state).step == 10**15
    for changed in (records().skip([3]), masked().mask_documents([1], from_step=9), masked().skip([10**14])):
        with pytest.raises(ValueError, match="the steps before it would differ"):
            restored(changed, state)


@pytest.mark.parametrize("define", [masked, chained])
def test_stored_states_of_both_versions_restore(define):
    first, second = SAVED[define.__name__]
    assert (first["version"], second["version"]) == (1, 2) and state_after(define(), second["step"]) == second
    for state in (first, second):
        assert restored(define(), state).step == state["step"]
        with pytest.raises(ValueError, match="would differ"):
            restored(define().mask_documents([499], from_step=100), state)
