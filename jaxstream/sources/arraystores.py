"""The arrays of Zarr, xarray, Dask and TensorStore, as lazy arrays. None of those libraries is imported here."""

import sys
from functools import partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of
from jaxstream.sources.lazy import ChunkedArray, regular_edges
from jaxstream.sources.source import Options
from jaxstream.storage.blocks import Cache


def is_a(value: Any, library: str, name: str) -> bool:
    """Imports nothing, since whoever has such a value has imported its library."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def chunked_array(value: Any, field: str, cache: Cache) -> ChunkedArray | None:
    """Returns the value as a lazy array, or None if it is not an array of one of these libraries."""
    if is_a(value, "xarray", "DataArray"):
        value = value.variable
    for (library, kind), opened in _OPENERS.items():
        if is_a(value, library, kind):
            if not value.shape:
                raise TypeError(
                    f"field {field!r} must be an array with one row for each record, but it has no axis; "
                    "leave it out with columns="
                )
            if not all(length >= 0 for length in value.shape):  # Dask gives NaN.
                raise ValueError(f"the shape of field {field!r} is not known; call its compute_chunk_sizes() first")
            return ChunkedArray(f"the {library} array {field!r}", value.shape, *opened(value), cache)
    return None


def is_loaded(value: Any) -> bool:
    """Returns whether this is a variable of xarray's that is in memory already. xarray has no public way to ask."""
    is_xarrays = is_a(value, "xarray", "DataArray") or is_a(value, "xarray", "Variable")
    return is_xarrays and getattr(value, "_in_memory", False)


def variables_of(dataset: Any, options: Options) -> dict[str, Any]:
    """Returns the data variables of an xarray dataset, or the variables and coordinates that `columns` names."""
    variables = {str(name): variable for name, variable in dataset.variables.items()}
    names = options.chosen(list(variables), "the dataset") if options.columns else map(str, dataset.data_vars)
    chosen = {name: variables[name] for name in names}
    firsts = {name: variable.dims[0] if variable.dims else None for name, variable in chosen.items()}
    if len(set(firsts.values())) > 1:
        raise ValueError(
            f"records lie along the first dimension of every variable, but those are {firsts!s:.500}; choose the "
            "variables with columns=, or move that dimension first, as in dataset.transpose('time', ...)"
        )
    return chosen


def arrays_of(group: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the arrays in a Zarr group and in those inside it, in the order of their names."""
    arrays = {f"{prefix}{name}": array for name, array in group.arrays()}
    for name, inner in group.groups():
        arrays.update(arrays_of(inner, f"{prefix}{name}/"))
    return dict(sorted(arrays.items()))


_Opened = tuple[np.dtype, Any, Array | None]
"""An array's type, the function that reads its rows from start to stop, and the edges of its chunks."""


def _zarr(array: Any) -> _Opened:
    return array.dtype, partial(_read_zarr, array), regular_edges(array.shape[0], array.chunks[0])


def _read_zarr(array: Any, start: int, stop: int) -> Any:
    return array[start:stop]


def _dask(array: Any) -> _Opened:
    return array.dtype, partial(_computed, array), np.unique(offsets_of(list(array.chunks[0])))


def _computed(array: Any, start: int, stop: int) -> Any:
    """Computes on this thread, since the user's own scheduler may be a cluster."""
    return array[start:stop].compute(scheduler="synchronous")


def _xarray(variable: Any) -> _Opened:
    if variable.chunks is not None:
        return _dask(variable.data)
    step = variable.encoding.get("preferred_chunks", {}).get(variable.dims[0])
    edges = regular_edges(len(variable), step if isinstance(step, int) else None)
    return variable.dtype, partial(_read_xarray, variable), edges


def _read_xarray(variable: Any, start: int, stop: int) -> Any:
    return variable[start:stop].values


def _tensorstore(array: Any) -> _Opened:
    array = array.translate_to[0]  # A slice keeps the indices that it had in the whole.
    layout = array.chunk_layout
    step = (layout.read_chunk.shape or [None])[0]
    origin = (layout.grid_origin or [None])[0]
    return array.dtype.numpy_dtype, partial(_read_tensorstore, array), regular_edges(array.shape[0], step, origin or 0)


def _read_tensorstore(array: Any, start: int, stop: int) -> Any:
    return array[start:stop].read().result()


_OPENERS = {
    ("zarr", "Array"): _zarr,
    ("xarray", "Variable"): _xarray,
    ("dask.array", "Array"): _dask,
    ("tensorstore", "TensorStore"): _tensorstore,
}
