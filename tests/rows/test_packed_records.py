"""`packed_records`."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import assert_same, numbers, one_device, plain, refused, restored, state_after

NODES = 1 + np.arange(40) ** 2 % 7
EDGES = np.arange(40) * 5 % 11
OPTIONS = {"lengths": {"nodes": NODES, "edges": EDGES}, "size": {"nodes": 16, "edges": 24}, "max_segments": 6}


def graph(row):
    x = int(row["x"])
    return {"x": x, "nodes": np.full((NODES[x], 2), x + 1, np.float32), "edges": [x + 1] * EDGES[x], "name": str(x)}


def graphs(**options):
    return js.packed_records(numbers(40).map(graph), **OPTIONS | options)


def members(row):
    return [index for index in row["index"].tolist() if index >= 0]


@given(
    lengths=st.lists(st.tuples(*[st.integers(0, 9)] * 3), min_size=1, max_size=40),
    budgets=st.lists(st.integers(9, 40), min_size=1, max_size=3),
    most=st.integers(1, 9),
    seed=st.integers(0, 2**64 - 1),
)
def test_each_epoch_has_every_record_once_and_whole(lengths, budgets, most, seed):
    size = dict(zip("abc", budgets, strict=False))
    stated = dict(zip(size, np.array(lengths).T, strict=False))
    records = [{"n": n + 1} | {name: np.full(stated[name][n], n + 1) for name in size} for n in range(len(lengths))]
    packed = js.packed_records(records, lengths=stated, size=size, max_segments=most, seed=seed)
    rows = list(packed.repeat(2))
    for epoch in (rows[: len(packed)], rows[len(packed) :]):
        assert sorted(index for row in epoch for index in members(row)) == list(range(len(records)))
    for row in rows:
        held = members(row)
        unused = most - len(held)
        expected = {"n": [n + 1 for n in held] + [0] * unused, "index": held + [-1] * unused}
        for name, budget in size.items():
            ids = [segment + 1 for segment, n in enumerate(held) for _ in range(stated[name][n])]
            padding = [0] * (budget - len(ids))
            expected |= {name: [held[each - 1] + 1 for each in ids] + padding, f"{name}_segment_ids": ids + padding}
        assert held and plain(row) == expected
    assert packed.fill == max(stated[name].sum() / (len(packed) * size[name]) for name in size)


@pytest.mark.parametrize(("nodes", "edges", "most"), [(64, 256, 8), (256, 768, 16), (512, 1400, 32), (1024, 4096, 64)])
def test_graphs_of_5_to_60_nodes_fill_97_percent(nodes, edges, most):
    rng = np.random.default_rng(0)
    counts = {"nodes": rng.integers(5, 61, 4000)}
    counts["edges"] = (counts["nodes"] * rng.uniform(2, 4, 4000)).astype(int)
    rows = js.records(counts).map(lambda row: {name: np.zeros(count) for name, count in row.items()})
    packed = js.packed_records(rows, lengths=counts, size={"nodes": nodes, "edges": edges}, max_segments=most)
    assert packed.fill >= 0.97
    if most == 64:  # A row is a cross-section of the sizes.
        assert np.median([counts["nodes"][members(row)].std() for row in islice(packed, 9)]) > 14


def test_epochs_and_seeds_give_other_rows_and_the_order_of_the_budgets_does_not():
    def order(rows):
        return [members(row) for row in rows]

    first = order(graphs())
    assert order(graphs(size={"edges": 24, "nodes": 16})) == first != order(graphs(seed=1))
    assert order(graphs().repeat(2))[len(first) :] != first


def test_lengths_by_name_and_a_table_of_lists(tmp_path):
    table = pa.table({"n": NODES, "nodes": [[x + 1] * n for x, n in enumerate(NODES)]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=16)
    options = {"size": {"nodes": 16}, "max_segments": 6}
    expected = js.packed_records(table.to_pylist(), lengths={"nodes": NODES}, **options).batch(4)
    for name in ("n", "nodes"):
        assert_same(
            js.packed_records(tmp_path / "a.parquet", lengths={"nodes": name}, **options).batch(4)[1], expected[1]
        )


def test_filtered_records_keep_their_own_numbers():
    kept = NODES > 1
    lengths = {"nodes": NODES[kept], "edges": EDGES[kept]}
    batches = js.packed_records(numbers(40).filter(kept).map(graph), **OPTIONS | {"lengths": lengths}).batch(4)
    batch = batches[0]
    for row in batches.explain(0):
        assert row.documents == batch["x"][row.row][batch["index"][row.row] >= 0].tolist()
        assert batches.find(row.documents[-1]) == [(0, row.row)]


def test_a_record_may_be_shorter_than_stated_and_is_augmented_anew_in_each_epoch():
    def cropped(row, rng):
        return {"nodes": np.full(3, rng.integers(1, 10**9))}

    rows = js.packed_records(
        numbers(2).random_map(cropped, 0), lengths={"nodes": [4, 4]}, size={"nodes": 8}, max_segments=2
    ).repeat()
    assert rows[0]["nodes_segment_ids"].tolist() == [1, 1, 1, 2, 2, 2, 0, 0]
    assert len({*rows[0]["nodes"][:6], *rows[1]["nodes"][:6]}) == 4


def test_filler_and_masked_rows_hold_no_record():
    batches = graphs().batch(len(graphs()) + 1)
    ((_, row),) = batches.find(7)
    assert 7 in batches[0]["index"][row]
    batch = batches.mask_documents([7], from_step=0)[0]
    assert np.flatnonzero(~batch["mask"]).tolist() == [row, len(graphs())]
    assert (batch["index"][~batch["mask"]] == -1).all() and not batch["nodes_segment_ids"][~batch["mask"]].any()


def test_a_record_that_fails_is_left_out_of_its_row(caplog):
    def fussy(row):
        if row["x"] == 7:
            raise ValueError("damaged")
        return graph(row)

    rows = js.packed_records(numbers(40).map(fussy, on_error="mask"), **OPTIONS)
    batch = rows.batch(len(rows))[0]
    assert batch["mask"].all() and sorted(batch["index"][batch["index"] >= 0]) == [*range(7), *range(8, 40)]
    assert 8 not in batch["nodes"] and "record 7" in caplog.text


def test_a_split_holds_its_records_in_every_epoch_and_repeats_are_refused():
    train, held_out = ({int(x) for row in part.repeat(3) for x in members(row)} for part in graphs().split([3, 1]))
    assert train.isdisjoint(held_out) and len(train | held_out) == 40
    twice = {name: np.tile(lengths, 2) for name, lengths in OPTIONS["lengths"].items()}
    rows = js.packed_records(numbers(40).repeat(2).map(graph), **OPTIONS | {"lengths": twice})
    with refused("leak"):
        rows.split([3, 1])
    assert {place.row for place in rows.batch(len(rows)).find(7)} == {n for n, row in enumerate(rows) if 7 in row["x"]}


def test_threads_and_workers_give_the_same_batches():
    batches = graphs().repeat().batch(4).select("nodes", "edges_segment_ids", "index")
    for options in ({"threads": 2}, {"workers": 1}):
        with js.Loader(batches, one_device(), **options) as loader:
            assert [plain(batch) for batch in islice(loader, 4)] == [plain(batch) for batch in islice(batches, 4)]


def test_a_state_knows_the_plan():
    def batches(**options):
        return graphs(**options).batch(2).select("index")

    state = state_after(batches(), 2)
    others = {"seed": 1, "max_segments": 7, "size": {"nodes": 17, "edges": 24}}
    for name, value in (others | {"lengths": {"nodes": NODES + 1, "edges": EDGES}}).items():
        with pytest.raises(ValueError, match=f"{name} was"):
            restored(batches(**{name: value}), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 16}, "size must give each ragged field's slots"),
        ({"lengths": NODES}, "lengths must give each ragged field's lengths"),
        ({"size": {"nodes": 16}}, "give both for each field"),
        ({"size": {"nodes": 4, "edges": 24}}, "do not fit the 4 slots of 'nodes'.* row 2 needs 5"),
        ({"max_segments": 0}, "max_segments is 0"),
        ({"lengths": {"nodes": NODES[:9], "edges": EDGES}}, "give one for each of 40 rows"),
        ({"lengths": {"nodes": NODES / 2, "edges": EDGES}}, "must be integers"),
        ({"lengths": {"nodes": "count", "edges": EDGES}}, "a column in lengths is 'count'"),
        ({"lengths": {"other": NODES}, "size": {"other": 16}}, "there is a size for 'other'"),
        ({"lengths": {"name": NODES}, "size": {"name": 16}}, "no axis to be joined on"),
        ({"lengths": {"nodes": NODES[::-1], "edges": EDGES}}, r"of record \d+ has the length \d, but its stated"),
        ({"lengths": {"nodes": NODES}, "size": {"nodes": 16}}, "field 'edges' of record .* name it in size"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(graphs(**options))


def test_bad_rows():
    options = {"lengths": {"nodes": [2, 2]}, "size": {"nodes": 4}, "max_segments": 2}
    with pytest.raises(ValueError, match="takes finite rows"):
        js.packed_records(numbers(2).repeat(), **options)
    with pytest.raises(ValueError, match="a field 'index'"):
        js.packed_records({"nodes": np.zeros((2, 2)), "index": np.arange(2)}, **options)
    with pytest.raises(ValueError, match=r"float64\[2, 1\], but the first record's is float64\[n, 3\]"):
        js.packed_records([{"nodes": np.zeros((2, 3))}, {"nodes": np.zeros((2, 1))}], **options)[0]
    with refused("impure"):
        js.packed_records(numbers(2).map(lambda row: {"nodes": np.random.random(2)}), **options)
