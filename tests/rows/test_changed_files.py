"""A file that changes in mid-run is an error, and never read as other data."""

import os
import pickle
import time

import fsspec
import h5py
import numpy as np
import pytest

import jaxstream as js
from tests.storage.servers import Server
from tests.support import column

pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")

VALUES = np.arange(1, 40_001)


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file["x"] = values


def change(path, how, write):
    """`write(path, values)` makes a file of the same size with other values."""
    other = path.with_name(f"other{path.suffix}")
    write(other, -VALUES)
    if how == "cut":
        os.truncate(path, path.stat().st_size // 4)
    elif how == "rewritten":
        with open(path, "r+b") as stream:
            stream.write(other.read_bytes())
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))  # The clock of a file system may be coarse.
    else:
        other.replace(path)


CHANGES = pytest.mark.parametrize("how", ["cut", "rewritten", "renamed over"])


@CHANGES
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
@pytest.mark.parametrize("layout", [js.records, lambda source: js.sequences(source, 2)])
def test_a_memmap_that_changes_is_an_error(tmp_path, how, mode, layout):
    np.save(tmp_path / "a.npy", VALUES)
    batches = layout({"x": np.load(tmp_path / "a.npy", mmap_mode=mode)}).batch(100)
    pickled = pickle.dumps(batches)
    assert batches[0]["x"].flat[0] == 1
    change(tmp_path / "a.npy", how, np.save)
    with pytest.raises(js.DataError, match=r"a\.npy has changed since it was opened"):
        batches[300]
    if mode != "c":  # Such a memmap travels with its data.
        with pytest.raises(js.DataError, match=r"a\.npy has changed since it was opened"):
            pickle.loads(pickled)[300]


@CHANGES
@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("lone", [False, True])
def test_an_hdf5_file_that_changes_is_an_error(tmp_path, how, mode, lone):
    write_hdf5(tmp_path / "a.h5", VALUES)
    with h5py.File(tmp_path / "a.h5", mode) as file:
        batches = js.records(file["x"] if lone else file).batch(100)
        pickled = pickle.dumps(batches)
        assert batches[0]["data" if lone else "x"][0] == 1
        change(tmp_path / "a.h5", how, write_hdf5)
        with pytest.raises(js.DataError, match=r"a\.h5 has changed since it was opened"):
            batches[300]
    if (how, mode) != ("cut", "r+"):  # Closing such a file gives it its old size again.
        with pytest.raises(js.DataError, match=r"a\.h5 has changed since it was opened"):
            pickle.loads(pickled)[300]


def test_files_that_are_flushed_closed_extended_or_removed_are_still_read(tmp_path):
    mapped = np.memmap(tmp_path / "a.bin", int, "w+", shape=len(VALUES))
    mapped[:] = VALUES
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = VALUES
        sources = [js.records({"x": mapped}), js.records({"x": file["x"]})]
        file["later"] = np.zeros(9000)
    mapped.flush()
    for name in ("a.bin", "a.h5"):
        os.utime(tmp_path / name, ns=(0, 10**9))
    for rows in (*sources, *pickle.loads(pickle.dumps(sources))):
        assert column(rows.batch(20_000)) == VALUES.tolist()
    for name in ("a.bin", "a.h5"):
        (tmp_path / name).unlink()
    assert all(rows[7]["x"] == 8 for rows in sources)


@CHANGES
@pytest.mark.parametrize("place", ["disk", "web", "web, cached"])
def test_a_whole_file_that_changes_between_epochs_is_an_error(tmp_path, how, place):
    np.save(tmp_path / "a.npy", VALUES)
    store = js.Store(cache_dir=tmp_path / "cache" if "cached" in place else None)
    with Server(tmp_path) as server:
        files = js.FileList(str(tmp_path) if place == "disk" else server.url, ("a.npy",))
        batches = js.records(files, read=True, store=store).repeat().batch(1)
        assert batches[0]["data"][0] == batches[5]["data"][0] == (tmp_path / "a.npy").read_bytes()
        change(tmp_path / "a.npy", how, np.save)
        with pytest.raises(js.DataError, match=r"a\.npy has changed since it was opened"):
            batches[9]


def test_a_store_whose_reads_give_no_version_is_asked_for_it(monkeypatch):
    system = fsspec.filesystem("memory")
    system.pipe("/changing/a.bin", VALUES.astype("<u2").tobytes())
    rows = js.windows(js.open_tokens("memory://changing/a.bin", dtype="uint16"), 100)
    assert rows[3]["inputs"][0] == 301
    system.pipe("/changing/a.bin", (VALUES + 1).astype("<u2").tobytes())
    now = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: now() + 2)
    with pytest.raises(js.DataError, match=r"a\.bin has changed since it was opened"):
        rows[9]
    system.rm("/changing", recursive=True)


@CHANGES
def test_a_remote_whole_file_that_changes_before_it_is_first_read_is_an_error(tmp_path, how):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", VALUES)
    with Server(tmp_path) as server:
        files = js.FileList.find([f"{server.url}/a.npy", f"{server.url}/b.npy"]).with_extensions("npy")
        rows = pickle.loads(pickle.dumps(js.records(files, read=True)))
        change(tmp_path / "b.npy", how, np.save)
        before = server.requests
        assert rows[0]["data"] == (tmp_path / "a.npy").read_bytes() and server.requests == before + 1
        with pytest.raises(js.DataError, match=r"b\.npy has changed since it was opened"):
            rows[1]
