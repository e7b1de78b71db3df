"""Users' functions over rows."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.gather import Gather
from jaxstream.gather.pieces import Frame, Pieces, Track
from jaxstream.gather.records import Call, Computed
from jaxstream.order.hashing import keyed
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.node import Node, Places
from jaxstream.pipeline.threads import stack_on_threads
from jaxstream.sources.fields import Spec, Stack, detached, from_first, spec_of
from jaxstream.sources.generators import DrawWatch
from jaxstream.storage import job


class Mapped(Node):
    def __init__(self, parent: Node, fn: Callable[..., Any], seed: int | None) -> None:
        if not callable(fn):
            raise TypeError(f"map needs a function, not {fn!r}")
        self.parents, self.size, self.fn, self.seed = [parent], parent.size, fn, seed
        named = getattr(fn, "func", fn)
        self.name: str = getattr(named, "__name__", type(named).__name__)
        self.draws = DrawWatch(f"the function {self.name}, or one before it,")

    @cached_property
    def specs(self) -> list[dict[str, Spec]]:
        return [spec_of(from_first(self.end, self._result)) if self.end else {}]

    def _result(self, position: int) -> Any:
        (call,) = Results(self, Places.first_epoch(np.array([position]))).calls(np.zeros(1, np.int64))
        with self.draws.watching():
            return call()

    @property
    def group_edges(self) -> Array | range | None:
        return self.parent.group_edges

    def check_batch(self, sizes: Ramp) -> None:
        self.parent.check_batch(sizes)

    def plan(self, places: Places) -> Pieces:
        results, numbers = Results(self, places), np.arange(len(places))
        return Pieces.of(Track(results, inner=results.gather.pieces), place=numbers, record=numbers)

    def history(self, count: int) -> dict[str, Any]:
        wrapped = {} if self.seed is None else self.wrapped(count)
        return {"map": self.name, "seed": self.seed, **wrapped, "of": self.parent.history(count)}

    def __repr__(self) -> str:
        call = f"map({self.name})" if self.seed is None else f"random_map({self.name}, seed={self.seed})"
        return f"{self.parent!r}.{call}"


class Results(Computed):
    """A source whose record i is the function's result for the row at places[i]."""

    def __init__(self, node: Mapped, places: Places) -> None:
        self._node, self._count, self.gather = node, len(places), Gather(node.parent.plan(places), len(places))
        self._keys = None if node.seed is None else keyed(node.seed, "random map", places.epoch, places.position)

    def __len__(self) -> int:
        return self._count

    @property
    def fingerprint(self) -> str:
        return self._node.name

    @property
    def spec(self) -> dict[str, Spec]:
        return self._node.specs[0]

    def prefetch(self, indices: Array) -> None:
        for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):  # A masked row leaves a gap.
            self.gather.fetch(run[0], run[-1] + 1)

    def items(self, indices: Array) -> list[Any]:
        return [call() for call in self.calls(indices)]

    def calls(self, indices: Array) -> list[Call]:
        return [partial(_copied, call) for call in self._applications(indices)]

    def rows(self, indices: Array, frame: Frame, name: Callable[[int], str]) -> dict[str, Array]:
        stack, reading = Stack(len(indices), self.spec, frame.spec, name), job.current.get()

        def put(row: int, call: Call) -> dict[str, Any]:
            return stack.put(row, call())  # At once, because the function may write its next result to the same buffer.

        with self._node.draws.watching() if reading.in_worker else nullcontext():
            if reading.threads:
                stack_on_threads(reading.threads, stack, indices, self._applications, put)
            else:
                for row, call in enumerate(self._applications(indices)):
                    put(row, call)
        return stack.columns

    def _applications(self, indices: Array) -> list[Call]:
        return [partial(self._apply, *pair) for pair in zip(indices.tolist(), self.gather.calls(indices), strict=True)]

    def _apply(self, place: int, row: Call) -> Any:
        job.current.get().check()
        item = row()
        rng = () if self._keys is None else (np.random.Generator(np.random.PCG64(int(self._keys[place]))),)
        try:
            return self._node.fn(item, *rng)
        except Exception as error:
            error.add_note(f"jaxstream was applying {self._node.name} to {self.gather.describe(place)}")
            raise


def _copied(call: Call) -> Any:
    return detached(call())
