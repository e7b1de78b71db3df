"""Making views of corpora, and comparing them: `select`, random splits and `concat`."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.corpus.tokens import Tokens, clashing_tokenizers
from jaxstream.corpus.views import Joined, Selection
from jaxstream.order.arrays import offsets_of
from jaxstream.order.hashing import keyed
from jaxstream.order.permutation import permute
from jaxstream.order.shares import split_ranges

_CHUNK = 1 << 15  # Documents at a time: the working arrays stay in cache, and add little to the view's own size.

log = logging.getLogger("jaxstream")


def _spans(count: int) -> Iterator[slice]:
    return (slice(first, min(first + _CHUNK, count)) for first in range(0, count, _CHUNK))


def _numbers(tokens: Tokens, first: int = 0) -> Iterator[Array]:
    """The whole corpus's numbers of all these documents, plus `first`."""
    return (tokens.documents.in_whole(np.arange(span.start, span.stop)) + first for span in _spans(len(tokens)))


def lengths_of(tokens: Tokens) -> Array:
    lengths = np.empty(len(tokens), np.int64)
    for span in _spans(len(tokens)):
        lengths[span] = np.diff(tokens.documents.starts(np.arange(span.start, span.stop + 1)))
    return lengths


def _masked(tokens: Tokens, mask: Array) -> Tokens:
    chunks = (tokens.documents.in_whole(np.flatnonzero(mask[span]) + span.start) for span in _spans(len(mask)))
    return tokens.view(int(np.count_nonzero(mask)), chunks)


def _indices_or_mask(given: Any) -> range | Array:
    if isinstance(given, range):
        return given
    if isinstance(given, set | frozenset):
        raise TypeError("a set has no order, and the documents need one; pass sorted(indices)")
    if isinstance(given, slice):
        raise TypeError(f"select takes indices or a mask, not a slice; pass range(len(corpus))[...] for {given}")
    if np.ma.is_masked(given):
        raise ValueError("the selection has masked entries; fill them first, as in selection.filled(False)")
    array = np.asarray(list(given) if isinstance(given, Iterator) else given)
    if array.ndim == 0:
        raise TypeError(f"select takes a flat list of indices or a mask, not {given!r:.60}")
    if array.ndim > 1:
        raise ValueError(f"select takes a flat list of indices or a mask, not an array of shape {array.shape}")
    if len(array) and array.dtype.kind not in "biu":
        raise TypeError(
            f"select takes integer indices or a mask of booleans, not values of type {array.dtype}; "
            "to select by a score, compare it, as in scores > 0.5"
        )
    return array


def selected(tokens: Tokens, given: Any) -> Tokens:
    """The view that holds the documents with these indices, or those for which a mask is true."""
    listed = _indices_or_mask(given)
    if isinstance(listed, np.ndarray) and listed.dtype == bool:
        if len(listed) != len(tokens):
            raise ValueError(
                f"the mask has {len(listed)} entries, but there are {len(tokens)} documents; give one each"
            )
        view = _masked(tokens, listed)
    else:
        chunks = (checks.indices("the selected documents", listed[span], len(tokens)) for span in _spans(len(listed)))
        view = tokens.view(len(listed), map(tokens.documents.in_whole, chunks))
        if len(listed) == len(tokens) > 2 and np.max(listed) == 1:
            log.warning("the selection is read as indices, though all are 0 or 1; for a mask, pass selection != 0")
    if not len(view):
        raise ValueError(f"the selection leaves none of the {len(tokens)} documents; keep at least one")
    return view


def random_parts(tokens: Tokens, weights: Iterable[float], seed: int) -> list[Tokens]:
    """A document's part follows from the seed, its place and the number of documents, and from nothing else."""
    count, copies = len(tokens), None
    if isinstance(tokens.documents, Selection) and not tokens.documents.ascending:
        # The copies of a document go where its first does, or it could be both trained on and held out.
        _, first, which = np.unique(tokens.documents.numbers, return_index=True, return_inverse=True)
        count, copies = len(first), np.argsort(np.argsort(first))[which]
    ranges, key = split_ranges(count, weights), keyed(seed, "document split")
    ends, parts = [part.stop for part in ranges], np.empty(count, np.min_scalar_type(len(ranges)))
    for span in _spans(count):
        parts[span] = np.searchsorted(ends, permute(np.arange(span.start, span.stop), count, key), "right")
    parts = parts if copies is None else parts[copies]
    views = [_masked(tokens, parts == number) for number in range(len(ranges))]
    for number, view in enumerate(views):
        view.draws = (*tokens.draws, f"part {number} of a split of {list(map(len, ranges))} with seed={seed}")
    return views


def joined(parts: Sequence[Tokens]) -> Tokens:
    """The documents of all these, in turn. Their whole corpus is the distinct corpora behind them, end to end."""
    if clash := clashing_tokenizers((f"part {number}", part) for number, part in enumerate(parts)):
        log.warning(clash)
    listed = [member for part in parts for member in part.members]
    members = {member.key: member for member in listed}
    whole = _whole_of(list(members.values())) if len(members) > 1 else listed[0]
    if len(listed) == len(members) and all(part is part.whole for part in parts):
        return whole
    firsts = dict(zip(members, offsets_of(list(map(len, members.values()))).tolist(), strict=False))

    def renumbered(part: Tokens) -> Iterator[Array]:
        own = offsets_of(list(map(len, part.members)))[:-1]
        moves = np.array([firsts[member.key] for member in part.members]) - own
        return (numbers + moves[own.searchsorted(numbers, "right") - 1] for numbers in _numbers(part))

    view = whole.view(sum(map(len, parts)), chain.from_iterable(map(renumbered, parts)))
    view.draws = tuple(draw for part in parts for draw in part.draws)
    return view


def _whole_of(members: list[Tokens]) -> Tokens:
    ids = {}
    for name in members[0].ids:
        known = {member.ids[name]: member for member in members if member.ids[name] is not None}
        if len(known) > 1:
            (one, first), (two, second), *_ = known.items()
            raise ValueError(f"{name} is {one} in {first!r} and {two} in {second!r}; concat their rows instead")
        ids[name] = next(iter(known), None)
    masked = {member.loss_mask is not None: member for member in members if member.shards}
    if len(masked) > 1:
        raise ValueError(f"{masked[True]!r} has a loss mask and {masked[False]!r} does not; concat their rows instead")
    notes = {
        **members[0].notes,
        "manifests": [entry for member in members for entry in member.notes["manifests"]],
        "skipped_empty": any(member.notes["skipped_empty"] for member in members),
    }
    name, shards = f"{members[0].name} and {len(members) - 1} more", [s for member in members for s in member.shards]
    return Tokens(name, shards, ids, notes, Joined([member.documents for member in members]), members)


def holdings(tokens: Tokens) -> dict[Hashable, range | Array]:
    """For each corpus behind these documents, the numbers of those that come from it."""
    if tokens is tokens.whole:
        return {member.key: range(checks.LIMIT) for member in tokens.members}  # Counting them could take a scan.
    held: dict[Hashable, range | Array] = {}
    edges = offsets_of(list(map(len, tokens.members))).tolist()
    for member, first, stop in zip(tokens.members, edges, edges[1:], strict=False):
        if isinstance(tokens.documents, Selection):
            numbers = tokens.documents.numbers
            held[member.key] = numbers[(numbers >= first) & (numbers < stop)] - first
        else:
            start = int(tokens.documents.in_whole(np.zeros(1, np.int64))[0])
            held[member.key] = range(max(start, first) - first, min(start + len(tokens), stop) - first)
    return held


def overlap(one: range | Array, other: range | Array) -> bool:
    if isinstance(one, range) and isinstance(other, range):
        return max(one.start, other.start) < min(one.stop, other.stop)
    one, other = (other, one) if isinstance(one, range) else (one, other)
    numbers = np.asarray(one, np.int64)
    shared = (numbers >= other.start) & (numbers < other.stop) if isinstance(other, range) else np.isin(numbers, other)
    return bool(shared.any())


def check_selected_alike(corpora: Mapping[str, Tokens]) -> None:
    """For parallel corpora of one length. Views of one corpus may differ, as its odd and even documents do."""
    (first, model), *others = corpora.items()
    for name, other in others:
        if not (model.renumbered or other.renumbered) or model.whole.key == other.whole.key:
            continue
        if all(map(np.array_equal, _numbers(model), _numbers(other))):
            continue
        if model.draws != other.draws:
            one, two = (" and ".join(side.draws) or "not split at random" for side in (model, other))
            raise ValueError(
                f"the {first} is {one}, but the {name} is {two}; split both with the same seed and weights"
            )
        log.warning(
            "the %s and the %s hold different lines of their corpora; if those are parallel, select both alike",
            first,
            name,
        )
