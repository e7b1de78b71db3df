"""Which shapes some steps have, so that a loader asks nothing of the steps that it will not read."""

from collections.abc import Sequence
from functools import singledispatch

from jaxstream.pipeline.batch import Batched, batch_spec
from jaxstream.pipeline.batchmap import BatchMapped
from jaxstream.pipeline.edits import Edited, Selected
from jaxstream.pipeline.lengths import Shortened
from jaxstream.pipeline.maskfield import Marked
from jaxstream.pipeline.mix import Mixed
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.repeat import Repeated
from jaxstream.pipeline.stages import Chained
from jaxstream.sources.fields import Spec

Specs = list[dict[str, Spec]]


def specs_between(batches: Node, start: int, stop: int) -> Specs:
    """Those of `batches.specs` that steps [start, stop) may have. Buckets may have any of theirs at any step."""
    found = _specs(batches, start, stop) if start < stop else []
    return [spec for spec in batches.specs if spec in found] if found else []


@singledispatch
def _specs(node: Node, start: int, stop: int) -> Specs:
    return node.specs


def _of_stages(stages: Sequence[tuple[int, dict[str, Spec]]], start: int, stop: int) -> Specs:
    ends = [first for first, _ in stages[1:]] + [stop]
    return [spec for (first, spec), end in zip(stages, ends, strict=True) if first < stop and end > start]


@_specs.register
def _of_a_ramp(node: Batched, start: int, stop: int) -> Specs:
    return _of_stages([(step, batch_spec(size, node.parent.specs[0])) for step, size in node.sizes.stages], start, stop)


@_specs.register
def _of_a_length_schedule(node: Shortened, start: int, stop: int) -> Specs:
    return _of_stages(node.stages, start, stop)


@_specs.register
def _of_other_fields(node: BatchMapped | Marked, start: int, stop: int) -> Specs:
    return [node.spec_from(spec) for spec in specs_between(node.parent, start, stop)]


@_specs.register
def _of_the_parents(node: Selected | Edited | Chained | Mixed, start: int, stop: int) -> Specs:
    """These leave a parent's fields as they are, but for dropping some or adding one."""
    drawn = [spec.items() for span in node.drawn(start, stop) for spec in specs_between(*span)]
    return [spec for spec in node.specs if any(spec.items() <= old or old <= spec.items() for old in drawn)]


@_specs.register
def _of_epochs(node: Repeated, start: int, stop: int) -> Specs:
    each = node.parent.end
    first, end = start % each, start % each + stop - start
    return specs_between(node.parent, first, min(end, each)) + specs_between(node.parent, 0, min(end - each, each))
