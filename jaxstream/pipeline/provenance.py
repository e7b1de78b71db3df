"""The answers that `explain` and `find` give."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.origins import origins_of
from jaxstream.gather.pieces import Pieces
from jaxstream.sources.tokens import Tokens


@dataclass(frozen=True)
class Span:
    """Tokens [start, stop) of a document. A record has no tokens, so its `start` and `stop` are None."""

    document: int
    start: int | None
    stop: int | None
    files: tuple[str, ...]
    masked: bool = False
    corpus: Tokens | None = field(default=None, repr=False, compare=False)
    first: int = field(default=0, repr=False, compare=False)
    """Where the span starts among the corpus's tokens."""

    def tokens(self) -> Array:
        """Reads the span's tokens."""
        if self.corpus is None or self.start is None or self.stop is None:
            raise TypeError(f"record {self.document} is not made of tokens")
        return self.corpus.read(np.array([self.first]), np.array([self.stop - self.start]))


@dataclass(frozen=True)
class RowOrigin:
    """What one row of a batch holds. `source` is its name in a mixture, and otherwise None."""

    row: int
    source: str | None
    epoch: int
    spans: tuple[Span, ...]

    @property
    def documents(self) -> list[int]:
        return list(dict.fromkeys(span.document for span in self.spans))

    @property
    def files(self) -> list[str]:
        return list(dict.fromkeys(file for span in self.spans for file in span.files))


class Occurrence(NamedTuple):
    step: int
    row: int


class Found(list[Occurrence]):
    """Occurrences in order. `scanned` is true if a sampler had no inverse, so that its draws were scanned."""

    scanned = False


def by_row(pieces: Pieces) -> list[RowOrigin]:
    """The rows of a table of one step."""
    masks = pieces[pieces.masked > 0]
    masked = set(zip(masks.row.tolist(), masks.record.tolist(), strict=True))
    spans: dict[tuple[int, str | None, int], list[Span]] = defaultdict(list)
    for origins in origins_of(pieces):
        source, rows = origins.source, pieces.row[origins.piece].tolist()
        firsts = source.documents.starts(origins.document).tolist() if isinstance(source, Tokens) else []
        for i, (row, document) in enumerate(zip(rows, origins.number.tolist(), strict=True)):
            if isinstance(source, Tokens) and origins.tokens is not None:
                start, stop = int(origins.tokens[0][i]), int(origins.tokens[1][i])
                files = tuple(source.files_between(firsts[i] + start, firsts[i] + stop))
                span = Span(document, start, stop, files, (row, document) in masked, source, firsts[i] + start)
            else:
                files = tuple(filter(None, [source.file_of(document)]))
                span = Span(document, None, None, files, (row, document) in masked)
            spans[row, origins.name or None, int(origins.epoch[i])].append(span)
    return [RowOrigin(*key, tuple(spans[key])) for key in sorted(spans, key=lambda key: key[0])]
