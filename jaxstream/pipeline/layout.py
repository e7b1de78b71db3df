"""What every layout is: a node that arranges a source, or other rows, and that `jaxstream plan` lists as a source."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import LIMIT, Array
from jaxstream.corpus.corpus import Corpus
from jaxstream.corpus.selecting import has_copies
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.origins import origins_of
from jaxstream.gather.pieces import Pieces, TokenFields
from jaxstream.pipeline.hits import Hits, Query
from jaxstream.pipeline.node import Node, Places, refuse_streams
from jaxstream.pipeline.traits import Traits
from jaxstream.sources.fields import Spec

MAX_SEQ_LEN = 2**24
_SCAN = 1024  # Positions that are planned at a time, in a scan.


@dataclass(frozen=True)
class Census:
    """One epoch of a layout in figures, for `jaxstream plan`."""

    kind: str
    size: int
    """Its rows, or its steps if it makes whole batches."""
    tokens: int | None = None
    slots: int | None = None
    lengths: tuple[Array, Array] | None = None
    """A histogram to draw: lengths, and how many of `counted` have each. `boundaries` are marked on it."""
    boundaries: Sequence[int] = ()
    counted: str = "records"

    @property
    def fill(self) -> float:
        return (self.tokens or 0) / (self.slots or 1)


@dataclass(frozen=True, eq=False, repr=False)
class Layout(Node):
    """A layout's traits name the layout itself, so it does not cache them: its memory would wait for the collector."""

    @abstractmethod
    def census(self) -> Census: ...


@dataclass(frozen=True, eq=False, repr=False)
class Leaf(Layout):
    """A layout that reads a source itself. A subclass gives `size`, `specs`, `plan`, `history`, `traits` and `census`.

    `find` scans the rows, unless the subclass has a better way. It is asked only for documents that the source has,
    under the source's own numbers.
    """

    parents: tuple[Node, ...] = field(default=(), init=False)

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        query.will_scan()
        total = len(epochs) * (stop - start)
        found = []
        for first in range(0, total, _SCAN):
            epoch_index, position = np.divmod(np.arange(first, min(first + _SCAN, total)), stop - start)
            found.append(scan(self, query.documents, epochs, epoch_index, position + start))
        return Hits.join(found)


def scan(leaf: Leaf, documents: Array, epochs: Array, epoch_indices: Array, positions: Array) -> Hits:
    """Returns the documents' occurrences at each of these positions, in its epoch, from the pieces there."""
    found = []
    for first in range(0, len(positions), _SCAN):
        index = epoch_indices[first : first + _SCAN]
        position = positions[first : first + _SCAN]
        pieces = leaf.plan(Places(position, epochs[index], epochs[index]))
        for origins in origins_of(pieces):
            hit = np.isin(origins.document, documents)
            holding = pieces[origins.piece[hit]]
            found.append(Hits(index[holding.place], position[holding.place], origins.document[hit], holding.row))
    return Hits.join(found).distinct()  # A row may hold a document in several pieces.


def token_traits(
    leaf: Leaf, corpora: Sequence[Tokens], all_token_fields: Sequence[TokenFields], **others: Any
) -> Traits:
    """Returns the traits of a leaf that makes these fields of these parallel corpora, with `others` added."""
    fields = joint_spec(all_token_fields, [1] * len(all_token_fields))
    weights = frozenset(name for name in fields if name.rpartition("/")[2] in ("weights", "subword_weights"))
    traits = Traits(
        layouts={"": [leaf]},
        sources=corpora,
        corpora=corpora,
        all_tokens=True,
        filler=joint_filler(all_token_fields),
        weights=weights,
        marks=weights,
        repeat_tests=(partial(has_copies, corpora[0]),),
    )
    return replace(traits, **others)


@dataclass(frozen=True, eq=False, repr=False)
class Derived(Layout):
    """A layout of other rows. It holds for one order of them, so a shuffle there stays as in the first epoch."""

    def rows_at(self, positions: Array, epochs: Array) -> Pieces:
        return self.parent.plan(pinned(positions, epochs))

    def rows_with(self, query: Query, source: str) -> Hits:
        """Returns where the documents are among the rows below."""
        if not self.parent.end:
            return Hits.join([])
        return self.parent.look_up(replace(query, sampled=False), source, np.zeros(1, np.int64), 0, self.parent.end)

    def history_below(self, count: int, epoch_size: int) -> Any:
        epochs = -(-count // max(epoch_size, 1))
        return self.parent.history(min(max(epochs * self.parent.end, 1), LIMIT))

    def traits_below(self, lost: Mapping[str, int]) -> Traits:
        """Returns the traits of the rows once they are rearranged. A mixture's sources keep their names."""
        below = self.parent.traits.scattered()
        layouts = {"": [self]} if "" in below.layouts else below.layouts
        return replace(below, layouts=layouts, lost={**below.lost, **lost}, reshuffle=None, segmented=False)


def finite(rows: Node, layout: str) -> Node:
    if rows.size is None:
        refuse_streams(rows, layout)
        raise ValueError(f"{layout} takes finite rows; give them without repeat(), and repeat the result")
    return rows


def pinned(positions: Array, epochs: Array) -> Places:
    """Returns places that are shuffled as in the first epoch, while `random_map` goes by their own."""
    return Places(positions, epochs, np.zeros_like(epochs))


def padding_id(corpus: Corpus, pad_id: int | None) -> int:
    if pad_id is None and corpus.pad_id is None:
        raise ValueError(f"{corpus!r} records no pad_id; pass one, such as pad_id=0")
    return checks.pad_id(corpus.pad_id if pad_id is None else pad_id)


def without_none(history: Mapping[str, Any]) -> dict[str, Any]:
    """Options that are not in use stay out of a history, so that adding one changes no saved state."""
    return {name: value for name, value in history.items() if value is not None}


def joint_spec(all_token_fields: Iterable[TokenFields], widths: Iterable[int]) -> dict[str, Spec]:
    """Returns the fields of a row that has `TokenFields` for each of several parallel corpora."""
    return dict(
        item
        for token_fields, width in zip(all_token_fields, widths, strict=False)
        for item in token_fields.spec(width).items()
    )


def joint_filler(all_token_fields: Iterable[TokenFields]) -> dict[str, int]:
    return dict(item for token_fields in all_token_fields for item in token_fields.filler.items())
