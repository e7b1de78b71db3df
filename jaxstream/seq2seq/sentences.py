"""Documents as the sentences of an encoder and a decoder, for buckets and for packed pairs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.corpus.corpus import Corpus, tokens_of
from jaxstream.corpus.shard import Delimiter
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import ROLES, Extra, Pieces, TokenFields
from jaxstream.inspecting.answers import hides_tokens
from jaxstream.inspecting.pairing import check_parallel
from jaxstream.order.arrays import offsets_of
from jaxstream.order.regrouping import Regrouping
from jaxstream.pipeline.layout import padding_id
from jaxstream.sources.fields import Spec
from jaxstream.storage.indexcache import SortedIndex

_AT_ONCE = 1 << 14  # Overlong records that are measured at a time.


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
        """Returns whether each of these documents ends with EOS."""
        closed = stops > starts
        mark = self.source.delimiter
        unknown = closed
        if mark is not None and not mark.leads and mark.id == self.eos_id:
            unknown = closed & (stops == self.source.count)  # Only the very last can lack its delimiter.
        closed[unknown.copy()] = self.source.take(stops[unknown] - 1) == self.eos_id
        return closed

    def lengths(self, documents: Array) -> Array:
        starts, stops = self.bounds(documents)
        return stops - starts - self.closed(starts, stops)

    def token_fields(
        self, width: int | None, names: tuple[tuple[str, str], ...], extras: tuple[Extra, ...] = ()
    ) -> TokenFields:
        if self.source.loss_mask is not None and "weights" in dict(names):
            extras = (_EosWeights(self), *extras)
        return TokenFields(width, self.pad_id, names, self.bos_id, self.eos_id, extras)


@dataclass(frozen=True, eq=False)
class _EosWeights:
    """Gives a row's EOS the weight that the loss mask gives the document's own, if it has one."""

    side: Side

    def spec(self, width: int) -> dict[str, Spec]:
        return {"weights": Spec((width,), ROLES["weights"])}

    def __call__(self, pieces: Pieces, arrays: dict[str, Array]) -> dict[str, Array]:
        starts, stops = self.side.bounds(pieces.record)
        closed = self.side.closed(starts, stops)
        trained = self.side.source.trained(stops[closed] - 1, np.ones(closed.sum(), np.int64))
        arrays["weights"][pieces.row[closed], (pieces.column + pieces.count)[closed]] = trained
        return {"weights": arrays["weights"]}


def record_of(entries: Array) -> Array:
    """Returns the record that each entry of the index stands for."""
    return entries >> 2


def _ends_with_eos(entries: Array, side: int) -> Array:
    return (entries >> side) & 1


def _key(needed: list[Array], separate: bool) -> Array:
    return needed[0] << 32 | needed[1] if separate else np.maximum(needed[0], needed[-1])


@dataclass(frozen=True)
class _Entries:
    """Yields, for an index, each record's key, and its number with a low bit for each side that has its EOS."""

    sides: tuple[Side, ...]
    separate: bool

    def __call__(self) -> Iterator[tuple[Array, Array, list[int]]]:
        for chunks in zip(*(side.source.offset_chunks() for side in self.sides), strict=True):
            first, offsets = chunks[0]
            entries = (first + np.arange(len(offsets) - 1)) << 2
            needed = []
            for bit, (side, (_, offsets)) in enumerate(zip(self.sides, chunks, strict=True)):
                stops = offsets[1:]
                starts = side.past_bos(offsets[:-1], stops)
                closed = side.closed(starts, stops)
                needed.append(stops - starts - closed + 1)
                entries |= closed.astype(np.int64) << bit
            yield _key(needed, self.separate), entries, [sum(int(each.sum()) for each in needed)]


class SentenceLoss(NamedTuple):
    """What is lost when some records are truncated or dropped."""

    records: int
    tokens: list[int]
    """The tokens that go from each side."""
    untrained: int
    """The pairs whose cut leaves no target that its loss mask trains on."""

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
        self.sides = sides
        self._separate = separate
        key = " ".join(f"{side.source.cache_key()} {side.eos_id} {side.opened}" for side in sides)
        self._index = index = SortedIndex(
            f"{'pairs' if separate else 'widths'} {key}", _Entries(sides, separate), sides[0].source.store
        )
        self.lengths = np.stack(np.divmod(index.keys, 1 << 32)) if separate else index.keys[None]
        self.counts = index.counts
        self.slots = index.tallies[0]

    def __len__(self) -> int:
        return len(self.sides[0].source)

    def entries(self, places: Array) -> Array:
        return self._index.values[places]

    def places(self, records: Array) -> Array:
        """Returns where these records are in the index."""
        return self._index.rank(_key([side.lengths(records) + 1 for side in self.sides], self._separate), records << 2)

    def tokens(self, side: int, entries: Array, widths: Array | int) -> tuple[Array, Array]:
        """Returns where these sentences start, and how many of their tokens fit the widths beside an EOS."""
        starts, stops = self.sides[side].bounds(record_of(entries))
        return starts, np.minimum(stops - starts - _ends_with_eos(entries, side), widths - 1)

    def cut(self, over: Array, widths: Sequence[int]) -> SentenceLoss:
        """Returns what goes if the records of lengths[:, over] are cut to a width on each side. A width of 0 drops."""
        tokens = [0] * len(self.sides)
        untrained = 0
        ranking = Regrouping(self.counts, 1 - over)
        total = int(self.counts[over].sum())
        for first in range(0, total, _AT_ONCE):
            entries = self.entries(ranking.places(np.arange(first, min(first + _AT_ONCE, total))))
            for number, (side, width) in enumerate(zip(self.sides, widths, strict=False)):
                starts, counts = self.tokens(number, entries, checks.LIMIT)
                tokens[number] += int(np.maximum(counts + 1 - width, 0).sum())
                if number and width and side.source.loss_mask is not None:
                    kept = np.full((counts >= width).sum(), width - 1)
                    trained = offsets_of(side.source.trained(starts[counts >= width], kept))[offsets_of(kept)]
                    untrained += int((np.diff(trained) == 0).sum())
        return SentenceLoss(total, tokens, untrained)

    def history(self) -> dict[str, Any]:
        pads = [side.pad_id for side in self.sides]
        return {
            "data": [side.source for side in self.sides],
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
    """Returns the source, and the target if there is one, each with the ids that were given or else its own."""

    def own(name: str, given: int | None, corpus: Corpus) -> int:
        value = checks.token_id(name, getattr(corpus, name) if given is None else given)
        if value is None:
            raise ValueError(f"{corpus!r} records no {name}; pass {name}=")
        return value

    sources = tokens_of(source, "source")
    targets = None if target is None else tokens_of(target, "target")
    checks.integer("the number of records", len(source), 0, checks.MAX_ID)
    if targets is not None:
        check_parallel({"source": sources, "target": targets})
    sides = [Side(sources, padding_id(source, pad_id), own("eos_id", eos_id, source))]
    if target is not None and targets is not None:
        end = own("eos_id", eos_id, target)
        begin = own("bos_id", bos_id, target)
        added = {saved.get("starts_with_bos") and (saved["bos_id"],) for saved in targets.manifests}
        opened = targets.usual_delimiter == Delimiter(begin, leads=True) or added == {(begin,)}
        sides.append(Side(targets, padding_id(target, pad_id), end, begin, opened))
    if (targets is None or targets.loss_mask is None) and hides_tokens(sources, first_tokens=True):
        rules.refuse(
            "lost-mask",
            f"{sources!r} has loss masks, but an encoder's input has no weights, so they would be dropped; for a "
            "document a row with its weights, use js.padded",
        )
    return tuple(sides)
