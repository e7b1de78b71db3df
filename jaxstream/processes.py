"""Worker processes, for `prepare` and for the loader.

ProcessPoolExecutor always imports the caller's script again in each worker, and leaves its workers running after a
kill. These import jaxstream alone, and exit when their parent's socket closes.
"""

import contextlib
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cloudpickle

_SERVE = "import sys; from jaxstream.processes import serve; serve(int(sys.argv[1]))"
_LARGE = 1 << 16  # An array of this many bytes is sent beside its reply's pickle, not copied into it.

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited() -> None:
    """Closes a forked process's copies of the sockets, by whose closing each end learns of the other's death."""
    for inherited in _sockets:
        with contextlib.suppress(OSError), open(os.devnull, "r+b", buffering=0) as nothing:
            os.dup2(nothing.fileno(), inherited.fileno(), inheritable=False)  # Its streams' locks may be held.


os.register_at_fork(after_in_child=_close_inherited)


class Worker:
    """A process that runs the calls that it is sent, one after another. JAX sees no accelerator in it."""

    def __init__(self, **environment: str) -> None:
        environment = {**os.environ, **environment, "JAX_PLATFORMS": "cpu"}
        environment["PYTHONPATH"] = os.pathsep.join(path or os.getcwd() for path in sys.path)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [sys.executable, "-P", "-c", _SERVE, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, pass_fds=[theirs.fileno()]
            )
            self._calls = ours.makefile("wb")
            self._replies = ours.makefile("rb")
        _sockets.add(ours)

    def send(self, fn: Callable[..., Any], *args: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports a death, after the replies that came before it.
            pickle.dump((fn, args), self._calls)
            self._calls.flush()

    def receive(self, allocate: Callable[[int], Any] = bytearray) -> Any:
        """Returns the result of the oldest call that has not been received, or raises its error.

        Its large arrays are read straight into the memory that `allocate(bytes)` gives.
        """
        try:
            body, sizes = pickle.load(self._replies)
            buffers = [allocate(size) for size in sizes]
            if [self._replies.readinto(buffer) for buffer in buffers] != sizes:
                raise EOFError
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            raise RuntimeError(f"a worker process died with exit code {self._process.wait()}") from None
        error, result = pickle.loads(body, buffers=buffers)
        if error is not None:
            raise pickle.loads(error)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._calls, self._replies):
            with contextlib.suppress(ConnectionError):
                stream.close()


class Processes(ThreadPoolExecutor):
    """An executor in which each thread hands its calls to a worker."""

    def __init__(self, count: int) -> None:
        super().__init__(count, "jaxstream-prepare")
        # NumPy would start a thread for each core in each worker, and they spin for a while.
        threads = os.environ.get("OPENBLAS_NUM_THREADS", "1")
        self._workers = [Worker(OPENBLAS_NUM_THREADS=threads) for _ in range(count)]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def submit(self, fn: Callable[..., Any], /, *args: Any) -> Future:  # type: ignore[override]
        return super().submit(self._call, fn, args)

    def _call(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        worker = self._idle.get()
        try:
            worker.send(fn, *args)
            return worker.receive()
        finally:
            self._idle.put(worker)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        for worker in self._workers:
            worker.close()
        super().shutdown(wait, cancel_futures=True)


def _portable(error: BaseException) -> bytes:
    """Pickles an error, with the worker's traceback as a note. One that will not unpickle is described instead."""
    error.add_note("in a worker process:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
    try:
        pickled = cloudpickle.dumps(error)
        pickle.loads(pickled)
    except Exception:
        return pickle.dumps(RuntimeError("".join(traceback.format_exception_only(error))))
    return pickled


def _reply(error: bytes | None, result: Any) -> list[Any]:
    """Returns what to send: a pickle, and then the memory of its large arrays, which is not copied."""
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes >= _LARGE:
            large.append(memory)
        return memory.nbytes < _LARGE

    body = cloudpickle.dumps((error, result), 5, is_small)  # A result may hold objects of a notebook's classes.
    return [pickle.dumps((body, [memory.nbytes for memory in large])), *large]


def serve(descriptor: int) -> None:
    """Runs a worker. Threads do its reading and writing, so that it notices its parent's death even in a call."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    parent = socket.socket(fileno=descriptor)
    parent.set_inheritable(False)
    parent.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    _sockets.add(parent)
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
    incoming = parent.makefile("rb")

    def receive() -> None:
        calls.put(pickle.load(incoming))

    def send() -> None:
        parent.sendall(replies.get())

    def until_the_parent_goes(action: Callable[[], None]) -> None:
        try:
            while True:
                action()
        finally:
            os._exit(1)

    for action in (receive, send):
        threading.Thread(target=until_the_parent_goes, args=(action,), daemon=True).start()
    while True:
        fn, args = calls.get()
        try:
            reply = _reply(None, fn(*args))
        except BaseException as error:
            reply = _reply(_portable(error), None)
        for stream in (sys.stdout, sys.stderr):  # The worker ends by a kill, which would lose what users printed.
            stream.flush()
        for part in reply:
            replies.put(part)
