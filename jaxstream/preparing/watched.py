"""The local files that `where`, `map` or a tokenizer function names, such as a blocklist. A corpus depends on them.

A file that changes while the functions run is taken for their output, such as a log, and is not compared later.
"""

import hashlib
import os
from collections.abc import Mapping

from jaxstream.order.arrays import digest
from jaxstream.storage.files import local_stat

_MOST_HASHED = 1 << 30  # A larger file is known by its size and time.


class WatchedFiles:
    """Some files as they were when `prepare` began. What is stored of them is a hash of each path and each content."""

    def __init__(self, paths: list[str]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}
        self._paths = {digest(os.fsencode(path)): path for path in paths}
        self._versions = {key: _version(path) for key, path in self._paths.items()}

    def untouched(self) -> dict[str, str]:
        """Returns what to store of the files that nothing has written to since."""
        return {key: self._versions[key] for key, path in self._paths.items() if _stamp(path) == self._stamps[path]}

    def changed(self, stored: Mapping[str, str]) -> list[str]:
        """Returns the name of each file that is not as an earlier run stored it."""
        keys = [key for key, version in stored.items() if self._versions.get(key) != version]
        return [repr(self._paths[key]) if key in self._paths else "one that is gone" for key in keys]


def _stamp(path: str) -> tuple[int, str] | None:
    try:
        return local_stat(os.stat(path))
    except OSError:  # A worker may be on another machine.
        return None


def _version(path: str) -> str:
    """Returns a hash that changes with a file. If it can, it goes by the content, which each host's copy shares."""
    if os.path.getsize(path) > _MOST_HASHED or not os.access(path, os.R_OK):
        return digest(str(_stamp(path)))
    with open(path, "rb") as stream:
        return digest(hashlib.file_digest(stream, "sha256").digest())
