"""`packed`: rows of whole documents."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces, Track
from jaxstream.order.arrays import offsets_of, spread
from jaxstream.order.packing import Packing
from jaxstream.pipeline.layouts.base import TokenLayout
from jaxstream.pipeline.node import Census, Hits, Places, Query
from jaxstream.pipeline.rows import Rows
from jaxstream.sources.corpus import Corpus
from jaxstream.sources.tokens import Tokens
from jaxstream.storage.indexcache import SortedIndex
from jaxstream.text.vocabulary import Vocabulary

log = logging.getLogger("jaxstream")


def packed(
    corpus: Corpus,
    seq_len: int,
    *,
    seed: int = 0,
    overlong: str = "split",
    pad_id: int = 0,
    subwords: Vocabulary | None = None,
) -> "PackedRows":
    """Rows that whole documents share, in a new order and with new companions each epoch.

    A document of n tokens takes n - 1 slots, one for each (input, target) pair. One that needs more than
    `seq_len` is `overlong`: "split", "truncate", "drop" or "error". The result's `fill` and `lost` say what that
    cost. The first call passes over the document lengths, and caches an index of 8 bytes a piece.

    >>> rows = packed(js.write_tokens(folder / "two", [[1, 2, 3], [4, 5]]), 4)
    >>> rows[0]["targets"].tolist(), rows[0]["segment_ids"].tolist(), rows.fill
    ([5, 2, 3, 0], [1, 2, 2, 0], 0.75)
    """
    return PackedRows(Packed(corpus, seq_len, pad_id, subwords, seed, overlong))


class PackedRows(Rows):
    """`fill` is the share of slots that hold a pair. `lost` counts the documents cut or dropped, and targets."""

    def __init__(self, layout: "Packed") -> None:
        super().__init__(layout)
        self.fill, self.lost = layout.fill, layout.lost


@dataclass(frozen=True)
class _Cutter:
    """Cuts documents into the pieces that are packed."""

    source: Tokens
    width: int
    overlong: str

    def pieces(self, starts: Array, stops: Array) -> tuple[Array, Array, Array]:
        """Each piece's document (as an index into `starts`), first token and number of pairs."""
        pairs = np.maximum(stops - starts - 1, 0)
        if self.overlong != "split":
            pairs = np.where(pairs > self.width, self.width * (self.overlong == "truncate"), pairs)
        which, part = spread(np.zeros_like(pairs), -(-pairs // self.width))
        part *= self.width
        return which, starts[which] + part, np.minimum(pairs[which] - part, self.width)

    def __call__(self) -> Iterator[tuple[Array, Array, list[int]]]:
        for _, offsets in self.source.offset_chunks():
            _, starts, pairs = self.pieces(offsets[:-1], offsets[1:])
            needed = np.maximum(np.diff(offsets) - 1, 0)
            yield pairs, starts, [int((needed > self.width).sum()), int(needed.sum() - pairs.sum())]


class Packed(TokenLayout):
    def __init__(
        self, corpus: Corpus, seq_len: int, pad_id: int, subwords: Vocabulary | None, seed: int, overlong: str
    ) -> None:
        super().__init__(corpus, seq_len, pad_id, subwords)
        self.seed = checks.random_seed(seed)
        self.overlong = checks.choice("overlong", overlong, ("split", "truncate", "drop", "error"))
        self._cutter = _Cutter(self.source, self.seq_len, overlong)
        self._index = SortedIndex(f"pieces {self.source.cache_key()} {self.seq_len} {overlong}", self._cutter)
        documents, targets = self._index.tallies
        if documents and overlong == "error":
            raise ValueError(
                f"{documents} documents have more than the {self.seq_len + 1} tokens that fit a row; "
                "raise seq_len, or pass overlong='split', 'truncate' or 'drop'"
            )
        self.lost = {"documents": documents if targets else 0, "targets": targets}
        if targets:
            log.warning("overlong=%r affects %d documents and loses %d targets", overlong, documents, targets)
        self._packing = Packing(self._index.keys, self._index.counts, self.seq_len, self.seed)
        self.size = self._packing.rows
        self._pairs = int(self._index.keys @ self._index.counts)
        self.fill = self._pairs / max(self.end * self.seq_len, 1)

    def plan(self, places: Places) -> Pieces:
        place, piece, pairs = self._packing.pieces(places.position, places.order_epoch)
        before = offsets_of(pairs)
        column = before[:-1] - before[offsets_of(np.bincount(place))[place]]
        start, track = self._index.values[piece], Track(self.source, self.canvas)
        return Pieces.of(
            track, place=place, epoch=places.epoch[place], start=start, count=pairs + 1, column=column, slots=pairs
        )

    def find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        documents = query.documents[query.documents < self.documents]
        which, starts, pairs = self._cutter.pieces(*self.source.documents.bounds(documents))
        hits = Hits.in_every_epoch(epochs, self._index.rank(pairs, starts), documents[which])
        return hits._replace(position=self._packing.rows_of(hits.position, epochs[hits.turn]))

    def history(self, count: int) -> dict[str, Any]:
        return self.described("packed", seed=self.seed, overlong=self.overlong if self.lost["targets"] else None)

    def census(self) -> Census:
        verb = {"truncate": "truncated", "drop": "dropped"}.get(self.overlong)
        lost = {f"documents {verb}": self.lost["documents"], "targets lost": self.lost["targets"]} if verb else {}
        lengths = self._index.keys, self._index.counts
        return Census("packed", self.end, self._pairs, self.end * self.seq_len, lost, lengths, [self.seq_len])

    def __repr__(self) -> str:
        lost = f", {self.lost['targets']:,} targets lost" if self.lost["targets"] else ""
        options = f"seed={self.seed}, overlong={self.overlong!r}"
        return f"packed({self.source!r}, {self.seq_len}, {options}; fill {self.fill:.2%}{lost})"
