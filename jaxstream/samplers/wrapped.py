"""Other libraries' samplers, as ours."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from jaxstream import checks, rules
from jaxstream.checks import Array
from jaxstream.order.arrays import digest, groups
from jaxstream.order.memo import Memo
from jaxstream.samplers.plain import SubsetSampler
from jaxstream.samplers.sampler import Sampler
from jaxstream.saved import samplers as saved

_MOST_UNSIZED = 10**7  # An iterable that goes on past this many indices, and past its length, is taken as endless.
_CHUNK = 1 << 16


def _one_pass(order: Any, size: int) -> Array:
    """Returns the indices that an iterable gives. They are checked as they come, so an endless one is soon refused."""
    most = max(_MOST_UNSIZED, operator.length_hint(order))
    iterator = iter(order)
    chunks = [np.empty(0, np.int64)]
    count = 0
    while chunk := list(itertools.islice(iterator, _CHUNK)):
        if np.ndim(chunk[0]):
            raise ValueError(
                f"the {type(order).__name__} gives batches of indices, and a sampler must give a flat sequence of "
                "them; give the sampler inside it, or join its batches end to end, and then call rows.batch(size)"
            )
        count += len(chunk)
        if count > most:
            raise ValueError(
                f"the {type(order).__name__} gives more than {most:,} indices, so it is taken to be endless; give "
                "one epoch's indices, as an array if there are so many, and then call repeat()"
            )
        chunks.append(checks.indices("the sampler's indices", chunk, size, ValueError))
    return np.concatenate(chunks)


def _varies(first: Array, another_pass: Callable[[], Array]) -> bool:
    """Returns whether another pass differs from the first. A short order may recur by chance, so it gets several."""
    passes = 1 + 64 // max(len(first), 1)
    return any(not np.array_equal(first, another_pass()) for _ in range(passes))


def _fixed_indices(order: Any, size: int) -> Any:
    """Returns the indices of an iterable that will not be read again."""
    if hasattr(order, "__array__") or isinstance(order, range):
        return order
    indices = _one_pass(order, size)
    can_vary = not isinstance(order, list | tuple | Iterator)  # An iterator has only the one pass that was given.
    if can_vary and rules.applies("frozen-sampler") and _varies(indices, partial(_one_pass, order, size)):
        ours = _OURS.get(type(order).__name__, "rows.shuffle(seed) or one of jaxstream's samplers")
        rules.refuse(
            "frozen-sampler",
            f"the {type(order).__name__} gives other indices each time that it is read, but its first "
            f"{len(indices):,} would be used in every epoch; use {ours}, which draws anew in each",
        )
    return indices


_OURS = {
    "RandomSampler": "js.RandomSampler(size, seed=)",
    "SubsetRandomSampler": "js.SubsetRandomSampler(size, indices=, seed=)",
    "WeightedRandomSampler": "js.WeightedRandomSampler(size, weights=, seed=)",
}
"""What takes the place of each of PyTorch's random samplers."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Foreign(Sampler):
    """Another library's sampler, which is asked for indices as they are needed.

    `Sampler.wrap` finds this class among the subclasses, since it cannot import a module that imports its own.
    """

    order: Any

    @classmethod
    def _wrapping(cls, order: Any, size: int, num_samples: int | None) -> Sampler | None:
        if hasattr(order, "set_epoch"):
            return _ByEpoch(size, order=order, num_samples=num_samples)
        if hasattr(order, "__iter__"):
            return SubsetSampler(size, indices=_fixed_indices(order, size), num_samples=num_samples)
        if hasattr(order, "__getitem__") and hasattr(order[0], "record_key"):
            return _ByIndex(size, order=order, num_samples=num_samples)
        return None

    def _plain(self, whole_arrays: bool) -> dict[str, Any]:
        if whole_arrays:
            raise TypeError(
                f"a wrapped {type(self.order).__name__} is code and has no JSON form; "
                "save SubsetSampler(size, indices=sampler.epoch(0)) instead"
            )
        start = digest(self.at(range(min(len(self), 1024))))
        return {"kind": saved.WRAPPED, "source": self.source, "length": len(self), "first indices": start}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _ByEpoch(_Foreign, kind=saved.WRAPPED_BY_EPOCH):
    """A sampler in PyTorch's manner, which is told its epoch with `set_epoch` and is then iterated."""

    _orders: Memo = field(init=False, default_factory=Memo)

    def _list(self, epoch: int) -> Array:
        order = copy.copy(self.order)
        order.set_epoch(epoch)
        return _one_pass(order, self._source_size)

    def _prepare(self) -> int:
        first = self._orders.get(0, self._list)
        if rules.applies("impure") and _varies(first, partial(self._list, 0)):
            rules.refuse(
                "impure",
                f"the {type(self.order).__name__} gives other indices each time that it is read in one epoch, so "
                "hosts and restarts would differ; seed it from its epoch, or use one of jaxstream's samplers",
            )
        return self._capped(len(first))

    def _draws_twice(self) -> bool:
        return len(np.unique(self._orders.get(0, self._list)[: len(self)])) < len(self)

    @property
    def _per_host(self) -> bool:
        return getattr(self.order, "num_replicas", 1) > 1

    def _draw(self, positions: Array, epochs: Array) -> Array:
        drawn = np.empty(len(positions), np.int64)
        for epoch, members in groups(epochs):
            listed = self._orders.get(epoch, self._list)
            if self._capped(len(listed)) != len(self):
                raise ValueError(f"the wrapped sampler has {len(listed)} indices in epoch {epoch}, not {len(self)}")
            drawn[members] = listed[positions[members]]
        return drawn


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _ByIndex(_Foreign, kind=saved.WRAPPED_BY_INDEX):
    """A sampler in Grain's manner, which is one stream of record keys. An endless one is cut into epochs."""

    @property
    def _endless(self) -> bool:
        return not hasattr(self.order, "__len__") or len(self.order) > checks.LIMIT

    @property
    def _shard(self) -> tuple[int, int]:
        """The shard's index, and the count of shards. Grain's loader takes every count-th entry, and so must we."""
        options = getattr(self.order, "_shard_options", None)
        return getattr(options, "shard_index", 0), getattr(options, "shard_count", 1)

    def _prepare(self) -> int:
        if not self._endless:
            return self._capped(len(range(self._shard[0], len(self.order), self._shard[1])))
        if self.num_samples is None:
            raise ValueError("the Grain sampler is endless; give its epoch length: Sampler.wrap(..., num_samples=)")
        return self.num_samples

    def _draws_twice(self) -> bool:
        return len(self) > -(-self._source_size // self._shard[1])

    @property
    def _per_host(self) -> bool:
        return self._shard[1] > 1

    def _draw(self, positions: Array, epochs: Array) -> Array:
        stream = positions + epochs * len(self) if self._endless else positions
        shard, shards = self._shard
        keys = [self.order[shard + index * shards].record_key for index in stream.tolist()]
        return checks.indices("the sampler's indices", keys, self._source_size, ValueError)
