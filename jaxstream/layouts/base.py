"""What the layouts of one corpus's tokens share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.corpus.corpus import Corpus, tokens_of
from jaxstream.corpus.stretches import HeldTokens
from jaxstream.corpus.tokens import Tokens
from jaxstream.definitions.rows import Rows
from jaxstream.gather.pieces import DATA, FILLER, Extra, Pieces, SourceUse, TokenFields
from jaxstream.gather.subwords import SubwordWeights
from jaxstream.layouts.segments import SegmentBound, SegmentDocuments
from jaxstream.order.arrays import digest, offsets_of
from jaxstream.pipeline.layout import MAX_SEQ_LEN, Layout, Leaf, padding_id, token_traits, without_none
from jaxstream.pipeline.node import Places, Specs
from jaxstream.pipeline.traits import Padding, Traits
from jaxstream.tokenizing.vocabulary import Vocabulary, word_continues

_UNSHIFTED = ("targets", "tokens"), *((role, role) for role in ("weights", "segment_ids", "positions"))


class MeasuredRows(Rows):
    """The `Rows` that `windows`, `packed`, `padded` and `packed_records` return, which say what their layout cost.

    Methods such as `shuffle` return plain `Rows`, so read these figures first.

    Attributes:
        lost: What `overlong` took away. `"documents"` counts those that were truncated or dropped, and `"targets"` the
            targets that went with them. Sentence pairs also have `"source tokens"`. Windows and blocks with
            `max_segments` also have `"documents merged"`: how many in an epoch share a segment with the one before.
            For a large corpus, that is an estimate from 16 stretches of it. For a stream it is empty, and the first
            loss is logged.
    """

    def __init__(self, layout: Layout, lost: dict[str, int]) -> None:
        super().__init__(layout)
        self._layout = layout
        self.lost = lost

    @property
    def fill(self) -> float:
        """The share of the rows' slots that are neither padding nor an overlap, from 0 to 1.

        With `packed(block=)` it is worked out on first use, and is an estimate from a sample of 17 blocks if there are
        more than that. For a stream it is that of one block.
        """
        return self._layout.census().fill


def document_fields(corpus: Corpus, width: int, pad_id: int | None, shift: bool) -> TokenFields:
    """Returns the fields of rows of this corpus's documents, with `inputs` and `targets` or with `tokens` alone."""
    pad_id = padding_id(corpus, pad_id)
    if checks.flag("shift", shift):
        return TokenFields(width, pad_id)
    # After a leading id, each token is the target of its own slot. That id is in no field, and must start no segment.
    delimiter = tokens_of(corpus).delimiter
    leading_id = int(delimiter is not None and delimiter.id == 0)
    return TokenFields(width, pad_id, _UNSHIFTED, leading_id)


def token_fields_for(
    corpus: Corpus,
    seq_len: int,
    pad_id: int | None,
    subwords: Vocabulary | None,
    *,
    shift: bool = True,
    merge_after: int | None = None,
    documents: int | None = None,
) -> TokenFields:
    """Checks these arguments, and returns the fields that they ask for.

    A row's segments after the `merge_after`-th become part of that one. `documents` is the width of that field.
    """
    source = tokens_of(corpus)
    fields = document_fields(corpus, checks.integer("seq_len", seq_len, 1, MAX_SEQ_LEN), pad_id, shift)
    if not isinstance(subwords, Vocabulary | None):
        raise TypeError(f"subwords must be the corpus's Vocabulary, not {subwords!r}")
    extras: list[Extra] = []
    if subwords is not None:
        extras.append(SubwordWeights(source, word_continues(subwords), fields.shift))
    if merge_after is not None:
        extras.append(SegmentBound(merge_after))
    if documents is not None:
        extras.append(SegmentDocuments(source, documents))
    return replace(fields, extras=tuple(extras))


@dataclass(frozen=True, eq=False, repr=False)
class TokenLayout(Leaf):
    """Language-model rows from one corpus."""

    source: Tokens
    token_fields: TokenFields

    @cached_property
    def seq_len(self) -> int:
        assert self.token_fields.width is not None
        return self.token_fields.width

    @cached_property
    def shift(self) -> int:
        """How many more tokens than slots a piece has: 1, or 0 under `shift=False`."""
        return self.token_fields.shift

    @cached_property
    def _extra_fields(self) -> dict[str, Extra]:
        return {name: extra for extra in self.token_fields.extras for name in extra.spec(self.seq_len)}

    @cached_property
    def merge_after(self) -> int | None:
        """The `max_segments` that a row keeps to by merging its surplus segments, if it does."""
        bound = self._extra_fields.get("segment_ids")
        return None if bound is None else cast(SegmentBound, bound).most

    def specs(self, within: range | None = None) -> Specs:
        return [self.token_fields.spec(self.seq_len)]

    @property
    def traits(self) -> Traits:
        filler = self.token_fields.filler | ({"documents": -1} if "documents" in self._extra_fields else {})
        return token_traits(
            self, [self.source], [self.token_fields], filler=filler, segmented=True, padding=Padding.ANY
        )

    def side_by_side(
        self, places: Places, place: Array, start: Array, pairs: Array, held_tokens: HeldTokens | None = None
    ) -> Pieces:
        """Returns pieces of so many slots, `pairs`, from token `start`, listed row by row, left to right."""
        before = offsets_of(pairs)
        first_of_row = offsets_of(np.bincount(place))[place]
        return Pieces.of(
            SourceUse(self.source, self.token_fields, held_tokens=held_tokens),
            place=place,
            epoch=places.epoch[place],
            start=start,
            count=pairs + self.shift * (pairs > 0),
            column=before[:-1] - before[first_of_row],
            slots=pairs,
            status=np.where(pairs > 0, DATA, FILLER),
        )

    @property
    def field_options(self) -> dict[str, Any]:
        """The options that the fields show to have been given, other than `pad_id` and `subwords`."""
        documents = "documents" in self._extra_fields or None
        shift = None if self.shift else False
        return without_none({"max_segments": self.merge_after, "documents": documents, "shift": shift})

    def described(self, kind: str, **options: Any) -> dict[str, Any]:
        """Returns a history, with those of the options that are not None."""
        if "subword_weights" in self._extra_fields:
            options["subwords"] = digest(cast(SubwordWeights, self._extra_fields["subword_weights"]).continues)
        return {
            "rows": kind,
            "data": self.source,
            "tokens": self.source.count,
            "seq_len": self.seq_len,
            "pad_id": self.token_fields.pad_id,
            **without_none(options),
            **self.field_options,
        }


def as_arguments(options: dict[str, Any]) -> str:
    """Returns those of the options that are not None as they follow other arguments in a call, for a repr."""
    return "".join(f", {name}={value!r}" for name, value in without_none(options).items())
