"""What holds for every kind of rows and batches. A new kind goes in tests/kinds/."""

import pickle
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import jaxstream as js
from tests.kinds import KINDS
from tests.support import assert_same, plain, restored, state_after

STEPS = 24


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def batches(kind, tmp_path_factory):
    return KINDS[kind](tmp_path_factory.mktemp(kind))


@pytest.fixture(scope="module")
def run(batches):
    return list(islice(batches, STEPS))


def test_any_step_alone_equals_iteration(batches, run):
    assert len(run) == min(batches.num_steps or STEPS, STEPS) > 2
    for step in [*np.random.default_rng(0).permutation(len(run)), *range(len(run))]:
        assert_same(batches[step], run[step])


def test_any_rows_equal_that_slice_of_the_whole(batches, run):
    for rows in ([], [0], [3, 1, 1], slice(1, None, 2), range(2, 4), np.array([2], np.uint8)):
        for step, whole in enumerate(run):
            part = batches.read(step, rows)
            assert_same(part, {name: array[rows] for name, array in whole.items()})
            assert all(part[n].dtype == a.dtype and part[n].shape[1:] == a.shape[1:] for n, a in whole.items())


def test_every_batch_has_a_declared_shape(batches, run):
    shapes = [{name: (array.shape, array.dtype) for name, array in batch.items()} for batch in run]
    assert all(shape in batches.specs for shape in shapes)


def test_a_pickle_gives_the_same_batches(batches, run):
    copy = pickle.loads(pickle.dumps(batches))
    assert [plain(batch) for batch in islice(copy, STEPS)] == [plain(batch) for batch in run]
    assert repr(copy) == repr(batches)


def test_restart_at_every_step(batches, run):
    for step in range(len(run) + 1):
        with restored(batches, state_after(batches, step)) as loader:
            rest = list(islice(loader, min(2, len(run) - step)))
        assert [plain(batch) for batch in rest] == [plain(batch) for batch in run[step : step + 2]]


def test_the_loader_gives_the_same_batches_on_a_mesh(batches, run):
    with js.Loader(batches) as loader:
        assert [plain(batch) for batch in islice(loader, STEPS)] == [plain(batch) for batch in run]


def test_writing_to_a_batch_changes_no_other(batches, run):
    for array in batches[1].values():
        array[...] = 1
    assert_same(batches[1], run[1])
    assert_same(batches[2], run[2])


def test_threads_may_share_the_batches(batches, run):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda step: plain(batches[step]), range(len(run)))) == list(map(plain, run))


@js.allow("lost-mask")
def test_each_field_can_be_had_alone(batches, run):
    for name in run[0]:
        for step in (0, len(run) - 1):
            assert_same(batches.select(name)[step], {name: run[step][name]})


def test_steps_do_not_wrap(batches):
    for step in (-1, batches.num_steps or 2**62):
        with pytest.raises(IndexError, match="out of range"):
            batches[step]


def test_find_is_the_inverse_of_explain(kind, batches, run):
    if kind.startswith("streamed"):
        row = next(row for row in batches.explain(0) if row.source in (None, "raw"))
        with pytest.raises(ValueError, match=r"find cannot work on a stream.*js\.prepare"):
            batches.find(row.documents[0], range(3), source=row.source)
        return
    seen = defaultdict(list)
    for step, batch in enumerate(run):
        rows = batches.explain(step)
        assert [row.row for row in rows] == np.flatnonzero(batch["mask"]).tolist()
        for row in rows:
            for document in row.documents:
                seen[row.source, document].append((step, row.row))
    for source in {source for source, _ in seen}:
        for document in range(max(d for s, d in seen if s == source) + 1):
            for steps in (range(len(run)), range(2, len(run) - 1)):
                expected = [place for place in seen.get((source, document), []) if place[0] in steps]
                assert batches.find(document, steps, source=source) == expected


def test_explain_gives_the_tokens_that_the_row_holds(batches, run):
    for step, batch in enumerate(run):
        for row in batches.explain(step):
            if "inputs" in batch:
                tokens = {token for span in row.spans for token in span.tokens().tolist()}
                held = {int(token) for name in ("inputs", "targets") if name in batch for token in batch[name][row.row]}
                assert held - {0, 7} <= tokens
                assert "targets" not in batch or tokens <= held
            elif "tokens" in batch and "segment_ids" in batch:
                held = batch["tokens"][row.row][batch["segment_ids"][row.row] > 0]
                assert held.tolist() == [token for span in row.spans for token in span.tokens().tolist()]
            elif "chosen/inputs" in batch:
                for name, span in zip(("chosen", "rejected"), row.spans, strict=True):
                    held = batch[f"{name}/inputs"][row.row][batch[f"{name}/segment_ids"][row.row] > 0]
                    assert span.tokens().tolist() == held.tolist() and span.document == batch["index"][row.row]
            elif "encoder_segment_ids" in batch:
                segments = batch["encoder_segment_ids"][row.row]
                sources = [batch["encoder_inputs"][row.row, segments == n + 1][:-1] for n in range(segments.max())]
                assert [s.tokens().tolist() for s in row.spans[: len(row.documents)]] == [s.tolist() for s in sources]
            elif "nodes_segment_ids" in batch:
                assert row.documents == batch["record"][row.row][batch["index"][row.row] >= 0].tolist()
            elif "record_mask" in batch:
                assert row.documents == np.unique(batch["record"][row.row]).tolist()
            elif "record" in batch:
                assert row.documents == np.ravel(batch["record"][row.row] % 100).tolist()
            elif "line" in batch:
                assert row.spans[0].where().endswith(f"line {batch['line'][row.row]}")
            elif "index" in batch:
                length = batch["encoder_lengths"][row.row]
                assert row.documents == [batch["index"][row.row]]
                assert row.spans[0].tokens().tolist() == batch["encoder_inputs"][row.row, : length - 1].tolist()
            else:
                assert batch["x"][row.row] % 100 == row.documents[0] * (2 if "name" in batch else 1)
