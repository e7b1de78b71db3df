"""The planned rows of one step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.rows.plan import Fields, Origins, Plan, Spec, wanted

RowChoice = Callable[[int], Array]
"""Given a step's batch size, the rows to read."""


class Part(ABC):
    """The chosen rows of a batch of `size` rows."""

    size: int

    @abstractmethod
    def read(self, fields: Fields) -> dict[str, Array]: ...

    @abstractmethod
    def fetch(self) -> None: ...

    @abstractmethod
    def origins(self) -> list[Origins]: ...


@dataclass(slots=True)
class PlannedPart(Part):
    """Rows [first, stop) of a plan go where `real` is true, and filler goes elsewhere."""

    size: int
    plan: Plan | None
    first: int
    stop: int
    real: Array
    spec: dict[str, Spec]
    filler: dict[str, Any]

    def read(self, fields: Fields) -> dict[str, Array]:
        count = self.stop - self.first
        arrays = self.plan.read(self.first, self.stop, fields) if self.plan is not None and count else {}
        if not 0 < count == len(self.real):
            arrays = {name: self._filled(name, arrays.get(name)) for name in self.spec if wanted(name, fields)}
        if wanted("mask", fields):
            arrays["mask"] = self.real.copy()
        return arrays

    def _filled(self, name: str, rows: Array | None) -> Array:
        shape, dtype = self.spec[name]
        out = np.zeros((len(self.real), *shape), dtype)
        if dtype.hasobject:
            out.fill("")
        elif name in self.filler and dtype.kind == "i":  # A user's function may have changed the dtype.
            out[...] = np.array(self.filler[name]).astype(dtype)
        if rows is not None:
            out[self.real] = rows
        return out

    def fetch(self) -> None:
        if self.plan is not None and self.first < self.stop:
            self.plan.fetch(self.first, self.stop)

    def origins(self) -> list[Origins]:
        if self.plan is None or self.first == self.stop:
            return []
        rows = np.flatnonzero(self.real)
        return [replace(origins, row=rows[origins.row]) for origins in self.plan.origins(self.first, self.stop)]


class WrappedPart(Part):
    """Passes everything to another part."""

    def __init__(self, inner: Part) -> None:
        self.inner, self.size = inner, inner.size

    def read(self, fields: Fields) -> dict[str, Array]:
        return self.inner.read(fields)

    def fetch(self) -> None:
        self.inner.fetch()

    def origins(self) -> list[Origins]:
        return self.inner.origins()


def chosen_rows(sizes: Array, choice: RowChoice) -> tuple[Array, Array]:
    """(index into `sizes`, row) for every chosen row of steps of these sizes."""
    by_size = {size: choice(size) for size in set(sizes.tolist())}
    rows = [by_size[size] for size in sizes.tolist()]
    return np.repeat(np.arange(len(rows)), [len(part) for part in rows]), np.concatenate(rows)


def cut_into_parts(
    plan: Plan | None, sizes: Array, which: Array, real: Array, specs: list[dict[str, Spec]], filler: dict[str, Any]
) -> list[Part]:
    """One part for each step, from a plan of the real rows among those that `chosen_rows` gave."""
    steps = np.arange(len(sizes) + 1)
    edges, firsts = which.searchsorted(steps).tolist(), which[real].searchsorted(steps).tolist()
    return [
        PlannedPart(size, plan, firsts[i], firsts[i + 1], real[edges[i] : edges[i + 1]], specs[i], filler)
        for i, size in enumerate(sizes.tolist())
    ]


def batch_spec(size: int, row_spec: dict[str, Spec]) -> dict[str, Spec]:
    fields = {**row_spec, "mask": Spec((), np.dtype(bool))}
    return {name: Spec((size, *spec.shape), spec.dtype) for name, spec in fields.items()}
