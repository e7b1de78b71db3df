"""The rule `replay`: a later stage must not start again on data of which an earlier one has not finished an epoch.

A stage that follows a finished epoch, or that is shuffled with another seed, is plainly meant as another pass.
"""

from collections.abc import Hashable

from jaxstream import rules
from jaxstream.inspecting.overlap import Comparison, Overlap, leaf_visits
from jaxstream.pipeline.node import Node, leaves
from jaxstream.pipeline.visits import Visit, orders


def check_no_replay(first: Node, at: int, later: Node) -> None:
    """Refuses `later` if it would replay some of the first `at` steps of `first`."""
    comparison = Comparison()

    def data_of(visit: Visit) -> set[Hashable]:
        return {key for leaf in leaves(visit.node) for key in comparison.data_of(leaf)}

    unfinished: dict[Hashable, list[Visit]] = {}
    for visit in orders(first, at):
        if visit.first_epoch and not visit.finished:
            for key in data_of(visit):
                unfinished.setdefault(key, []).append(visit)
    if not unfinished:
        return
    for visit in orders(later, later.end):
        earlier = (each for key in data_of(visit) for each in unfinished.get(key, ()))
        if visit.first_epoch and any(_replays(comparison, before, visit) for before in earlier):
            what = f"source {visit.source!r}" if visit.source else repr(next(leaves(visit.node)))
            rules.refuse(
                "replay",
                f"the next stage starts {what} afresh, so it would replay rows that the first stage has used. To go on "
                "where that stops, keep one stage: change the size or length with batch({step: size}, seq_len={step: "
                "length}), and the weights with mix(schedule=). Or give each stage a part of its own, from split, or "
                "shuffle with another seed",
            )


def _replays(comparison: Comparison, before: Visit, later: Visit) -> bool:
    """Returns whether one order gives again what another has given. Both are visits that `orders` yields."""
    if _seed(before) != _seed(later):
        return False
    if comparison.same_order(before.node, later.node):
        return before.meets(later)
    ours, theirs = (leaf_visits(each.node, [range(each.start, each.stop)], each.only) for each in (before, later))
    if any(_is_picked_from(leaf) for leaf in (*ours, *theirs)):
        return False
    return comparison.overlap(ours, theirs) == Overlap.ANYWHERE


def _seed(order: Visit) -> int | None:
    reshuffle = order.node.traits.reshuffle
    return None if reshuffle is None else reshuffle.seed


def _is_picked_from(leaf: Visit) -> bool:
    """Returns whether a sampler picks some of the leaf's rows. Which ones those are, the tree does not say."""
    visit = leaf
    while visit.above is not None:
        node = visit.above.node
        if visit.above.scatters and not node.traits.bucketed and node.size != visit.node.size:
            return True
        visit = visit.above
    return False
