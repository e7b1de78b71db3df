"""Warnings about definitions that are valid, but seldom what was meant. No record is read."""

import logging
from collections.abc import Mapping

from jaxstream.pipeline.node import Node
from jaxstream.pipeline.repeat import Repeated
from jaxstream.pipeline.sample import Sampled, Split
from jaxstream.sources.tokens import Tokens, clashing_tokenizers

log = logging.getLogger("jaxstream")


def warn_of_moved_rows(rows: Node, shifted: bool = False, scattered: bool = False) -> None:
    """Lanes and a mixture's schedule count on where their rows fall in the batches."""
    if rows.lanes and scattered:
        log.warning(
            "the rows of %r are shuffled or mixed, so a row no longer continues the one of the step before; "
            "batch lanes as they are, and mix the batches",
            rows,
        )
    if any(rows.stage_rows) and (shifted or scattered):
        log.warning(
            "the schedule of %r counts its own rows, which are then moved, so its stages do not begin at the steps "
            "that it names; split, shuffle and mix the sources first, and give the schedule to the last mixture",
            rows,
        )
    for number, parent in enumerate(rows.parents):
        shift = rows.shift(number)
        warn_of_moved_rows(parent, shifted or shift != 0, scattered or shift is None)


def warn_of_one_order(repeated: Repeated) -> None:
    def frozen(node: Node, split: bool) -> bool:
        if isinstance(node, Sampled) and node.reshuffles:
            return split
        if isinstance(node, Repeated) and node.again and not split:  # It had a warning of its own.
            return False
        return any(frozen(parent, split or isinstance(node, Split)) for parent in node.parents)

    if repeated.again and frozen(repeated.parent, False):
        log.warning(
            "a shuffle before a split only decides which rows each part holds, so every epoch of this part has the "
            "same order; shuffle the part, as in part.shuffle(seed).repeat()"
        )


def warn_of_tokenizers(parts: Mapping[str, Node], what: str) -> None:
    """The two sides of a translation may have a tokenizer each, so each side is compared with its like."""
    sides: dict[int, list[tuple[str, Tokens]]] = {}
    for name, part in parts.items():
        for leaf in (node for node in part.walk() if not node.parents):
            for side, corpus in enumerate(leaf.corpora):
                sides.setdefault(side, []).append((f"{what} {name!r}", corpus))
    if clash := next(filter(None, map(clashing_tokenizers, sides.values())), None):
        log.warning(clash)
