"""Users' functions over rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.hashing import keyed
from jaxstream.order.ramp import Ramp
from jaxstream.rows.base import Rows
from jaxstream.rows.node import Places
from jaxstream.rows.plan import Fields, Origins, Plan, Spec
from jaxstream.rows.stacking import spec_of, stack
from jaxstream.storage import job


@dataclass(frozen=True, eq=False)
class Mapped(Rows):
    parent: Rows
    fn: Callable[..., Any]
    seed: int | None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"map needs a function, not {self.fn!r}")

    @property
    def _size(self) -> int | None:
        return self.parent._size

    @cached_property
    def _spec(self) -> dict[str, Spec]:
        return spec_of(self[0]) if self else {}

    @property
    def _group_edges(self) -> Array | None:
        return self.parent._group_edges

    def _check_batch(self, sizes: Ramp) -> None:
        self.parent._check_batch(sizes)

    def _plan(self, places: Places) -> Plan:
        keys = None if self.seed is None else keyed(self.seed, "random map", places.epoch, places.position)
        return _MappedPlan(self, self.parent._plan(places), keys)

    @property
    def _name(self) -> str:
        fn = getattr(self.fn, "func", self.fn)
        return getattr(fn, "__name__", type(fn).__name__)

    def _history(self, count: int) -> dict[str, Any]:
        wrapped = {} if self.seed is None else self._wrapped(count)
        return {"map": self._name, "seed": self.seed, **wrapped, "of": self.parent._history(count)}

    def __repr__(self) -> str:
        call = f"map({self._name})" if self.seed is None else f"random_map({self._name}, seed={self.seed})"
        return f"{self.parent!r}.{call}"


@dataclass(frozen=True)
class _MappedPlan(Plan):
    rows: Mapped
    inner: Plan
    keys: Array | None

    def items(self, first: int, stop: int) -> list[Any]:
        reader, results = job.current.get(), []
        for row, item in enumerate(self.inner.items(first, stop), first):
            reader.check()
            rng = () if self.keys is None else (np.random.Generator(np.random.PCG64(int(self.keys[row]))),)
            try:
                results.append(self.rows.fn(item, *rng))
            except Exception as error:
                error.add_note(f"jaxstream was applying {self.rows._name} to {self.name(row)}")
                raise
        return results

    def read(self, first: int, stop: int, fields: Fields) -> dict[str, Array]:
        return stack(self.items(first, stop), self.rows._spec, fields, lambda row: self.name(first + row))

    def fetch(self, first: int, stop: int) -> None:
        self.inner.fetch(first, stop)

    def origins(self, first: int, stop: int) -> list[Origins]:
        # The function may have moved tokens within the row, so their columns are no longer known.
        return [replace(origins, slots=None) for origins in self.inner.origins(first, stop)]
