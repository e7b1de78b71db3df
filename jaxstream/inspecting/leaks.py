"""The rule `leak`: the parts of a split must not share a document or a record."""

import bisect

from jaxstream import rules
from jaxstream.inspecting.overlap import Comparison, Overlap, leaf_visits
from jaxstream.pipeline.node import Node

_OF_DOCUMENTS = (
    "a document is in several of these rows, so one that is held out would also be trained on; split the documents "
    "first, as in corpus.split(weights, seed=0), and then make rows of each part"
)
_OF_RECORDS = (
    "a record is in several of these rows, so one that is held out would also be trained on; split first, and then "
    "repeat, sample or shuffle each part"
)


def parts_apart(rows: Node, parts: list[range]) -> list[range]:
    """Returns the parts, each without the first rows that overlap an earlier part's. It refuses any other leak."""
    comparison = Comparison()
    kept: list[range] = []

    def overlap(start: int, stop: int) -> Overlap:
        return comparison.overlap(leaf_visits(rows, kept), leaf_visits(rows, [range(start, stop)]))

    def past_the_cut(part: range) -> range:
        return part[bisect.bisect_left(part, True, key=lambda row: not overlap(row, part.stop)) :]

    for part in parts:
        found = overlap(part.start, part.stop)
        if found == Overlap.ANYWHERE:
            rules.refuse("leak", _OF_DOCUMENTS if rows.traits.all_tokens else _OF_RECORDS)
        apart = past_the_cut(part) if found == Overlap.AT_THE_CUT else part
        if part and not apart:
            rules.refuse(
                "leak",
                f"each of the {len(part)} rows of part {len(kept)} shares records with an earlier part; give it a "
                "larger weight, or split the records before you make sequences of them",
            )
        kept.append(apart)
    return kept
