"""Reads steps in worker processes. Each takes every n-th step."""

import pickle
from multiprocessing import spawn
from typing import Any

import cloudpickle

from jaxstream.checks import Array
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.reader import Reader
from jaxstream.processes import Worker
from jaxstream.storage import job

_AHEAD = 2  # Steps for each worker: one on its way back, and one being read.

_reader: Reader  # In a worker.
_importing_script = False


def _start(script: dict[str, Any], reader: bytes) -> None:
    """Imports the user's script as multiprocessing does, since the functions in the definition may rely on it."""
    global _reader, _importing_script
    _importing_script = True
    spawn.prepare(script)
    _importing_script = False
    _reader = pickle.loads(reader)


def _read(step: int) -> tuple[int, dict[str, Array], int]:
    reading = job.current.get()
    before = reading.bytes_read
    size, arrays = _reader.read(step)
    return size, arrays, reading.bytes_read - before


class Workers:
    """Gives consecutive steps from `first`."""

    def __init__(self, batches: Node, rows: dict[int, Array], first: int, count: int) -> None:
        if _importing_script:
            raise RuntimeError("workers import your script, so put its work under `if __name__ == '__main__':`")
        self._first, self._end = first, batches.end
        self._reader = cloudpickle.dumps(Reader(batches, rows.__getitem__, ahead=True, stride=count))
        self._workers = [Worker(CUDA_VISIBLE_DEVICES="") for _ in range(count)]

    def _worker(self, step: int) -> Worker:
        return self._workers[(step - self._first) % len(self._workers)]

    def _ask(self, step: int) -> None:
        if step < self._end:
            self._worker(step).send(_read, step)

    def read(self, step: int) -> tuple[int, dict[str, Array]]:
        reading, count = job.current.get(), len(self._workers)
        reading.waiting_for = "a worker process"
        try:
            if step == self._first:
                script = {name: value for name, value in spawn.get_preparation_data("").items() if name != "authkey"}
                for worker in self._workers:
                    worker.send(_start, script, self._reader)
                for later in range(step, step + _AHEAD * count):
                    self._ask(later)
            if step < self._first + count:
                self._worker(step).receive()
            size, arrays, read = self._worker(step).receive()
            self._ask(step + _AHEAD * count)
        except Exception as error:
            error.add_note(f"jaxstream was waiting for a worker process to read step {step}")
            raise
        reading.waiting_for = None
        reading.bytes_read += read
        return size, arrays

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
