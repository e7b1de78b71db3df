"""Reads steps in worker processes. Each takes every n-th step."""

import logging
import os
import pickle
import sys
from multiprocessing import spawn
from typing import Any

import cloudpickle
import numpy as np

from jaxstream.checks import Array
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.reader import Reader
from jaxstream.processes import Worker
from jaxstream.storage import job
from jaxstream.storage.buffers import new_array

_AHEAD = 2  # Steps for each worker: one on its way back, and one being read.
_BYTE = np.dtype(np.uint8)

log = logging.getLogger("jaxstream")


class _Notices(logging.Handler):
    """Keeps what a worker logs, for the parent, in which logging has been set up."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[tuple[int, str, bool]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.kept.append((record.levelno, record.getMessage(), hasattr(record, "once")))


# These are used in a worker.
_reader: Reader
_notices = _Notices()
_importing_script = False


def _script() -> dict[str, Any]:
    """What multiprocessing would tell a new process. With the key, a function can use a Manager's proxies."""
    script = spawn.get_preparation_data("jaxstream-worker")
    if not os.path.exists(script.get("init_main_from_path", os.curdir)):  # As when it came on standard input.
        del script["init_main_from_path"]
    return {**script, "authkey": bytes(script["authkey"])}


def _start(script: dict[str, Any], reader: bytes, threads: int) -> None:
    """Imports the user's script as multiprocessing does, since the functions in the definition may rely on it."""
    global _reader, _importing_script
    log.propagate, log.handlers = False, [_notices]
    _importing_script = True
    spawn.prepare(script)
    _importing_script = False
    if "jax" in sys.modules:  # The script may have asked for an accelerator, which the parent holds.
        sys.modules["jax"].config.update("jax_platforms", "cpu")
    _reader = pickle.loads(reader)
    log.handlers = [_notices]
    _notices.kept.clear()  # The parent has run the script too.
    job.current.set(job.Job(in_worker=True, threads=threads))


def _read(step: int) -> tuple[int, dict[str, Array], int, int, list[tuple[int, str, bool]]]:
    reading = job.current.get()
    reading.bytes_read = reading.failed_rows = 0
    size, arrays = _reader.read(step)
    notices, _notices.kept = _notices.kept, []
    return size, arrays, reading.bytes_read, reading.failed_rows, notices


class Workers:
    """Gives those `steps` in turn. `warned` has the warnings that are not to be given again."""

    def __init__(self, batches: Node, rows: dict[int, Array], steps: range, count: int, warned: set[str]) -> None:
        if _importing_script:
            raise RuntimeError("workers import your script, so put its work under `if __name__ == '__main__':`")
        self._first, self._end, self._warned = steps.start, steps.stop, warned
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
                script = _script()
                for worker in self._workers:
                    worker.send(_start, script, self._reader, reading.threads)
                for later in range(step, step + _AHEAD * count):
                    self._ask(later)
            if step < self._first + count:
                self._worker(step).receive()
            size, arrays, read, failed, notices = self._worker(step).receive(lambda size: new_array((size,), _BYTE))
            self._ask(step + _AHEAD * count)
        except Exception as error:
            error.add_note(f"jaxstream was waiting for a worker process to read step {step}")
            raise
        reading.waiting_for = None
        reading.bytes_read += read
        reading.failed_rows += failed
        for level, message, once in notices:
            if message not in self._warned:
                log.log(level, "%s", message)
            if once:
                self._warned.add(message)
        return size, arrays

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
