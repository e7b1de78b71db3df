"""`concat`: corpora, or rows, end to end."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar, cast

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.corpus.corpus import Corpus, tokens_of
from jaxstream.corpus.selecting import joined
from jaxstream.gather.pieces import Pieces, under
from jaxstream.order.arrays import groups
from jaxstream.pipeline.advice import warn_of_source_ids, warn_of_tokenizers
from jaxstream.pipeline.agreement import check_rows_agree
from jaxstream.pipeline.batches import Batches
from jaxstream.pipeline.definition import Definition, node_of
from jaxstream.pipeline.node import Hits, Node, Places, Query, Usage, distinct
from jaxstream.pipeline.replay import numbering_of
from jaxstream.pipeline.rows import Rows
from jaxstream.sources.fields import Spec

Kind = TypeVar("Kind", Corpus, Rows)


def concat(parts: Iterable[Kind]) -> Kind:
    """Joins corpora, or rows, end to end. No token or record is copied.

    In a joined corpus, `explain`, `find` and `mask_documents` number the documents on through the distinct corpora, in
    the order in which those first come. Joined rows over different data keep their own numbers, and those methods know
    them as the sources `"0"`, `"1"` and so on.

    Args:
        parts: A list of corpora, or a list of rows. Corpora must agree in their special ids, and must all have loss
            masks or none. Rows must agree in their fields and dtypes, and only the last may be endless.

    Returns:
        A `Corpus` with the documents of all the parts, or `Rows` with all their rows.

    Examples:
        >>> first, second = js.records({"x": np.arange(2)}), js.records({"x": np.arange(7, 9)})
        >>> js.concat([first, second]).batch(4)[0]["x"].tolist()
        [0, 1, 7, 8]
    """
    if isinstance(parts, Corpus | Definition | Mapping | str) or not isinstance(parts, Iterable):
        raise TypeError(f"concat takes a list of corpora or of rows, as in concat([a, b]), not {type(parts).__name__}")
    listed: list[Any] = list(parts)
    if not listed:
        raise ValueError("there is nothing to concat; give at least one part")
    kind = Corpus if isinstance(listed[0], Corpus) else Rows
    for number, part in enumerate(listed):
        if isinstance(part, Batches):
            raise TypeError(f"part {number} is batches; concat the rows before batch(), or use first.then(later)")
        if not isinstance(part, kind):
            raise TypeError(f"the parts must all be corpora or all be rows, but part {number} is {type(part).__name__}")
    if kind is Corpus:
        return cast(Kind, Corpus(joined(list(map(tokens_of, listed)))))
    nodes = {str(number): node_of(part) for number, part in enumerate(listed)}
    rows = Concatenated(list(nodes.values()))
    warn_of_tokenizers(nodes, "part")
    warn_of_source_ids(rows.parents, "part")
    return cast(Kind, Rows(rows))


class Concatenated(Node):
    """Each part is in the epoch that the whole is in."""

    def __init__(self, parts: Sequence[Node]) -> None:
        self.parents = parts
        for number, part in enumerate(parts[:-1]):
            if part.size is None:
                raise ValueError(f"part {number} is endless, so the next would never come; repeat after concat")
        self._starts = [0, *accumulate(part.end for part in parts[:-1])]
        total = checks.integer("the number of rows", self._starts[-1] + (parts[-1].size or 0))
        self.size = None if parts[-1].size is None else total
        self._filled = [part for part in parts if part.end] or parts[:1]
        check_rows_agree(self._numbered(), "part")
        if len({"source_id" in part.specs[0] for part in self._filled}) > 1:
            raise ValueError(
                "only some parts have the field 'source_id'; give it to the rest with mix({\"name\": rows}, ...)"
            )
        # A document's number must say which one it is, so the parts get names where it would not.
        data = {(name, numbering_of(leaf)) for name, leaves in super().layouts().items() for leaf in leaves if leaf.end}
        apart = len(data) > len(dict(data))
        self._names = [str(number) if apart else "" for number in range(len(parts))]

    def _numbered(self) -> dict[str, Node]:
        return {str(number): part for number, part in enumerate(self.parents)}

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return distinct(spec for part in self._filled for spec in part.specs)

    @property
    def filler(self) -> Mapping[str, Any]:
        return self._filled[0].filler

    @property
    def group_edges(self) -> Array | None:
        edges = [np.array([*self._starts, self.end])]
        for part, start in zip(self.parents, self._starts, strict=True):
            if not part.end:
                continue
            if (own := part.group_edges) is None:
                return None
            edges.append(own + start)
        return np.unique(np.concatenate(edges))

    def shift(self, number: int) -> int | None:
        return self._starts[number]

    def over(self, parents: Sequence[Node]) -> Node:
        return Concatenated(parents)

    def check_shapes(self) -> None:
        super().check_shapes()
        check_rows_agree(self._numbered(), "part", batching=True)

    def plan(self, places: Places) -> Pieces:
        tables = []
        for number, members in groups(np.searchsorted(self._starts, places.position, "right") - 1):
            pieces = self.parents[number].plan(places[members].moved(places.position[members] - self._starts[number]))
            tracks = tuple(replace(track, name=under(self._names[number], track.name)) for track in pieces.tracks)
            tables.append((members, replace(pieces, tracks=tracks)))
        return Pieces.interleave(tables)

    def history(self, count: int) -> Any:
        epochs, last = self.in_epochs(count - 1)
        parts: dict[str, Any] = {}
        for number, (part, start) in enumerate(zip(self.parents, self._starts, strict=True)):
            if reached := min(epochs * part.end + min(max(last + 1 - start, 0), part.end), LIMIT):
                parts[f"part {number}"] = {"from row": start, "of": part.history(reached)}
        if list(parts) == ["part 0"] and not epochs:  # So a run on some rows can be given more of them later.
            return parts["part 0"]["of"]
        return {"concat": parts, **self.wrapped(count)}

    def usage(self, count: int) -> Usage:
        def within(rows: int) -> Usage:
            usage: Usage = Counter()
            for name, (part, _, stop) in zip(self._names, self.drawn(0, rows), strict=True):
                usage.update({(under(name, inner), leaf): n for (inner, leaf), n in part.usage(stop).items()})
            return usage

        return self.over_epochs(within, count)

    def layouts(self) -> dict[str, list[Any]]:
        if not self._names[0]:
            return super().layouts()
        pairs = zip(self._names, self.parents, strict=True)
        return {under(name, inner): leaves for name, part in pairs for inner, leaves in part.layouts().items()}

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        found = []
        for name, first, (part, low, high) in zip(self._names, self._starts, self.drawn(start, stop), strict=True):
            for inner in part.layouts() if low < high else ():
                if under(name, inner) == source:
                    hits = part.look_up(query, inner, epochs, low, high)
                    found.append(hits._replace(position=hits.position + first))
        return Hits.join(found)

    def __repr__(self) -> str:
        return f"concat([{', '.join(map(repr, self.parents[:4]))}{', ...' * (len(self.parents) > 4)}])"
