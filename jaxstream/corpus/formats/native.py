"""Our own corpus: a folder of .npy shards and a manifest that lists them. docs/appendix.md has the layout."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.shard import Delimiter, Ends, Shard
from jaxstream.perprocess import PerProcess
from jaxstream.saved import manifests, schemas
from jaxstream.saved.manifests import Manifest, ShardEntry, ShardFile
from jaxstream.storage.addresses import shown
from jaxstream.storage.column import Column
from jaxstream.storage.files import HEAD, Checksums, DataError, File
from jaxstream.storage.folder import Folder
from jaxstream.storage.kinds import kind_of
from jaxstream.storage.listing import declared

HEADER = 128

_LARGE_MANIFEST = 1 << 28  # A larger file is read only if it starts and ends as ours do.


@dataclass(frozen=True, eq=False)
class CorpusFolder:
    """The folder of a corpus that is open, and its checked manifest. The list of shards is emptied, to save memory."""

    folder: Folder
    manifest: Manifest
    meanings: PerProcess[tuple[Array, Array]] = field(default_factory=PerProcess)
    """The ids and the tokens of its tokenizer, once they have been read to compare them with another's."""


def npy_header(dtype: np.dtype, count: int) -> bytes:
    """Returns a .npy header of fixed size, so that it can be rewritten once the count is known."""
    fields = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': ({count},), }}"
    return b"\x93NUMPY\x01\x00" + (HEADER - 10).to_bytes(2, "little") + fields.ljust(HEADER - 11).encode() + b"\n"


def read_manifest(file: File) -> dict[str, Any] | None:
    """Returns the manifest before any of its values is checked, or None if the file is some other program's."""
    if file.size > _LARGE_MANIFEST:
        if not file.head().startswith(manifests.START):
            return None
        if file.read(file.size - len(manifests.END), file.size) != manifests.END:
            raise DataError(schemas.damaged(file.url, "it does not end as a manifest does"))
    text = file.read(0, file.size)
    try:
        manifest = schemas.parse(file.url, text)
    except ValueError as error:
        kind = kind_of(text[:HEAD])
        raise DataError(f"{file.url} is {kind}, not JSON" if kind else str(error)) from None
    if not isinstance(manifest, dict) or manifest.get("format") != manifests.FORMAT:
        return None
    schemas.check_format(file.url, manifest, manifests.FORMAT, manifests.VERSION)
    return manifest


def checked_manifest(folder: Folder, manifest: Any) -> Manifest:
    """Returns the manifest of the corpus in a folder, once all of its values are known to be sound."""
    what = shown(folder.path(manifests.FILE_NAME))
    schemas.check(what, manifest, Manifest, DataError)
    for name in ("tokens", "documents"):
        if manifest[name] != sum(entry[name] for entry in manifest["shards"]):
            raise DataError(schemas.damaged(what, f"its shards do not add up to {manifest[name]} {name}"))
    if manifest["eos_id"] is None and any(entry["delimited"] for entry in manifest["shards"]):
        raise DataError(schemas.damaged(what, "eos_id is None, though a shard says that its documents end with it"))
    if "length_percentiles" in manifest and "trained_tokens" not in manifest:
        raise DataError(schemas.damaged(what, "trained_tokens is missing, though length_percentiles is there"))
    return manifest


def open_folder(folder: Folder, unchecked: dict[str, Any]) -> tuple[CorpusFolder, list[Shard]]:
    """Returns the corpus that a manifest describes, and its shards. No file is touched."""
    manifest = checked_manifest(folder, unchecked)
    delimiter = None if manifest["eos_id"] is None else Delimiter(manifest["eos_id"])

    def column(listed: ShardFile, dtype: str, count: int, skip: int = 0) -> Column:
        width = np.dtype(dtype).itemsize
        checksums = Checksums(listed["head"], listed["sha256"])
        file = declared(folder.path(listed["name"]), HEADER + (skip + count) * width, checksums, folder.store)
        return Column(file, HEADER + skip * width, dtype, count)

    def shard(entry: ShardEntry) -> Shard:
        count = entry["tokens"]
        files = entry["files"]
        tokens = column(files["tokens"], entry["dtype"], count)
        index = Ends(column(files["offsets"], "<i8", entry["documents"], skip=1), count)
        loss_mask = column(files["mask"], "u1", count) if "mask" in files else None
        return Shard(
            "jaxstream", tokens, index, delimiter if entry["delimited"] else None, loss_mask, manifest["tokenizer"]
        )

    return CorpusFolder(folder, {**manifest, "shards": []}), [shard(entry) for entry in manifest["shards"]]
