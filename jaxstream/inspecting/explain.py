"""The answers that `explain` and `find` give."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.origins import origins_of
from jaxstream.gather.pieces import DATA, Pieces


@dataclass(frozen=True)
class Span:
    """The part of one document that a row holds, or one whole record.

    Attributes:
        document: The number of the document or record, which `find` and `mask_documents` take.
        start: The first token that the row holds, counted within the document. For a record it is `None`.
        stop: One past the last token that the row holds. For a record it is `None`.
        files: The files that the span is stored in. It is empty for data in memory.
        masked: Whether `mask_documents` has taken the document out of the loss at this step.
    """

    document: int
    start: int | None
    stop: int | None
    files: tuple[str, ...]
    masked: bool = False
    corpus: Tokens | None = field(default=None, repr=False, compare=False)
    first: int = field(default=0, repr=False, compare=False)
    """Where the span starts among the corpus's tokens."""
    locate: Callable[[], str] = field(default=str, repr=False, compare=False)

    def where(self) -> str:
        """Says in words where the record is. For a stream it gives the file and the line or row, which it looks up."""
        return self.locate()

    def tokens(self) -> Array:
        """Reads the span's token ids from the corpus, and returns them as an array. A record raises `TypeError`."""
        if self.corpus is None or self.start is None or self.stop is None:
            raise TypeError(f"record {self.document} is not made of tokens")
        return self.corpus.read(np.array([self.first]), np.array([self.stop - self.start]))


@dataclass(frozen=True)
class RowOrigin:
    """Where one row of a batch comes from. `Batches.explain` returns a list of these.

    Attributes:
        row: The row's number in the whole batch.
        source: Its source's name in a mixture, and otherwise `None`. The names of nested mixtures are joined as in
            `a/b`.
        epoch: Which pass over that source the row belongs to, from 0.
        spans: A `Span` for each document or record in the row, from left to right. For sentence pairs, the sources
            come first and then the targets.
    """

    row: int
    source: str | None
    epoch: int
    spans: tuple[Span, ...]

    @property
    def documents(self) -> list[int]:
        """The numbers of the row's documents or records, each once, in the order of `spans`."""
        return list(dict.fromkeys(span.document for span in self.spans))

    @property
    def files(self) -> list[str]:
        """The files that the row is read from, each once."""
        return list(dict.fromkeys(file for span in self.spans for file in span.files))


class Occurrence(NamedTuple):
    """One place at which a document comes up.

    Attributes:
        step: The batch's number.
        row: The row's number in the whole batch.
    """

    step: int
    row: int


class Found(list[Occurrence]):
    """The list of `Occurrence`s that `Batches.find` returns, ordered by step and then by row.

    Attributes:
        scanned: Whether some order could not be run backwards, so that `find` went through it step by step.
    """

    scanned = False


def by_row(pieces: Pieces) -> list[RowOrigin]:
    """Returns where each row of a table of one step comes from."""
    masks = pieces[pieces.status != DATA]
    masked = set(zip(masks.row.tolist(), masks.record.tolist(), strict=True))
    spans: dict[tuple[int, str | None, int], list[Span]] = defaultdict(list)
    for origins in origins_of(pieces):
        corpus = origins.corpus
        rows = pieces.row[origins.piece].tolist()
        firsts = [] if corpus is None else corpus.documents.starts(origins.document).tolist()
        for i, (row, document) in enumerate(zip(rows, origins.number.tolist(), strict=True)):
            index = origins.document.item(i)
            where = partial(origins.source.where, index)
            if corpus is not None and origins.tokens is not None:
                start, stop = (int(edge[i]) for edge in origins.tokens)
                files = tuple(corpus.files_between(firsts[i] + start, firsts[i] + stop))
                span = Span(document, start, stop, files, (row, document) in masked, corpus, firsts[i] + start, where)
            else:
                files = tuple(filter(None, [origins.source.file_of(index)]))
                span = Span(document, None, None, files, (row, document) in masked, locate=where)
            spans[row, origins.name or None, int(origins.epoch[i])].append(span)
    return [RowOrigin(*key, tuple(spans[key])) for key in sorted(spans, key=lambda key: key[0])]
