"""Makes views of corpora, for `select`, random splits and `concat`, and compares them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.corpus.offsets import ConcatenatedOffsets, chunks
from jaxstream.corpus.remaining import RemainingOffsets
from jaxstream.corpus.tokens import Tokens, clashing_tokenizers
from jaxstream.order.arrays import offsets_of
from jaxstream.order.hashing import keyed
from jaxstream.order.permutation import permute
from jaxstream.order.shares import split_ranges
from jaxstream.saved import corpora

MAX_NESTING = 200
"""Each `concat` goes through all that the earlier ones joined, so a chain of them takes quadratic time."""

_LARGE_PART = 0.75  # Past this share of the documents, it takes less memory to list the others.
_MANY_FLAGS = 16  # This many zeros and ones are meant as booleans, even if they are for a corpus of another length.


def _numbers(tokens: Tokens) -> Iterator[Array]:
    """Yields the whole corpus's numbers of all these documents, a chunk at a time."""
    return map(tokens.documents.in_whole, chunks(len(tokens)))


def _spans(count: int) -> Iterator[slice]:
    return (slice(int(chunk[0]), int(chunk[-1]) + 1) for chunk in chunks(count))


def lengths_of(tokens: Tokens) -> Array:
    lengths = np.empty(len(tokens), np.int64)
    for span in _spans(len(tokens)):
        lengths[span] = np.diff(tokens.documents.starts(np.arange(span.start, span.stop + 1)))
    return lengths


def _where_true(tokens: Tokens, booleans: Array) -> Tokens:
    chosen = (np.flatnonzero(booleans[span]) + span.start for span in _spans(len(booleans)))
    return tokens.view(tokens.documents.select(int(np.count_nonzero(booleans)), chosen))


def _indices_or_booleans(given: Any) -> range | Array:
    if isinstance(given, range):
        return given
    if isinstance(given, set | frozenset):
        raise TypeError("a set has no order, and the documents need one; pass sorted(indices)")
    if isinstance(given, slice):
        raise TypeError(f"select takes indices or booleans, not a slice; pass range(len(corpus))[...] for {given}")
    if np.ma.is_masked(given):
        raise ValueError("the selection has masked entries; fill them first, as in selection.filled(False)")
    array = np.asarray(list(given) if isinstance(given, Iterator) else given)
    if array.ndim == 0:
        raise TypeError(f"select takes a flat list of indices or booleans, not {given!r:.60}")
    if array.ndim > 1:
        raise ValueError(f"select takes a flat list of indices or booleans, not an array of shape {array.shape}")
    if len(array) and array.dtype.kind not in "biu":
        raise TypeError(
            f"select takes integer indices or booleans, not values of type {array.dtype}; "
            "to select by a score, compare it, as in scores > 0.5"
        )
    return array


def _look_like_booleans(indices: range | Array, count: int) -> bool:
    """Returns whether integers are more likely a flag for each of `count` documents than numbers of documents."""
    if isinstance(indices, range) or len(indices) < 2 or indices.min() < 0 or indices.max() > 1:
        return False
    has_both = indices.min() < indices.max()
    if len(indices) == count:
        return count > 2 or not has_both  # [1, 0] is just another order of two documents.
    return bool(has_both) and min(len(indices), count) >= _MANY_FLAGS


def selected(tokens: Tokens, given: Any) -> Tokens:
    """Returns the view that holds the documents with these indices, or those whose boolean is true."""
    listed = _indices_or_booleans(given)
    count = len(tokens)
    if isinstance(listed, np.ndarray) and listed.dtype == bool:
        if len(listed) != count:
            raise ValueError(f"select got {len(listed)} booleans, but there are {count} documents; give one each")
        view = _where_true(tokens, listed)
    else:
        if _look_like_booleans(listed, count):
            rules.refuse(
                "mask-as-indices",
                f"all {len(listed)} values of the selection are 0 or 1, so it would repeat the first two of the "
                f"{count} documents; if they are flags, pass booleans, as in np.asarray(selection) != 0",
            )
        chosen = (checks.indices("the selected documents", listed[span], count) for span in _spans(len(listed)))
        view = tokens.view(tokens.documents.select(len(listed), chosen))
    if not len(view):
        raise ValueError(f"the selection leaves none of the {count} documents; select at least one")
    return view


def parts_of(tokens: Tokens, weights: Iterable[float], seed: int | None) -> list[Tokens]:
    """Returns the parts of a split, which are runs of documents if there is no seed."""
    opened = Counter(shard.tokens.url for shard in tokens.shards if shard.tokens.count and not shard.columns)
    for url, times in opened.most_common(1):
        if times > 1:
            rules.refuse(
                "leak",
                f"{url} was opened {times} times, so its documents could be both trained on and held out; open it "
                "once, split the corpus, and then repeat the training part with concat",
            )
    if seed is not None:
        return _random_parts(tokens, weights, seed)
    parts = [tokens.view(tokens.documents.slice(part)) for part in split_ranges(len(tokens), weights)]
    if not tokens.documents.ascending and rules.applies("leak"):
        distinct = np.concatenate([np.unique(part.documents.numbers) for part in parts])
        if len(np.unique(distinct)) < len(distinct):
            rules.refuse(
                "leak",
                "this corpus repeats documents, and the copies of one would fall in different parts; split it "
                "before you repeat them, or give a seed, which keeps the copies of a document together",
            )
    return parts


def _random_parts(tokens: Tokens, weights: Iterable[float], seed: int) -> list[Tokens]:
    """A document's part follows from the seed, its place and the number of documents, and from nothing else."""
    key = keyed(seed, corpora.RANDOM_SPLIT)
    if tokens.documents.ascending:
        ranges = split_ranges(len(tokens), weights)
        views = _drawn_parts(tokens, ranges, key)
    else:
        # The copies of a document go where its first does, or it could be both trained on and held out.
        _, first, which = np.unique(tokens.documents.numbers, return_index=True, return_inverse=True)
        ranges = split_ranges(len(first), weights)
        ranks = permute(np.argsort(np.argsort(first)), len(first), key)[which]
        views = [_where_true(tokens, (ranks >= part.start) & (ranks < part.stop)) for part in ranges]
    for number, view in enumerate(views):
        view.draws = (*tokens.draws, f"part {number} of a split of {list(map(len, ranges))} with seed={seed}")
    return views


def _drawn_parts(tokens: Tokens, ranges: list[range], key: Array) -> list[Tokens]:
    """Returns the documents whose ranks in a permutation lie in each range. A large part is just the rest."""
    count = len(tokens)
    listed = {}
    for part in ranges:
        if len(part) <= _LARGE_PART * count:
            members = np.empty(len(part), np.int64)
            for chunk in chunks(len(part)):
                members[chunk] = permute(chunk + part.start, count, key, inverse=True)
            members.sort()
            listed[part] = members
    views = []
    for part in ranges:
        if part in listed:
            documents = tokens.documents.select(len(part), (listed[part][span] for span in _spans(len(part))))
        elif len(part) < count:
            documents = RemainingOffsets(tokens.documents, np.sort(np.concatenate(list(listed.values()))))
        else:
            documents = tokens.documents.select(count, chunks(count))
        views.append(tokens.view(documents))
    return views


def joined(parts: Sequence[Tokens]) -> Tokens:
    """Returns the documents of all these in turn. Their whole corpus is the distinct ones behind them, end to end."""
    nesting = max(part.nesting for part in parts) + 1
    if nesting > MAX_NESTING:
        raise ValueError(
            f"calls of concat are nested more than {MAX_NESTING} deep, and each goes through all the corpora before "
            "it; collect the corpora in a list, and concat them once"
        )
    if rules.applies("tokenizers"):
        clash = clashing_tokenizers((f"part {number}", part) for number, part in enumerate(parts))
        if clash:
            rules.refuse("tokenizers", clash)
    listed = [member for part in parts for member in part.members]
    members = {member.key: member for member in listed}
    whole = _whole_of(list(members.values())) if len(members) > 1 else listed[0]
    if len(listed) == len(members) and all(part is part.whole for part in parts):
        if len(members) > 1:
            whole.nesting = nesting
        return whole
    firsts = dict(zip(members, offsets_of(list(map(len, members.values()))).tolist(), strict=False))

    def renumbered(part: Tokens) -> Iterator[Array]:
        own = offsets_of(list(map(len, part.members)))[:-1]
        moves = np.array([firsts[member.key] for member in part.members]) - own
        return (numbers + moves[own.searchsorted(numbers, "right") - 1] for numbers in _numbers(part))

    view = whole.view(whole.documents.select(sum(map(len, parts)), chain.from_iterable(map(renumbered, parts))))
    view.draws = tuple(draw for part in parts for draw in part.draws)
    view.nesting = nesting
    return view


def _whole_of(members: list[Tokens]) -> Tokens:
    ids = {}
    for name in members[0].ids:
        known = {member.ids[name]: member for member in members if member.ids[name] is not None}
        if len(known) > 1:
            (one, first), (two, second), *_ = known.items()
            raise ValueError(f"{name} is {one} in {first!r} and {two} in {second!r}; concat their rows instead")
        ids[name] = next(iter(known), None)
    by_loss_mask = {member.loss_mask is not None: member for member in members if member.shards}
    if len(by_loss_mask) > 1:
        raise ValueError(
            f"{by_loss_mask[True]!r} has a loss mask and {by_loss_mask[False]!r} does not; concat their rows instead"
        )
    label = corpora.concatenation_label(offsets_of([member.count for member in members]))
    return Tokens(
        f"{members[0].name} and {len(members) - 1} more",
        [shard for member in members for shard in member.shards],
        ids,
        members[0].store,
        ConcatenatedOffsets([member.documents for member in members], label=label),
        folders=[folder for member in members for folder in member.folders],
        members=members,
    )


def share_documents(one: Tokens, other: Tokens) -> bool:
    """Returns whether two corpora or views hold any document of the same files. It goes through the smaller one."""
    if one is one.whole and other is other.whole:  # Counting their documents could take a scan.
        return not {member.key for member in one.members}.isdisjoint(member.key for member in other.members)
    if one.whole.key == other.whole.key and not (one.renumbered or other.renumbered):
        runs = [one.documents.numbers, other.documents.numbers]
        return all(map(len, runs)) and max(run[0] for run in runs) <= min(run[-1] for run in runs)
    if len(one) > len(other):
        one, other = other, one
    ours = offsets_of(list(map(len, one.members)))[:-1]
    theirs = dict(
        zip([member.key for member in other.members], offsets_of(list(map(len, other.members))), strict=False)
    )
    firsts = np.array([theirs.get(member.key, -1) for member in one.members])
    for numbers in _numbers(one):
        member = ours.searchsorted(numbers, "right") - 1
        in_other = (numbers - ours[member] + firsts[member])[firsts[member] >= 0]
        if len(other.documents.of_whole(in_other)):
            return True
    return False


def has_copies(tokens: Tokens) -> bool:
    """Returns whether a view holds some document more than once."""
    documents = tokens.documents
    return not documents.ascending and len(np.unique(documents.numbers)) < documents.count


def check_selected_alike(sides: Mapping[str, Tokens]) -> None:
    """Refuses parallel corpora of one length that hold different lines of their files.

    Views of one corpus may differ, as its odd and even documents do. A view may go with a whole corpus that is as long
    as the view, such as translations of just those documents.
    """
    (first, model), *others = sides.items()
    for name, other in others:
        if model.whole.key == other.whole.key or len(model.whole) != len(other.whole):
            continue
        lengths, other_lengths = ([len(member) for member in side.members] for side in (model, other))
        if lengths != other_lengths and sorted(lengths) == sorted(other_lengths):
            rules.refuse(
                "unpaired",
                f"the {first} joins corpora of {lengths} lines and the {name} of {other_lengths}, so their lines "
                "would not pair up; concat both in the same order",
            )
        if _same_numbers(model, other):
            continue
        if model.draws != other.draws:
            one, two = (" and ".join(side.draws) or "not split at random" for side in (model, other))
            raise ValueError(
                f"the {first} is {one}, but the {name} is {two}; split both with the same seed and weights"
            )
        rules.refuse(
            "unpaired",
            f"the {first} and the {name} hold different lines of their corpora, so those would not pair up; "
            "select or split both alike",
        )


def _same_numbers(one: Tokens, other: Tokens) -> bool:
    if not (one.renumbered or other.renumbered):
        return bool(one.documents.numbers == other.documents.numbers)
    return all(map(np.array_equal, _numbers(one), _numbers(other)))
