"""Loss masks for texts that are tokenized whole, as the model will see them.

A token is trained on if any of its text is. A cut is placed by tokenizing the text before it alone, which needs no
character offsets: tokenizers 1.0 and users' functions have none.
"""

import numpy as np

from jaxstream.order.arrays import offsets_of, spread
from jaxstream.sources.shardwriter import Chunk
from jaxstream.text.encoding import Tokenizer


def completions(tokenizer: Tokenizer, prompts: list[str], answers: list[str]) -> Chunk:
    """Each prompt and its answer as one text, with the answer trained on."""
    tokens, lengths = tokenizer.encode([tokenizer.joiner.join(pair) for pair in zip(prompts, answers, strict=True)])
    heads, head_lengths = tokenizer.encode(prompts)
    starts, head_starts = offsets_of(lengths), offsets_of(head_lengths)
    untrained = np.minimum(head_lengths, lengths)
    which, places = spread(starts[:-1], untrained)
    differs = which[tokens[places] != heads[spread(head_starts[:-1], untrained)[1]]]
    for i in np.union1d(differs, np.flatnonzero(head_lengths > lengths)).tolist():
        ids, head = tokens[starts[i] : starts[i + 1]], heads[head_starts[i] : head_starts[i + 1]]
        untrained[i] = tokenizer.overlap(ids.tolist(), head.tolist(), answers[i])[0]
    trained = np.ones(len(tokens), bool)
    trained[spread(starts[:-1], untrained)[1]] = False
    return Chunk(tokens, lengths, trained)
