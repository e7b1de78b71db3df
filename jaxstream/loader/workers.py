"""Reads steps in worker processes. Each takes every n-th step, or of streams, its own rows of every step."""

import contextlib
import logging
import os
import pickle
import sys
from multiprocessing import spawn
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.loader.streams import BookmarkExchange, divided
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.reader import Reader
from jaxstream.processes import Worker
from jaxstream.storage import hostmemory, job
from jaxstream.storage.buffers import new_array
from jaxstream.streams.bookmarks import Bookmark

_AHEAD = 2  # Steps for each worker: one on its way back, and one being read.
_BYTE = np.dtype(np.uint8)

log = logging.getLogger("jaxstream")


class _Notice(NamedTuple):
    """Something that a worker has logged. With `once`, the same words from another worker are not shown."""

    level: int
    message: str
    once: bool


class _WorkersStep(NamedTuple):
    """What a worker sends back for one step."""

    size: int
    arrays: dict[str, Array]
    bytes_read: int
    failed_rows: int
    notices: list[_Notice]
    bookmarks: list[list[Bookmark]]


class _Notices(logging.Handler):
    """A handler that keeps what a worker logs for the parent, in which logging has been set up."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[_Notice] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.kept.append(_Notice(record.levelno, record.getMessage(), hasattr(record, "once")))


# These are used in a worker.
_reader: Reader
_parent: BookmarkExchange
_notices = _Notices()
_importing_script = False
_for_life = contextlib.ExitStack()


def _script() -> dict[str, Any]:
    """Returns what multiprocessing would tell a new process. With the key, functions can use Managers' proxies."""
    script = spawn.get_preparation_data("jaxstream-worker")
    if not os.path.exists(script.get("init_main_from_path", os.curdir)):  # As when it came on standard input.
        del script["init_main_from_path"]
    return {**script, "authkey": bytes(script["authkey"])}


def _start(script: dict[str, Any], reader: bytes, threads: int, allowed: frozenset[str], workers: int) -> None:
    """Imports the user's script as multiprocessing does, since the functions in the definition may rely on it."""
    global _reader, _parent, _importing_script
    hostmemory.workers = workers
    _for_life.enter_context(rules.allow(*allowed))
    log.propagate = False
    log.handlers = [_notices]
    _importing_script = True
    spawn.prepare(script)
    _importing_script = False
    if "jax" in sys.modules:  # The script may have asked for an accelerator, which the parent holds.
        sys.modules["jax"].config.update("jax_platforms", "cpu")
    batches, _reader = pickle.loads(reader)
    _parent = BookmarkExchange(batches)
    log.handlers = [_notices]
    _notices.kept.clear()  # The parent has run the script too.
    job.current.set(job.Job(in_worker=True, threads=threads))


def _read(step: int, bookmarks: list[list[Bookmark]]) -> _WorkersStep:
    _parent.learn(bookmarks)
    reading = job.current.get()
    reading.bytes_read = 0
    reading.failed_rows = 0
    size, arrays = _reader.read(step)
    notices = _notices.kept
    _notices.kept = []
    return _WorkersStep(size, arrays, reading.bytes_read, reading.failed_rows, notices, _parent.news())


class Workers:
    """Processes that read some steps in turn. `warned` has the warnings that are not to be given again."""

    def __init__(self, batches: Node, rows: dict[int, Array], steps: range, count: int, warned: set[str]) -> None:
        if _importing_script:
            raise RuntimeError("workers import your script, so put its work under `if __name__ == '__main__':`")
        self._first = steps.start
        self._end = steps.stop
        self._warned = warned
        self._shares = divided(batches, rows, count) if batches.traits.raw else []
        count = len(self._shares) or count
        self._exchanges = [BookmarkExchange(batches) for _ in range(count)]
        if self._shares:
            chosen = [{size: rows[size][share[size]] for size in rows} for share in self._shares]
            readers = [Reader(batches, own.__getitem__, ahead=True) for own in chosen]
            self._readers = [cloudpickle.dumps((batches, reader)) for reader in readers]
        else:
            reader = Reader(batches, rows.__getitem__, ahead=True, stride=count)
            self._readers = [cloudpickle.dumps((batches, reader))] * count
        self._workers = [Worker(CUDA_VISIBLE_DEVICES="") for _ in range(count)]
        self._starting = set(range(count))  # These have not yet replied to `_start`.

    def _at_work(self, step: int) -> list[int]:
        """Returns the workers that read some of this step."""
        count = len(self._workers)
        return list(range(count)) if self._shares else [(step - self._first) % count]

    def _ask(self, step: int) -> None:
        for number in self._at_work(step) if step < self._end else ():
            self._workers[number].send(_read, step, self._exchanges[number].news())

    def _receive(self, number: int) -> _WorkersStep:
        if number in self._starting:
            self._workers[number].receive()
            self._starting.remove(number)
        return self._workers[number].receive(lambda size: new_array((size,), _BYTE))

    def read(self, step: int) -> tuple[int, dict[str, Array]]:
        """Returns the step's batch size and this host's rows. The workers lift the rules that are lifted here."""
        reading = job.current.get()
        ahead = _AHEAD * len(self._workers)
        reading.waiting_for = "a worker process"
        try:
            if step == self._first:
                script = _script()
                for worker, reader in zip(self._workers, self._readers, strict=True):
                    worker.send(_start, script, reader, reading.threads, rules.allowed(), len(self._workers))
                for later in range(step, step + ahead):
                    self._ask(later)
            replies = {number: self._receive(number) for number in self._at_work(step)}
            self._ask(step + ahead)
        except Exception as error:
            error.add_note(f"jaxstream was waiting for a worker process to read step {step}")
            raise
        reading.waiting_for = None
        for number, reply in replies.items():
            reading.bytes_read += reply.bytes_read
            reading.failed_rows += reply.failed_rows
            self._exchanges[number].learn(reply.bookmarks)
            self._show(reply.notices)
        return self._joined(list(replies.values()))

    def _show(self, notices: list[_Notice]) -> None:
        for level, message, once in notices:
            if message not in self._warned:
                log.log(level, "%s", message)
            if once:
                self._warned.add(message)

    def _joined(self, replies: list[_WorkersStep]) -> tuple[int, dict[str, Array]]:
        size = replies[0].size
        if len(replies) == 1:
            return size, replies[0].arrays
        places = [share[size] for share in self._shares]
        count = sum(map(len, places))
        arrays = {name: new_array((count, *part.shape[1:]), part.dtype) for name, part in replies[0].arrays.items()}
        for own, reply in zip(places, replies, strict=True):
            for name, array in arrays.items():
                array[own] = reply.arrays[name]
        return size, arrays

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
