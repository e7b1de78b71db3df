"""The answers that `explain` and `find` give."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxstream.checks import Array
from jaxstream.rows.plan import Origins
from jaxstream.sources.corpus import Corpus


@dataclass(frozen=True)
class Span:
    """Tokens [start, stop) of a document. A record has no tokens, so its `start` and `stop` are None."""

    document: int
    start: int | None
    stop: int | None
    files: tuple[str, ...]
    masked: bool = False
    corpus: Corpus | None = field(default=None, repr=False, compare=False)

    def tokens(self) -> Array:
        """Reads the span's tokens."""
        if self.corpus is None or self.start is None or self.stop is None:
            raise TypeError(f"record {self.document} is not made of tokens")
        first = self.corpus._span(self.document)[0]
        return self.corpus._tape.array(first + self.start, first + self.stop)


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


def by_row(tables: list[Origins]) -> list[RowOrigin]:
    spans: dict[tuple[int, str | None, int], list[Span]] = defaultdict(list)
    for table in tables:
        data = table.data
        firsts = data._bounds(table.document)[0].tolist() if isinstance(data, Corpus) else []
        for i, document in enumerate(table.document.tolist()):
            masked = table.masked is not None and bool(table.masked[i])
            if isinstance(data, Corpus):
                assert table.tokens is not None
                start, stop = int(table.tokens[0][i]), int(table.tokens[1][i])
                files = data._tape.files_between(firsts[i] + start, firsts[i] + stop)
                span = Span(document, start, stop, tuple(files), masked, data)
            else:
                span = Span(document, None, None, tuple(filter(None, [data.file_of(document)])), masked)
            spans[int(table.row[i]), table.source or None, int(table.epoch[i])].append(span)
    return [RowOrigin(*key, tuple(spans[key])) for key in sorted(spans, key=lambda key: key[0])]
