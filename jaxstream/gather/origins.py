"""Which documents the pieces of a table hold. No token is read."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import DATA, TAPE, Pieces, TokenFields, under
from jaxstream.order.arrays import groups
from jaxstream.sources.source import Source


@dataclass(frozen=True)
class Origins:
    """What some pieces hold of one source: an entry for each document, or part of one, in each piece.

    `tokens` is the range within the document. `slots` is the range of the row's columns that involve it, before
    any function has moved them, or None if it involves the whole row.
    """

    source: Source
    name: str
    piece: Array
    epoch: Array
    document: Array
    tokens: tuple[Array, Array] | None = None
    slots: tuple[Array, Array] | None = None

    @property
    def corpus(self) -> Tokens | None:
        """The source, if the pieces hold tokens of it."""
        return None if self.tokens is None else cast(Tokens, self.source)

    @property
    def number(self) -> Array:
        """The documents as users know them, which in a view is as the whole corpus does."""
        return self.source.numbered(self.document)


def origins_of(pieces: Pieces, names: Container[str] | None = None, outer: str = "") -> Iterator[Origins]:
    """Yields what the pieces hold of every source, or of those with these `names`, inside the mixture `outer`."""
    data = np.flatnonzero(pieces.status == DATA)
    for number, members in groups(pieces.use[data]):
        use = pieces.uses[number]
        which = data[members]
        name = under(outer, use.name)
        records = pieces.record[which]
        if use.inner is not None:
            listed = use.inner
            for inner in listed(records) if callable(listed) else [listed[np.isin(listed.place, records)]]:
                for origins in origins_of(inner, names, name):
                    piece = which[records.searchsorted(inner.place[origins.piece])]
                    yield replace(origins, piece=piece, slots=origins.slots if use.shares_rows else None)
        elif names is not None and name not in names:
            continue
        elif use.corpus is None:
            yield Origins(use.source, name, which, pieces.epoch[which], records)
        elif records[0] == TAPE:
            yield _on_tape(use.corpus, name, pieces, which, cast(TokenFields, use.token_fields).shift)
        else:
            first = pieces.start[which] - use.corpus.documents.starts(records)
            tokens = first, first + pieces.count[which]
            column = pieces.column[which]
            roles = dict(use.token_fields.names) if use.token_fields else {}
            scored = "weights" in roles  # An encoder's side is not.
            slots = (column, column + pieces.slots[which] * scored) if use.shares_rows else None
            yield Origins(use.source, name, which, pieces.epoch[which], records, tokens, slots)


def _on_tape(source: Tokens, name: str, pieces: Pieces, which: Array, shift: int) -> Origins:
    """Returns the origins of pieces that are bare stretches of tokens, whose documents are looked up here."""
    which = which[pieces.count[which] > 0]
    held, documents = source.documents.touching(pieces.start[which], pieces.start[which] + pieces.count[which])
    begin, end = source.documents.bounds(documents)
    which, documents, begin, end = (column[end > begin] for column in (which[held], documents, begin, end))
    start = pieces.start[which]
    count = pieces.count[which]
    column = pieces.column[which]
    low = np.maximum(begin, start)
    high = np.minimum(end, start + count)
    slots = column + np.maximum(low - start - shift, 0), column + np.minimum(high - start, count - shift)
    return Origins(source, name, which, pieces.epoch[which], documents, (low - begin, high - begin), slots)


def described(pieces: Pieces) -> str:
    """Returns the row that these pieces make, for an error message."""
    for origins in origins_of(pieces):
        if len(origins.document):
            kind = "record" if origins.tokens is None else "the row that starts in document"
            named = f" of source {origins.name!r}" if origins.name else ""
            file = origins.source.file_of(origins.document.item(0))
            return f"{kind} {origins.number[0]}{named}" + (f" (in {file})" if file else "")
    return "an empty row"
