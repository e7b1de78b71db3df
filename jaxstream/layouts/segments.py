"""Rows with a bounded number of segments, and the forms in which attention kernels take those."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import Pieces
from jaxstream.sources.fields import Spec

MERGED = "documents merged"
"""The words for the documents, or parts of them, that share a segment with the one before."""

_INT32 = np.dtype(np.int32)

log = logging.getLogger("jaxstream")


def segment_offsets(segment_ids: Any, max_segments: int) -> tuple[Any, Any]:
    """Returns the length and the offset of each segment of each row, as kernels for packed attention take them.

    It works under `jax.jit`, where `max_segments` must be static, and keeps the rows' sharding. NumPy arrays give NumPy
    arrays, so it also serves in a `map`.

    Args:
        segment_ids: The field of that name, with the shape [..., T]. Padding may come before or after the segments.
        max_segments: K, the bound that the rows were made with. Any segments after the K-th count as part of it.

    Returns:
        Two int32 arrays, which hold -1 where a row has no such segment. The lengths have the shape [..., K]. The
            offsets have [..., K + 1], and are the column at which each segment starts, and then the last one's end.

    Examples:
        >>> lengths, offsets = js.segment_offsets(np.array([[1, 1, 1, 2, 2, 0], [0, 0, 0, 0, 0, 0]]), 3)
        >>> lengths.tolist(), offsets.tolist()
        ([[3, 2, -1], [-1, -1, -1]], [[0, 3, 5, -1], [-1, -1, -1, -1]])
    """
    most = checks.integer("max_segments", max_segments, 1)
    ids = segment_ids if hasattr(segment_ids, "__array_namespace__") else np.asarray(segment_ids)
    if not ids.ndim or not np.issubdtype(ids.dtype, np.integer):
        raise TypeError(f"segment_ids must be integers of the shape [..., T], not {ids.dtype}{list(ids.shape)}")
    xp = ids.__array_namespace__()
    padding_before = xp.sum(xp.cumsum(ids > 0, axis=-1) == 0, axis=-1, keepdims=True, dtype=_INT32)
    numbers = xp.arange(1, most + 1)[:, None]
    lengths = xp.sum(xp.minimum(ids, most)[..., None, :] == numbers, axis=-1, dtype=_INT32)
    offsets = xp.cumsum(xp.concatenate([padding_before, lengths], axis=-1), axis=-1, dtype=_INT32)
    used = lengths > 0
    offset_used = xp.concatenate([used[..., :1], used], axis=-1)
    return xp.where(used, lengths, -1), xp.where(offset_used, offsets, -1)


def merged_by_bound(source: Tokens, merged: int, max_segments: int | None) -> dict[str, int]:
    """Logs the documents of an epoch that share a segment, and returns them as `MeasuredRows.lost` gives them."""
    if merged and not source.transient:
        log.warning(
            "max_segments=%d merges about %d documents an epoch into their rows' last segments, where they attend to "
            "their neighbours; to keep them apart, raise it",
            max_segments,
            merged,
        )
    return {} if max_segments is None else {MERGED: merged}


@dataclass(frozen=True)
class SegmentBound:
    """Joins the segments of a row that come after the `most`-th to that one, whose positions then count on."""

    most: int

    def spec(self, width: int) -> dict[str, Spec]:
        return dict.fromkeys(("segment_ids", "positions"), Spec((width,), _INT32))

    def __call__(self, pieces: Pieces, arrays: dict[str, Array]) -> dict[str, Array]:
        segment_ids = arrays["segment_ids"]
        positions = arrays["positions"]
        over = np.flatnonzero(segment_ids.max(axis=1) > self.most)
        if len(over):
            last = segment_ids[over] >= self.most
            counted_on = np.arange(last.shape[1], dtype=_INT32) - last.argmax(axis=1)[:, None].astype(_INT32)
            positions[over] = np.where(last, counted_on, positions[over])
            segment_ids[over] = np.minimum(segment_ids[over], self.most)
        return {"segment_ids": segment_ids, "positions": positions}


@dataclass(frozen=True, eq=False)
class SegmentDocuments:
    """Gives the document with which each of a row's `most` segments starts, for rows in which a piece is a segment."""

    source: Tokens
    most: int

    def spec(self, width: int) -> dict[str, Spec]:
        return {"documents": Spec((self.most,), _INT32)}

    def __call__(self, pieces: Pieces, arrays: dict[str, Array]) -> dict[str, Array]:
        out = np.full((len(arrays["segment_ids"]), self.most), -1, _INT32)
        pieces = pieces[pieces.slots > 0]
        segment = np.arange(len(pieces)) - pieces.row.searchsorted(pieces.row)
        listed = segment < self.most
        pieces = pieces[listed]
        if len(pieces):
            documents = pieces.record
            if documents[0] < 0:  # The pieces are stretches of tokens, whose documents have not been looked up.
                documents = self.source.documents.locate(pieces.start)
            out[pieces.row, segment[listed]] = self.source.numbered(documents)
        return {"documents": out}
