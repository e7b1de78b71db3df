"""K records from each class in turn, for metric learning."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import groups, offsets_of, stable_order
from jaxstream.order.hashing import keyed
from jaxstream.order.memo import Memo
from jaxstream.order.permutation import permute, shuffled
from jaxstream.samplers.sampler import Sampler
from jaxstream.saved import samplers as saved


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PKSampler(Sampler, kind=saved.PK):
    """Gives K records of each class in turn, so that a batch holds P classes of K records, as metric learning needs.

    An epoch visits every class once, so its length is the number of classes times K. Each epoch chooses each class's
    records anew. A record repeats within an epoch only if its class has fewer than K. A batch may span two epochs, so
    repeat before you batch: `rows.sample(sampler).repeat().batch(P * K)`. The labels are sorted once, and memory
    grows with their number.

    Args:
        source: The number of records, or another sampler, whose output this one then picks from.
        labels: The class of each record, all integers or all strings. If `source` is a sampler, the labels follow the
            records through it, and each epoch sorts its whole output by class. It must then give the same classes in
            every epoch. If its length is not the number of records, there may instead be a label for each position.
        num_per_class: K, the number of records that a class gives, one after another.
        classes_per_batch: P. If given, each run of P x K positions holds P different classes, across epoch ends too.
        shuffle: Whether the classes come in a new order in each epoch. If false they come in the order of their
            labels. The records within a class are chosen at random either way.
        seed: An integer from 0 to 2**64 - 1 that chooses the records and the order of the classes.
        num_samples: The most indices that an epoch gives. With `classes_per_batch`, a cap must be a multiple of P x K.

    Examples:
        >>> labels = np.array(["a", "b", "a", "b", "b"])
        >>> labels[js.PKSampler(5, labels=labels, num_per_class=2, shuffle=False).epoch(0)].tolist()
        ['a', 'a', 'b', 'b']
    """

    labels: Any
    num_per_class: int
    classes_per_batch: int | None = None
    shuffle: bool = True
    seed: int = 0
    _codes: Array = field(init=False)
    _classes: Array = field(init=False)
    _groupings: Memo = field(init=False, default_factory=Memo)
    _cycles: Memo = field(init=False, default_factory=Memo)

    def _prepare(self) -> int:
        labels = np.asarray(self.labels)
        if labels.dtype.kind in "OTU":
            labels = np.array(labels.tolist())
        if labels.ndim != 1 or not len(labels) or labels.dtype.kind not in "biuU":
            raise ValueError("labels must be a flat, non-empty sequence of integers or of strings")
        if len(labels) not in (self.num_records, self._source_size):
            raise ValueError(f"there are {len(labels)} labels for {self.num_records} records; give one each")
        labels = labels if labels.dtype.kind == "U" else labels.astype(np.int64)
        labels.flags.writeable = False
        self._set(labels=labels, num_per_class=checks.integer("num_per_class", self.num_per_class, 1, 2**31))
        self._set(_codes=np.unique(labels, return_inverse=True)[1])
        self._set(_classes=np.unique(self._codes_in(0)))
        whole = len(self._classes) * self.num_per_class
        if self.classes_per_batch is not None:
            count = checks.integer("classes_per_batch", self.classes_per_batch, 1, len(self._classes))
            self._set(classes_per_batch=count)
            run = count * self.num_per_class
            if self._capped(whole) < whole and self._capped(whole) % run:
                raise ValueError(f"num_samples {self.num_samples} cuts a batch; use a multiple of {run}")
        return self._capped(whole)

    def _draws_twice(self) -> bool:
        _, starts = self._groupings.get(0, self._grouping)
        return bool(np.diff(starts).min() < self.num_per_class)

    @property
    def _follows_child(self) -> bool:
        """Whether the labels are those of the records, which an inner sampler then rearranges."""
        return isinstance(self.source, Sampler) and len(self.labels) == self.num_records

    def _codes_in(self, epoch: int) -> Array:
        """Returns the number of the class at each position of the source."""
        if isinstance(self.source, Sampler) and self._follows_child:
            return self._codes[self.source.epoch(epoch)]
        return self._codes

    def _grouping(self, epoch: int) -> tuple[Array, Array]:
        """Returns the source's positions sorted by class, and where each class starts."""
        codes = self._codes_in(epoch)
        present, counts = np.unique(codes, return_counts=True)
        if not np.array_equal(present, self._classes):
            raise ValueError(f"the child sampler gives other classes in epoch {epoch} than in epoch 0")
        return stable_order(codes), offsets_of(counts)

    def _draw(self, positions: Array, epochs: Array) -> Array:
        turns, picks = np.divmod(positions, self.num_per_class)
        classes = self._class_at(turns, epochs)
        keys = keyed(self.seed, "pk records", epochs, classes)
        drawn = np.empty(len(positions), np.int64)
        for epoch, members in groups(epochs if self._follows_child else np.zeros_like(epochs)):
            order, starts = self._groupings.get(epoch, self._grouping)
            first = starts[classes[members]]
            sizes = starts[classes[members] + 1] - first
            drawn[members] = order[first + permute(picks[members] % sizes, sizes, keys[members])]
        return drawn

    def _shuffled(self, turns: Array, epochs: Array) -> Array:
        return shuffled(turns, len(self._classes), self.seed, "pk classes", epochs)

    def _class_at(self, turns: Array, epochs: Array) -> Array:
        if not self.shuffle:
            return turns
        classes = self._shuffled(turns, epochs)
        per_batch = self.classes_per_batch or 1
        period = per_batch // math.gcd(per_batch, len(self) // self.num_per_class)
        if period > 1:
            early = np.flatnonzero(turns < per_batch)
            for cycle, members in groups(epochs[early] // period):
                fronts = self._cycles.get((cycle * period, period, per_batch), self._fronts)
                chosen = early[members]
                classes[chosen] = fronts[epochs[chosen] % period, turns[chosen]]
        return classes

    def _fronts(self, cycle: tuple[int, int, int]) -> Array:
        """Returns the first P classes of each epoch in a cycle, reordered to differ from the last epoch's tail.

        A cycle starts at an epoch that starts on a batch, so nothing before it matters.
        """
        first, period, per_batch = cycle
        total = len(self._classes)
        turns = np.union1d(np.arange(per_batch), np.arange(total - per_batch, total))
        epochs = np.repeat(first + np.arange(period), len(turns))
        ends = self._shuffled(np.tile(turns, period), epochs).reshape(period, -1)
        for epoch in range(1, period):
            taken = ends[epoch - 1, -(epoch * total % per_batch) :]
            front = ends[epoch, :per_batch]
            front[:] = front[np.argsort(np.isin(front, taken), kind="stable")]
        return ends[:, :per_batch]
