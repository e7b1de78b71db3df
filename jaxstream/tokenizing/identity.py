"""Hashes a user's function with everything that it uses, so that `prepare` and caches can tell when it has changed."""

import hashlib
import os
from collections.abc import Iterable
from typing import Any

from jaxstream.storage.files import local_stat
from jaxstream.tokenizing.functionparts import PLAIN, parts_of
from jaxstream.tokenizing.namedfiles import named_files


def function_identity(function: Any, *, with_files: bool = False) -> str | None:
    """Returns a hash that is the same in every process, or None if the function uses what cannot be pickled.

    `with_files` adds the size and time of each local file that the function names, such as a blocklist. That is for
    the key of a cache, where a file that was only touched costs no more than a miss.
    """
    hasher = _Hasher()
    try:
        identity = hasher.hash_of(function)
    except Exception:  # An object may refuse to be pickled with any error.
        return None
    files = named_files(function) if with_files else []
    versions = [(file, *local_stat(os.stat(file))) for file in files]
    return hasher.hash_of((identity, versions)) if versions else identity


class _Hasher:
    def __init__(self) -> None:
        self._hashes: dict[int, tuple[Any, str]] = {}  # Each object is kept, so that no other gets its id.

    def hash_of(self, value: Any) -> str:
        if type(value) in PLAIN:
            return repr(value)
        if id(value) not in self._hashes:
            self._hashes[id(value)] = (value, "itself")
            hashes: Iterable[str] = map(self.hash_of, parts_of(value))
            if isinstance(value, set | frozenset):  # Their order differs from process to process.
                hashes = sorted(hashes)
            state = hashlib.sha256(type(value).__name__.encode())
            for part in hashes:
                state.update(part.encode("utf-8", "surrogatepass") + b",")
            self._hashes[id(value)] = (value, state.hexdigest())
        return self._hashes[id(value)][1]
