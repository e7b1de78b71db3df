"""What a start reads of many remote files, kept so that the next start need not ask."""

import base64
import json
from collections.abc import Callable, Iterable
from typing import TypeVar

from jaxstream.order.arrays import digest
from jaxstream.storage.client import Store
from jaxstream.storage.files import File, sample_pieces
from jaxstream.storage.indexcache import cached_bytes
from jaxstream.storage.pool import each
from jaxstream.storage.remote import RemoteFile

T = TypeVar("T")
Watch = Callable[[File], None]


def identity(files: Iterable[File]) -> str | None:
    """A name for these files as they are now. None if one could be replaced without its version showing it."""
    names = [f"{file.url} {file.size} {file.version}" if file.version else "" for file in files]
    return digest(*names) if all(names) else None


def summaries(files: list[File], store: Store) -> list[str]:
    """For a fingerprint: each file's checksum if a manifest gives it, or else a hash of samples of it."""
    sampled, pieces = [file for file in files if not file.checksums], sample_pieces(len(files))
    remote = any(file.remote for file in sampled)

    def sample() -> bytes:
        return " ".join(each(lambda file: file.sample(pieces), sampled, concurrent=remote)).encode()

    name = identity(sampled) if remote else None
    hashes = iter((cached_bytes(f"samples {pieces} {name}", sample, store) if name else sample()).decode().split())
    return [file.checksums.sha256 if file.checksums else next(hashes) for file in files]


def recorded(purpose: str, files: list[File], store: Store, run: Callable[[Watch], T]) -> T:
    """What `run` returns. It reads a little of `files`, and of any others that it passes to its argument.

    The bytes are kept like an index, each under its file's version. `run` always runs, with all its checks, and
    whatever was not kept is simply read.
    """
    remote = [file for file in files if file.remote]
    if not remote or (name := identity(remote)) is None:
        return run(lambda file: None)
    reads: dict[str, dict[str, bytes]] = {}
    watched: list[RemoteFile] = []
    results: list[T] = []

    def watch(file: File) -> None:
        if isinstance(file, RemoteFile) and (version := identity([file])):
            file.remembered = reads.setdefault(version, {})
            watched.append(file)

    def play() -> T:
        try:
            for file in remote:
                watch(file)
            return run(watch)
        finally:
            for file in watched:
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
