"""Weights that make each word count once, however many pieces it was cut into."""

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.arrays import offsets_of, spread
from jaxstream.sources.corpus import Corpus
from jaxstream.storage.tape import Ranges


def piece_weights(corpus: Corpus, continues: Array, starts: Array, counts: Array) -> Array:
    """1/m for each token of these ranges, end to end, where m is the length of the token's whole word.

    `continues[id]` says that the word goes on after that piece. The ranges are read with a margin, which
    widens until it holds both ends of every word.
    """
    first, end, margin = corpus._tokens.start, corpus._tokens.stop, 16
    while True:
        lows, highs = np.maximum(starts - margin, first), np.minimum(starts + counts + margin, end)
        tokens = corpus._tape.join(Ranges(corpus._tape, lows, highs - lows).views(0, len(lows)))
        if len(tokens) and int(tokens.max()) >= len(continues):
            raise ValueError(f"the corpus holds the id {tokens.max()}, but the vocabulary has {len(continues)} ids")
        offsets = offsets_of(highs - lows)
        begins = np.ones(len(tokens), bool)
        begins[1:] = ~continues[tokens[:-1]]
        if corpus.eos_id is not None:
            begins |= tokens == corpus.eos_id
        if corpus._delimiter is None:
            which, cuts = corpus._documents.cuts(lows, highs)
            begins[offsets[which] + cuts - lows[which]] = True
        elif corpus._delimiter.leads:
            begins |= tokens == corpus._delimiter.id
        begins[offsets[:-1]] = True
        word = np.cumsum(begins) - 1
        inner = offsets[:-1] + starts - lows
        open_left = (word[inner] == word[offsets[:-1]]) & (lows > first)
        open_right = (word[inner + counts - 1] == word[offsets[1:] - 1]) & (highs < end)
        if not (open_left | open_right).any():
            return 1 / np.bincount(word)[word[spread(inner, counts)[1]]]
        margin *= 4
