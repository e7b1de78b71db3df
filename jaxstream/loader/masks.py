"""How a saved state words skips and masks. Both wordings are stored formats."""

from typing import Any

import numpy as np

from jaxstream.checks import LIMIT, Array
from jaxstream.order.arrays import digest
from jaxstream.order.gaps import Gaps
from jaxstream.pipeline.edits import Edited, EditHistory, Mask, original_count
from jaxstream.pipeline.node import Node, Query
from jaxstream.pipeline.repeat import Repeated, TooManyEpochs
from jaxstream.samplers.sampler import NoInverse

# A state counts how often each masked document has come up only while that is quick.
_COUNTED_MASKS, _COUNTED_HITS = 16, 8192


def summarised(edits: EditHistory) -> Any:
    """Version 2 lists every document whose mask has begun, so its cost does not depend on the step."""
    masks = {
        source: _listed(np.column_stack([documents, steps])[steps < edits.count])
        for source, (documents, steps) in edits.node.masks.items()
        if steps.min() < edits.count
    }
    inner = _skipped(edits.node, edits.node.gaps, edits.count, edits.inner)
    return {"masked [document, from step]": masks, "of": inner} if masks else inner


def counted(edits: EditHistory, quick: bool) -> Any:
    """Version 1 has a layer for each edit, and lists the documents that have come up, with their first step and
    the times that they were masked. If `quick`, it raises `TooManyEpochs` where that would take long."""
    begun = any(steps.min() < edits.count for _, steps in edits.node.masks.values())
    if quick and begun and sum(isinstance(edit, Mask) for edit in edits.node.edits) > _COUNTED_MASKS:
        raise TooManyEpochs(0)
    levels, counts = [Edited(edits.node.parent)], [edits.count]
    for edit in edits.node.edits:
        levels.append(levels[-1].edited(edit))
    for edit, below, level in reversed(list(zip(edits.node.edits, levels, levels[1:], strict=False))):
        counts.append(original_count(level, edit, below, counts[-1]) if isinstance(edit, Gaps) else counts[-1])
    history = edits.inner
    for edit, level, count in zip(edits.node.edits, levels[1:], counts[-2::-1], strict=True):
        if isinstance(edit, Gaps):
            history = _skipped(level, edit, count, history)
        elif len(masked := _come_up(level, edit, count, quick)):
            history = {
                "masked [document, step, times]": _listed(masked),
                "masked source": edit.source,
                "of": history,
            }
    return history


def _listed(values: Array) -> Any:
    """For a saved state, which must stay small."""
    return values.tolist() if len(values) <= 16 else f"{len(values)} entries, hash {digest(values)}"


def _skipped(node: Node, gaps: Gaps, count: int, inner: Any) -> Any:
    epochs, last = node.in_epochs(count - 1)
    runs = gaps.runs if epochs else gaps.before(last + 1)
    return {"skipped steps": _listed(runs), **node.wrapped(count), "of": inner} if len(runs) else inner


def _come_up(node: Node, mask: Mask, count: int, quick: bool) -> Array:
    if count <= mask.from_step or not len(mask.documents) or not node.end:
        return np.empty(0)
    stream = node if node.size is None or count <= node.size else Repeated(node, None)
    most = max(_COUNTED_HITS, 2 * len(mask.documents))
    first, times = np.full(len(mask.documents), LIMIT), np.zeros(len(mask.documents), np.int64)
    spans = [(mask.from_step, count)]
    while spans:
        start, stop = spans.pop()
        query = Query(mask.documents, may_scan=False, most=most if quick else 1 << 20)
        try:
            hits = stream.find(query, mask.source, np.zeros(1, np.int64), start, stop).between(start, stop)
        except NoInverse:  # A scan at every save would be too slow, so all of them count as having come up.
            return np.column_stack([mask.documents, np.full(len(mask.documents), mask.from_step)])
        except TooManyEpochs as error:
            if quick or stop - start < 2 or error.listed > Query.most:
                raise
            spans += [(start, (start + stop) // 2), ((start + stop) // 2, stop)]  # A part at a time, to bound memory.
            continue
        which = mask.documents.searchsorted(hits.document)
        np.minimum.at(first, which, hits.position)
        times += np.bincount(which, minlength=len(times))
    return np.column_stack([mask.documents, first, times])[times > 0]
