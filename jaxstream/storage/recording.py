"""What a start reads of many remote files, kept so that the next start need not ask."""

import base64
import json
from collections.abc import Callable, Iterable
from typing import TypeVar

from jaxstream.order.arrays import digest
from jaxstream.storage.client import Store
from jaxstream.storage.files import File
from jaxstream.storage.indexcache import cached_bytes

T = TypeVar("T")
Include = Callable[[File], None]
"""Adds a file to those whose reads are kept."""


def identity(files: Iterable[File]) -> str | None:
    """Returns a name for these files as they are now, or None if one has no version that would show a change."""
    names = [f"{file.url} {file.size} {file.version}" if file.version else "" for file in files]
    return digest(*names) if all(names) else None


def recorded(purpose: str, files: list[File], store: Store, run: Callable[[Include], T]) -> T:
    """Returns what `run` does. It reads a little of `files`, and of any others that it passes to its argument.

    The bytes are kept like an index, each under its file's version. `run` always runs, with all its checks, and
    whatever was not kept is simply read.
    """
    remote = [file for file in files if file.remote]
    name = identity(remote) if remote else None
    if name is None:
        return run(lambda file: None)
    reads: dict[str, dict[str, bytes]] = {}
    included: list[File] = []
    results: list[T] = []

    def include(file: File) -> None:
        version = identity([file]) if file.remote else None
        if version is not None:
            file.remembered = reads.setdefault(version, {})
            included.append(file)

    def play() -> T:
        try:
            for file in remote:
                include(file)
            return run(include)
        finally:
            for file in included:
                file.remembered = None

    def record() -> bytes:
        results.append(play())
        return json.dumps(reads, sort_keys=True, default=lambda data: base64.b64encode(data).decode()).encode()

    kept = cached_bytes(f"reads {purpose} {name}", record, store)
    if results:
        return results[0]
    for version, ranges in json.loads(kept).items():
        reads[version] = {span: base64.b64decode(text) for span, text in ranges.items()}
    return play()
