"""Tells whether corpora give one id to different tokens, from the tokenizer files that `prepare` keeps with them."""

import re
from collections.abc import Iterable
from functools import partial

import msgspec
import numpy as np

from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.formats.native import CorpusFolder

# A tokenizer keeps such tokens for later use, and a fine-tuned model's copy of it gives them other names.
_RESERVED = re.compile(r"[<\[].*(reserved|unused|placeholder).*[>\]]", re.I)
_VOCABULARY_LINE = re.compile(r"^([^\t\n]+)\t(\d{1,10})$", re.M | re.A)


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _TokenizerFile(msgspec.Struct):
    """What a Hugging Face tokenizer.json says of its ids."""

    model: _Model
    added_tokens: list[_AddedToken] | None = None


def first_clash(corpora: Iterable[tuple[str, CorpusFolder]]) -> str | None:
    """Returns a message that names two of these (description, corpus) pairs and an id on which they disagree.

    No file is read if all have the same tokenizer. A corpus whose tokenizer is not known agrees with any other.
    """
    distinct: dict[str, tuple[str, CorpusFolder]] = {}
    for what, corpus in corpora:
        manifest = corpus.manifest
        name = "bytes" if manifest["tokenizer"] == "bytes" else manifest.get("tokenizer_file")  # It holds a hash.
        if name:
            distinct.setdefault(name, (what, corpus))
    if len(distinct) < 2:
        return None
    compared = list(distinct.values())
    known_ids = np.empty(0, np.int64)
    known_tokens: Array = np.empty(0, np.dtypes.StringDType())
    owners = np.empty(0, np.int64)
    for number, (what, corpus) in enumerate(compared):
        ids, tokens = corpus.meanings.get(partial(_meanings, corpus))
        _, theirs, ours = np.intersect1d(known_ids, ids, assume_unique=True, return_indices=True)
        differing = np.flatnonzero(known_tokens[theirs] != tokens[ours])
        if len(differing):
            old = theirs[differing[0]]
            new = ours[differing[0]]
            whose, other = compared[owners[old]]
            return (
                f"the id {ids[new]} is {known_tokens[old]!r} in {whose} (tokenized with {other.manifest['tokenizer']}) "
                f"and {tokens[new]!r} in {what} (tokenized with {corpus.manifest['tokenizer']}); "
                "prepare both with the same tokenizer"
            )
        known_ids = np.append(known_ids, np.delete(ids, ours))
        known_tokens = np.append(known_tokens, np.delete(tokens, ours))
        owners = np.append(owners, np.full(len(ids) - len(ours), number))
    return None


def _meanings(corpus: CorpusFolder) -> tuple[Array, Array]:
    """Returns the ids that have a meaning in a corpus, and their tokens."""
    tokens = _tokens_by_id(corpus)
    ids = [id for id, token in tokens.items() if 0 <= id <= MAX_ID and not _RESERVED.fullmatch(token)]
    return np.array(ids, np.int64), np.array([tokens[id] for id in ids], np.dtypes.StringDType())


def _tokens_by_id(corpus: CorpusFolder) -> dict[int, str]:
    """Returns nothing if the file is missing or damaged, since training does not need it."""
    if corpus.manifest["tokenizer"] == "bytes":
        return {id: chr(id) if 32 <= id < 127 else f"<0x{id:02X}>" for id in range(256)}
    name = corpus.manifest["tokenizer_file"] or ""
    text = corpus.folder.read(name) or b""
    if name.endswith(".tsv"):
        return {int(id): token for token, id in _VOCABULARY_LINE.findall(text.decode(errors="replace"))}
    try:
        described = msgspec.json.decode(text, type=_TokenizerFile)
    except (ValueError, RecursionError):
        return {}
    vocabulary = described.model.vocab
    if isinstance(vocabulary, dict):
        tokens = {id: token for token, id in vocabulary.items()}
    else:
        tokens = {id: token for id, (token, _) in enumerate(vocabulary)}
    return tokens | {token.id: token.content for token in described.added_tokens or ()}
