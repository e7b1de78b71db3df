"""Sequential, random, subset and distributed samplers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import matches
from jaxstream.order.hashing import below, keyed
from jaxstream.order.permutation import shuffled
from jaxstream.samplers.sampler import NoInverse, Sampler
from jaxstream.saved import samplers as saved


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SequentialSampler(Sampler, kind=saved.SEQUENTIAL):
    """Gives the records in their own order, the same in every epoch.

    Args:
        source: The number of records, or another sampler, whose output this one then picks from.
        start_index: The index at which every epoch starts. The records before it are left out.
        num_samples: The most indices that an epoch gives. By default there is no cap.

    Examples:
        >>> js.SequentialSampler(5, start_index=2).epoch(0).tolist()
        [2, 3, 4]
    """

    start_index: int = 0

    def _prepare(self) -> int:
        last = max(self._source_size - 1, 0)
        self._set(start_index=checks.integer("start_index", self.start_index, 0, last))
        return self._capped(self._source_size - self.start_index)

    def _draw(self, positions: Array, epochs: Array) -> Array:
        return positions + self.start_index

    def _undraw(self, drawn: Array, epochs: Array) -> tuple[Array, Array]:
        return np.arange(len(drawn)), drawn - self.start_index


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RandomSampler(Sampler, kind=saved.RANDOM):
    """Gives every record once an epoch in a shuffled order, or draws records at random with replacement.

    The order is computed and never stored, so it takes no memory, even for 10**12 records. `rows.shuffle(seed)` is
    short for this sampler.

    Args:
        source: The number of records, or another sampler, whose output this one then picks from.
        seed: An integer from 0 to 2**64 - 1 that chooses the order.
        replacement: If true, each position is an independent, uniform draw, so a record may come twice or not at all.
        reshuffle_each_epoch: If false, every epoch repeats the order of epoch 0.
        num_samples: The length of an epoch, by default the size of `source`. Without replacement it cannot exceed
            that size: a larger number gives each record once.

    Examples:
        >>> sorted(js.RandomSampler(4, seed=0).epoch(7).tolist())
        [0, 1, 2, 3]
        >>> len(js.RandomSampler(4, replacement=True, num_samples=100))
        100
    """

    seed: int = 0
    replacement: bool = False
    reshuffle_each_epoch: bool = True

    def _prepare(self) -> int:
        if not self.replacement or self.num_samples is None:
            return self._capped(self._source_size)
        if not self._source_size:
            raise ValueError(f"cannot draw {self.num_samples} samples from 0 records")
        return self.num_samples

    def _draws_twice(self) -> bool:
        return self.replacement

    def _keying(self, epochs: Array) -> Array:
        """Returns the epochs that key the order."""
        return epochs if self.reshuffle_each_epoch else np.zeros(1, np.int64)

    def _draw(self, positions: Array, epochs: Array) -> Array:
        if self.replacement:
            return below(keyed(self.seed, "draw", self._keying(epochs), positions), self._source_size)
        return shuffled(positions, self._source_size, self.seed, "shuffle", self._keying(epochs))

    def _undraw(self, drawn: Array, epochs: Array) -> tuple[Array, Array]:
        if self.replacement:
            raise NoInverse
        positions = shuffled(drawn, self._source_size, self.seed, "shuffle", self._keying(epochs), True)
        return np.arange(len(drawn)), positions


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _ListedIndices(Sampler):
    """What the two subset samplers share."""

    indices: Any

    def _prepare(self) -> int:
        listed = checks.indices("indices", self.indices, self._source_size, ValueError)
        if listed.ndim != 1:
            raise ValueError(f"indices must be a flat sequence, not of shape {listed.shape}")
        listed.flags.writeable = False
        self._set(indices=listed)
        return self._capped(len(listed))

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        order = np.argsort(self.indices, kind="stable")
        return order, self.indices[order]

    def _draws_twice(self) -> bool:
        _, ordered = self._sorted
        return bool((ordered[1:] == ordered[:-1]).any())

    def _listed_at(self, drawn: Array) -> tuple[Array, Array]:
        """Returns each (i, place) at which `indices` holds drawn[i]."""
        order, ordered = self._sorted
        which, places = matches(ordered, drawn)
        return which, order[places]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SubsetSampler(_ListedIndices, kind=saved.SUBSET):
    """Gives the listed records in the listed order, the same in every epoch.

    Args:
        source: The number of records, or another sampler, whose output this one then picks from.
        indices: A flat sequence of integers, each from 0 to the size of `source` less one. They are copied, at 8 bytes
            each. One that is listed twice is given twice.
        num_samples: If given, only the first so many of `indices` are used.

    Examples:
        >>> js.SubsetSampler(10, indices=[0, 9, 3, 2], num_samples=2).epoch(0).tolist()
        [0, 9]
    """

    def _draw(self, positions: Array, epochs: Array) -> Array:
        return self.indices[positions]

    def _undraw(self, drawn: Array, epochs: Array) -> tuple[Array, Array]:
        return self._listed_at(drawn)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SubsetRandomSampler(_ListedIndices, kind=saved.SUBSET_RANDOM):
    """Gives the listed records in a shuffled order, which is new in each epoch.

    Args:
        source: The number of records, or another sampler, whose output this one then picks from.
        indices: A flat sequence of integers, each from 0 to the size of `source` less one. They are copied, at 8 bytes
            each. One that is listed twice is given twice.
        seed: An integer from 0 to 2**64 - 1 that chooses the order.
        num_samples: The most indices that an epoch gives. The shuffle comes first, so each epoch takes its own choice
            from all of `indices`.

    Examples:
        >>> sorted(js.SubsetRandomSampler(10, indices=[7, 1, 4], seed=0).epoch(2).tolist())
        [1, 4, 7]
    """

    seed: int = 0

    def _draw(self, positions: Array, epochs: Array) -> Array:
        return self.indices[shuffled(positions, len(self.indices), self.seed, "subset", epochs)]

    def _undraw(self, drawn: Array, epochs: Array) -> tuple[Array, Array]:
        which, places = self._listed_at(drawn)
        return which, shuffled(places, len(self.indices), self.seed, "subset", epochs[which], True)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DistributedSampler(Sampler, kind=saved.DISTRIBUTED):
    """Gives one shard of an order that all hosts share, for a loop that does its own sharding.

    The shards take the positions of the shared order in turn, as cards are dealt. A `Loader` shards by itself and does
    not need this sampler. One whose devices span hosts refuses it, because sharding twice would lose data.

    Args:
        source: The number of records, or another sampler, whose output this one then picks from.
        num_shards: How many shards the order is dealt into, usually the number of hosts.
        shard_id: Which shard this is, from 0. By default it is `jax.process_index()`, read when the sampler is made.
        shuffle: Whether the shared order is shuffled, anew in each epoch.
        seed: An integer from 0 to 2**64 - 1 that chooses the shuffle. Every shard needs the same one.
        offset: The shard that gets the first position, if not shard 0. Giving it also turns `even_dist` off.
        even_dist: If true, the shards have equal lengths: those that would be one short take an index from the start
            of the order again. If false, every record is in exactly one shard, and lengths may differ by one.
        num_samples: The most indices that this shard gives in an epoch. By default there is no cap.

    Examples:
        >>> js.DistributedSampler(5, num_shards=2, shard_id=1, shuffle=False).epoch(0).tolist()
        [1, 3, 0]
        >>> js.DistributedSampler(5, num_shards=2, shard_id=1, shuffle=False, even_dist=False).epoch(0).tolist()
        [1, 3]
    """

    num_shards: int
    shard_id: int | None = None
    shuffle: bool = True
    seed: int = 0
    offset: int | None = None
    even_dist: bool = True

    def _prepare(self) -> int:
        self._set(num_shards=checks.integer("num_shards", self.num_shards, 1, 2**31))
        for name in ("shard_id", "offset"):
            if getattr(self, name) is not None:
                self._set(**{name: checks.integer(name, getattr(self, name), 0, self.num_shards - 1)})
        uneven = self.offset is not None or not self.even_dist
        first = self._first  # Resolved now, so that a pickled copy keeps this process's shard.
        return self._capped(len(range(first if uneven else 0, self._source_size, self.num_shards)))

    @cached_property
    def _first(self) -> int:
        """The first position of the shared order that this shard takes."""
        shard = self.shard_id
        if shard is None:
            import jax

            shard = checks.integer("shard_id (this JAX process)", jax.process_index(), 0, self.num_shards - 1)
        return (shard - (self.offset or 0)) % self.num_shards

    @property
    def _per_host(self) -> bool:
        return self.num_shards > 1 or super()._per_host

    def _shared(self, values: Array, epochs: Array, inverse: bool = False) -> Array:
        if not self.shuffle:
            return values
        return shuffled(values, self._source_size, self.seed, "distributed", epochs, inverse)

    def _draw(self, positions: Array, epochs: Array) -> Array:
        return self._shared((self._first + positions * self.num_shards) % self._source_size, epochs)

    def _undraw(self, drawn: Array, epochs: Array) -> tuple[Array, Array]:
        shared = self._shared(drawn, epochs, inverse=True)
        positions, rest = np.divmod(shared - self._first, self.num_shards)
        which = np.flatnonzero(rest == 0)
        # Only a shard's last position can have wrapped round.
        last = self._first + (len(self) - 1) * self.num_shards
        wrapped = np.flatnonzero(shared == last % self._source_size) if last >= self._source_size else which[:0]
        return np.r_[which, wrapped], np.r_[positions[which], np.full(len(wrapped), len(self) - 1)]
