"""Version 1 of the state. No other file knows how it describes masks, or what that takes.

It lists only the masked documents that have come up, so a restore accepts an earlier mask on any other document. That
is why it is still written, wherever those documents are quick to count. Its keys are a stored format.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.loader.description import describe, listed, with_skips
from jaxstream.order.gaps import Gaps
from jaxstream.pipeline.edits import Edited, EditHistory, Mask, original_count
from jaxstream.pipeline.hits import Query
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.repeat import Repeated
from jaxstream.samplers.sampler import NoInverse

_QUICK_MASKS = 16  # A save counts for at most this many calls of `mask_documents`,
_QUICK_OCCURRENCES = 8192  # and about this many occurrences of their documents.
_OCCURRENCES_AT_ONCE = 1 << 20  # A restore counts this many at a time, to bound its memory,
_MOST_OCCURRENCES = 10**8  # and no state was ever saved with more than this many.


def description(batches: Node, steps: int, *, quick: bool) -> dict[str, Any] | None:
    """Returns all that decides the first `steps`, in the words of version 1, or None if counting would take too long.

    With `quick`, too long is any time that a training loop would notice.
    """
    try:
        return describe(batches, steps, partial(_describe_edits, quick=quick))
    except _TooManyToCount:
        return None


class _TooManyToCount(Exception):
    def __init__(self, listed: int) -> None:
        self.listed = listed


@dataclass
class _BoundedQuery(Query):
    """A query that gives up rather than scan, or list more than `most` occurrences."""

    most: int = 0

    def will_scan(self) -> None:
        raise NoInverse

    def will_list(self, epochs: int) -> None:
        occurrences = epochs * len(self.documents)
        if occurrences > self.most:
            raise _TooManyToCount(occurrences)


def _describe_edits(edits: EditHistory, quick: bool) -> Any:
    """Gives a layer to each edit, where version 2 has one for them all."""
    node = edits.node
    begun = any(steps.min() < edits.count for _, steps in node.masks.values())
    if quick and begun and sum(isinstance(edit, Mask) for edit in node.edits) > _QUICK_MASKS:
        raise _TooManyToCount(0)
    levels = [Edited(node.parents)]  # Level i has the first i edits.
    for edit in node.edits:
        levels.append(levels[-1].edited(edit))
    counts = [edits.count] * len(levels)  # How many steps of each level have been taken.
    for number, edit in reversed(list(enumerate(node.edits))):
        counts[number] = counts[number + 1]
        if isinstance(edit, Gaps):
            counts[number] = original_count(levels[number + 1], edit, levels[number], counts[number])
    layers = edits.inner
    for edit, level, count in zip(node.edits, levels[1:], counts[1:], strict=True):
        if isinstance(edit, Gaps):
            layers = with_skips(level, edit, count, layers)
            continue
        masked = _occurrences(level, edit, count, quick)
        if len(masked):
            layers = {"masked [document, step, times]": listed(masked), "masked source": edit.source, "of": layers}
    return layers


def _occurrences(node: Node, mask: Mask, count: int, quick: bool) -> Array:
    """Returns [document, first step, times] for each document that the mask has hidden in the first `count` steps."""
    if count <= mask.from_step or not len(mask.documents) or not node.end:
        return np.empty(0)
    endless = node if node.size is None or count <= node.size else Repeated((node,), None)
    most = max(_QUICK_OCCURRENCES, 2 * len(mask.documents)) if quick else _OCCURRENCES_AT_ONCE
    first = np.full(len(mask.documents), LIMIT)
    times = np.zeros(len(mask.documents), np.int64)
    spans = [(mask.from_step, count)]
    while spans:
        start, stop = spans.pop()
        query = _BoundedQuery(mask.documents, most=most)
        try:
            hits = endless.look_up(query, mask.source, np.zeros(1, np.int64), start, stop)
        except NoInverse:  # A scan at every save would be too slow, so all of them count as having come up.
            return np.column_stack([mask.documents, np.full(len(mask.documents), mask.from_step)])
        except _TooManyToCount as error:
            if quick or stop - start < 2 or error.listed > _MOST_OCCURRENCES:
                raise
            middle = (start + stop) // 2
            spans += [(start, middle), (middle, stop)]
            continue
        which = mask.documents.searchsorted(hits.document)
        np.minimum.at(first, which, hits.position)
        times += np.bincount(which, minlength=len(times))
    return np.column_stack([mask.documents, first, times])[times > 0]
