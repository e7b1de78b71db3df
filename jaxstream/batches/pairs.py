"""The sentences that buckets hold: their lengths, and the arrays made from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import Sliding
from jaxstream.rows.plan import Fields, Origins, Plan, wanted
from jaxstream.sources.corpus import Corpus
from jaxstream.storage.tape import Ranges
from jaxstream.text.alignments import Alignments
from jaxstream.text.vocabulary import Morphemes

_SOURCE_FIELDS = {"encoder_inputs", "morphemes", "morpheme_weights"}
_TARGET_FIELDS = {"decoder_inputs", "targets", "weights"}


@dataclass(frozen=True)
class Side:
    """The source or the target corpus. Lengths here never count a closing EOS, so none is added twice."""

    corpus: Corpus
    eos_id: int
    opened: bool = False
    """Whether BOS delimits the documents. It is then left off them, as the decoder's input gets its own."""

    def past_bos(self, starts: Array, stops: Array) -> Array:
        if not self.opened:
            return starts
        return starts + ((starts < stops) & ((starts > 0) | self._first_has_bos))

    @cached_property
    def _first_has_bos(self) -> bool:
        tape, mark = self.corpus._tape, self.corpus._delimiter
        return mark is not None and tape.count > 0 and tape.array(0, 1)[0] == mark.id

    def bounds(self, documents: Array) -> tuple[Array, Array]:
        starts, stops = self.corpus._bounds(documents)
        return self.past_bos(starts, stops), stops

    def closed(self, starts: Array, stops: Array) -> Array:
        """Whether each of these documents ends with EOS."""
        closed, mark = stops > starts, self.corpus._delimiter
        unknown = closed
        if mark is not None and not mark.leads and mark.id == self.eos_id:
            unknown = closed & (stops == self.corpus._tape.count)  # Only the very last can lack its delimiter.
        closed[unknown.copy()] = self.corpus._tape.take(stops[unknown] - 1) == self.eos_id
        return closed

    def lengths(self, documents: Array) -> Array:
        starts, stops = self.bounds(documents)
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
                starts, stops = side.past_bos(offsets[:-1], offsets[1:]), offsets[1:]
                closed = side.closed(starts, stops)
                needed = stops - starts - closed + 1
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


class _Stencils(NamedTuple):
    """Row `width - n` of each is the pattern for a sentence of n tokens. Picking rows is faster than comparing."""

    keep: Sliding
    tail: Sliding
    weights: Sliding


@lru_cache(maxsize=4096)
def _stencils(width: int, eos_id: int, pad_id: int) -> _Stencils:
    def pattern(tokens: float, end: float, padding: float, dtype: type) -> Sliding:
        return Sliding(np.array([tokens, end, padding], dtype).repeat([width, 1, width]), width)

    return _Stencils(pattern(-1, 0, 0, np.int32), pattern(0, eos_id, pad_id, np.int32), pattern(1, 1, 0, np.float32))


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

    @cached_property
    def _spare(self) -> list[Array]:
        return [self.widths - lengths for lengths in self.lengths]

    @cached_property
    def _encoder_lengths(self) -> Array:
        return (self.lengths[0] + 1).astype(np.int32)

    def fetch(self, first: int, stop: int) -> None:
        for ranges in self._ranges:
            ranges.fetch(first, stop)

    def _closed(self, side: int, first: int, stop: int, width: int) -> Array:
        """[rows, width] of tokens, EOS and padding."""
        ranges, spare = self._ranges[side], self._spare[side][first:stop]
        stencils = _stencils(width, self.recipe.sides[side].eos_id, self.recipe.pad_id)
        grid = ranges.grid(first, stop, width)
        ranges.check_ids(grid, first, stop)
        tokens = stencils.keep[spare]
        np.bitwise_and(tokens, grid, out=tokens, dtype=np.int32, casting="unsafe")
        tokens |= stencils.tail[spare]
        return tokens

    def read(self, first: int, stop: int, fields: Fields) -> dict[str, Array]:
        recipe, part, width = self.recipe, slice(first, stop), int(self.widths[first])
        out = {"encoder_lengths": self._encoder_lengths[part].copy(), "index": self.index[part].copy()}
        if fields is None or not _SOURCE_FIELDS.isdisjoint(fields):
            out["encoder_inputs"] = ids = self._closed(0, first, stop, width)
            if recipe.morphemes is not None:
                used = np.arange(width) < out["encoder_lengths"][:, None]
                out["morphemes"], out["morpheme_weights"] = recipe.morphemes.of(ids, used, recipe.pad_id)
        if len(recipe.sides) > 1 and (fields is None or not _TARGET_FIELDS.isdisjoint(fields)):
            out.update(self._decoder(first, stop, width))
        if recipe.alignments is not None and wanted("alignments", fields):
            lengths = self.lengths[0][part], self.lengths[1][part]
            out["alignments"] = recipe.alignments.rows(self.index[part], *lengths, width)
        return out if fields is None else {name: array for name, array in out.items() if name in fields}

    def _decoder(self, first: int, stop: int, width: int) -> dict[str, Array]:
        recipe, lengths = self.recipe, self.lengths[1][first:stop]
        targets = self._closed(1, first, stop, width)
        shifted = np.empty(targets.size + 1, np.int32)
        shifted[1:] = targets.reshape(-1)
        # Each EOS becomes padding. One that has moved on into the next row is covered by that row's BOS.
        shifted[np.arange(1, len(shifted), width) + lengths] = recipe.pad_id
        shifted[::width].fill(recipe.bos_id)
        inputs = shifted[:-1].reshape(targets.shape)
        weights = _stencils(width, 0, 0).weights[self._spare[1][first:stop]]
        if (mask := recipe.sides[1].corpus._loss_mask) is not None:
            flags = Ranges(mask, self.starts[1][first:stop], lengths).grid(0, len(lengths), width)
            weights[(flags == 0) & (np.arange(width) < lengths[:, None])] = 0
        return {"decoder_inputs": inputs, "targets": targets, "weights": weights}

    def origins(self, first: int, stop: int) -> list[Origins]:
        part, rows = slice(first, stop), np.arange(stop - first)
        index = self.index[part].astype(np.int64)
        tables = []
        for side, starts, lengths in zip(self.recipe.sides, self.starts, self.lengths, strict=True):
            skipped = starts[part] - side.corpus._bounds(index)[0] if side.opened else np.zeros_like(rows)
            tables.append(Origins(side.corpus, rows, self.epochs[part], index, (skipped, skipped + lengths[part])))
        return tables
