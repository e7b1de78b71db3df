"""What a row's length does to the documents that do not fit it, counted so that the user can be told."""

import logging
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from jaxstream.corpus.tokens import Tokens
from jaxstream.order.arrays import offsets_of
from jaxstream.storage.indexcache import cached_integers

_READ_WHOLE = 1 << 30  # The largest loss mask that is read for this. Corpora for fine-tuning are far smaller.
_AT_ONCE = 1 << 22  # Tokens whose loss mask is read at a time.

log = logging.getLogger("jaxstream")


def warn_of_lost_targets(lost: dict[str, int], overlong: str) -> None:
    if lost["documents"]:
        log.warning(
            "overlong=%r affects %d documents and loses %d targets; to keep them, raise the length",
            *(overlong, lost["documents"], lost["targets"]),
        )


def for_census(lost: dict[str, int], overlong: str) -> dict[str, int]:
    verb = {"truncate": "truncated", "drop": "dropped"}.get(overlong)
    return {f"documents {verb}": lost["documents"], "targets lost": lost["targets"]} if verb else {}


def warn_of_lost_answers(source: Tokens, fits: int, overlong: str, longer: int) -> None:
    """For rows that hold `fits` tokens of a document, where `longer` documents have more."""
    if source.loss_mask is None:
        return
    parted, untrained = longer, 0
    if source.count <= _READ_WHOLE:
        key = f"answers {source.cache_key()} {fits} {overlong}"
        parted, untrained = cached_integers(key, lambda out: _count(source, fits, overlong, out), source.store).tolist()
    if parted and overlong == "split":
        log.warning(
            "%d documents of %r have more than the %d tokens that fit a row, so their answers are cut from their "
            "prompts; raise the length, or pass overlong='drop'",
            *(parted, source, fits),
        )
    if untrained:
        remedy = (
            "raise the length, or pass overlong='drop'" if overlong == "truncate" and longer else "select the others"
        )
        log.warning("%d documents of %r have nothing to train on in their rows; %s", untrained, source, remedy)


def _count(source: Tokens, fits: int, overlong: str, out: BinaryIO) -> None:
    """The documents that are cut and have a prompt, and those that have targets of which none is trained on."""
    parted = untrained = 0
    for _, chunk in source.offset_chunks():
        edges = np.unique([*chunk.searchsorted(np.arange(chunk[0], chunk[-1], _AT_ONCE)), len(chunk) - 1])
        for low, high in pairwise(edges):
            offsets = chunk[low : high + 1]
            before = offsets_of(source.trained(offsets[:1], offsets[-1:] - offsets[0]))
            starts, lengths = (each[np.diff(offsets) > 1] for each in (offsets[:-1] - offsets[0], np.diff(offsets)))
            kept = lengths if overlong == "split" else np.minimum(lengths, fits)
            trained = before[starts + kept] - before[starts + 1]
            parted += int(((lengths > fits) & (trained > 0) & (trained < lengths - 1)).sum())
            untrained += int(((trained == 0) & ((lengths <= fits) | (overlong != "drop"))).sum())
    out.write(np.array([parted, untrained], "<i8").data)
