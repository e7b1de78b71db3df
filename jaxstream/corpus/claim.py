"""Makes a writer's files the corpus in a folder, in one step, whoever else is writing there.

A lock keeps a second writer out of a local folder. In a bucket a killed writer's lock would stay, so there is none:
each writer uploads its files, whose names hold their hashes, and the first to replace the manifest wins. Only the
winner removes what others wrote, and they then fail, because the manifest is not the one that they began with.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from jaxstream.corpus import kept
from jaxstream.corpus.formats import native
from jaxstream.saved import manifests
from jaxstream.storage.addresses import is_remote, shown
from jaxstream.storage.files import DataError, File
from jaxstream.storage.folder import SCRATCH, Folder

Unchecked = dict[str, Any]
"""A manifest whose values have not been checked, since a damaged corpus can be replaced too."""

# Everything that a writer puts in the folder beside the manifest: shards, kept fields, the tokenizer, scratch files,
# and prepare's receipts of finished tasks.
_OURS = re.compile(
    rf"{manifests.SHARD_NAME.pattern}|{manifests.KEPT_NAME.pattern}|{manifests.TOKENIZER_NAME.pattern}"
    rf"|{re.escape(SCRATCH)}.*"
)


def current_manifest(folder: Folder) -> Unchecked | None:
    """Returns the manifest of the corpus in `folder`, if any. It refuses a folder that holds something else."""
    names = folder.names()  # First, or a manifest that came in between would be taken for a stranger.
    _, manifest = _manifest_in(folder)
    others = [name for name in names if not _OURS.fullmatch(name) and not name.startswith(".")]
    if manifest is None and others:
        raise FileExistsError(f"{shown(folder.url)} holds {others[0]!r} and is not a corpus; write to a new folder")
    return manifest


def _manifest_in(folder: Folder) -> tuple[File | None, Unchecked | None]:
    def look() -> tuple[File | None, Unchecked | None]:
        file = folder.file(manifests.FILE_NAME)
        return file, native.read_manifest(file) if file else None

    with contextlib.suppress(DataError):  # It may be replaced between the look-up and the read.
        return look()
    return look()


def _listed(manifest: Unchecked | None) -> set[str]:
    """Returns the names of a corpus's files, bar the manifest's own."""
    if manifest is None:
        return set()
    names = {file["name"] for shard in manifest["shards"] for file in shard["files"].values()}
    names |= kept.file_names(manifest.get("kept", {}).get("parts", []))
    return names | set(filter(None, [manifest.get("tokenizer_file")]))


@contextlib.contextmanager
def claimed(folder: Folder) -> Iterator["Claim"]:
    with folder.locked():
        yield Claim(folder)


class Claim:
    """One writer's bid to replace what `folder` holds now, whose manifest is `old`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.old = current_manifest(folder)
        self._old_names = set(folder.names())

    def commit(self, shards: list[dict[str, Any]], details: dict[str, Any]) -> None:
        """Writes the manifest, then removes what it replaced. Raises FileExistsError if another writer came first.

        A writer of the very same corpus is no rival, so all the hosts of a job may prepare it at once.
        """
        folder = self._folder
        text = manifests.manifest_text(shards, details)
        new = json.loads(text)
        names = set(folder.names())  # Before the manifest changes, so that it holds no later writer's files.
        gone = next((name for name in sorted(_listed(new) - names) if not folder.file(name)), None)
        file, current = _manifest_in(folder)
        if current == self.old and current != new and not gone:
            current = self._replace(file, text)
            if current == new:
                self._remove(names - _listed(new))
                return
        receipts = {name for name in names if name.startswith(SCRATCH)}
        if current not in (self.old, new):
            self._remove(receipts | (_listed(new) - _listed(current)))
            raise FileExistsError(
                f"another process wrote a corpus to {shown(folder.url)} while this one was writing, and that corpus "
                "stays; write to another folder, or replace it now that the other has finished"
            )
        if gone:
            raise DataError(f"{shown(folder.path(gone))} was removed before the corpus was complete; write it again")
        # The manifest is as it was, so in a bucket nothing would stop a rival whose files were removed.
        self._remove(receipts if is_remote(folder.url) else names - _listed(new))

    def _replace(self, file: File | None, text: bytes) -> Unchecked | None:
        """Puts `text` in place of the old manifest, `file`, unless a rival just has. Returns the one now there."""
        try:
            self._folder.replace(manifests.FILE_NAME, text, file)
        except OSError:
            _, current = _manifest_in(self._folder)
            if current != self.old:
                return current
            self._folder.write(manifests.FILE_NAME, text)  # Some servers that speak S3 refuse any condition.
        return json.loads(text)

    def withdraw(self) -> None:
        """Removes a failed writer's files. In a bucket a rival may need them, so they stay until the next commit."""
        with contextlib.suppress(OSError, DataError):
            if not is_remote(self._folder.url) and _manifest_in(self._folder)[1] == self.old:
                self._remove(set(self._folder.names()) - self._old_names)

    def _remove(self, names: Iterable[str]) -> None:
        for name in filter(_OURS.fullmatch, sorted(names)):
            self._folder.remove(name)
