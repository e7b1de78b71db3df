"""A mixture of rows."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.order.ramp import Ramp
from jaxstream.rows.base import Rows
from jaxstream.rows.mixing import Mixing, check_agree, renamed
from jaxstream.rows.node import Places
from jaxstream.rows.plan import Fields, Origins, Plan, Spec, aligned, wanted
from jaxstream.rows.tokenplan import TokenPlan, fuse


class MixedRows(Mixing, Rows):
    def __init__(
        self,
        sources: Mapping[str, Rows],
        schedule: dict[int, list[Fraction]],
        stop: str,
        seed: int | None,
        sizes: Ramp | None,
    ) -> None:
        """The schedule's keys are steps of batches of `sizes`, or rows if that is None."""
        self._stage_rows = {} if sizes is None else {step: sizes.position(step) for step in schedule}
        super().__init__(sources, {self._stage_rows.get(key, key): schedule[key] for key in schedule}, stop, seed)
        specs = {name: source._spec for name, source in sources.items() if source}
        check_agree(specs, shapes=True)
        self._fields = {**next(iter(specs.values())), "source_id": Spec((), np.dtype(np.int32))}

    @property
    def _spec(self) -> dict[str, Spec]:
        return self._fields

    @property
    def _filler(self) -> dict[str, Any]:
        return {**self.sources[0]._filler, "source_id": -1}

    def _check_batch(self, sizes: Ramp) -> None:
        for step, row in self._stage_rows.items():
            if sizes.position(step) != row:
                raise ValueError(
                    f"the mixture's batch_size puts step {step} at row {row}, but batches of {sizes} put it at row "
                    f"{sizes.position(step)}; give mix() and batch() the same size"
                )

    def _plan(self, places: Places) -> Plan:
        numbers, parts = np.empty(len(places), np.int32), []
        for number, members, inner in self._dealt(places):
            numbers[members] = number
            parts.append((members, self.sources[number]._plan(inner)))
        return _MixedPlan(self, numbers, parts)


def _within(parts: list[tuple[Array, Plan]], first: int, stop: int) -> Iterator[tuple[Array, Plan, int, int]]:
    """For each plan with rows in [first, stop): where they fall, the plan, and its own range."""
    for members, plan in parts:
        low, high = members.searchsorted((first, stop)).tolist()
        if low < high:
            yield members[low:high] - first, plan, low, high


@dataclass(frozen=True)
class _MixedPlan(Plan):
    rows: MixedRows
    numbers: Array
    parts: list[tuple[Array, Plan]]

    @cached_property
    def _fused(self) -> list[tuple[Array, Plan]]:
        fused: list[tuple[Array, Plan]] = []
        families: dict[Hashable, list[tuple[Array, TokenPlan]]] = defaultdict(list)
        for members, plan in self.parts:
            if isinstance(plan, TokenPlan):
                families[plan.kin].append((members, plan))
            else:
                fused.append((members, plan))
        for family in families.values():
            together = np.sort(np.concatenate([members for members, _ in family]))
            places = [together.searchsorted(members) for members, _ in family]
            fused.append((together, fuse([plan for _, plan in family], places) if len(family) > 1 else family[0][1]))
        return fused

    def read(self, first: int, stop: int, fields: Fields) -> dict[str, Array]:
        reads = [(rows, plan.read(low, high, fields)) for rows, plan, low, high in _within(self._fused, first, stop)]
        out = reads[0][1]
        if len(reads) > 1:
            names = [name for name in self.rows._spec if name in out and name != "source_id"]
            out = {name: aligned((stop - first, *out[name].shape[1:]), out[name].dtype) for name in names}
            for rows, arrays in reads:
                for name in names:
                    out[name][rows] = arrays[name]
        if wanted("source_id", fields):
            out["source_id"] = self.numbers[first:stop].copy()
        return out

    def fetch(self, first: int, stop: int) -> None:
        for _, plan, low, high in _within(self._fused, first, stop):
            plan.fetch(low, high)

    def origins(self, first: int, stop: int) -> list[Origins]:
        return [
            replace(renamed(origins, self.rows.names[self.numbers[first + rows[0]]]), row=rows[origins.row])
            for rows, plan, low, high in _within(self.parts, first, stop)
            for origins in plan.origins(low, high)
        ]
