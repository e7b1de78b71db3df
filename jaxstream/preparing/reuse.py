"""Tells whether a corpus, or a finished task, was made from the inputs, tokenizer and options at hand."""

import hashlib
from typing import Any

from jaxstream.order.arrays import digest
from jaxstream.saved.recipe import OPTIONS_PREFIX
from jaxstream.storage.files import File
from jaxstream.storage.pool import each

_HASHED = 64 << 20


def made_from(files: dict[File, str], tokenizer: str | None, options: str) -> dict[str, str | None]:
    """Hashes alone, so that no path or signed URL reaches the manifest. `files` gives each one's format."""
    small, remote = sum(file.size for file in files) <= _HASHED, any(file.remote for file in files)
    inputs = each(_content, files, concurrent=remote) if small else map(_version, files)
    return {
        "inputs": digest(*inputs),
        "tokenizer": tokenizer and digest(tokenizer),
        "options": digest(OPTIONS_PREFIX, options, *files.values()),
    }


def _content(file: File) -> str:
    with file.open(4 << 20 if file.remote else 1 << 16) as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def _version(file: File) -> str:
    """A signed URL is new each time, so its query counts only if the server gives no version."""
    return f"{file.url.partition('?')[0] if file.remote and file.version else file.url} {file.size} {file.version}"


def staleness(manifest: dict[str, Any], wanted: dict[str, str | None]) -> str | None:
    """Why the corpus of this manifest cannot stand for the one that is wanted, or None if it can."""
    if not isinstance(saved := manifest.get("made_from"), dict):
        return "it does not say what it was made from"
    if wanted["tokenizer"] is None:
        return "a tokenizer that cannot be pickled cannot be compared with its own"
    phrases = {"inputs": "other inputs", "tokenizer": "another tokenizer", "options": "other options"}
    changed = [phrase for name, phrase in phrases.items() if saved.get(name) != wanted[name]]
    return f"it was made with {' and '.join(changed)}" if changed else None
