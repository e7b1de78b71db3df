"""Other libraries' samplers, as ours."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import digest, groups
from jaxstream.order.memo import Memo
from jaxstream.samplers.plain import SubsetSampler
from jaxstream.samplers.sampler import Sampler


def _listed(order: Any) -> list[Any]:
    listed = list(order)
    if listed and np.ndim(listed[0]):
        raise ValueError(
            f"the {type(order).__name__} gives batches of indices, and a sampler must give a flat sequence of them; "
            "give the sampler inside it, or join its batches end to end, and then call rows.batch(size)"
        )
    return listed


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Foreign(Sampler):
    """`Sampler.wrap` finds this among the subclasses, since it cannot import a module that imports its own."""

    order: Any

    @classmethod
    def _wrapping(cls, order: Any, size: int, num_samples: int | None) -> Sampler | None:
        if hasattr(order, "set_epoch"):
            return _ByEpoch(size, order=order, num_samples=num_samples)
        if hasattr(order, "__iter__"):
            listed = order if hasattr(order, "__array__") else _listed(order)
            return SubsetSampler(size, indices=listed, num_samples=num_samples)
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
        return {"kind": "wrapped", "source": self.source, "length": len(self), "first indices": start}

    def _checked(self, drawn: list[int]) -> Array:
        return checks.indices("the wrapped sampler's indices", drawn, self._source_size, ValueError)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _ByEpoch(_Foreign):
    """PyTorch's protocol: `set_epoch`, then iterate."""

    _orders: Memo = field(init=False, default_factory=Memo)

    def _list(self, epoch: int) -> Array:
        order = copy.copy(self.order)
        order.set_epoch(epoch)
        return self._checked(_listed(order))

    def _prepare(self) -> int:
        return self._capped(len(self._orders.get(0, self._list)))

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
class _ByIndex(_Foreign):
    """Grain's protocol: one stream of record keys. An endless one is cut into epochs of `num_samples`."""

    @property
    def _endless(self) -> bool:
        return not hasattr(self.order, "__len__") or len(self.order) > checks.LIMIT

    @property
    def _shard(self) -> tuple[int, int]:
        """(index, count). Grain's loader takes every count-th entry of the stream, and so must we."""
        options = getattr(self.order, "_shard_options", None)
        return getattr(options, "shard_index", 0), getattr(options, "shard_count", 1)

    def _prepare(self) -> int:
        if not self._endless:
            return self._capped(len(range(self._shard[0], len(self.order), self._shard[1])))
        if self.num_samples is None:
            raise ValueError("the Grain sampler is endless; give its epoch length: Sampler.wrap(..., num_samples=)")
        return self.num_samples

    @property
    def _per_host(self) -> bool:
        return self._shard[1] > 1

    def _draw(self, positions: Array, epochs: Array) -> Array:
        stream = positions + epochs * len(self) if self._endless else positions
        shard, shards = self._shard
        return self._checked([self.order[shard + index * shards].record_key for index in stream.tolist()])
