"""Makes a batch's rows on several threads. Each row has its own place, so their order does not matter."""

import contextlib
import threading
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.sources.fields import Stack
from jaxstream.sources.loaded import Call
from jaxstream.storage.pool import Pool

_PARTS = 8  # A batch is read in parts, so that the functions of one run while the next is being read.


def stack_on_threads(
    threads: int, stack: Stack, indices: Array, read: Callable[[Array], list[Call]], put: Callable[[int, Call], Any]
) -> None:
    """Runs `put(row, call)` for each call that `read` gives. `put` returns the fields that it has put in the stack.

    Sources are read on this thread alone, so they need not be safe for threads. The error raised is the first row's.
    """
    firsts: dict[threading.Thread, tuple[int, dict[str, Any]]] = {}

    def run(row: int, call: Call) -> None:
        leaves = put(row, call)
        if leaves:
            firsts.setdefault(threading.current_thread(), (row, leaves))

    pool = Pool(threads)
    tasks = []
    size = max(2 * threads, -(-len(indices) // _PARTS))
    for first in range(0, len(indices), size):
        for row, call in enumerate(read(indices[first : first + size]), first):
            tasks.append(pool.submit(partial(run, row, call), "a function given to map"))
    with contextlib.suppress(Exception):
        tasks[-1].result()  # So that this thread wakes about once, and not for every row.
    for task in tasks:
        task.result()
    _refuse_shared_buffers(list(firsts.values()), stack.columns)


def _refuse_shared_buffers(firsts: list[tuple[int, dict[str, Any]]], columns: dict[str, Array]) -> None:
    """Memory that two threads have both returned must be constant. A table that rows are looked up in is."""
    for name, column in columns.items():
        arrays = [(row, leaves[name]) for row, leaves in firsts if isinstance(leaves[name], np.ndarray)]
        for pair in pairwise(() if column.dtype.hasobject else arrays):
            shared = np.may_share_memory(pair[0][1], pair[1][1])
            if shared and any(array.tobytes() != column[row].tobytes() for row, array in pair):
                raise ValueError(
                    f"a function given to map writes field {name!r} of every row to one buffer, and threads overwrite "
                    "each other's there; return a new array each time, or use workers instead of threads"
                )
