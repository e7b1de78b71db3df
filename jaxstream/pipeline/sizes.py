"""Which batch sizes some steps have, so that a loader asks nothing of the steps that it will not read."""

from functools import singledispatch

from jaxstream.pipeline.batch import Batched
from jaxstream.pipeline.edits import Edited, Selected
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.repeat import Repeated
from jaxstream.pipeline.stages import Chained


def all_sizes(batches: Node) -> set[int]:
    return {field.shape[0] for spec in batches.specs for field in spec.values()}


def sizes_between(batches: Node, start: int, stop: int) -> set[int]:
    """Those of steps [start, stop). Buckets and mixtures of batches may have any of theirs at any step."""
    return _sizes(batches, start, stop) if start < stop else set()


@singledispatch
def _sizes(node: Node, start: int, stop: int) -> set[int]:
    return all_sizes(node)


@_sizes.register
def _of_a_ramp(node: Batched, start: int, stop: int) -> set[int]:
    ends = [first for first, _ in node.sizes.stages[1:]] + [stop]
    stages = zip(node.sizes.stages, ends, strict=True)
    return {size for (first, size), end in stages if first < stop and end > start} & all_sizes(node)


@_sizes.register
def _of_the_same_steps(node: Selected, start: int, stop: int) -> set[int]:
    return _sizes(node.parent, start, stop)


@_sizes.register
def _of_what_is_left(node: Edited, start: int, stop: int) -> set[int]:
    return _sizes(node.parent, int(node.gaps.original(start)), int(node.gaps.original(stop - 1)) + 1)


@_sizes.register
def _of_two_stages(node: Chained, start: int, stop: int) -> set[int]:
    early = sizes_between(node.first, start, min(stop, node.at))
    return early | sizes_between(node.later, max(start - node.at, 0), stop - node.at)


@_sizes.register
def _of_epochs(node: Repeated, start: int, stop: int) -> set[int]:
    each = node.parent.end
    first, end = start % each, start % each + stop - start
    return _sizes(node.parent, first, min(end, each)) | sizes_between(node.parent, 0, min(end - each, each))
