"""`mix`: weighted mixtures of rows, or of batches step by step."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeVar, cast

import numpy as np

from jaxstream import checks
from jaxstream.batches.base import Batches
from jaxstream.batches.part import Part, RowChoice, WrappedPart
from jaxstream.batches.staged import distinct
from jaxstream.checks import Array
from jaxstream.order.ramp import Ramp
from jaxstream.order.shares import exact_weight, normalised
from jaxstream.rows.base import Rows
from jaxstream.rows.mixed import MixedRows
from jaxstream.rows.mixing import Mixing, check_agree, renamed
from jaxstream.rows.node import Places
from jaxstream.rows.plan import Fields, Origins, Spec, wanted

MAX_SOURCES = 4096

Weights = Mapping[str, float]
Kind = TypeVar("Kind", Rows, Batches)


def mix(
    sources: Mapping[str, Kind],
    weights: Weights,
    *,
    stop: str = "first",
    seed: int | None = None,
    schedule: Mapping[int, Weights] | None = None,
    batch_size: int | Mapping[int, int] | None = None,
) -> Kind:
    """`Rows` or `Batches` that draw on each source in its own order, within 2 of its exact share at all times.

    `stop="first"` ends when a source would run out, and "all" goes on with the rest. A `seed` shuffles the
    interleaving within blocks of 4,096. `schedule` gives later weights as {first step: weights}; a source that a
    stage leaves out weighs 0 there. For rows, a schedule needs the `batch_size`, to turn steps into rows.

    >>> a, b = (js.records({"x": np.arange(100)}).repeat() for _ in range(2))
    >>> mix({"a": a, "b": b}, {"a": 3, "b": 1}).batch(8)[0]["source_id"].tolist()
    [0, 1, 0, 0, 0, 1, 0, 0]
    """
    if not isinstance(sources, Mapping) or not all(isinstance(name, str) and name for name in sources):
        raise TypeError("sources must be a dict from names to rows, or from names to batches")
    checks.integer("the number of sources", len(sources), 1, MAX_SOURCES)
    first = next(iter(sources))
    kind = Batches if isinstance(sources[first], Batches) else Rows
    for name, source in sources.items():
        if not isinstance(source, Rows | Batches):
            raise TypeError(f"source {name!r} is a {type(source).__name__}, not rows or batches")
        if not isinstance(source, kind):
            raise TypeError(f"sources {first!r} and {name!r} must both be rows or both be batches")
        specs = source.specs if isinstance(source, Batches) else [source._spec]
        if any("source_id" in spec for spec in specs) and not any(isinstance(n, Mixing) for n in source._walk()):
            raise ValueError(f"source {name!r} has a field 'source_id', the name that mix gives its own; rename it")
    stages = {
        0: weights,
        **{checks.integer("a later stage's first step", k, 1): v for k, v in (schedule or {}).items()},
    }
    shares = {step: _shares(sources, stage) for step, stage in stages.items()}
    for name in sources:
        if not any(name in stage for stage in stages.values()):
            raise ValueError(f"source {name!r} has no weight; give it one, or 0 to leave it out")
    stop = checks.choice("stop", stop, ("first", "all"))
    seed = None if seed is None else checks.random_seed(seed)
    checked: Any = sources
    if kind is Batches:
        if batch_size is not None:
            raise ValueError("batch_size is for mixtures of rows; these sources are batched already")
        return cast(Kind, MixedBatches(checked, shares, stop, seed))
    if schedule and batch_size is None:
        raise ValueError("a schedule's stages are steps, so mix() needs the batch_size; pass 1 to count in rows")
    sizes = None if batch_size is None or batch_size == 1 else Ramp(batch_size)
    return cast(Kind, MixedRows(checked, shares, stop, seed, sizes))


def _shares(sources: Mapping[str, Rows | Batches], weights: Weights) -> list[Fraction]:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict keyed by the sources' names, not {weights!r:.60}")
    for name in weights:
        if name not in sources:
            raise ValueError(f"there is a weight for {name!r}, which is not among the sources {list(sources)}")
    exact = {name: exact_weight(f"the weight of source {name!r}", weights.get(name, 0)) for name in sources}
    for name, source in sources.items():
        if exact[name] and not source:
            raise ValueError(f"source {name!r} is empty, but its weight is {weights[name]}")
    return normalised(list(exact.values()))


class MixedBatches(Mixing, Batches):
    def __init__(
        self, sources: Mapping[str, Batches], schedule: dict[int, list[Fraction]], stop: str, seed: int | None
    ) -> None:
        super().__init__(sources, schedule, stop, seed)
        specs = {name: source.specs for name, source in sources.items() if source}
        # Bucketed sources have several shapes each, and theirs need not be the same ones.
        fixed = all(len(listed) == 1 for listed in specs.values())
        check_agree({name: listed[0] for name, listed in specs.items()}, shapes=fixed)

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return distinct(
            {**spec, "source_id": Spec(next(iter(spec.values())).shape[:1], np.dtype(np.int32))}
            for source, total in zip(self.sources, self._order.totals, strict=True)
            if total
            for spec in source.specs
        )

    def _plan(self, steps: Places, choice: RowChoice) -> list[Part]:
        parts: dict[int, Part] = {}
        for number, members, inner in self._dealt(steps):
            for member, part in zip(members.tolist(), self.sources[number]._plan(inner, choice), strict=True):
                parts[member] = _NamedPart(part, number, self.names[number], len(choice(part.size)))
        return [parts[i] for i in range(len(steps))]


class _NamedPart(WrappedPart):
    def __init__(self, inner: Part, number: int, name: str, rows: int) -> None:
        super().__init__(inner)
        self._number, self._name, self._rows = number, name, rows

    def read(self, fields: Fields) -> dict[str, Array]:
        arrays = self.inner.read(fields)
        if wanted("source_id", fields):
            arrays["source_id"] = np.full(self._rows, self._number, np.int32)
        return arrays

    def origins(self) -> list[Origins]:
        return [renamed(origins, self._name) for origins in self.inner.origins()]
