"""The rule `cut-answers`: a row that trains on an answer must hold its prompt too.

A prompt is what a loss mask hides before an answer. A document's first token is never its own target, so a loss mask
that hides only that one makes no prompt. The checks here read a bounded part of the loss mask, however large it is.
"""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from jaxstream import rules
from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens
from jaxstream.gather.pieces import Pieces, TokenFields
from jaxstream.order.arrays import offsets_of
from jaxstream.pipeline.lengths import cut
from jaxstream.pipeline.node import Node, Places, leaves

_STRETCHES = 16  # A large corpus is sampled in so many stretches, which are evenly spaced.
_LOCAL_STRETCH = 1 << 20  # In tokens.
_REMOTE_STRETCH = 1 << 16
_MOST_ROWS = 1 << 13  # Of a stretch, however short they are.
EPOCHS = 16
"""How many epochs are tried, where the cuts fall in other places in each."""


def _stretch_of(source: Tokens) -> int:
    return _REMOTE_STRETCH if source.tape.remote else _LOCAL_STRETCH


def _stretches(count: int, length: int) -> list[range]:
    """Returns ranges of that length that cover [0, count), or that are spread evenly over it if it is long."""
    if count <= _STRETCHES * length:
        return [range(first, min(first + length, count)) for first in range(0, count, length)]
    firsts = (number * (count - length) // (_STRETCHES - 1) for number in range(_STRETCHES))
    return [range(first, first + length) for first in firsts]


def hides_tokens(source: Tokens, first_tokens: bool) -> bool:
    """Returns whether a sample of the loss mask hides any token. A document's first counts only with `first_tokens`."""
    if source.loss_mask is None:
        return False
    for stretch in _stretches(source.count, _stretch_of(source)):
        trained = source.trained(np.array([stretch.start]), np.array([len(stretch)]))
        hidden = np.flatnonzero(~trained) + stretch.start
        if len(hidden) and first_tokens:
            return True
        for some in np.array_split(hidden, -(-len(hidden) // 4096)) if len(hidden) else ():
            if (source.documents.starts(source.documents.locate(some)) < some).any():
                return True
    return False


def cut_documents(source: Tokens, starts: Array, counts: Array, unscored: Array, width: int) -> Array:
    """Returns the documents of which one of these pieces trains on an answer, and lacks some of its prompt.

    A piece's first `unscored` tokens are not trained on. It looks back one row's `width` from each piece. That is
    enough, since some cut lies so near each prompt's end.
    """
    documents = source.documents.locate(starts)
    begin, end = source.documents.bounds(documents)
    stop = np.minimum(starts + counts, end)
    inside = (begin < starts) & (starts + unscored < stop)
    documents, begin, starts, unscored, stop = (each[inside] for each in (documents, begin, starts, unscored, stop))
    if not len(documents):
        return documents
    low = np.maximum(begin, starts - width)
    trained_before = offsets_of(source.trained(low, stop - low))
    origin = offsets_of(stop - low)[:-1] - low

    def trained(first: Array, last: Array) -> Array:
        return trained_before[origin + last] - trained_before[origin + first]

    past_first = np.maximum(low, begin + 1)
    loses_prompt = (trained(low, starts) < starts - low) & (trained(past_first, starts + 1) < starts + 1 - past_first)
    return documents[loses_prompt & (trained(starts + unscored, stop) > 0)]


def refuse_cut(source: Tokens, documents: Array, cause: str, remedy: str) -> None:
    """Refuses the rows if there are any `documents`, which `cause` would cut."""
    if len(documents):
        number = source.numbered(documents[:1])[0]
        reason = f"{cause} would cut answers from their prompts, as in document {number} of {source!r}; {remedy}"
        rules.refuse("cut-answers", reason)


def refuse_prompts(source: Tokens, cause: str, remedy: str) -> None:
    """Refuses a source with prompts, where `cause` is sure to cut some of them sooner or later."""
    if rules.applies("cut-answers") and hides_tokens(source, first_tokens=False):
        rules.refuse("cut-answers", f"{cause} would cut some answers of {source!r} from their prompts; {remedy}")


def _corpus_to_check(leaf: Node) -> Tokens | None:
    source = leaf.traits.corpora[0]
    return source if source.loss_mask is not None and rules.applies("cut-answers") else None


def _rows_at_once(source: Tokens, width: int) -> int:
    return min(max(_stretch_of(source) // width, 1), _MOST_ROWS)


def sampled_rows(source: Tokens, rows: int, width: int) -> list[range]:
    """Returns runs that cover so many rows of `width` slots, or a bounded number that are spread evenly over them."""
    return _stretches(rows, _rows_at_once(source, width))


def is_sampled(leaf: Node, width: int) -> bool:
    """Returns whether the leaf has too many rows for `check_answers_whole` to look at them all."""
    return leaf.end > _STRETCHES * _rows_at_once(leaf.traits.corpora[0], width)


def _sample(leaf: Node, width: int, epochs: int) -> Iterator[Pieces]:
    at_once = _rows_at_once(leaf.traits.corpora[0], width)
    epochs = min(epochs, max(_STRETCHES * at_once // max(leaf.end, 1), 1))
    for stretch in _stretches(leaf.end * epochs, at_once):
        epoch, position = np.divmod(np.arange(stretch.start, stretch.stop), leaf.end)
        yield leaf.plan(Places(position, epoch, epoch))


def _check_pieces(source: Tokens, pieces: Pieces, width: int, cause: str, remedy: str) -> None:
    shift = cast(TokenFields, pieces.uses[0].token_fields).shift
    pieces = pieces[pieces.count > shift]
    if len(pieces):
        found = cut_documents(source, pieces.start, pieces.count, pieces.unscored + shift, width)
        refuse_cut(source, found, cause, remedy)


def check_answers_whole(leaf: Node, width: int, epochs: int, cause: str, remedy: str) -> None:
    """Refuses a layout of rows of `width` slots if it cuts an answer from its prompt in one of its first `epochs`."""
    source = _corpus_to_check(leaf)
    if source is not None:
        for pieces in _sample(leaf, width, epochs):
            _check_pieces(source, pieces, width, cause, remedy)


def check_answers_fit(rows: Node, width: int, lengths: Sequence[int]) -> None:
    """Refuses to cut rows of `width` slots into ones of these `lengths`, if that parts an answer from its prompt."""
    shorter = sorted(set(lengths) - {width})
    remedy = "pack the conversations at each length, and bring them in with then()"
    for leaf in leaves(rows) if shorter else ():
        source = _corpus_to_check(leaf)
        if source is not None and leaf.traits.raw:
            refuse_prompts(source, f"seq_len={shorter[0]}", remedy)
        elif source is not None:
            for pieces in _sample(leaf, width, EPOCHS):
                for length in shorter:
                    parts, _ = cut(pieces, np.full(len(pieces), length))
                    _check_pieces(source, parts, width, f"seq_len={length}", remedy)
