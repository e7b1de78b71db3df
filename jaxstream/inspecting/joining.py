"""The rules for sources, parts and stages that are joined: an id must mean the same in all of them."""

import logging
from collections.abc import Mapping, Sequence

from jaxstream import rules
from jaxstream.corpus.tokens import Tokens, clashing_tokenizers
from jaxstream.pipeline.node import Node, leaves

log = logging.getLogger("jaxstream")


def check_tokenizers(parts: Mapping[str, Node], what: str) -> None:
    """Refuses parts that give one token id to different tokens. `what` is the word for a part.

    The two sides of a translation may have a tokenizer each, so each side is compared with its like.
    """
    sides: dict[int, dict[Tokens, str]] = {}
    for name, part in parts.items():
        for leaf in leaves(part):
            for side, corpus in enumerate(leaf.traits.corpora):
                sides.setdefault(side, {}).setdefault(corpus.whole, f"{what} {name!r}")
    for corpora in sides.values():
        check_one_tokenizer([(description, corpus) for corpus, description in corpora.items()])


def check_one_tokenizer(corpora: Sequence[tuple[str, Tokens]]) -> None:
    """Refuses (description, corpus) pairs that give one token id to different tokens."""
    clash = clashing_tokenizers(corpora) if len(corpora) > 1 and rules.applies("tokenizers") else None
    if clash:
        rules.refuse("tokenizers", clash)


def check_source_ids(parts: Sequence[Node], what: str) -> None:
    """Refuses parts that follow one another, if a value of `source_id` changes its meaning between them."""
    earlier: set[tuple[int, str]] = set()
    for part in parts:
        names = dict(earlier)
        numbers = {name: number for number, name in earlier}
        for number, name in sorted(part.traits.source_ids):
            if names.get(number, name) != name or numbers.get(name, number) != number:
                was = f"{number} is {names[number]!r}" if number in names else f"{numbers[name]} is {name!r}"
                rules.refuse(
                    "source-ids",
                    f"source_id {was} in one {what}, and {number} is {name!r} in a later one; list the same sources "
                    "in the same order in each mixture, with a weight of 0 for those that it leaves out",
                )
        earlier |= part.traits.source_ids


def advise_on_new_fields(first: Node, later: Node) -> None:
    """Says so if only one of two stages is a mixture. Both stages' batches are right."""
    before, after = (bool(stage.traits.source_ids) for stage in (first, later))
    if before != after:
        log.warning(
            "the next stage %s the field 'source_id', so a jitted step will be compiled again there; to avoid that, "
            'make each a mixture, if only as mix({"name": rows}, {"name": 1}), or leave the field out with select',
            "drops" if before else "adds",
        )
