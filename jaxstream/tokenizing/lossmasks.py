"""Loss masks for texts that are tokenized whole, as the model will see them.

A token is trained on if any of its text is. A cut is placed by tokenizing the text before it alone, which needs no
character offsets: tokenizers 1.0 and users' functions have none.
"""

import bisect
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.corpus.shardwriter import Chunk
from jaxstream.order.arrays import offsets_of, spread
from jaxstream.tokenizing.encoding import Tokenizer


@dataclass(frozen=True)
class Rendered:
    """A text as its parts (text, marker, text, ...), and the ranges of its characters that are trained on.

    `escaped` is a special token that the record holds and that stays text, if there is one.
    """

    parts: list[str]
    spans: list[tuple[int, int]]
    escaped: str


class LostMarker(Exception):
    """The tokenizer did not give one id for each marker of the document whose number is the argument."""


def completions(tokenizer: Tokenizer, prompts: list[str], answers: list[str]) -> Chunk:
    """Tokenizes each prompt and its answer as one text, of which the answer is trained on."""
    tokens, lengths = tokenizer.encode([tokenizer.joiner.join(pair) for pair in zip(prompts, answers, strict=True)])
    heads, head_lengths = tokenizer.encode(prompts)
    starts = offsets_of(lengths)
    head_starts = offsets_of(head_lengths)
    untrained = np.minimum(head_lengths, lengths)
    which, places = spread(starts[:-1], untrained)
    differs = which[tokens[places] != heads[spread(head_starts[:-1], untrained)[1]]]
    for i in np.union1d(differs, np.flatnonzero(head_lengths > lengths)).tolist():
        ids = tokens[starts[i] : starts[i + 1]]
        head = heads[head_starts[i] : head_starts[i + 1]]
        untrained[i] = tokenizer.overlap(ids.tolist(), head.tolist(), answers[i])[0]
    trained = np.ones(len(tokens), bool)
    trained[spread(starts[:-1], untrained)[1]] = False
    return Chunk(tokens, lengths, trained)


def conversations(tokenizer: Tokenizer, documents: list[Rendered]) -> Chunk:
    """Each marker is one token, whose place is known, so a cut needs only the text since the marker before it."""
    tokens, lengths, markers = tokenizer.encode_parts([document.parts for document in documents])
    starts = offsets_of(lengths)
    firsts = np.searchsorted(markers, starts)
    lost = np.flatnonzero(np.diff(firsts) != [len(document.parts) // 2 for document in documents])
    if len(lost):
        raise LostMarker(int(lost[0]))
    places: list[int] = []
    inside: list[_InnerCut] = []
    marker_places = markers.tolist()
    bounds = starts.tolist()
    first_markers = firsts.tolist()
    for number, document in enumerate(documents):
        parts = document.parts
        offsets = [0, *itertools.accumulate(map(len, parts))]
        # Part k has tokens edges[k] to edges[k + 1].
        own = marker_places[first_markers[number] : first_markers[number + 1]]
        edges = [bounds[number], *(place + step for place in own for step in (0, 1)), bounds[number + 1]]
        for cut in itertools.chain.from_iterable(document.spans):
            part = bisect.bisect_right(offsets, cut) - 1
            into = cut - offsets[part]
            if into and part % 2 == 0:
                head = ("", parts[part - 1], parts[part][:into]) if part else (parts[0][:into],)
                inside.append(_InnerCut(len(places), head, parts[part], edges[part], edges[part + 1]))
            ends_span = len(places) % 2 == 1
            places.append(edges[part + 1] if into and ends_span else edges[part])
    _place(tokenizer, tokens, inside, places)
    trained = np.zeros(len(tokens), bool)
    for begin, end in zip(places[::2], places[1::2], strict=True):
        trained[begin:end] = True
    return Chunk(tokens, lengths, trained)


class _InnerCut(NamedTuple):
    """A cut inside `text`, which has tokens [start, stop). `head` is its parts from the marker before to the cut."""

    number: int
    head: tuple[str, ...]
    text: str
    start: int
    stop: int


def _place(tokenizer: Tokenizer, tokens: Array, cuts: list[_InnerCut], places: list[int]) -> None:
    """Even places begin a span and odd ones end it, so a token that straddles either falls inside."""
    distinct = list(dict.fromkeys(cut.head for cut in cuts))  # Mostly one: the assistant's header.
    ids, lengths, _ = tokenizer.encode_parts([list(head) for head in distinct])
    ends = np.cumsum(lengths).tolist()
    heads = {head: ids[a + len(head) // 2 : b].tolist() for head, a, b in zip(distinct, [0, *ends], ends, strict=False)}
    for cut in cuts:
        head = heads[cut.head]
        count = len(head)
        if tokens[cut.start : min(cut.start + count, cut.stop)].tolist() != head:
            rest = cut.text[len(cut.head[-1]) :]
            count = tokenizer.overlap(tokens[cut.start : cut.stop].tolist(), head, rest)[cut.number % 2]
        places[cut.number] = cut.start + count
