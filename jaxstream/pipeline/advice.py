"""Warnings about definitions that are valid, but seldom what was meant."""

import logging
from collections.abc import Mapping, Sequence

from jaxstream.corpus.tokens import Tokens, clashing_tokenizers
from jaxstream.pipeline.edits import Edited, Selected, weight_fields
from jaxstream.pipeline.maskfield import mask_field_of
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.repeat import Repeated
from jaxstream.pipeline.replay import replayed
from jaxstream.pipeline.sample import Sampled, Split

log = logging.getLogger("jaxstream")


def warn_of_one_order(repeated: Repeated) -> None:
    def frozen(node: Node, split: bool) -> bool:
        """Whether the last shuffle has a split above it, which holds it in its first epoch."""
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


def warn_of_straddling(rows: Node) -> None:
    if any(leaf.cuts_documents for leaf in rows.leaves()):
        log.warning(
            "these rows of tokens are split, so documents that run over several rows will straddle the parts; "
            "to hold whole documents out, split the corpus, as in corpus.split(weights, seed=0)"
        )


def warn_of_replay(first: Node, at: int, later: Node) -> None:
    if (leaf := replayed(first, at, later)) is not None:
        name = next((name for name, leaves in later.layouts().items() if leaf in leaves), "")
        log.warning(
            "the next stage starts %s afresh, so it will replay rows that the first stage has used. To go on where "
            "that stops, keep one stage: change the size or length with batch({step: size}, seq_len={step: length}), "
            "and the weights with mix(schedule=). Or give each stage a part of its own, from split",
            f"source {name!r}" if name else repr(leaf),
        )


def warn_of_lost_masks(selected: Selected) -> None:
    fields = [name for spec in selected.parent.specs[:1] for name in spec]
    zeroed = {"weights", "subword_weights", *weight_fields(selected)}
    marks = [name for name in fields if name in zeroed] or [mask_field_of(selected)]
    masked = any(isinstance(node, Edited) and node.masks for node in selected.walk())
    if masked and marks[0] in fields and set(marks).isdisjoint(selected.fields):
        log.warning(
            "documents are masked through the field %r, which select leaves out, so a loss may still count them; "
            "select that field too, or call mask_documents after select",
            marks[0],
        )


def warn_of_source_ids(parts: Sequence[Node], what: str) -> None:
    """For parts that follow one another."""
    has = [any("source_id" in spec for spec in part.specs) for part in parts if part.end]
    if len(set(has)) > 1:
        log.warning(
            "the next %s %s the field 'source_id', so a jitted step would be given other fields from there on; "
            'make each a mixture, if only as mix({"name": rows}, {"name": 1}), or leave the field out with select',
            *(what, "drops" if has[0] else "adds"),
        )
        return
    names: dict[int, str] = {}
    numbers: dict[str, int] = {}
    for pairs in (sorted(part.source_ids()) for part in parts if all(has)):
        for number, name in pairs:
            if names.get(number, name) != name or numbers.get(name, number) != number:
                was = f"{number} is {names[number]!r}" if number in names else f"{numbers[name]} is {name!r}"
                log.warning(
                    "source_id %s in one %s, and %d is %r in a later one; list the same sources in the same order "
                    "in each mixture, with a weight of 0 for those that it leaves out",
                    *(was, what, number, name),
                )
                return
        names.update(pairs)
        numbers.update((name, number) for number, name in pairs)


def warn_of_tokenizers(parts: Mapping[str, Node], what: str) -> None:
    """The two sides of a translation may have a tokenizer each, so each side is compared with its like."""
    sides: dict[int, list[tuple[str, Tokens]]] = {}
    for name, part in parts.items():
        for leaf in part.leaves():
            for side, corpus in enumerate(leaf.corpora):
                sides.setdefault(side, []).append((f"{what} {name!r}", corpus))
    if clash := next(filter(None, map(clashing_tokenizers, sides.values())), None):
        log.warning(clash)
