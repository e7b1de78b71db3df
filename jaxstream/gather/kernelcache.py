"""The kernel's one signature, and its way into and out of Numba's cache. A `folder` of None means Numba's own."""

from typing import Any

import numba
from numba import types
from numba.core import config, event

from jaxstream.gather.kernel import fill

_TABLE = types.int64[:, ::1]
_IDS = types.int32[:, ::1]
_ARGUMENTS = (
    *(_TABLE, types.int64[::1], _TABLE, _TABLE),  # The matrix, the cuts, and the runs of tokens and loss masks.
    *(types.int64,) * 4,  # Three ids, and the width.
    *(_IDS, _IDS, types.float32[:, ::1], _IDS, _IDS),  # The five fields.
    types.int32[::1],  # The scratch space.
)


class NotCached(Exception):
    """The cache does not have the kernel for this source, this processor and this Numba."""


class _NoCompiling(event.Listener):
    """Stops one function from being compiled. Numba has no other way to ask for nothing but what it has cached."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"] is self._function:
            raise NotCached

    def on_end(self, ended: Any) -> None:
        pass


def _cached_in(folder: str | None) -> Any:
    """Returns `fill` as a function of Numba's, with nothing compiled or loaded yet."""
    settings: Any = config
    usual = settings.CACHE_DIR
    settings.CACHE_DIR = folder or usual  # It is read once, as the function is made.
    try:
        return numba.njit(fill, nogil=True, cache=True)
    finally:
        settings.CACHE_DIR = usual


def compile_into(folder: str | None) -> None:
    """Compiles the kernel, which takes some seconds, and saves it."""
    _cached_in(folder).compile(_ARGUMENTS)


def load(folder: str | None) -> Any:
    """Returns the kernel, or raises `NotCached`. A call to it never compiles anything."""
    function = _cached_in(folder)
    with event.install_listener("numba:compile", _NoCompiling(function)):
        function.compile(_ARGUMENTS)
    function.disable_compile()
    return function
