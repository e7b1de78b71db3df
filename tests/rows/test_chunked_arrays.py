"""Zarr, xarray, Dask, TensorStore and compressed HDF5, which are read as their rows are needed."""

import json
import pickle
from collections import Counter
from itertools import islice

import dask.array as da
import h5py
import numpy as np
import pytest
import tensorstore as ts
import xarray as xr
import zarr

import jaxstream as js
from jaxstream.sources import hdf5
from tests.support import ROOT, assert_same, column, eventually, one_device, restored, state_after

VALUES = np.arange(60 * 4, dtype=np.float32).reshape(60, 4)
CHUNK = 10


class Counting(zarr.storage.LocalStore):
    """A store that counts the reads of each chunk."""

    reads = Counter()  # noqa: RUF012

    async def get(self, key, *arguments, **options):
        if "/c/" in key:
            self.reads[key] += 1
        return await super().get(key, *arguments, **options)


def write_store(path):
    variables = {"x": (("time", "place"), VALUES), "y": ("time", np.arange(60))}
    dataset = xr.Dataset(variables, {"time": np.arange(60) * 6})
    encoding = {"x": {"chunks": (CHUNK, 4)}, "y": {"chunks": (25,)}}
    dataset.to_zarr(path, encoding=encoding, consolidated=False)
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("chunked") / "a.zarr")


@pytest.fixture
def reads():
    Counting.reads.clear()
    return Counting.reads


def dataset(path, **options):
    return xr.open_zarr(Counting(path, read_only=True), consolidated=False, **options)


def group(path):
    return zarr.open_group(Counting(path, read_only=True), mode="r")


def tensor(path):
    return ts.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/x"}}).result()


COUNTED = {
    "zarr": lambda path: group(path)["x"],
    "xarray": lambda path: dataset(path, chunks=None)["x"],
    "xarray with dask": lambda path: dataset(path)["x"],
    "dask": lambda path: da.from_zarr(group(path)["x"]),
}
ARRAYS = {**COUNTED, "tensorstore": tensor}


def chunks_read(reads, name="x"):
    return sorted(int(key.split("/")[2]) for key in reads.elements() if key.startswith(f"{name}/"))


@pytest.mark.parametrize("library", ARRAYS)
@pytest.mark.parametrize("cache_bytes", [0, 400, 1 << 20])
def test_they_give_what_arrays_in_memory_give(path, library, cache_bytes):
    array = ARRAYS[library](path)
    for lazy, loaded in ((array, VALUES), ({"x": array, "n": range(60)}, {"x": VALUES, "n": range(60)})):
        ours = js.records(lazy, cache_bytes=cache_bytes)
        theirs = js.records(loaded)
        for define in (lambda rows: rows.shuffle(0), lambda rows: js.sequences(rows, 13).shuffle(0)):
            batches = pickle.loads(pickle.dumps(define(ours).batch(7)))
            assert_same(batches[1], define(theirs).batch(7)[1])
            assert batches.specs == define(theirs).batch(7).specs


@pytest.mark.parametrize("library", COUNTED)
def test_only_the_chunks_of_a_window_are_read(path, library, reads):
    batches = js.sequences({"x": COUNTED[library](path)}, 5).batch(2)
    assert chunks_read(reads) == []
    assert batches[9]["x"].tolist() == [VALUES[18:23].tolist(), VALUES[19:24].tolist()]
    assert chunks_read(reads) == [1, 2]
    batches[10]["x"][...] = 0
    assert batches[10]["x"][0].tolist() == VALUES[20:25].tolist() and chunks_read(reads) == [1, 2]


@pytest.mark.parametrize("library", ARRAYS)
def test_shuffle_blocks_follows_the_chunks(path, library):
    rows = js.records({"x": ARRAYS[library](path), "n": np.arange(60)}).shuffle_blocks(0, streams=2)
    order = np.array(column(rows.batch(20), "n"))
    assert sorted(order) == list(range(60))
    assert np.ptp((order // CHUNK).reshape(3, CHUNK, 2), axis=1).max() == 0


def test_an_epoch_decodes_each_chunk_once_in_a_small_cache(path, reads):
    rows = js.records(group(path), columns=["x"], cache_bytes=3000)
    assert len(list(rows.shuffle_blocks(0, streams=2).batch(2))) == 30
    assert chunks_read(reads) == list(range(6))


@pytest.mark.parametrize("sliced", [lambda path: tensor(path)[13:], lambda path: dataset(path)["x"][13:]])
def test_a_slice_keeps_the_chunks_of_the_whole(path, sliced):
    batches = js.records(sliced(path)).shuffle_blocks(0, streams=1).batch(47)
    order = batches[0]["data"][:, 0].astype(int) // 4
    assert sorted(order) == list(range(13, 60)) and np.count_nonzero(np.diff(order // CHUNK)) == 4


def test_long_rows_are_copied_by_runs():
    values = np.random.default_rng(0).random((20, 1100))
    rows = js.sequences(da.from_array(values, (6, 500)), 4).shuffle(0)
    assert_same(rows.batch(17)[0], js.sequences(values, 4).shuffle(0).batch(17)[0])


def test_a_dataset_gives_its_variables_or_the_columns_named(path, reads):
    assert sorted(js.records(dataset(path))[3]) == ["x", "y"]
    assert sorted(js.records(group(path))[3]) == ["time", "x", "y"]
    reads.clear()
    assert js.records(dataset(path), columns=["time", "y"])[3] == {"time": 18, "y": 3}
    assert chunks_read(reads) == []
    with pytest.raises(ValueError, match="has no column 'z'"):
        js.records(dataset(path), columns=["z"])


def test_times_may_be_a_lazy_array_and_one_of_the_wrong_shape_is_not_read(path, reads):
    assert len(js.sequences(VALUES, 3, time=group(path)["time"], max_gap=6, group=dataset(path)["y"] // 30)) == 56
    with pytest.raises(ValueError, match=r"time has the shape \(60, 4\)"):
        js.sequences(VALUES, 3, time=group(path)["x"])
    assert chunks_read(reads) == []


def test_a_field_that_is_not_selected_is_never_fetched(path, reads):
    assert len(list(js.records(dataset(path, chunks=None)).batch(5).select("y"))) == 12
    assert chunks_read(reads) == [] and chunks_read(reads, "y") == [0, 1, 2]


def test_chunks_are_fetched_ahead(path, reads):
    steps = iter(js.records({"x": group(path)["x"]}).repeat().batch(CHUNK))
    for _ in range(4):
        next(steps)
    eventually(lambda: 4 in chunks_read(reads))


def test_a_store_too_large_to_load_opens_and_saves_its_state(tmp_path):
    array = zarr.create_array(tmp_path / "big", shape=(10**7, 100, 100), chunks=(20, 100, 100), dtype="f4")
    array[5_000_001] = 7
    batches = js.sequences({"x": array}, 2).batch(1)
    assert batches[5_000_000]["x"][0, :, 0, 0].tolist() == [0, 7]
    assert restored(batches, state_after(batches, 3)).step == 3


def test_a_state_knows_other_data(path):
    state = state_after(js.records({"x": da.from_array(VALUES, CHUNK)}).batch(4), 2)
    assert restored(js.records({"x": group(path)["x"]}).batch(4), state).step == 2
    with pytest.raises(ValueError, match="data fingerprint"):
        restored(js.records({"x": da.from_array(VALUES + 1, CHUNK)}).batch(4), state)


def released_definitions(path):
    """The states in tests/golden/chunked-states.json are those of release 0.2.0, after 3 steps of these."""
    return {
        "dataset": js.records(dataset(path)).shuffle(0).batch(4),
        "dict": js.sequences({"x": da.from_array(VALUES), "t": tensor(path), "n": np.arange(60)}, 3).batch(4),
        "lone": js.records(dataset(path, chunks=None)["x"]).batch(4),
        "loaded": js.records(dataset(path).load()).shuffle_blocks(0, streams=2).batch(4),
        "blocks": js.records(dataset(path)).shuffle_blocks(0, streams=2, block=256).batch(4),
    }


def test_the_states_of_the_release_restore(path):
    saved = json.loads((ROOT / "tests/golden/chunked-states.json").read_text())
    for name, batches in released_definitions(path).items():
        with restored(batches, saved[name]["state"]) as loader:
            assert_same(next(loader), saved[name]["next"])
    with pytest.raises(ValueError, match="block was 256"):
        restored(js.records(dataset(path)).shuffle_blocks(0, streams=2).batch(4), saved["blocks"]["state"])
    with pytest.raises(ValueError, match="data fingerprint"):
        restored(js.records(dataset(path) + 1).shuffle(0).batch(4), saved["dataset"]["state"])


def test_workers_open_the_store_themselves(path):
    batches = js.records({"x": zarr.open_array(path / "x", mode="r"), "t": tensor(path)}).shuffle(0).batch(4)
    with js.Loader(batches, one_device(), workers=1) as loader:
        for step, batch in enumerate(islice(loader, 3)):
            assert_same(batch, batches[step])


def test_text_and_decoded_values(tmp_path):
    stored = xr.Dataset({"name": ("n", np.array(["a", "bb", "c"], object)), "value": ("n", [0.5, np.nan, 2.0])})
    packing = {"value": {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}}
    stored.to_zarr(tmp_path / "a", encoding=packing, consolidated=False)
    batch = js.records(xr.open_zarr(tmp_path / "a", consolidated=False, chunks=None)).batch(3)[0]
    assert batch["name"].tolist() == ["a", "bb", "c"]
    np.testing.assert_array_equal(batch["value"], [0.5, np.nan, 2.0])


def test_bad_arrays_are_named(tmp_path):
    with pytest.raises(ValueError, match=r"first dimension of every variable.*columns="):
        js.records(xr.Dataset({"t": (("time", "lat"), np.zeros((2, 2))), "height": ("lat", np.zeros(2))}))
    with pytest.raises(TypeError, match=r"field 's'.* has no axis"):
        js.records({"s": da.from_array(np.float32(1))})
    numbers = da.arange(9, chunks=3)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        js.records(numbers[numbers > 2])
    with pytest.raises(ValueError, match="masked values"):
        js.records(da.ma.masked_equal(numbers, 1))[0]
    write_store(tmp_path / "a")
    (tmp_path / "a/x/c/2/0").write_bytes(b"damaged")
    with pytest.raises(RuntimeError, match="reading rows 20 to 30 of the zarr array 'x'"):
        js.records(group(tmp_path / "a"))[25]


@pytest.mark.parametrize("lone", [False, True])
def test_large_compressed_hdf5_is_read_and_shuffled_by_chunks(tmp_path, monkeypatch, lone):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("packed", data=VALUES, chunks=(CHUNK, 2), compression="gzip")
        file.create_dataset("plain", data=VALUES, chunks=(CHUNK, 2))

    def define(name, **options):
        with h5py.File(tmp_path / "a.h5") as file:
            rows = js.records(file[name] if lone else {"data": file[name]})
        return rows.shuffle_blocks(0, streams=2, **options).batch(20)

    small = define("packed")
    monkeypatch.setattr(hdf5, "_UNPACKED_ONCE", 100)
    values = np.array(column(pickle.loads(pickle.dumps(define("packed"))), "data"))
    order = values[:, 0].astype(int) // 4
    assert (values == VALUES[order]).all() and np.ptp((order // CHUNK).reshape(3, CHUNK, 2), axis=1).max() == 0
    for as_before in (define("plain"), define("packed", block=256)):
        assert_same(next(restored(as_before, state_after(small, 1))), small[1])
