"""The words that go into the fingerprint of a corpus, and so into saved states."""

from collections.abc import Iterable

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import digest, digest_in_chunks

RANDOM_SPLIT = "document split"
"""The purpose that is hashed with the seed of `Corpus.split`."""


def delimiter_label(id: int, leads: bool) -> str:
    return f"Delimiter(id={id}, leads={leads})"


def shard_label(dtype: str, indexed: bool, delimiter: str | None, columns: str) -> str:
    """Returns how a shard's file is read. Its delimiter counts only if it has no index."""
    return f"{dtype} {'False' if indexed else delimiter or 'None'}{columns}"


def slice_label(documents: range) -> str:
    return f", documents {documents.start} to {documents.stop}"


def selection_label(numbers: Array) -> str:
    """The numbers are hashed as uint32, or as int64 if the whole corpus has 2**32 documents or more."""
    return f", {len(numbers)} documents selected as {digest(numbers)}"


def long_selection_label(count: int, dtype: np.dtype, numbers: Iterable[Array]) -> str:
    """Returns the `selection_label` of `count` numbers that come a chunk at a time."""
    return f", {count} documents selected as {digest_in_chunks(count * dtype.itemsize, numbers)}"


def concatenation_label(token_offsets: Array) -> str:
    return f", {len(token_offsets) - 1} corpora joined as {digest(token_offsets)}"
