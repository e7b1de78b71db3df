"""Lets a background thread finish what must not be cut short by a fork or by the end of the process.

A fork in the middle of an import or of a compile leaves the child with locks that nobody will release. An exit in
the middle of one can crash, because the compiler's libraries are taken down under it.
"""

import atexit
import os
import threading

from jaxstream.storage import job


class UnbrokenWork:
    """A context manager for one thread at a time. A fork or an exit waits until the thread has left it.

    Make one for each module that needs it, since its hooks are never removed. Once the process has begun to exit,
    entering it raises `job.Cancelled`.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._exiting = False
        os.register_at_fork(before=self._acquire, after_in_parent=self._release, after_in_child=self._renew)
        atexit.register(self._exit)

    def __enter__(self) -> None:
        self._acquire()
        if self._exiting:
            self._release()
            raise job.Cancelled

    def __exit__(self, *_: object) -> None:
        self._release()

    def _acquire(self) -> None:
        self._lock.acquire()

    def _release(self) -> None:
        self._lock.release()

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def _exit(self) -> None:
        with self._lock:
            self._exiting = True
