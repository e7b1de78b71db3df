"""Documents as the sentences of an encoder and a decoder: their lengths, and the fields made from them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.gather.pieces import Pieces
from jaxstream.order.arrays import offsets_of
from jaxstream.sources.corpus import Corpus, tokens_of
from jaxstream.sources.fields import Spec
from jaxstream.sources.shard import Delimiter
from jaxstream.sources.tokens import Tokens
from jaxstream.text.alignments import Alignments
from jaxstream.text.vocabulary import Morphemes

_COUNTED = 1 << 14

log = logging.getLogger("jaxstream")


@dataclass(frozen=True)
class Side:
    """The source or the target corpus. Lengths here never count a closing EOS, so none is added twice."""

    source: Tokens
    eos_id: int
    bos_id: int | None = None
    opened: bool = False
    """Whether BOS delimits the documents. It is then left off them, as the decoder's input gets its own."""

    def past_bos(self, starts: Array, stops: Array) -> Array:
        if not self.opened:
            return starts
        return starts + ((starts < stops) & ((starts > 0) | self._first_has_bos))

    @cached_property
    def _first_has_bos(self) -> bool:
        return self.source.count > 0 and self.source.take(np.zeros(1, np.int64))[0] == self.bos_id

    def bounds(self, documents: Array) -> tuple[Array, Array]:
        starts, stops = self.source.documents.bounds(documents)
        return self.past_bos(starts, stops), stops

    def closed(self, starts: Array, stops: Array) -> Array:
        """Whether each of these documents ends with EOS."""
        closed, mark = stops > starts, self.source.delimiter
        unknown = closed
        if mark is not None and not mark.leads and mark.id == self.eos_id:
            unknown = closed & (stops == self.source.count)  # Only the very last can lack its delimiter.
        closed[unknown.copy()] = self.source.take(stops[unknown] - 1) == self.eos_id
        return closed

    def lengths(self, documents: Array) -> Array:
        starts, stops = self.bounds(documents)
        return stops - starts - self.closed(starts, stops)


@dataclass(frozen=True)
class Widths:
    """Yields, for an index, each record's width, and its number with a low bit for each side that has its EOS."""

    sides: tuple[Side, ...]

    def __call__(self) -> Iterator[tuple[Array, Array, list[int]]]:
        for chunks in zip(*(side.source.offset_chunks() for side in self.sides), strict=True):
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


def sides_of(source: Corpus, target: Corpus | None, bos_id: int | None, eos_id: int | None) -> tuple[Side, ...]:
    def own(name: str, given: int | None, corpus: Corpus) -> int:
        value = checks.token_id(name, getattr(corpus, name) if given is None else given)
        if value is None:
            raise ValueError(f"{corpus!r} records no {name}; pass {name}=")
        return value

    sources = tokens_of(source, "source")
    checks.integer("the number of records", len(source), 0, checks.MAX_ID)
    if target is None:
        return (Side(sources, own("eos_id", eos_id, source)),)
    targets = tokens_of(target, "target")
    check_parallel({"source": sources, "target": targets})
    first = Side(sources, own("eos_id", eos_id, source))
    end, begin = own("eos_id", eos_id, target), own("bos_id", bos_id, target)
    return first, Side(targets, end, begin, opened=targets.delimiter == Delimiter(begin, leads=True))


def warn_of_unused_masks(sides: tuple[Side, ...]) -> None:
    """Only a target's loss mask becomes weights."""
    if sides[0].source.loss_mask is not None and (len(sides) == 1 or sides[1].source.loss_mask is None):
        log.warning(
            "%r has loss masks, but an encoder's input has no weights, so they are not used; for a document a row "
            "with its weights, use js.padded",
            sides[0].source,
        )


def losses(sides: tuple[Side, ...], entries: Array, widths: Sequence[int]) -> str:
    """In words, what goes when these records are cut to a width on each side. Widths of 0 drop them."""
    tokens, untrained = [0] * len(sides), 0
    for first in range(0, len(entries), _COUNTED):
        some = entries[first : first + _COUNTED]
        for number, (side, width) in enumerate(zip(sides, widths, strict=True)):
            starts, stops = side.bounds(some >> 2)
            needed = stops - starts - (some >> number & 1) + 1
            tokens[number] += int(np.maximum(needed - width, 0).sum())
            if number and width and side.source.loss_mask is not None:
                starts = starts[needed > width]
                counts = np.full(len(starts), width - 1)
                trained = offsets_of(side.source.trained(starts, counts))[offsets_of(counts)]
                untrained += int((np.diff(trained) == 0).sum())
    words = " and ".join(f"{n} {what}" for n, what in zip(tokens, ("source tokens", "targets"), strict=False))
    return words + (f", which leaves {untrained} with nothing but EOS to train on" if untrained else "")


def check_parallel(corpora: dict[str, Tokens]) -> None:
    (first, model), *others = corpora.items()
    for name, other in others:
        counts = [(len(model), len(other))]
        if model.documents.label and other.documents.label:  # Parts of unequal files may be equal by chance.
            counts.append((model.documents.whole.count, other.documents.whole.count))
        for one, two in counts:
            if one != two:
                raise ValueError(f"the {first} has {one} lines and the {name} {two}; they must pair up")
    for corpus in corpora.values() if others else ():
        if corpus.notes["skipped_empty"]:
            raise ValueError(f"{corpus!r} was prepared without its empty lines, which may shift the pairing")


@dataclass(frozen=True, eq=False)
class MorphemeFields:
    morphemes: Morphemes
    pad_id: int

    def spec(self, width: int) -> dict[str, Spec]:
        shape = width, self.morphemes.width
        return {"morphemes": Spec(shape, np.dtype(np.int32)), "morpheme_weights": Spec(shape, np.dtype(np.float32))}

    def __call__(self, pieces: Pieces, arrays: dict[str, Array]) -> dict[str, Array]:
        ids, weights = self.morphemes.of(arrays["inputs"], arrays["segment_ids"] > 0, self.pad_id)
        return {"morphemes": ids, "morpheme_weights": weights}


@dataclass(frozen=True, eq=False)
class AlignmentField:
    """It is computed from the target's pieces. A source that is too long is cut to the same width."""

    alignments: Alignments
    source_lengths: Array

    def spec(self, width: int) -> dict[str, Spec]:
        return {"alignments": Spec((width,), np.dtype(np.int32))}

    def __call__(self, pieces: Pieces, arrays: dict[str, Array]) -> dict[str, Array]:
        width = arrays["inputs"].shape[1]
        sources = np.minimum(self.source_lengths[pieces.record], width - 1)
        return {"alignments": self.alignments.rows(pieces.record, sources, pieces.count, width)}
