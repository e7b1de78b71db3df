"""Reads steps in Grain's worker processes."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxstream.batches.base import Batches
from jaxstream.batches.reader import Reader
from jaxstream.checks import LIMIT, Array
from jaxstream.portable import portable_error
from jaxstream.storage import job
from jaxstream.storage.pool import Pool

# Set while workers start, because each imports the user's script before any code of ours can run in it.
_NO_ACCELERATOR = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
_starting = threading.Lock()
_PATIENCE = 3.0


class _Steps:
    """Grain's data source. An element is this host's rows of a step, or the error, which Grain would skip."""

    def __init__(self, batches: Batches, rows: dict[int, Array], first: int, workers: int) -> None:
        self._batches, self._first = batches, first
        self._reader = Reader(rows.__getitem__, ahead=True, stride=workers)

    def __len__(self) -> int:
        return LIMIT  # Grain stops a worker that runs out, which would look like one that died.

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self._batches._size is not None and self._first + index >= self._batches._size:
            return {}
        reading = job.current.get()
        before = reading.bytes_read
        try:
            try:
                reading.waiting_for = "rows"
                reading.check()
                size, arrays = self._reader.read(self._batches, self._first + index)
            finally:
                reading.waiting_for = None
        except BaseException as error:
            return {"error": portable_error(error)}
        # Shared memory cannot hold an empty array, and may reorder a dict's keys.
        shipped = [(name, array if array.size else pickle.dumps(array)) for name, array in arrays.items()]
        return {"size": size, "arrays": shipped, "bytes": reading.bytes_read - before}


def _start_worker(index: int, count: int) -> None:
    if "jax" in sys.modules:
        sys.modules["jax"].config.update("jax_platforms", "cpu")
    reading = job.current.get()

    def abandon(*_: Any) -> None:
        reading.cancelled.set()
        if reading.waiting_for:
            raise job.Cancelled

    def outlive_nobody() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the training loop's to handle.
    signal.signal(signal.SIGUSR2, abandon)
    threading.Thread(target=outlive_nobody, daemon=True).start()


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


class Workers:
    """Gives consecutive steps from `first`."""

    def __init__(self, batches: Batches, rows: dict[int, Array], first: int, count: int) -> None:
        import grain

        steps = grain.MapDataset.source(_Steps(batches, rows, first, count))
        self._dataset = steps.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)).mp_prefetch(
            grain.MultiprocessingOptions(num_workers=count, per_worker_buffer_size=1), worker_init_fn=_start_worker
        )
        self._count, self._pool = count, Pool(1)
        self._iterator: Any = None
        self._processes: list[Any] = []

    def _next(self) -> Any:
        # On another thread, so that this one can notice a cancelled loader or a worker that died quietly.
        return self._pool.submit(self._iterator.__next__, "a worker process")

    def _exit_codes(self) -> list[int]:
        return [process.exitcode for process in self._processes if process.exitcode is not None]

    def _start(self) -> Any:
        with _starting, _environment(_NO_ACCELERATOR):
            others = set(multiprocessing.active_children())
            self._iterator = iter(self._dataset)
            task = self._next()
            while len(self._processes) < self._count and not task.failed and not self._exit_codes():
                time.sleep(0.005)
                started = set(multiprocessing.active_children()) - others - set(self._processes)
                self._processes += [process for process in started if process.name.startswith("grain")]
        return task

    def read(self, step: int) -> tuple[int, dict[str, Array]]:
        reading = job.current.get()
        reading.waiting_for = "a worker process"
        task = self._start() if self._iterator is None else self._next()
        while not task.wait(0.05):
            reading.check()
            if codes := self._exit_codes():
                raise RuntimeError(
                    f"a worker process died with exit code {codes[0]} before step {step}. If it died on starting, "
                    "put the script's work under `if __name__ == '__main__':`"
                )
        reading.waiting_for = None
        try:
            element = task.result()
        except Exception as error:
            error.add_note(f"jaxstream was waiting for a worker process to read step {step}")
            raise
        if "error" in element:
            raise pickle.loads(element["error"])
        reading.bytes_read += element["bytes"]
        # Copied out of shared memory, which holds a descriptor for as long as a batch is kept.
        arrays = {name: pickle.loads(a) if isinstance(a, bytes) else np.array(a) for name, a in element["arrays"]}
        return element["size"], arrays

    def close(self) -> None:
        """Interrupts what the workers are reading, so that Grain's orderly shutdown has nothing to wait for."""
        if self._iterator is None:
            return
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR2)
        closing = threading.Thread(target=self._iterator.close, name="jaxstream-close", daemon=True)
        try:
            closing.start()
            closing.join(_PATIENCE)
        except RuntimeError:
            pass  # The interpreter is exiting, and starts no more threads.
        for process in self._processes:
            process.kill()
            process.join()
