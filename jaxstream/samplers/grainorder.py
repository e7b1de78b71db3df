"""Our samplers, in the form that Grain's loader takes."""

from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxstream import checks
from jaxstream.checks import Array
from jaxstream.order.hashing import keyed
from jaxstream.order.memo import Memo
from jaxstream.saved import samplers as saved

_CHUNK = 256  # Grain asks for one index at a time, and a look-up costs little more for so many than for one.


@dataclass(frozen=True, repr=False)
class GrainOrder:
    """A sampler's epochs, one after another, as Grain's record keys. `look_up` takes positions and their epochs."""

    sampler: Sized
    look_up: Callable[[Array, Array], Array] = field(compare=False)
    length: int
    seed: int
    _chunks: Memo = field(default_factory=lambda: Memo(8), compare=False)

    def __len__(self) -> int:
        return self.length

    def _keys(self, chunk: int) -> list[int]:
        stream = np.arange(chunk * _CHUNK, min((chunk + 1) * _CHUNK, self.length))
        epochs, positions = np.divmod(stream, len(self.sampler))
        return self.look_up(positions, epochs).tolist()

    def __getitem__(self, index: int) -> Any:
        import grain

        chunk, place = divmod(checks.position("index", index, self.length), _CHUNK)
        rng = np.random.Generator(np.random.Philox(key=int(keyed(self.seed, "grain", index)[0])))
        return grain.RecordMetadata(index=index, record_key=self._chunks.get(chunk, self._keys)[place], rng=rng)

    def __repr__(self) -> str:
        return f"{saved.GRAIN_ORDER}(sampler={self.sampler!r}, length={self.length}, seed={self.seed})"
