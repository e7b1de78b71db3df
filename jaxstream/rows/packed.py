"""`packed`: rows of whole documents."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import spread
from jaxstream.order.packing import Packing
from jaxstream.rows.node import Census, Hits, Places, Query
from jaxstream.rows.plan import Plan
from jaxstream.rows.spans import Spans
from jaxstream.rows.tokenplan import TokenPlan
from jaxstream.rows.tokens import TokenRows
from jaxstream.sources.corpus import Corpus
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
) -> "Packed":
    """Rows that whole documents share, in a new order and with new companions each epoch.

    A document of n tokens takes n - 1 slots, one for each (input, target) pair. One that needs more than
    `seq_len` is `overlong`: "split", "truncate", "drop" or "error". The result's `fill` and `lost` say what that
    cost. The first call passes over the document lengths, and caches an index of 8 bytes a piece.

    >>> rows = packed(js.write_tokens(folder / "two", [[1, 2, 3], [4, 5]]), 4)
    >>> rows[0]["targets"].tolist(), rows[0]["segment_ids"].tolist(), rows.fill
    ([5, 2, 3, 0], [1, 2, 2, 0], 0.75)
    """
    return Packed(corpus, seq_len, pad_id, subwords, seed, overlong)


@dataclass(frozen=True)
class _Cutter:
    """Cuts documents into the pieces that are packed."""

    corpus: Corpus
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
        for _, offsets in self.corpus._offset_chunks():
            _, starts, pairs = self.pieces(offsets[:-1], offsets[1:])
            needed = np.maximum(np.diff(offsets) - 1, 0)
            yield pairs, starts, [int((needed > self.width).sum()), int(needed.sum() - pairs.sum())]


class Packed(TokenRows):
    """`fill` is the share of slots that hold a pair. `lost` counts the documents cut or dropped, and targets."""

    def __init__(
        self, corpus: Corpus, seq_len: int, pad_id: int, subwords: Vocabulary | None, seed: int, overlong: str
    ) -> None:
        super().__init__(corpus, seq_len, pad_id, subwords)
        self.seed = checks.random_seed(seed)
        self.overlong = checks.choice("overlong", overlong, ("split", "truncate", "drop", "error"))
        self._cutter = _Cutter(corpus, self.seq_len, overlong)
        self._index = SortedIndex(f"pieces {corpus._cache_key()} {self.seq_len} {overlong}", self._cutter)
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
        self._pairs = int(self._index.keys @ self._index.counts)
        self.fill = self._pairs / max(self._size * self.seq_len, 1)

    @property
    def _size(self) -> int:
        return self._packing.rows

    def _plan(self, places: Places) -> Plan:
        row, piece, pairs = self._packing.pieces(places.position, places.order_epoch)
        spans = Spans(row, self._index.values[piece], pairs, np.zeros_like(row), np.zeros(len(row), bool))
        return TokenPlan(self, self.corpus._tape, self.corpus._loss_mask, places.epoch, spans, None, (row[:0], row[:0]))

    def _find(self, query: Query, source: str, epochs: Array, start: int, stop: int) -> Hits:
        documents = query.documents[query.documents < len(self.corpus)]
        which, starts, pairs = self._cutter.pieces(*self.corpus._bounds(documents))
        hits = Hits.in_every_epoch(epochs, self._index.rank(pairs, starts), documents[which])
        return hits._replace(position=self._packing.rows_of(hits.position, epochs[hits.turn]))

    def _history(self, count: int) -> dict[str, Any]:
        return self._described("packed", seed=self.seed, overlong=self.overlong if self.lost["targets"] else None)

    def _census(self) -> Census:
        verb = {"truncate": "truncated", "drop": "dropped"}.get(self.overlong)
        lost = {f"documents {verb}": self.lost["documents"], "targets lost": self.lost["targets"]} if verb else {}
        lengths = self._index.keys, self._index.counts
        return Census("packed", self._size, self._pairs, self._size * self.seq_len, lost, lengths, [self.seq_len])

    def __repr__(self) -> str:
        lost = f", {self.lost['targets']:,} targets lost" if self.lost["targets"] else ""
        options = f"seed={self.seed}, overlong={self.overlong!r}"
        return f"packed({self.corpus!r}, {self.seq_len}, {options}; fill {self.fill:.2%}{lost})"
