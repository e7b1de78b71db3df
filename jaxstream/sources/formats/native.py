"""Our own corpus: a folder of .npy shards and a manifest that lists them. docs/formats.md has the layout."""

import json
import re
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.sources.shard import Delimiter, Ends, Shard
from jaxstream.storage.addresses import shown
from jaxstream.storage.column import Column
from jaxstream.storage.files import Checksums, DataError, File
from jaxstream.storage.kinds import kind_of
from jaxstream.storage.listing import declared
from jaxstream.storage.remote import Store

FORMAT, VERSION = "jaxstream-tokens", 1
MANIFEST = "manifest.json"
SHARD_NAME = re.compile(r"\d{5,}-\d{3,}-[0-9a-f]{12}\.(tokens|offsets|mask)\.npy")
HEADER = 128
DTYPES = ("uint8", "uint16", "uint32")
SPECIAL_IDS = ("eos_id", "bos_id", "pad_id")

_MAX_MANIFEST = 1 << 28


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
        manifest = json.loads(text)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        kind = kind_of(text[:1024])
        raise DataError(f"{file.url} is {kind}, not JSON" if kind else f"{file.url} is damaged: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        return None
    checks.stored_format(file.url, manifest, FORMAT, VERSION)
    return manifest


def open_shards(address: str, manifest: dict[str, Any], store: Store) -> list[Shard]:
    """The shards that the manifest at `address` lists. No file is touched."""
    folder = address.rpartition("/")[0]

    def column(listed: dict[str, Any], dtype: str, count: int, skip: int = 0) -> Column:
        if not SHARD_NAME.fullmatch(listed["name"]):
            raise ValueError(f"{listed['name']!r} is not a shard's name")
        width = np.dtype(dtype).itemsize
        checksums = Checksums(listed["head"], listed["sha256"])
        file = declared(f"{folder}/{listed['name']}", HEADER + (skip + count) * width, checksums, store)
        return Column(file, HEADER + skip * width, dtype, count)

    def shard(entry: dict[str, Any]) -> Shard:
        count, files = checks.integer("tokens", entry["tokens"]), entry["files"]
        tokens = column(files["tokens"], checks.choice("dtype", entry["dtype"], DTYPES), count)
        ends = column(files["offsets"], "<i8", checks.integer("documents", entry["documents"]), skip=1)
        delimiter = Delimiter(checks.integer("eos_id", manifest["eos_id"])) if entry["delimited"] else None
        mask = column(files["mask"], "u1", count) if "mask" in files else None
        return Shard("jaxstream", tokens, Ends(ends, count), delimiter, mask, manifest["tokenizer"])

    try:
        shards = [shard(entry) for entry in manifest["shards"]]
        for name in SPECIAL_IDS:
            checks.token_id(name, manifest[name])
        for name in ("tokens", "documents"):
            if manifest[name] != sum(entry[name] for entry in manifest["shards"]):
                raise ValueError(f"its shards do not add up to {manifest[name]} {name}")
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"{shown(address)} is damaged: {error!r}") from error
    return shards
