"""What the layouts of one corpus's tokens share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.corpus.corpus import Corpus, tokens_of
from jaxstream.corpus.stretches import HeldTokens
from jaxstream.corpus.tokens import Tokens
from jaxstream.definitions.rows import Rows
from jaxstream.gather.pieces import DATA, FILLER, Pieces, SourceUse, TokenFields
from jaxstream.gather.subwords import SubwordWeights
from jaxstream.order.arrays import digest, offsets_of
from jaxstream.pipeline.layout import MAX_SEQ_LEN, Leaf, padding_id, token_traits, without_none
from jaxstream.pipeline.node import Places, Specs
from jaxstream.pipeline.traits import Padding, Traits
from jaxstream.tokenizing.vocabulary import Vocabulary, word_continues


class MeasuredRows(Rows):
    """The `Rows` that `packed` and `padded` return, which also say what their layout cost.

    Methods such as `shuffle` return plain `Rows`, so read these figures first.

    Attributes:
        lost: What `overlong` took away. `"documents"` counts those that were truncated or dropped, and `"targets"` the
            targets that went with them. Sentence pairs also have `"source tokens"`.
    """

    def __init__(self, layout: Leaf, lost: dict[str, int]) -> None:
        super().__init__(layout)
        self._layout = layout
        self.lost = lost

    @property
    def fill(self) -> float:
        """The share of the rows' slots that are not padding, from 0 to 1.

        With `packed(block=)` it is worked out on first use, and is an estimate from a sample of 17 blocks if there are
        more than that.
        """
        return self._layout.census().fill


def token_fields_for(corpus: Corpus, seq_len: int, pad_id: int | None, subwords: Vocabulary | None) -> TokenFields:
    """Checks these arguments, and returns the fields that they ask for."""
    source = tokens_of(corpus)
    seq_len = checks.integer("seq_len", seq_len, 1, MAX_SEQ_LEN)
    if not isinstance(subwords, Vocabulary | None):
        raise TypeError(f"subwords must be the corpus's Vocabulary, not {subwords!r}")
    extras = () if subwords is None else (SubwordWeights(source, word_continues(subwords)),)
    return TokenFields(seq_len, padding_id(corpus, pad_id), extras=extras)


@dataclass(frozen=True, eq=False, repr=False)
class TokenLayout(Leaf):
    """Language-model rows from one corpus."""

    source: Tokens
    token_fields: TokenFields

    @cached_property
    def seq_len(self) -> int:
        assert self.token_fields.width is not None
        return self.token_fields.width

    def specs(self, within: range | None = None) -> Specs:
        return [self.token_fields.spec(self.seq_len)]

    @property
    def traits(self) -> Traits:
        return token_traits(self, [self.source], [self.token_fields], segmented=True, padding=Padding.ANY)

    def side_by_side(
        self, places: Places, place: Array, start: Array, pairs: Array, held_tokens: HeldTokens | None = None
    ) -> Pieces:
        """Returns pieces of so many (input, target) `pairs` from token `start`, listed row by row, left to right."""
        before = offsets_of(pairs)
        first_of_row = offsets_of(np.bincount(place))[place]
        return Pieces.of(
            SourceUse(self.source, self.token_fields, held_tokens=held_tokens),
            place=place,
            epoch=places.epoch[place],
            start=start,
            count=pairs + (pairs > 0),
            column=before[:-1] - before[first_of_row],
            slots=pairs,
            status=np.where(pairs > 0, DATA, FILLER),
        )

    def described(self, kind: str, **options: Any) -> dict[str, Any]:
        """Returns a history, with those of the options that are not None."""
        for subwords in self.token_fields.extras:
            options["subwords"] = digest(cast(SubwordWeights, subwords).continues)
        return {
            "rows": kind,
            "data": self.source,
            "tokens": self.source.count,
            "seq_len": self.seq_len,
            "pad_id": self.token_fields.pad_id,
            **without_none(options),
        }
