"""Our own corpus: a folder of .npy shards and a manifest that lists them. docs/formats.md has the layout."""

import re
from typing import Any

import numpy as np

from jaxstream import stored
from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.shard import Delimiter, Ends, Shard
from jaxstream.storage.addresses import shown
from jaxstream.storage.client import Store
from jaxstream.storage.column import Column
from jaxstream.storage.files import HEAD, Checksums, DataError, File
from jaxstream.storage.kinds import kind_of
from jaxstream.storage.listing import declared
from jaxstream.stored import ABSENT, COUNT

FORMAT, VERSION = "jaxstream-tokens", 1
MANIFEST = "manifest.json"
SHARD_NAME = re.compile(r"\d{5,}-\d{3,}-[0-9a-f]{12}\.(tokens|offsets|mask)\.npy")
HEADER = 128
DTYPES = ("uint8", "uint16", "uint32")
SPECIAL_IDS = ("eos_id", "bos_id", "pad_id")

_MAX_MANIFEST = 1 << 28

_FILE = {"name": SHARD_NAME, "head": str, "sha256": str}
_SHARD = {
    "tokens": COUNT,
    "documents": COUNT,
    "dtype": DTYPES,
    "delimited": bool,
    "files": {"tokens": _FILE, "offsets": _FILE, "mask": (_FILE, ABSENT)},
}
# Every key that is used anywhere, so that whoever is given a manifest can trust it. `kept` has a version of its own.
_SHAPE = {
    "tokens": COUNT,
    "documents": COUNT,
    **dict.fromkeys(SPECIAL_IDS, (range(MAX_ID + 1), None)),
    "tokenizer": (str, None),
    "shards": [_SHARD],
    "tokenizer_file": (re.compile(r"[\w.-]{1,255}", re.ASCII), None, ABSENT),
    "vocab_size": (COUNT, None, ABSENT),
    "starts_with_bos": (bool, ABSENT),
    **dict.fromkeys(["prepared", "length_percentiles"], ({str: COUNT}, ABSENT)),
    **dict.fromkeys(["trained_tokens", "max_lines", "first_other_spaces"], (COUNT, ABSENT)),
    "kept": ({"fields": ([str], ABSENT)}, ABSENT),
}


class _Offsets(Ends):
    """Opening reads no index of ours, and a large one has no checksum checked, so its last end is checked in use."""

    _end_checked = False

    def _starts(self, documents: Array) -> Array:
        starts = super()._starts(documents)
        if len(last := starts[documents == self.count]) and last[0] != self.tokens:
            raise self.damaged(f"its documents end at token {last[0]}, and the shard has {self.tokens}")
        return starts

    def locate(self, tokens: Array) -> Array:
        if not (self._end_checked or self.file.remote):  # A search of a map passes by `_starts`.
            self._starts(np.array([self.count]))
            self._end_checked = True
        return super().locate(tokens)


def npy_header(dtype: np.dtype, count: int) -> bytes:
    """A .npy header of fixed size, so that it can be rewritten once the count is known."""
    fields = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': ({count},), }}"
    return b"\x93NUMPY\x01\x00" + (HEADER - 10).to_bytes(2, "little") + fields.ljust(HEADER - 11).encode() + b"\n"


def read_manifest(file: File) -> dict[str, Any] | None:
    """The manifest, or None if this manifest.json is some other program's."""
    if file.size > _MAX_MANIFEST:
        raise DataError(f"{file.url} has {file.size} bytes, too many for a manifest")
    text = file.read(0, file.size)
    try:
        manifest = stored.parse(file.url, text)
    except ValueError as error:
        kind = kind_of(text[:HEAD])
        raise DataError(f"{file.url} is {kind}, not JSON" if kind else str(error)) from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return None
    stored.check_format(file.url, manifest, FORMAT, VERSION)
    return manifest


def _check(address: str, manifest: dict[str, Any]) -> None:
    stored.check_shape(address, manifest, _SHAPE)
    for name in ("tokens", "documents"):
        if manifest[name] != sum(entry[name] for entry in manifest["shards"]):
            raise ValueError(stored.damaged(address, f"its shards do not add up to {manifest[name]} {name}"))
    if any(entry["delimited"] for entry in manifest["shards"]):
        stored.check_shape(address, manifest, {"eos_id": int})
    if "length_percentiles" in manifest:
        stored.check_shape(address, manifest, {"trained_tokens": int})
    if "first_other_spaces" in manifest:
        stored.check_shape(address, manifest, {"prepared": {"other_spaces": int}})


def open_shards(address: str, manifest: dict[str, Any], store: Store) -> list[Shard]:
    """The shards that the manifest at `address` lists, once all of it has been checked. No file is touched."""
    try:
        _check(shown(address), manifest)
    except ValueError as error:
        raise DataError(str(error)) from None
    folder = address.rpartition("/")[0]

    def column(listed: dict[str, Any], dtype: str, count: int, skip: int = 0) -> Column:
        width = np.dtype(dtype).itemsize
        checksums = Checksums(listed["head"], listed["sha256"])
        file = declared(f"{folder}/{listed['name']}", HEADER + (skip + count) * width, checksums, store)
        return Column(file, HEADER + skip * width, dtype, count)

    def shard(entry: dict[str, Any]) -> Shard:
        count, files = entry["tokens"], entry["files"]
        tokens = column(files["tokens"], entry["dtype"], count)
        ends = column(files["offsets"], "<i8", entry["documents"], skip=1)
        delimiter = Delimiter(manifest["eos_id"]) if entry["delimited"] else None
        mask = column(files["mask"], "u1", count) if "mask" in files else None
        return Shard("jaxstream", tokens, _Offsets(ends, count), delimiter, mask, manifest["tokenizer"])

    return [shard(entry) for entry in manifest["shards"]]
