"""`write_tokens`: documents of ids, checked and written as a corpus."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import MAX_ID, Array
from jaxstream.corpus.claim import claimed
from jaxstream.corpus.corpus import Corpus
from jaxstream.corpus.formats.native import checked_manifest
from jaxstream.corpus.opening import open_tokens
from jaxstream.corpus.shardwriter import SHARD_TOKENS, Chunk, write_shards
from jaxstream.storage.addresses import as_url, shown
from jaxstream.storage.client import Store
from jaxstream.storage.files import DataError
from jaxstream.storage.folder import Folder


def write_tokens(
    path: str | os.PathLike[str],
    documents: Iterable[Any],
    *,
    eos_id: int | None = None,
    bos_id: int | None = None,
    loss_masks: Iterable[Any] | None = None,
    shard_tokens: int = SHARD_TOKENS,
    store: Store | None = None,
) -> Corpus:
    """Writes documents of token ids to a folder as a corpus, and opens it.

    The documents are written as they come, so a generator may give more of them than fit in memory. A corpus that this
    function wrote to `path` before is replaced, once the new one is complete. To start from text, use `prepare`.

    Args:
        path: The folder to write, on a disk or in a bucket. It must be new, empty or a corpus from `write_tokens`.
        documents: An iterable of documents. Each is a flat sequence of integers from 0 to 2**31 - 1, or `bytes`.
        eos_id: The id that ends a document. It is recorded in the corpus, and is not added to the documents.
        bos_id: The id that starts a document. It too is only recorded.
        loss_masks: For each document, a 1 for each token that is trained on and a 0 for each that is not. By default
            every token is trained on.
        shard_tokens: About how many tokens go in each file. A document is never split between two files.
        store: How to reach the bucket, if `path` is a URL.

    Returns:
        The new corpus, as `open_tokens(path)` gives it.

    Raises:
        FileExistsError: The folder holds other files or a corpus from `prepare`, or another process is writing to it.
            In a bucket both may write, and the second to finish gets this error, unless it made the same corpus.

    Examples:
        >>> corpus = js.write_tokens(folder / "tiny", [[1, 2, 3], [4, 5]])
        >>> len(corpus), corpus.num_tokens, corpus[1].tolist()
        (2, 5, [4, 5])
    """
    eos_id = checks.token_id("eos_id", eos_id)
    bos_id = checks.token_id("bos_id", bos_id)
    shard_tokens = checks.integer("shard_tokens", shard_tokens, 1)
    folder = Folder(as_url(path), store or Store())
    with claimed(folder) as claim:
        _refuse_prepared(folder, claim.old)
        try:
            shards = list(write_shards(folder, 0, _chunks(documents, loss_masks), eos_id, shard_tokens))
        except BaseException:
            claim.withdraw()
            raise
        claim.commit(shards, {"eos_id": eos_id, "bos_id": bos_id, "pad_id": None, "tokenizer": None})
        return open_tokens(folder.url, store=folder.store)


def _refuse_prepared(folder: Folder, manifest: dict[str, Any] | None) -> None:
    """A corpus from `prepare` may have taken days, and ids alone cannot bring back its tokenizer or kept fields."""
    with contextlib.suppress(DataError):  # A corpus that cannot be opened is no loss.
        if manifest and "prepared" in checked_manifest(folder, manifest):
            raise FileExistsError(
                f"{shown(folder.url)} is a corpus from prepare, which write_tokens would destroy; write to a new "
                "folder, or delete that one first"
            )


def as_ids(value: Any, what: str) -> Array:
    """Returns one document as a vector of integers. `join_ids` checks their range."""
    ids = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    if ids.ndim != 1 or (ids.dtype.kind not in "iu" and len(ids)):
        raise TypeError(f"{what} must be a flat sequence of integers from 0 to {MAX_ID}, not {value!r:.60}")
    return ids if len(ids) else ids.astype(np.uint8)


def join_ids(documents: list[Array], first: int) -> Chunk:
    lengths = np.fromiter(map(len, documents), np.int64, len(documents))
    tokens = documents[0] if len(documents) == 1 else np.concatenate(documents, dtype=np.int64, casting="unsafe")
    if len(tokens) and not 0 <= int(tokens.min()) <= int(tokens.max()) <= MAX_ID:
        for number, ids in enumerate(documents, first):
            bad = ids[(ids < 0) | (ids > MAX_ID)]
            if len(bad):
                raise ValueError(f"document {number} holds the id {bad[0]}; ids must be from 0 to {MAX_ID}")
    return Chunk(tokens, lengths)


def _chunks(documents: Iterable[Any], loss_masks: Iterable[Any] | None) -> Iterator[Chunk]:
    held: list[Array] = []
    flags: list[Array] = []
    first = 0
    size = 0

    def flush() -> Chunk:
        nonlocal first, size
        chunk = join_ids(held, first)
        loss_mask = None if loss_masks is None else np.concatenate(flags)
        first += len(held)
        size = 0
        held.clear()
        flags.clear()
        return Chunk(chunk.tokens, chunk.lengths, loss_mask)

    given_flags = itertools.repeat(None) if loss_masks is None else iter(loss_masks)
    for number, document in enumerate(documents):
        ids = as_ids(document, f"document {number}")
        large = len(ids) > 1 << 20
        if large and held:
            yield flush()
        held.append(ids if large else ids.copy())  # A generator may reuse its buffer.
        size += len(ids) + 16
        if loss_masks is not None:
            loss_mask = np.asarray(next(given_flags, None))
            if loss_mask.shape != ids.shape or not ((loss_mask == 0) | (loss_mask == 1)).all():
                raise ValueError(f"document {number} has {len(ids)} tokens; its loss mask needs a 0 or 1 for each")
            flags.append(loss_mask.astype(np.uint8))
        if size > 1 << 20:
            yield flush()
    if loss_masks is not None and next(given_flags, None) is not None:
        raise ValueError(f"there are more loss masks than the {first + len(held)} documents")
    if held:
        yield flush()
