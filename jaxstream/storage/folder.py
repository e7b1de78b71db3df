"""A local or remote folder in which files appear whole or not at all."""

import contextlib
import fcntl
import os
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxstream.storage.addresses import is_remote, names_version, shown
from jaxstream.storage.client import Store, client_of
from jaxstream.storage.files import NO_ROOM, File
from jaxstream.storage.listing import Listing, find_file

SCRATCH = ".jaxstream-"


@dataclass(frozen=True)
class Folder:
    url: str
    store: Store

    def __repr__(self) -> str:
        return f"Folder({shown(self.url)!r})"

    def path(self, name: str) -> str:
        return f"{self.url}/{name}"

    def names(self) -> list[str]:
        try:
            if not is_remote(self.url):
                return sorted(os.listdir(self.url))
            entries = client_of(self.store).entries(Listing(self.store).pinned(self.url))
        except FileNotFoundError:
            return []
        return sorted(entry.name for entry in entries or ())

    def file(self, name: str) -> File | None:
        return find_file(self.path(name), self.store)

    def read(self, name: str) -> bytes | None:
        file = self.file(name)
        return file.read(0, file.size) if file else None

    def scratch(self) -> Path:
        """Returns a local name to write to before `publish`, on the same disk if the folder is local."""
        return Path(tempfile.gettempdir() if is_remote(self.url) else self.url, SCRATCH + uuid.uuid4().hex)

    def flush(self, scratch: Path) -> None:
        """Does the waiting for the disk that `publish` would do, for a caller that has other work meanwhile.

        Call it once the file is whole: a mounted bucket may upload all of it for each call.
        """
        if not is_remote(self.url):
            _sync(scratch)

    def publish(self, scratch: Path, name: str) -> None:
        """Moves a finished scratch file to its name in the folder, in one step."""
        if is_remote(self.url):
            client_of(self.store).request(self.path(name), lambda backend: backend.put(str(scratch), self.path(name)))
            scratch.unlink()
        else:
            _sync(scratch)
            scratch.replace(self.path(name))
            _sync(Path(self.url))

    @contextlib.contextmanager
    def _in_scratch(self, data: bytes) -> Iterator[Path]:
        scratch = self.scratch()
        try:
            scratch.write_bytes(data)
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)

    def write(self, name: str, data: bytes) -> None:
        with self._in_scratch(data) as scratch:
            self.publish(scratch, name)

    def replace(self, name: str, data: bytes, old: File | None) -> None:
        """Writes as `write` does, but a store that can be told so raises OSError if the name no longer means `old`."""
        address = self.path(name)
        version = old.version if old else None
        if not is_remote(self.url) or version == "":
            return self.write(name, data)
        with self._in_scratch(data) as scratch:
            client_of(self.store).request(address, lambda backend: backend.put_over(str(scratch), address, version))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            if is_remote(self.url):
                client_of(self.store).request(self.path(name), lambda backend: backend.remove(self.path(name)))
            else:
                os.unlink(self.path(name))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Creates a local folder and keeps other writers out. Object stores have no such lock."""
        if names_version(self.url):
            raise ValueError(f"{shown(self.url)} names a version of an object, which cannot be written; give a folder")
        if is_remote(self.url):
            yield
            return
        os.makedirs(self.url, exist_ok=True)
        descriptor = os.open(self.url, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"another process is writing to {self.url}; wait until it ends") from None
            except OSError:
                pass  # Some network file systems cannot lock a folder.
            yield
        except OSError as error:
            if error.errno in NO_ROOM:
                error.add_note(f"jaxstream was writing to {self.url}; free some space and run it again")
            raise
        finally:
            os.close(descriptor)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
