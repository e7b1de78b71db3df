"""Weights that make each word count once, however many tokens it was cut into."""

from dataclasses import dataclass

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import Pieces
from jaxstream.order.arrays import offsets_of, spread
from jaxstream.sources.fields import Spec


@dataclass(frozen=True, eq=False)
class SubwordWeights:
    """`continues[id]` says that the word goes on after that token."""

    source: Tokens
    continues: Array
    shift: int

    def spec(self, width: int) -> dict[str, Spec]:
        return {"subword_weights": Spec((width,), np.dtype(np.float32))}

    def __call__(self, pieces: Pieces, arrays: dict[str, Array]) -> dict[str, Array]:
        pieces = pieces[pieces.count > self.shift]
        out = arrays["weights"].copy()
        slots = spread(pieces.row * out.shape[1] + pieces.column, pieces.count - self.shift)[1]
        out.reshape(-1)[slots] *= self._shares(pieces.start + self.shift, pieces.count - self.shift)
        return {"subword_weights": out}

    def _shares(self, starts: Array, counts: Array) -> Array:
        """Returns 1/m for each token of these ranges, end to end, where m is the length of its whole word.

        The ranges are read with a margin, which widens until it holds both ends of every word.
        """
        source = self.source
        continues = self.continues
        margin = 16
        while True:
            lows = np.maximum(starts - margin, 0)
            highs = np.minimum(starts + counts + margin, source.count)
            tokens = source.read(lows, highs - lows)
            if len(tokens) and int(tokens.max()) >= len(continues):
                raise ValueError(f"the corpus holds the id {tokens.max()}, but the vocabulary has {len(continues)} ids")
            offsets = offsets_of(highs - lows)
            begins = np.ones(len(tokens), bool)
            begins[1:] = ~continues[tokens[:-1]]
            if source.ids["eos_id"] is not None:
                begins |= tokens == source.ids["eos_id"]
            if source.delimiter is None:
                which, cuts = source.documents.cuts(lows, highs)
                begins[offsets[which] + cuts - lows[which]] = True
            elif source.delimiter.leads:
                begins |= tokens == source.delimiter.id
            begins[offsets[:-1]] = True
            word = np.cumsum(begins) - 1
            inner = offsets[:-1] + starts - lows
            open_left = (word[inner] == word[offsets[:-1]]) & (lows > 0)
            open_right = (word[inner + counts - 1] == word[offsets[1:] - 1]) & (highs < source.count)
            if not (open_left | open_right).any():
                return 1 / np.bincount(word)[word[spread(inner, counts)[1]]]
            margin *= 4
