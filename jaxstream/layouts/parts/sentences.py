"""Documents as the sentences of an encoder and a decoder, for buckets and for packed pairs."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.corpus.corpus import Corpus, tokens_of
from jaxstream.corpus.shard import Delimiter
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import Canvas, Extra
from jaxstream.layouts.base import padding_id
from jaxstream.layouts.parts.parallel import check_parallel
from jaxstream.order.arrays import offsets_of
from jaxstream.order.regrouping import Regrouping
from jaxstream.storage.indexcache import SortedIndex

_AT_ONCE = 1 << 14  # Overlong records that are measured at a time.

log = logging.getLogger("jaxstream")


@dataclass(frozen=True)
class Side:
    """The source or the target corpus. Lengths here never count a closing EOS, so none is added twice."""

    source: Tokens
    pad_id: int
    eos_id: int
    bos_id: int | None = None
    opened: bool = False
    """Whether BOS starts every document. It is then left off them, as the decoder's input gets its own."""

    def past_bos(self, starts: Array, stops: Array) -> Array:
        if not self.opened:
            return starts
        if self.source.delimiter is None and self.source.usual_delimiter is not None:
            return starts + (self.source.take(starts) == self.bos_id)  # A view has moved a document that lacks BOS.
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

    def canvas(self, width: int | None, names: tuple[tuple[str, str], ...], extras: tuple[Extra, ...] = ()) -> Canvas:
        return Canvas(width, self.pad_id, names, self.bos_id, self.eos_id, extras)


def _key(needed: list[Array], separate: bool) -> Array:
    return needed[0] << 32 | needed[1] if separate else np.maximum(needed[0], needed[-1])


@dataclass(frozen=True)
class _Entries:
    """Yields, for an index, each record's key, and its number with a low bit for each side that has its EOS."""

    sides: tuple[Side, ...]
    separate: bool

    def __call__(self) -> Iterator[tuple[Array, Array, list[int]]]:
        for chunks in zip(*(side.source.offset_chunks() for side in self.sides), strict=True):
            entries, needed = (chunks[0][0] + np.arange(len(chunks[0][1]) - 1)) << 2, []
            for bit, (side, (_, offsets)) in enumerate(zip(self.sides, chunks, strict=True)):
                starts, stops = side.past_bos(offsets[:-1], offsets[1:]), offsets[1:]
                closed = side.closed(starts, stops)
                needed.append(stops - starts - closed + 1)
                entries |= closed.astype(np.int64) << bit
            yield _key(needed, self.separate), entries, [sum(int(each.sum()) for each in needed)]


class Cut(NamedTuple):
    """The tokens that each side loses, and the pairs whose cut leaves no target that its loss mask trains on."""

    tokens: list[int]
    untrained: int

    def __str__(self) -> str:
        words = " and ".join(f"{n} {what}" for n, what in zip(self.tokens, ("source tokens", "targets"), strict=False))
        return words + f", which leaves {self.untrained} with nothing but EOS to train on" * (self.untrained > 0)


class Sentences:
    """The records of one or two sides, listed by length in a cached index of 8 bytes each.

    In that order, counts[i] records need lengths[:, i] slots: on each side if `separate`, or else on the longer one.
    `slots` is what they need in all. A record's entry in the index is its number times 4,
    plus a bit for each side that ends with EOS.
    """

    def __init__(self, sides: tuple[Side, ...], separate: bool) -> None:
        self.sides, self._separate = sides, separate
        key = " ".join(f"{side.source.cache_key()} {side.eos_id} {side.opened}" for side in sides)
        self._index = index = SortedIndex(
            f"{'pairs' if separate else 'widths'} {key}", _Entries(sides, separate), sides[0].source.store
        )
        self.lengths = np.stack(np.divmod(index.keys, 1 << 32)) if separate else index.keys[None]
        self.counts, self.slots = index.counts, index.tallies[0]

    def __len__(self) -> int:
        return len(self.sides[0].source)

    def entries(self, places: Array) -> Array:
        return self._index.values[places]

    def places(self, records: Array) -> Array:
        """Where these records are in the index."""
        return self._index.rank(_key([side.lengths(records) + 1 for side in self.sides], self._separate), records << 2)

    def tokens(self, side: int, entries: Array, widths: Array | int) -> tuple[Array, Array]:
        """Where these sentences start, and how many of their tokens fit the widths beside an EOS."""
        starts, stops = self.sides[side].bounds(entries >> 2)
        return starts, np.minimum(stops - starts - (entries >> side & 1), widths - 1)

    def cut(self, over: Array, widths: Sequence[int]) -> Cut:
        """What goes if the records of lengths[:, over] are cut to a width on each side. Widths of 0 drop them."""
        tokens, untrained = [0] * len(self.sides), 0
        ranking, total = Regrouping(self.counts, 1 - over), int(self.counts[over].sum())
        for first in range(0, total, _AT_ONCE):
            entries = self.entries(ranking.places(np.arange(first, min(first + _AT_ONCE, total))))
            for number, (side, width) in enumerate(zip(self.sides, widths, strict=False)):
                starts, counts = self.tokens(number, entries, checks.LIMIT)
                tokens[number] += int(np.maximum(counts + 1 - width, 0).sum())
                if number and width and side.source.loss_mask is not None:
                    kept = np.full((counts >= width).sum(), width - 1)
                    trained = offsets_of(side.source.trained(starts[counts >= width], kept))[offsets_of(kept)]
                    untrained += int((np.diff(trained) == 0).sum())
        return Cut(tokens, untrained)

    def history(self) -> dict[str, Any]:
        pads = [side.pad_id for side in self.sides]
        return {
            "data": [side.source.fingerprint for side in self.sides],
            "records": len(self),
            "eos_id": [side.eos_id for side in self.sides],
            "bos_id": self.sides[-1].bos_id,
            "pad_id": pads[0] if pads[0] == pads[-1] else pads,
        }

    def __repr__(self) -> str:
        return ", ".join(repr(side.source) for side in self.sides)


def sides_of(
    source: Corpus, target: Corpus | None, bos_id: int | None, eos_id: int | None, pad_id: Any
) -> tuple[Side, ...]:
    """The source, and the target if there is one, each with the ids that were given or else its own."""

    def own(name: str, given: int | None, corpus: Corpus) -> int:
        value = checks.token_id(name, getattr(corpus, name) if given is None else given)
        if value is None:
            raise ValueError(f"{corpus!r} records no {name}; pass {name}=")
        return value

    sources, targets = tokens_of(source, "source"), None if target is None else tokens_of(target, "target")
    checks.integer("the number of records", len(source), 0, checks.MAX_ID)
    if targets is not None:
        check_parallel({"source": sources, "target": targets})
    sides = [Side(sources, padding_id(source, pad_id), own("eos_id", eos_id, source))]
    if target is not None and targets is not None:
        end, begin = own("eos_id", eos_id, target), own("bos_id", bos_id, target)
        added = {saved.get("starts_with_bos") and (saved["bos_id"],) for _, saved in targets.notes["manifests"]}
        opened = targets.usual_delimiter == Delimiter(begin, leads=True) or added == {(begin,)}
        sides.append(Side(targets, padding_id(target, pad_id), end, begin, opened))
    if sources.loss_mask is not None and (targets is None or targets.loss_mask is None):
        log.warning(
            "%r has loss masks, but an encoder's input has no weights, so they are not used; for a document a row "
            "with its weights, use js.padded",
            sources,
        )
    return tuple(sides)
