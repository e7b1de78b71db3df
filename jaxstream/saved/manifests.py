"""The manifest of a corpus that jaxstream wrote, and the names of its files. docs/appendix.md has the layout."""

import json
import re
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import msgspec

from jaxstream.checks import MAX_ID
from jaxstream.saved.schemas import Count, matching

FORMAT = "jaxstream-tokens"
VERSION = 1
FILE_NAME = "manifest.json"
SHARD_NAME = re.compile(r"\d{5,}-\d{3,}-[0-9a-f]{12}\.(tokens|offsets|mask)\.npy")
TOKENIZER_NAME = re.compile(r"(tokenizer|vocabulary)-[0-9a-f]{12}\.(json|tsv)")
DTYPES = ("uint8", "uint16", "uint32")

KEPT_FORMAT = "jaxstream-kept"
KEPT_VERSION = 1
KEPT_NAME = re.compile(r"\d{5,}-\d{3,}-[0-9a-f]{12}\.kept\.json")

START = b'{\n "format": "jaxstream-tokens"'
END = b"]\n}\n"
"""Every manifest that jaxstream writes has this start and this end."""

TokenId = Annotated[int, msgspec.Meta(ge=0, le=MAX_ID)]


class ShardFile(TypedDict):
    """A `.npy` vector with a header of 128 bytes. `head` is a hash of its first KiB."""

    name: Annotated[str, matching(SHARD_NAME)]
    head: str
    sha256: str


class ShardFiles(TypedDict):
    tokens: ShardFile
    offsets: ShardFile
    mask: NotRequired[ShardFile]


class ShardEntry(TypedDict):
    """`delimited` says that each document ends with EOS and holds no other, so windows need not read the offsets."""

    tokens: Count
    documents: Count
    dtype: Literal["uint8", "uint16", "uint32"]
    delimited: bool
    files: ShardFiles


class KeptNames(TypedDict):
    """What opening a corpus needs of `KeptSection`, which has its own version and is checked when it is used."""

    fields: NotRequired[list[str]]


class KeptFile(TypedDict):
    name: Annotated[str, matching(KEPT_NAME)]
    sha256: str


class KeptPart(TypedDict):
    """Up to 65,536 consecutive documents, with a JSON array for each field."""

    documents: Count
    files: dict[str, KeptFile]


class KeptSection(TypedDict):
    fields: list[str]
    parts: list[KeptPart]


class Manifest(TypedDict):
    """Every key that is used of a manifest. Those that are not required come from `prepare`.

    `prepared`, `trained_tokens` and `length_percentiles` are the counts that it reports. `made_from` has hashes of the
    inputs, the tokenizer, the options, the functions and the files that those name. `pairing` has hashes that show
    whether two corpora's lines correspond. `max_lines` is there if it stopped at that limit.
    """

    tokens: Count
    documents: Count
    eos_id: TokenId | None
    bos_id: TokenId | None
    pad_id: TokenId | None
    tokenizer: str | None
    shards: list[ShardEntry]
    tokenizer_file: NotRequired[Annotated[str, matching(re.compile(r"[A-Za-z0-9_.-]{1,255}"))] | None]
    vocab_size: NotRequired[Count | None]
    starts_with_bos: NotRequired[bool]
    prepared: NotRequired[dict[str, Count]]
    length_percentiles: NotRequired[dict[str, Count]]
    trained_tokens: NotRequired[Count]
    max_lines: NotRequired[Count]
    made_from: NotRequired[Any]
    pairing: NotRequired[dict[str, str]]
    kept: NotRequired[KeptNames]


def manifest_text(shards: list[dict[str, Any]], details: dict[str, Any]) -> bytes:
    """Returns the content of manifest.json. `details` are the keys that do not follow from the shards."""
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "documents": sum(shard["documents"] for shard in shards),
        "tokens": sum(shard["tokens"] for shard in shards),
        "dtype": max((shard["dtype"] for shard in shards), key=DTYPES.index, default="uint8"),
        **details,
        "shards": shards,
    }
    return json.dumps(manifest, indent=1).encode() + b"\n"
