"""What a row's length does to the documents that do not fit it: a loss to report, or a cut to refuse."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.inspecting.answers import cut_documents, hides_tokens, refuse_cut
from jaxstream.order.arrays import groups, offsets_of, spread
from jaxstream.storage.indexcache import cached_integers

# The largest corpus whose long documents' loss masks are read. Those for fine-tuning are far smaller.
_MOST_CHECKED = 1 << 30
_AT_ONCE = 1 << 22  # Tokens whose loss mask is read at a time.

log = logging.getLogger("jaxstream")


class Overlong(NamedTuple):
    """The choice of `overlong`, how many documents it cuts or leaves out, and the targets that go with them."""

    choice: str
    documents: int
    targets: int

    @property
    def lost(self) -> dict[str, int]:
        """The loss in the words of `jaxstream plan`."""
        verb = {"truncate": "truncated", "keep_end": "truncated", "drop": "dropped"}.get(self.choice)
        return {f"documents {verb}": self.documents, "targets lost": self.targets} if verb else {}


def unshifted(shift: int) -> str:
    """Returns what ends the key of a cached index, so that rows without a shift have their own."""
    return "" if shift else " unshifted"


def lost_to_length(overlong: Overlong, sources: Sequence[Tokens], fits: int, shift: int) -> dict[str, int]:
    """Logs the loss, for rows that hold `fits` tokens of a document, and returns it as `MeasuredRows.lost` gives it."""
    if overlong.documents and not sources[0].transient:
        emptied = sum(_emptied(source, fits, shift) for source in sources) if overlong.choice == "truncate" else 0
        log.warning(
            "overlong=%r affects %d documents and loses %d targets%s; to keep them, raise the length",
            *overlong,
            f", which leaves {emptied} with nothing to train on" if emptied else "",
        )
    return {"documents": overlong.documents, "targets": overlong.targets}


def check_overlong_answers(source: Tokens, width: int, shift: int) -> None:
    """Refuses to split the documents that need more than `width` slots, if that parts an answer from its prompt."""

    def later_parts(begins: Array, ends: Array) -> Array:
        which, row = spread(np.ones_like(begins), (ends - begins - shift - 1) // width)
        return begins[which] + row * width

    cause = f"splitting the documents that have more than the {width + shift} tokens of a row"
    remedy = "raise seq_len, or pass overlong='drop' or 'truncate'"
    _check_parts(source, f"cut {source.cache_key()} {width}", width + shift, shift, later_parts, cause, remedy)


def check_kept_ends(source: Tokens, fits: int, shift: int) -> None:
    """Refuses to keep only the last `fits` tokens of each document, if that parts an answer from its prompt."""
    cause = f"keeping only the last {fits} tokens of a document"
    remedy = "raise the length, or pass overlong='drop'"
    _check_parts(source, f"ends {source.cache_key()} {fits}", fits, shift, lambda _, ends: ends - fits, cause, remedy)


def _check_parts(
    source: Tokens, key: str, fits: int, shift: int, parts: Callable[[Array, Array], Array], cause: str, remedy: str
) -> None:
    """Applies the rule `cut-answers` to rows of `fits` tokens that start at `parts(begins, ends)` of long documents."""
    if source.loss_mask is None or not rules.applies("cut-answers"):
        return

    def find_one(out: BinaryIO) -> None:
        for begins, ends in _longer_than(source, fits):
            starts = parts(begins, ends)
            found = cut_documents(source, starts, np.full(len(starts), fits), np.full(len(starts), shift), fits - shift)
            if len(found):
                out.write(found[:1].astype("<i8").data)
                return

    if source.count <= _MOST_CHECKED:
        refuse_cut(source, cached_integers(key + unshifted(shift), find_one, source.store), cause, remedy)
    elif hides_tokens(source, first_tokens=False):
        rules.refuse("cut-answers", f"{cause} may cut answers from their prompts in {source!r}; {remedy}")


def _emptied(source: Tokens, fits: int, shift: int) -> int:
    """Returns how many documents keep no target to train on when they are cut to `fits` tokens."""
    if source.loss_mask is None or source.count > _MOST_CHECKED:
        return 0

    def count(out: BinaryIO) -> None:
        total = 0
        for begins, _ in _longer_than(source, fits):
            kept = source.trained(begins, np.full(len(begins), fits)).reshape(-1, fits)
            total += int((~kept[:, shift:].any(axis=1)).sum())
        out.write(np.array([total], "<i8").data)

    return int(cached_integers(f"emptied {source.cache_key()} {fits}{unshifted(shift)}", count, source.store)[0])


def _longer_than(source: Tokens, fits: int) -> Iterator[tuple[Array, Array]]:
    """Yields the first tokens and the ends of the documents with more than `fits` tokens, some at a time."""
    for _, offsets in source.offset_chunks():
        longer = np.flatnonzero(np.diff(offsets) > fits)
        tokens_before = offsets_of(offsets[longer + 1] - offsets[longer])[:-1]
        for _, members in groups(tokens_before // _AT_ONCE):
            yield offsets[longer[members]], offsets[longer[members] + 1]
