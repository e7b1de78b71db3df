"""The budget for blocks: what stays, what a pattern that is too large costs, and when waste is reported."""

import gc
import weakref

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jaxstream as js
from jaxstream.sources import hdf5
from jaxstream.storage import budget, hostmemory
from jaxstream.storage.blocks import Blocks, Cache
from jaxstream.storage.readahead import ReadAhead

SIZE = 100_000
ROWS = 16


@pytest.fixture
def room(monkeypatch):
    """Sets the shared budget to so many blocks, of which only a few may be out of use."""
    gc.collect()  # Sources of earlier tests may have given the same advice.
    monkeypatch.setattr(budget, "_SPARE", 4 * SIZE)
    return lambda blocks: monkeypatch.setattr(hostmemory, "for_blocks", lambda: int(blocks * SIZE * 1.01))


class Counted(Blocks):
    def __init__(self, rows=ROWS):
        self.cache = Cache()
        self.loads = 0
        self.most = 0
        self._rows = rows

    def rows(self, number):
        return self._rows

    def load(self, number):
        self.loads += 1
        return np.empty(SIZE, np.uint8)

    def read(self, steps):
        """Reads a row of each block that each step lists, and returns how many loads that took."""
        before = self.loads
        for numbers in steps:
            list(ReadAhead(self, np.array(numbers)).parts(slice(None)))
            self.most = max(self.most, len(self.cache._contents.blocks))
        return self.loads - before


CYCLES = {
    "in one batch": [range(110)],
    "in ten batches": np.arange(110).reshape(10, 11),
    "one by one": [[number] for number in range(110)],
    "each read through": [[number] * 4 for number in range(110) for _ in range(4)],
}


@pytest.mark.parametrize("cycle", CYCLES)
def test_a_cycle_that_is_a_tenth_too_large_loads_about_a_tenth_again(room, cycle):
    room(100)
    blocks = Counted(ROWS if cycle == "each read through" else 1000)
    blocks.read([*CYCLES[cycle]] * 3)
    assert 10 <= blocks.read([*CYCLES[cycle]] * 20) / 20 <= 13 and blocks.most == 100


def test_the_blocks_that_are_used_most_stay(room):
    room(40)
    blocks = Counted(10**6)
    rng = np.random.default_rng(0)
    steps = [[rng.integers(30), rng.integers(30, 1000)] for _ in range(3000)]
    blocks.read(steps[:1000])
    assert blocks.read(steps[1000:]) < 2000 * 1.15  # The rare ones alone take 2,000.


@pytest.mark.parametrize("rows_read", [ROWS, ROWS // 4])
@pytest.mark.parametrize(("streams", "batch"), [(1, 1), (8, 8), (8, 128), (40, 2)])
def test_blocks_that_have_been_passed_do_not_pile_up(room, streams, batch, rows_read):
    room(10**4)
    blocks = Counted()
    turn, stream = np.divmod(np.arange(640 * rows_read), streams)
    assert blocks.read((turn // rows_read * streams + stream).reshape(-1, batch)) <= 640 + streams
    assert blocks.most <= 5 * max(streams, batch // rows_read) + 12


def test_a_shuffle_that_fits_loads_each_block_about_once(room):
    room(1000)
    rng = np.random.default_rng(0)
    epochs = np.concatenate([rng.permutation(300 * ROWS) // ROWS for _ in range(3)])
    assert Counted().read(epochs.reshape(-1, 8)) <= 310


def test_sources_share_the_budget_and_one_that_is_dropped_gives_its_part_back(room):
    room(20)
    first = Counted(1000)
    second = Counted(1000)
    for _ in range(3):
        first.read([range(15)])
        second.read([range(15)])
    assert len(first.cache._contents.blocks) + len(second.cache._contents.blocks) == 20
    block = weakref.ref(first[0])
    del first
    assert block() is None
    second.read([range(15)])
    assert second.read([range(15)] * 3) == 0


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (
            "0::/job/step",
            {"job/step/memory.max": "max", "job/memory.max": "5000", "other/memory.max": "1"},
            5000,
        ),
        ("0::/seen/from/outside", {"memory.max": "7000", "memory.high": "6000"}, 6000),
        ("5:cpu:/a\n4:blkio,memory:/a", {"memory/a/memory.limit_in_bytes": "4000"}, 4000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_a_containers_limit_counts_as_the_hosts_memory(tmp_path, groups, files, expected):
    physical = hostmemory.usable(tmp_path)
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert hostmemory.usable(tmp_path) == (expected or physical)


def test_a_launchers_processes_on_one_machine_are_counted(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "8")
    assert hostmemory.neighbours() == 8


def test_workers_divide_the_budget():
    batches = js.records(range(4)).map(lambda _: Cache().budget // 2**20).batch(4)
    with js.Loader(batches, workers=2) as loader:
        assert next(loader)["data"][0] == Cache().budget // 2 // 2**20


@pytest.fixture
def table(tmp_path):
    """It has 100 groups of 50 rows, and each takes a tenth of SIZE."""
    columns = {f"c{number}": np.arange(5000) for number in range(20)}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=50)
    return tmp_path / "a.parquet"


@pytest.mark.parametrize(("options", "remedy"), [({}, "fewer workers"), ({"cache_bytes": SIZE}, "raise cache_bytes")])
def test_a_shuffle_that_wastes_what_it_decodes_is_reported_once(room, table, caplog, options, remedy):
    room(1)
    sources = {name: js.records(table, **options).shuffle(0).repeat() for name in "ab"}
    batches = js.mix(sources, weights={"a": 1, "b": 1}).batch(16)
    for step in range(8):
        batches[step]
    (message,) = caplog.messages
    assert "shuffle_blocks" in message and remedy in message


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_shuffle_of_compressed_hdf5_is_reported_too(room, tmp_path, monkeypatch, caplog, in_blocks):
    room(1)
    monkeypatch.setattr(hdf5, "_UNPACKED_ONCE", 0)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = js.records(file.create_dataset("x", data=np.ones((5000, 20)), chunks=(50, 20), compression="gzip"))
        batches = (rows.shuffle_blocks(0, streams=4) if in_blocks else rows.shuffle(0)).batch(100)
        assert len(list(batches)) == 50
    assert ["shuffle_blocks" in message for message in caplog.messages] == [True] * (not in_blocks)


@pytest.mark.parametrize(
    ("blocks", "order", "chosen"),
    [
        (100, lambda rows: rows.shuffle(0), slice(None)),
        (2, lambda rows: rows.shuffle_blocks(0, streams=8), slice(None)),
        (1, lambda rows: rows.shuffle_blocks(0, streams=32), slice(4, 6)),
        (1, lambda rows: rows, slice(None)),
        (1, lambda rows: rows, slice(4, 6)),
    ],
)
def test_a_good_program_gets_no_advice(room, table, caplog, blocks, order, chosen):
    room(blocks)
    batches = order(js.records(table)).repeat().batch(32)
    for step in range(320):
        batches.read(step, chosen)
    assert not caplog.messages
