"""The sentences that buckets hold: their lengths, and the arrays made from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxstream.checks import Array
from jaxstream.rows.plan import Fields, Origins, Plan, wanted
from jaxstream.sources.corpus import Corpus
from jaxstream.storage.tape import Ranges
from jaxstream.text.alignments import Alignments
from jaxstream.text.vocabulary import Morphemes


@dataclass(frozen=True)
class Side:
    """The source or the target corpus. Lengths here never count a closing EOS, so none is added twice."""

    corpus: Corpus
    eos_id: int

    def closed(self, starts: Array, stops: Array) -> Array:
        """Whether each of these documents ends with EOS."""
        closed, mark = stops > starts, self.corpus._delimiter
        unknown = closed
        if mark is not None and not mark.leads and mark.id == self.eos_id:
            unknown = closed & (stops == self.corpus._tape.count)  # Only the very last can lack its delimiter.
        closed[unknown.copy()] = self.corpus._tape.take(stops[unknown] - 1) == self.eos_id
        return closed

    def lengths(self, documents: Array) -> Array:
        starts, stops = self.corpus._bounds(documents)
        return stops - starts - self.closed(starts, stops)


@dataclass(frozen=True)
class Widths:
    """Yields, for an index, each record's width, and its number with a low bit for each side that has its EOS."""

    sides: tuple[Side, ...]

    def __call__(self) -> Iterator[tuple[Array, Array, list[int]]]:
        for chunks in zip(*(side.corpus._offset_chunks() for side in self.sides), strict=True):
            first, count = chunks[0][0], len(chunks[0][1]) - 1
            widths, entries = np.zeros(count, np.int64), (first + np.arange(count)) << 2
            tokens = 0
            for bit, (side, (_, offsets)) in enumerate(zip(self.sides, chunks, strict=True)):
                closed = side.closed(offsets[:-1], offsets[1:])
                needed = np.diff(offsets) - closed + 1
                widths, tokens = np.maximum(widths, needed), tokens + int(needed.sum())
                entries |= closed.astype(np.int64) << bit
            yield widths, entries, [tokens]


@dataclass(frozen=True)
class Recipe:
    """How sentences become arrays."""

    sides: tuple[Side, ...]
    bos_id: int | None
    pad_id: int
    alignments: Alignments | None
    morphemes: Morphemes | None


@dataclass(frozen=True)
class PairsPlan(Plan):
    """For each side, `starts` and `lengths`, already cut to fit. A range of rows must share one width."""

    recipe: Recipe
    index: Array
    epochs: Array
    widths: Array
    starts: list[Array]
    lengths: list[Array]

    @cached_property
    def _ranges(self) -> list[Ranges]:
        sides = zip(self.recipe.sides, self.starts, self.lengths, strict=True)
        return [Ranges(side.corpus._tape, starts, lengths) for side, starts, lengths in sides]

    def fetch(self, first: int, stop: int) -> None:
        for ranges in self._ranges:
            ranges.fetch(first, stop)

    def _closed(self, side: int, first: int, stop: int, columns: Array) -> tuple[Array, Array]:
        """[rows, width] of tokens + EOS + padding, and where the tokens and the EOS are."""
        lengths, ranges = self.lengths[side][first:stop, None], self._ranges[side]
        tokens = ranges.joined(first, stop)
        ranges.check_ids(tokens, first, stop)
        used = columns <= lengths
        ids = np.where(used, np.int32(self.recipe.sides[side].eos_id), np.int32(self.recipe.pad_id))
        ids[columns < lengths] = tokens
        return ids, used

    def read(self, first: int, stop: int, fields: Fields) -> dict[str, Array]:
        recipe, part = self.recipe, slice(first, stop)
        columns = np.arange(self.widths[first])
        out = {"encoder_lengths": (self.lengths[0][part] + 1).astype(np.int32), "index": self.index[part].copy()}
        if any(wanted(name, fields) for name in ("encoder_inputs", "morphemes", "morpheme_weights")):
            out["encoder_inputs"], used = self._closed(0, first, stop, columns)
            if recipe.morphemes is not None:
                out["morphemes"], out["morpheme_weights"] = recipe.morphemes._of(
                    out["encoder_inputs"], used, recipe.pad_id
                )
        if len(recipe.sides) > 1 and any(wanted(name, fields) for name in ("decoder_inputs", "targets", "weights")):
            targets, used = self._closed(1, first, stop, columns)
            inputs = np.empty_like(targets)
            inputs[:, 0] = recipe.bos_id
            inputs[:, 1:] = np.where(used[:, 1:], targets[:, :-1], recipe.pad_id)
            out.update(decoder_inputs=inputs, targets=targets, weights=self._weights(part, columns, used))
        if recipe.alignments is not None and wanted("alignments", fields):
            lengths = self.lengths[0][part], self.lengths[1][part]
            out["alignments"] = recipe.alignments.rows(self.index[part], *lengths, len(columns))
        return out if fields is None else {name: array for name, array in out.items() if name in fields}

    def _weights(self, part: slice, columns: Array, used: Array) -> Array:
        weights, mask = used.astype(np.float32), self.recipe.sides[1].corpus._loss_mask
        if mask is not None:
            lengths = self.lengths[1][part]
            flags = Ranges(mask, self.starts[1][part], lengths).joined(0, len(lengths))
            weights[columns < lengths[:, None]] = flags != 0
        return weights

    def origins(self, first: int, stop: int) -> list[Origins]:
        part, rows = slice(first, stop), np.arange(stop - first)
        index = self.index[part].astype(np.int64)
        return [
            Origins(side.corpus, rows, self.epochs[part], index, (np.zeros_like(rows), lengths[part]))
            for side, lengths in zip(self.recipe.sides, self.lengths, strict=True)
        ]
