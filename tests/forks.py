"""Real processes that start at once, because they are forked from a server that has imported the large libraries."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preloaded"])
_polling = threading.RLock()  # To start a process, multiprocessing polls all the others, and only one poll can succeed.


class Fork:
    """Calls `function(*arguments)` in a new process. It answers what `support.finish` asks of a `subprocess.Popen`.

    `config` has options of JAX, which read the environment before the fork. `output()` is what it has printed so far.
    """

    def __init__(self, function, *arguments, env=None, config=None):
        self._folder = tempfile.TemporaryDirectory()
        self._streams = [Path(self._folder.name, name) for name in ("out", "err")]
        for path in self._streams:
            path.touch()
        setting = self._streams, {**os.environ, **(env or {})}, config or {}
        self._process = _context.Process(target=_call, args=(function, arguments, *setting))
        with _polling:
            self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        with _polling:
            return self._process.exitcode

    def output(self):
        return self._streams[0].read_text()

    def kill(self):
        with _polling:
            self._process.kill()

    def communicate(self, timeout=400):
        """Waits for the end, and gives the standard output and error. It can be called once."""
        with self._folder:
            with _polling:
                self._process.join(timeout)
            printed = [path.read_text() for path in self._streams]
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout, *printed)
        return printed


def _call(function, arguments, streams, environment, config):
    import jax

    for stream, path in zip((sys.stdout, sys.stderr), streams, strict=True):
        os.dup2(os.open(path, os.O_WRONLY), stream.fileno())
        stream.reconfigure(line_buffering=True)
    multiprocessing.set_start_method(None, force=True)  # As in a new interpreter.
    os.environ.clear()
    os.environ.update(environment)
    for name, value in config.items():
        jax.config.update(name, value)
    function(*arguments)
    jax.distributed.shutdown()  # JAX does this at exit, but multiprocessing ends a process without `atexit`.


def script(path, *arguments):
    """What `python path arguments...` does."""
    sys.argv = [str(path), *map(str, arguments)]
    sys.path.insert(0, os.path.dirname(path))
    runpy.run_path(str(path), run_name="__main__")
