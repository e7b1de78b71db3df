"""The two gathers, the memory that they write to, and the maps that they read."""

import os
import platform
import time
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from jaxstream.storage import files
from tests.support import corpus_in, documents, finish, plain, start_python

DTYPES = ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"]


@given(st.lists(st.sampled_from(DTYPES), min_size=1, max_size=3), st.sampled_from([1, 31, 32, 257, 700]), st.booleans())
def test_the_kernel_and_numpy_agree_bit_for_bit(tmp_path_factory, monkeypatch, dtypes, width, leads):
    folder = tmp_path_factory.mktemp("tokens")
    rng = np.random.default_rng(width)
    sources = {}
    for number, dtype in enumerate(dtypes):
        np.save(folder / f"{number}.npy", rng.integers(0, rng.choice([3, 127]), 1500).astype(dtype))
        corpus = js.open_tokens(folder / f"{number}.npy", **{"bos_id" if leads else "eos_id": number})
        sources |= {
            f"w{number}": js.windows(corpus, width, pad_id=-1),
            f"p{number}": js.packed(corpus, width, pad_id=-1),
        }
    batches = js.mix(sources, dict.fromkeys(sources, 1), stop="all").batch(7)
    runs = []
    for setting in "01":
        monkeypatch.setenv("JAXSTREAM_KERNEL", setting)
        runs.append([{name: array.tobytes() for name, array in batch.items()} for batch in islice(batches, 9)])
    assert runs[0] == runs[1] != []


@pytest.mark.usefixtures("either_gather")
@pytest.mark.parametrize(
    ("dtype", "bad"),
    [("int8", -1), ("int16", -3), ("uint32", 2**31), ("int64", 2**31), ("int64", 2**32), ("uint64", 2**63)],
)
def test_an_id_that_would_wrap_is_refused(tmp_path, dtype, bad):
    np.save(tmp_path / "a.npy", np.array([1, 2, 3, 4, 5, bad, 6], dtype))
    batches = js.windows(js.open_tokens(tmp_path), 2).batch(2)
    assert batches[0]["targets"].tolist() == [[2, 3], [4, 5]]
    with pytest.raises(js.DataError, match=rf"a\.npy holds the id {bad},"):
        batches[1]


def test_without_numba_the_numpy_gather_is_used(tmp_path):
    script = (
        "import sys; sys.modules['numba'] = None\n"
        "import jaxstream as js\n"
        "print(js.windows(js.write_tokens(sys.argv[1], [range(5)]), 2).batch(2)[0]['targets'].tolist())"
    )
    assert finish(start_python("-c", script, tmp_path)).strip() == "[[1, 2], [3, 4]]"


def test_memory_is_not_used_again_while_a_view_or_jax_holds_it(tmp_path):
    import jax

    batches = js.windows(corpus_in(tmp_path, [np.arange(2**21)]), 1024).batch(64)
    held = [(batch["inputs"][3:, 5:].T[0], jax.device_put(batch["targets"])) for batch in batches]
    for step, (view, placed) in enumerate(held[:-1]):
        assert view[0] == (step * 64 + 3) * 1024 + 5 and int(placed[0, 0]) == step * 64 * 1024 + 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc's malloc")
def test_mallocs_settings_are_left_alone(tmp_path):
    script = (
        "import ctypes, sys, jaxstream as js\n"
        "for batch in js.windows(js.open_tokens(sys.argv[1]), 2048).batch(128): pass\n"
        "libc = ctypes.CDLL(None); libc.malloc.restype = ctypes.c_size_t\n"
        "print(libc.malloc(16 << 20) % 4096)"
    )
    js.write_tokens(tmp_path, [np.arange(10**6) % 60_000])
    # A block that has a map of its own, as one this large has by default, starts just past its header.
    assert int(finish(start_python("-c", script, tmp_path))) == 16


@pytest.mark.usefixtures("either_gather")
@pytest.mark.parametrize("room", [0, 7])
@js.allow("cut-answers")
def test_past_the_limit_on_maps_reads_stay_right(tmp_path, monkeypatch, room):
    docs = documents(200, 30)
    js.write_tokens(tmp_path, docs, loss_masks=[[token % 3 > 0 for token in doc] for doc in docs], shard_tokens=150)

    def run():
        corpus = js.open_tokens(tmp_path)
        sources = {"windows": js.windows(corpus, 16).shuffle(0), "packed": js.packed(corpus, 16)}
        return corpus, [plain(batch) for batch in js.mix(sources, {"windows": 1, "packed": 1}).batch(8)]

    granted = iter(range(room))
    with monkeypatch.context() as patch:
        patch.setattr(files, "has_room", lambda: next(granted, None) is not None)
        corpus, scarce = run()
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as listed:
            assert sum(corpus.name in line for line in listed) == room
    assert scarce == run()[1]


def test_a_sources_prefetch_is_told_this_hosts_records_before_they_are_read():
    class Source:
        def __init__(self):
            self.told = []
            self.untold = []

        def __len__(self):
            return 40

        def __getitem__(self, index):
            self.untold += [index] * (index not in self.told)
            return index

        def prefetch(self, indices):
            self.told += indices

    source = Source()
    batches = js.records(source).shuffle(0).map(float).batch(4)
    source.untold.clear()  # One record is read to learn the shapes.
    with js.Loader(batches) as loader:
        read = [index for batch in loader for index in batch["data"].tolist()]
    assert source.told == read and not source.untold


@pytest.mark.parametrize("change", ["overwritten", "shortened", "renamed over"])
def test_a_mapped_shard_that_changes_is_noticed_within_a_second(tmp_path, change):
    path = tmp_path / "a.bin"
    np.arange(1000, dtype="<u2").tofile(path)
    os.utime(path, (0, 0))
    corpus = js.open_tokens(path, dtype="uint16", eos_id=2)
    run = iter(js.windows(corpus, 8).batch(2))
    assert [next(run)["inputs"][0, 0] for _ in range(20)][-1] == 19 * 16
    if change == "renamed over":
        np.zeros(1000, "<u2").tofile(tmp_path / "new")
        os.replace(tmp_path / "new", path)
    else:
        with open(path, "r+b") as file:
            file.write(bytes(2000)) if change == "overwritten" else file.truncate(1990)
    time.sleep(1.01)
    if change == "renamed over":  # The file that was opened is still whole.
        assert next(run)["inputs"][0, 0] == 20 * 16
        return
    for read in (run.__next__, lambda: corpus[0]):
        with pytest.raises(js.DataError, match=r"a\.bin (has changed since it was opened|is truncated)"):
            read()


def test_many_indexed_shards_give_the_rows_of_one(tmp_path):
    docs = documents(3000, 40)
    many, one = (js.windows(corpus_in(tmp_path, docs, shard_tokens=n), 16).shuffle(0).batch(3000) for n in (600, 10**6))
    assert [plain(batch) for batch in many] == [plain(batch) for batch in one]
    assert [row.documents for row in many.explain(1)] == [row.documents for row in one.explain(1)]


def test_a_long_loop_over_tiny_batches_gives_each_its_own_arrays_and_its_own_error(tmp_path):
    tokens = np.arange(900)
    tokens[2 * 411 + 1] = -1
    np.save(tmp_path / "a.npy", tokens)
    batches = js.windows(js.open_tokens(tmp_path), 1).batch(2)
    loop = iter(batches)
    for step, batch in enumerate(islice(loop, 411)):
        assert batch["inputs"].tolist() == [[2 * step], [2 * step + 1]] and batch["inputs"].base is None
    with pytest.raises(js.DataError, match="step 411"):
        next(loop)
