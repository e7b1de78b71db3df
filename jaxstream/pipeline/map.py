"""Users' functions over rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.gather import Gather
from jaxstream.gather.pieces import Pieces, Track
from jaxstream.order.hashing import keyed
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.node import Node, Places
from jaxstream.sources.fields import Spec, spec_of
from jaxstream.sources.source import Source
from jaxstream.storage import job


class Mapped(Node):
    def __init__(self, parent: Node, fn: Callable[..., Any], seed: int | None) -> None:
        if not callable(fn):
            raise TypeError(f"map needs a function, not {fn!r}")
        self.parents, self.size, self.fn, self.seed = [parent], parent.size, fn, seed
        named = getattr(fn, "func", fn)
        self.name: str = getattr(named, "__name__", type(named).__name__)

    @cached_property
    def specs(self) -> list[dict[str, Spec]]:
        first = np.zeros(1, np.int64)
        return [spec_of(Results(self, Places.first_epoch(first)).items(first)[0]) if self.end else {}]

    @property
    def group_edges(self) -> Array | None:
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


class Results(Source):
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
        self.gather.fetch(indices[0], indices[-1] + 1)

    def items(self, indices: Array) -> list[Any]:
        reader, results = job.current.get(), []
        for place, item in zip(indices.tolist(), self.gather.items(indices), strict=True):
            reader.check()
            rng = () if self._keys is None else (np.random.Generator(np.random.PCG64(int(self._keys[place]))),)
            try:
                results.append(self._node.fn(item, *rng))
            except Exception as error:
                error.add_note(f"jaxstream was applying {self._node.name} to {self.gather.describe(place)}")
                raise
        return results
