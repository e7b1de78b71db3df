"""What every layout is: a leaf of a definition, which lays a source out in rows."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.corpus.corpus import Corpus, tokens_of
from jaxstream.corpus.stretches import Stock
from jaxstream.gather.origins import origins_of
from jaxstream.gather.pieces import Canvas, Pieces, Track
from jaxstream.gather.subwords import SubwordWeights
from jaxstream.order.arrays import digest, matches, offsets_of
from jaxstream.pipeline.node import Census, Hits, Node, Places, Query
from jaxstream.pipeline.rows import Rows
from jaxstream.samplers.sampler import NoInverse
from jaxstream.sources.fields import Spec
from jaxstream.tokenizing.vocabulary import Vocabulary, word_continues

MAX_SEQ_LEN = 2**24
_SCAN = 1024  # Positions that are planned at a time, in a scan.


class Layout(Node):
    """A subclass sets `size` and `leaf_sources`, and gives `specs`, `plan`, `history` and `census`.

    `find` scans the rows, unless the subclass has a better way. It is asked only for documents that the source has,
    under the source's own numbers.
    """

    lost: dict[str, int]
    """What `MeasuredRows` reports, for the layouts that are given out as those."""

    @abstractmethod
    def census(self) -> Census: ...

    @cached_property
    def fill(self) -> float:
        return self.census().fill

    def look_up(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if not any(corpus.renumbered for corpus in self.corpora):
            inner = replace(query, documents=query.documents[query.documents < len(self.leaf_sources[0])])
            hits = super().look_up(inner, source, epochs, start, stop)
        else:  # Users know a view's documents by their numbers in the whole corpus.
            held = [np.stack([own := each.holding(query.documents), each.numbered(own)]) for each in self.corpora]
            documents, numbers = np.unique(np.hstack(held), axis=1)
            inner = replace(query, documents=np.unique(documents))
            hits = super().look_up(inner, source, epochs, start, stop) if len(documents) else Hits.join([])
            which, entry = matches(documents, hits.document)
            hits = hits.where(which)._replace(document=numbers[entry])
        query.scanned = inner.scanned
        return hits

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        if not query.may_scan:
            raise NoInverse
        query.scanned, found = True, []
        for first in range(0, total := len(epochs) * (stop - start), _SCAN):
            turns, positions = np.divmod(np.arange(first, min(first + _SCAN, total)), stop - start)
            found.append(self.scan(query.documents, epochs, turns, positions + start))
        return Hits.join(found)

    def scan(self, documents: Array, epochs: Array, turns: Array, positions: Array) -> Hits:
        """The documents' occurrences at each of these positions in epochs[turn], from their pieces."""
        found = []
        for first in range(0, len(turns), _SCAN):
            turn, position = turns[first : first + _SCAN], positions[first : first + _SCAN]
            pieces = self.plan(Places(position, epochs[turn], epochs[turn]))
            for origins in origins_of(pieces):
                hit = np.isin(origins.document, documents)
                place, row = pieces.place[origins.piece[hit]], pieces.row[origins.piece[hit]]
                found.append(Hits(turn[place], position[place], origins.document[hit], row))
        return Hits(*np.unique(np.stack(Hits.join(found)), axis=1))  # A row may hold a document in several pieces.


class MeasuredRows(Rows):
    """The `Rows` that `packed` and `padded` return, which also say what their layout cost.

    Methods such as `shuffle` return plain `Rows`, so read these figures first.

    Attributes:
        lost: What `overlong` took away. `"documents"` counts those that were truncated or dropped, and `"targets"` the
            targets that went with them. Sentence pairs also have `"source tokens"`.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._layout, self.lost = layout, layout.lost

    @property
    def fill(self) -> float:
        """The share of the rows' slots that are not padding, from 0 to 1.

        With `packed(block=)` it is worked out on first use, and is an estimate from a sample of 17 blocks if there are
        more than that.
        """
        return self._layout.fill


def padding_id(corpus: Corpus, pad_id: int | None) -> int:
    if pad_id is None and corpus.pad_id is None:
        raise ValueError(f"{corpus!r} records no pad_id; pass one, such as pad_id=0")
    return checks.pad_id(corpus.pad_id if pad_id is None else pad_id)


def without_none(history: Mapping[str, Any]) -> dict[str, Any]:
    """Options that are not in use stay out of a history, so that adding one changes no saved state."""
    return {name: value for name, value in history.items() if value is not None}


def joint_spec(canvases: Iterable[Canvas], widths: Iterable[int]) -> dict[str, Spec]:
    """The fields of a row that has a canvas for each of several parallel corpora."""
    return dict(item for canvas, width in zip(canvases, widths, strict=False) for item in canvas.spec(width).items())


def joint_filler(canvases: Iterable[Canvas]) -> dict[str, int]:
    return dict(item for canvas in canvases for item in canvas.filler.items())


class TokenLayout(Layout):
    """Language-model rows of `seq_len` slots, from one corpus."""

    def __init__(self, corpus: Corpus, seq_len: int, pad_id: int | None, subwords: Vocabulary | None) -> None:
        self.source = tokens_of(corpus)
        self.leaf_sources = [self.source]
        self.seq_len = checks.integer("seq_len", seq_len, 1, MAX_SEQ_LEN)
        if not isinstance(subwords, Vocabulary | None):
            raise TypeError(f"subwords must be the corpus's Vocabulary, not {subwords!r}")
        self._subwords = () if subwords is None else (SubwordWeights(self.source, word_continues(subwords)),)
        self.canvas = Canvas(self.seq_len, padding_id(corpus, pad_id), extras=self._subwords)

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [self.canvas.spec(self.seq_len)]

    @property
    def filler(self) -> Mapping[str, Any]:
        return self.canvas.filler

    def side_by_side(
        self, places: Places, place: Array, start: Array, pairs: Array, stock: Stock | None = None
    ) -> Pieces:
        """Pieces of so many (input, target) `pairs` from token `start`, listed row by row and laid from the left."""
        before, track = offsets_of(pairs), Track(self.source, self.canvas, stock=stock)
        column, count = before[:-1] - before[offsets_of(np.bincount(place))[place]], pairs + (pairs > 0)
        return Pieces.of(
            track, place=place, epoch=places.epoch[place], start=start, count=count, column=column, slots=pairs
        )

    def described(self, kind: str, **options: Any) -> dict[str, Any]:
        """A history, with those of the options that are not None."""
        options["subwords"] = digest(self._subwords[0].continues) if self._subwords else None
        return {
            "rows": kind,
            "data": self.source.fingerprint,
            "tokens": self.source.count,
            "seq_len": self.seq_len,
            "pad_id": self.canvas.pad_id,
            **without_none(options),
        }
