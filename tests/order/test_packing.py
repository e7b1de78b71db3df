"""How few rows a packing with `max_segments` takes, and that its plan stays as it is."""

import hashlib
import json
import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import corpus_in, documents, restored, state_after

GOLDEN = json.loads((Path(__file__).parent.parent / "golden" / "paces.json").read_text())


def mixture(percent_short, short, long, count=4000):
    """Lengths from arithmetic, so that the golden values depend on jaxstream alone."""
    spans = [short if i % 100 < percent_short else long for i in range(count)]
    return [low + (i * i * 7919 + i * 104_729) % 1_000_003 % (high - low) for i, (low, high) in enumerate(spans)]


def corpus_of(folder, slots):
    """Documents that take so many slots, in a sparse file."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    ends = np.cumsum(np.add(slots, 1))
    ends.astype("<u8").tofile(folder / "a.ds.index")
    with open(folder / "a.ds", "wb") as sparse:
        sparse.truncate(2 * int(ends[-1]))
    return js.open_tokens(folder, dtype="uint16")


@pytest.mark.parametrize(
    ("percent_short", "short", "long", "bounds"),
    [
        (50, (4, 20), (51, 450), (4, 6, 8)),
        (65, (4, 20), (51, 450), (6, 8)),
        (65, (8, 64), (128, 512), (6, 16)),
        (80, (4, 20), (51, 450), (2, 3, 8, 16)),
        (95, (4, 20), (51, 450), (4, 16, 32, 64)),
    ],
)
def test_the_rows_are_within_one_percent_of_a_number_that_no_packing_goes_below(
    tmp_path, percent_short, short, long, bounds
):
    slots = mixture(percent_short, short, long, 20_000)
    corpus = corpus_of(tmp_path, slots)
    for most in bounds:
        fewest = math.ceil(max(sum(slots) / 512, len(slots) / most))
        assert fewest <= len(js.packed(corpus, 512, max_segments=most)) <= 1.01 * fewest, most


@given(st.integers(20, 200), st.integers(8, 60), st.integers(2, 6))
def test_whichever_plan_is_kept_holds_each_document_once_within_the_bound(tmp_path, count, width, most):
    short = documents(count, width // 4, seed=most, shortest=2)
    long = documents(count, width, seed=width, shortest=2)
    docs = short + [[token + 10**6 for token in doc] for doc in long]
    rows = js.packed(corpus_in(tmp_path, docs), width, max_segments=most)
    batch = rows.batch(len(rows))[0]
    assert batch["segment_ids"].max() <= most
    assert sorted(batch["targets"][batch["weights"] > 0]) == sorted(token for doc in docs for token in doc[1:])


def plan_of(folder, percent_short, short, long, width, most):
    rows = js.packed(corpus_of(folder, mixture(percent_short, short, long)), width, max_segments=most)
    batches = rows.batch(len(rows))
    digest = hashlib.sha256(json.dumps(batches[0]["segment_ids"].tolist()).encode()).hexdigest()[:16]
    return {"rows": len(rows), "pace": state_after(batches, 0)["definition"]["of"].get("pace"), "segments": digest}


@pytest.mark.parametrize("saved", GOLDEN, ids=lambda saved: f"pace {saved['plan']['pace']}")
def test_the_plans_never_change(tmp_path, saved):
    assert plan_of(tmp_path, *saved["mixture"]) == saved["plan"]


def test_a_state_from_another_plan_is_refused(tmp_path, monkeypatch):
    corpus = corpus_of(tmp_path, mixture(50, (4, 20), (51, 450)))
    with monkeypatch.context() as patch:
        patch.setattr("jaxstream.order.packing._further_paces", lambda *_: [])
        state = state_after(js.packed(corpus, 512, max_segments=4).batch(4), 3)
    with pytest.raises(ValueError, match="pace"):
        restored(js.packed(corpus, 512, max_segments=4).batch(4), state)
