"""Chunked arrays, windows by offset and packed records."""

import numpy as np
import zarr

import jaxstream as js
from tests.kinds import kind


def chunked(folder):
    store = zarr.create_group(folder / "grid.zarr")
    store.create_array("record", data=np.arange(45), chunks=(20,))
    store.create_array("grid", data=np.arange(45 * 6, dtype=np.float32).reshape(45, 2, 3), chunks=(7, 1, 3))
    return zarr.open_group(folder / "grid.zarr", mode="r")


@kind
def chunked_records(folder):
    return js.records(chunked(folder)).shuffle_blocks(0, streams=2).repeat().batch(4)


@kind
def chunked_windows(folder):
    return js.sequences(chunked(folder), 3, stride=2).shuffle_blocks(1, streams=2).repeat().batch(4)
