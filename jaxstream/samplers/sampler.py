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
from jaxstream.order.hashing import keyed

JSON_VERSION = 1
_CHUNK = 1 << 16


class NoInverse(Exception):
    """The sampler cannot say where an index falls without scanning its draws."""


@dataclass(frozen=True, eq=False, repr=False)
class Sampler(ABC):
    """An order over records: a pure function of (seed, epoch, position).

    `source` is a size or a child sampler. The child runs first, and the parent indexes its output.
    `num_samples` caps the epoch.
    """

    source: "int | Sampler"
    _: KW_ONLY
    num_samples: int | None = None
    _length: int = field(init=False, default=0)

    _kinds: ClassVar[dict[str, type["Sampler"]]] = {}

    def __init_subclass__(cls) -> None:
        if cls.__name__.endswith("Sampler"):
            Sampler._kinds[cls.__name__] = cls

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
        """Indices into `source`."""

    def _undraw(self, drawn: Array, epochs: Array) -> tuple[Array, Array]:
        """Each (i, position) at which `_draw` gives drawn[i] in epochs[i]; positions may be out of range."""
        raise NoInverse

    def _set(self, **values: Any) -> None:
        self.__dict__.update(values)

    def _capped(self, available: int) -> int:
        return available if self.num_samples is None else min(available, self.num_samples)

    @property
    def _source_size(self) -> int:
        return len(self.source) if isinstance(self.source, Sampler) else self.source

    @property
    def _per_host(self) -> bool:
        """Whether this order is one host's shard of a larger one."""
        return isinstance(self.source, Sampler) and self.source._per_host

    @property
    def num_records(self) -> int:
        """The size at the bottom of the nesting. Every index is below it."""
        return self.source.num_records if isinstance(self.source, Sampler) else self.source

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        """Epoch 0's indices."""
        for start in range(0, len(self), _CHUNK):
            yield from self.at(range(start, min(start + _CHUNK, len(self)))).tolist()

    def epoch(self, epoch: int) -> Array:
        """All of that epoch's indices."""
        return self.at(np.arange(len(self)), epoch)

    def at(self, positions: Any, epoch: int = 0) -> Array:
        """The indices at these positions of an epoch, in their shape. Costs O(1) a position."""
        places = checks.indices("positions", positions, len(self))
        epochs = np.broadcast_to(np.int64(checks.integer("epoch", epoch)), places.size)
        return self._at(places.reshape(-1), epochs).reshape(places.shape)

    def _at(self, positions: Array, epochs: Array) -> Array:
        if not len(positions):
            return positions
        drawn = self._draw(positions, epochs)
        return self.source._at(drawn, epochs) if isinstance(self.source, Sampler) else drawn

    def _invert(self, indices: Array, epochs: Array) -> tuple[Array, Array]:
        """Each (i, position) at which `_at` gives indices[i] in epochs[i]."""
        origin = np.arange(len(indices))
        if isinstance(self.source, Sampler):
            origin, indices = self.source._invert(indices, epochs)
        which, positions = self._undraw(indices, epochs[origin])
        kept = (positions >= 0) & (positions < len(self))
        return origin[which[kept]], positions[kept]

    def _arguments(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(self) if option.init}

    def _plain(self, whole_arrays: bool) -> dict[str, Any]:
        plain: dict[str, Any] = {"kind": type(self).__name__}
        for name, value in self._arguments().items():
            if isinstance(value, Sampler):
                value = value._plain(whole_arrays)
            elif isinstance(value, np.ndarray):
                value = value.tolist() if whole_arrays else f"{len(value)} values, hash {digest(value)}"
            plain[name] = value
        return plain

    @cached_property
    def _summary(self) -> dict[str, Any]:
        """Every argument, with a hash in place of each array."""
        return self._plain(False)

    def to_json(self) -> str:
        """Every argument, seeds and children included, for `from_json`."""
        saved = {"format": "jaxstream-sampler", "version": JSON_VERSION, "sampler": self._plain(True)}
        return json.dumps(saved)

    @staticmethod
    def from_json(text: str | bytes) -> "Sampler":
        """The sampler that `to_json` saved."""

        def build(plain: dict[str, Any]) -> Sampler:
            options = dict(plain)
            kind, source = Sampler._kinds[options.pop("kind")], options.pop("source")
            return kind(build(source) if isinstance(source, dict) else source, **options)

        saved = json.loads(text)
        checks.stored_format("the JSON", saved, "jaxstream-sampler", JSON_VERSION)
        try:
            return build(saved["sampler"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"the saved sampler is damaged: {error!r}") from error

    @staticmethod
    def wrap(order: Any, size: int, *, num_samples: int | None = None) -> "Sampler":
        """A sequence of indices, a PyTorch-style sampler or a Grain sampler over `size` records, as ours.

        A sampler with `set_epoch` is asked anew for each epoch. Any other iterable is read once, now,
        because a second pass could differ. An endless Grain sampler needs `num_samples`, the epoch length.
        """
        for kind in Sampler.__subclasses__():
            if (wrapped := kind._wrapping(order, size, num_samples)) is not None:
                return wrapped
        raise TypeError(f"cannot sample with {type(order).__name__}; give a sampler or a sequence of indices")

    @classmethod
    def _wrapping(cls, order: Any, size: int, num_samples: int | None) -> "Sampler | None":
        """`order` as a sampler, if this class knows its kind."""
        return None

    def to_grain(self, *, epochs: int | None = 1, seed: int = 0) -> "GrainOrder":
        """A sampler for `grain.DataLoader`. `seed` keys the generators of Grain's random transforms."""
        if epochs is None:
            return GrainOrder(self, sys.maxsize if len(self) else 0, checks.random_seed(seed))
        return GrainOrder(self, len(self) * checks.integer("epochs", epochs, 1), checks.random_seed(seed))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sampler) and self._summary == other._summary

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        plain = self._summary
        options = "".join(f", {name}={plain[name]!r}" for name in plain if name not in ("kind", "source"))
        return f"{type(self).__name__}({self.source!r}{options})"


def drawn_at(sampler: Sampler, positions: Array, epochs: Array) -> Array:
    """The indices at these positions, each in its own epoch."""
    return sampler._at(positions, epochs)


def positions_of(sampler: Sampler, indices: Array, epochs: Array) -> tuple[Array, Array]:
    """Each (i, position) at which the sampler gives indices[i] in epochs[i]. Raises `NoInverse`."""
    return sampler._invert(indices, epochs)


def summary_of(sampler: Sampler) -> dict[str, Any]:
    return sampler._summary


def is_one_hosts(sampler: Sampler) -> bool:
    return sampler._per_host


@dataclass(frozen=True)
class GrainOrder:
    """Grain's sampler protocol. Grain compares the repr when it restores a checkpoint."""

    sampler: Sampler
    length: int
    seed: int
    _recent: dict[int, list[int]] = field(default_factory=dict, repr=False, compare=False)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        import grain

        # Grain asks for one index at a time, and a look-up costs little more for 256 than for one.
        chunk, place = divmod(checks.position("index", index, self.length), 256)
        keys = self._recent.get(chunk)
        if keys is None:
            stream = np.arange(chunk * 256, min(chunk * 256 + 256, self.length))
            keys = self.sampler._at(stream % len(self.sampler), stream // len(self.sampler)).tolist()
            if len(self._recent) > 8:
                self._recent.clear()
            self._recent[chunk] = keys
        rng = np.random.Generator(np.random.Philox(key=int(keyed(self.seed, "grain", index)[0])))
        return grain.RecordMetadata(index=index, record_key=keys[place], rng=rng)
