"""What all samplers share: nesting, look-up, inversion and JSON."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.arrays import digest
from jaxstream.samplers.grainorder import GrainOrder
from jaxstream.saved import samplers as saved
from jaxstream.saved import schemas

_CHUNK = 1 << 16


class NoInverse(Exception):
    """The sampler cannot say where an index falls without scanning its draws."""


@dataclass(frozen=True, eq=False, repr=False)
class Sampler(ABC):
    """An order in which to visit records. This is the base class of all the samplers.

    A sampler gives a list of record indices for each epoch. The index at a position depends only on the sampler's
    arguments, the epoch and the position, so a sampler has no state, and any position can be looked up directly.
    `len(sampler)` is the length of every epoch, and iterating gives epoch 0. Apply one with `rows.sample(sampler)`.

    Samplers nest. When `source` is a sampler, it runs first, and the outer one picks from its output. Samplers cannot
    be changed once they are made, and two are equal if their classes and arguments are.

    Args:
        source: The number of records, or another sampler, whose output this one then picks from.
        num_samples: The most indices that an epoch gives. By default there is no cap.

    Examples:
        >>> first_three = js.SequentialSampler(js.SubsetSampler(10, indices=[0, 9, 3, 2]), num_samples=3)
        >>> len(first_three), list(first_three), first_three.num_records
        (3, [0, 9, 3], 10)
    """

    source: "int | Sampler"
    _: KW_ONLY
    num_samples: int | None = None
    _length: int = field(init=False, default=0)

    _kind: ClassVar[str]  # The name under which the class is stored.
    _kinds: ClassVar[dict[str, type["Sampler"]]] = {}  # The classes that `from_json` can build.

    def __init_subclass__(cls, kind: str | None = None) -> None:
        cls._kind = kind or cls.__name__
        if cls._kind.endswith("Sampler"):
            Sampler._kinds[cls._kind] = cls

    def __post_init__(self) -> None:
        if not isinstance(self.source, Sampler):
            self._set(source=checks.integer("a sampler's source (a size or a sampler)", self.source))
        if self.num_samples is not None:
            self._set(num_samples=checks.integer("num_samples", self.num_samples, 1))
        if hasattr(self, "seed"):
            self._set(seed=checks.random_seed(self.seed))
        for option in fields(self):
            if option.type is bool:
                self._set(**{option.name: checks.flag(option.name, getattr(self, option.name))})
        self._set(_length=self._prepare())

    @abstractmethod
    def _prepare(self) -> int:
        """Checks the arguments and returns the length of an epoch."""

    @abstractmethod
    def _draw(self, positions: Array, epochs: Array) -> Array:
        """Returns the position in `source` that each of these positions takes, in its own epoch."""

    def _undraw(self, drawn: Array, epochs: Array) -> tuple[Array, Array]:
        """Returns each (i, position) at which `_draw` gives drawn[i] in epochs[i]. Some may be out of range."""
        raise NoInverse

    def _draws_twice(self) -> bool:
        """Returns whether `_draw` may give one value twice in an epoch."""
        return False

    @cached_property
    def _repeats(self) -> bool:
        inner = isinstance(self.source, Sampler) and self.source._repeats
        return len(self) > 1 and (inner or self._draws_twice())

    def _set(self, **values: Any) -> None:
        self.__dict__.update(values)

    def _capped(self, available: int) -> int:
        return available if self.num_samples is None else min(available, self.num_samples)

    @property
    def _source_size(self) -> int:
        return len(self.source) if isinstance(self.source, Sampler) else self.source

    @property
    def _per_host(self) -> bool:
        return isinstance(self.source, Sampler) and self.source._per_host

    @property
    def num_records(self) -> int:
        """The number of records that the innermost sampler was given. Every index is below it."""
        return self.source.num_records if isinstance(self.source, Sampler) else self.source

    def __len__(self) -> int:
        """The number of indices in each epoch."""
        return self._length

    def __iter__(self) -> Iterator[int]:
        """Yields the indices of epoch 0. Use `epoch` for any other."""
        for start in range(0, len(self), _CHUNK):
            yield from self.at(range(start, min(start + _CHUNK, len(self)))).tolist()

    def epoch(self, epoch: int) -> Array:
        """Returns all the indices of one epoch, in order, as an int64 array of 8 bytes an index.

        Args:
            epoch: The epoch's number, from 0. The earlier epochs are not computed.
        """
        return self.at(np.arange(len(self)), epoch)

    def at(self, positions: Any, epoch: int = 0) -> Array:
        """Returns the indices at some positions of an epoch, as an int64 array in the shape of `positions`.

        For most samplers a position takes constant time, however many records there are. Three kinds work out a whole
        epoch when it is first asked for, and remember the last two: a `WeightedRandomSampler` without replacement, a
        `PKSampler` whose labels follow another sampler, and a wrapped sampler that has `set_epoch`.

        Args:
            positions: An integer, or a sequence or array of them, each from 0 to `len(sampler) - 1`.
            epoch: The epoch's number, from 0.

        Raises:
            IndexError: A position is out of range. Negative positions do not count from the end.

        Examples:
            >>> sampler = js.RandomSampler(10**12, seed=0)
            >>> sampler.at([0, 10**11], epoch=3).shape
            (2,)
        """
        places = checks.indices("positions", positions, len(self))
        epochs = np.broadcast_to(np.int64(checks.integer("epoch", epoch)), places.size)
        return self._at(places.reshape(-1), epochs).reshape(places.shape)

    def _at(self, positions: Array, epochs: Array) -> Array:
        if not len(positions):
            return positions
        drawn = self._draw(positions, epochs)
        return self.source._at(drawn, epochs) if isinstance(self.source, Sampler) else drawn

    def _invert(self, indices: Array, epochs: Array) -> tuple[Array, Array]:
        """Returns each (i, position) at which `_at` gives indices[i] in epochs[i]."""
        origin = np.arange(len(indices))
        if isinstance(self.source, Sampler):
            origin, indices = self.source._invert(indices, epochs)
        which, positions = self._undraw(indices, epochs[origin])
        kept = (positions >= 0) & (positions < len(self))
        return origin[which[kept]], positions[kept]

    def _arguments(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self) if option.init}

    def _plain(self, whole_arrays: bool) -> dict[str, Any]:
        plain: dict[str, Any] = {"kind": self._kind}
        for name, value in self._arguments().items():
            if isinstance(value, Sampler):
                value = value._plain(whole_arrays)
            elif isinstance(value, np.ndarray):
                value = value.tolist() if whole_arrays else f"{len(value)} values, hash {digest(value)}"
            plain[name] = value
        return plain

    @cached_property
    def _summary(self) -> dict[str, Any]:
        return self._plain(False)

    def to_json(self) -> str:
        """Returns JSON text from which `from_json` rebuilds this sampler, in this release or any later one.

        The text holds every argument, so it grows with `indices`, `weights` and `labels`.

        Raises:
            TypeError: The sampler wraps another library's code, which JSON cannot hold.

        Examples:
            >>> sampler = js.RandomSampler(100, seed=7)
            >>> js.Sampler.from_json(sampler.to_json()) == sampler
            True
        """
        return json.dumps({"format": saved.FORMAT, "version": saved.VERSION, "sampler": self._plain(True)})

    @staticmethod
    def from_json(text: str | bytes) -> "Sampler":
        """Returns the sampler that `to_json` saved. Nothing in the text is run as code.

        Args:
            text: What `to_json` returned.

        Raises:
            ValueError: The text is not a saved sampler, is damaged, or comes from a newer release.
        """

        def build(plain: Any) -> Sampler:
            schemas.check(what, plain, saved.sampler_schema(tuple(Sampler._kinds)))
            options = dict(plain)
            kind = Sampler._kinds[options.pop("kind")]
            source = options.pop("source")
            if isinstance(source, dict):
                source = build(source)
            try:
                return kind(source, **options)
            except (TypeError, ValueError, OverflowError) as error:
                raise ValueError(schemas.damaged(what, f"{kind.__name__} refuses its arguments ({error})")) from error

        what = "the saved sampler"
        parsed = schemas.parse(what, text)
        schemas.check_format("the JSON", parsed, saved.FORMAT, saved.VERSION)
        schemas.check(what, parsed, saved.SavedSampler)
        return build(parsed["sampler"])

    @staticmethod
    def wrap(order: Any, size: int, *, num_samples: int | None = None) -> "Sampler":
        """Turns a list of indices, a PyTorch sampler or a Grain sampler into a jaxstream sampler.

        A sampler with `set_epoch`, such as PyTorch's `DistributedSampler`, is asked for each epoch's order, which must
        depend only on the epoch and always have one length. Any other iterable is read now, and gives that order
        in every epoch. So one that gives another order when it is read again, as PyTorch's random samplers do, is
        refused. Either kind takes 8 bytes an index. A Grain sampler is asked for one index at a time, and a sharded
        one gives its own shard.

        Args:
            order: A sequence, array or other finite iterable of indices, a PyTorch sampler, or a Grain sampler. For a
                PyTorch `BatchSampler`, give its `sampler`, and make the batches with `rows.batch`.
            size: The number of records. Every index must be below it.
            num_samples: The most indices that an epoch gives. An endless Grain sampler needs it, and is cut into
                epochs of this length.

        Raises:
            TypeError: `order` is none of these kinds.
            ValueError: An index is out of range, or `order` is random, gives batches of indices, or goes on past both
                its length and 10 million indices.

        Examples:
            >>> js.Sampler.wrap([4, 4, 0], 5).epoch(0).tolist()
            [4, 4, 0]
        """
        for kind in Sampler.__subclasses__():
            wrapped = kind._wrapping(order, size, num_samples)
            if wrapped is not None:
                return wrapped
        raise TypeError(f"cannot sample with {type(order).__name__}; give a sampler or a sequence of indices")

    @classmethod
    def _wrapping(cls, order: Any, size: int, num_samples: int | None) -> "Sampler | None":
        """Returns `order` as a sampler, if this class knows its kind."""
        return None

    def to_grain(self, *, epochs: int | None = 1, seed: int = 0) -> GrainOrder:
        """Returns this order as an object that `grain.DataLoader` takes as its `sampler`.

        Args:
            epochs: How many epochs it runs through, one after another, or None for no end.
            seed: The seed of the generators that Grain gives to its random transforms. It does not change the order.
        """
        if epochs is None:
            length = sys.maxsize if len(self) else 0
        else:
            length = len(self) * checks.integer("epochs", epochs, 1)
        return GrainOrder(self, self._at, length, checks.random_seed(seed))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sampler) and self._summary == other._summary

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        plain = self._summary
        options = "".join(f", {name}={plain[name]!r}" for name in plain if name not in ("kind", "source"))
        return f"{self._kind}({self.source!r}{options})"


def drawn_at(sampler: Sampler, positions: Array, epochs: Array) -> Array:
    """Returns the indices at these positions, each in its own epoch."""
    return sampler._at(positions, epochs)


def positions_of(sampler: Sampler, indices: Array, epochs: Array) -> tuple[Array, Array]:
    """Returns each (i, position) at which the sampler gives indices[i] in epochs[i], or raises `NoInverse`."""
    return sampler._invert(indices, epochs)


def summary_of(sampler: Sampler) -> dict[str, Any]:
    """Returns every argument, with a hash in place of each array. Saved states hold this."""
    return sampler._summary


def is_one_hosts(sampler: Sampler) -> bool:
    """Returns whether the order is one host's shard of a larger one."""
    return sampler._per_host


def repeats_indices(sampler: Sampler) -> bool:
    """Returns whether one epoch may give an index twice. The first call may sort the indices that were listed."""
    return sampler._repeats
