"""Puts several small batches on the devices in one transfer, and cuts them apart there in one compiled call.

Placing an array has a fixed cost, which is many times that of a tiny training step. The call never needs another
host, so each host decides by itself which steps to cut, and when.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxstream.checks import Array
from jaxstream.gather.unbroken import UnbrokenWork
from jaxstream.loader.placement import PlacedField
from jaxstream.loader.shardings import with_first_axis

BATCHES = 16
"""How many batches one call cuts. The time to compile it grows with this number, and is about 10 ms for each array."""

_compiling = UnbrokenWork()


@functools.lru_cache(256)
def cutter_for(specs: tuple[jax.ShapeDtypeStruct, ...], x64: bool) -> "BatchCutter":
    """Returns the one cutter that this process has for such batches, so that a new loader does not compile again."""
    return BatchCutter(specs, x64)


class BatchCutter:
    """Makes `BATCHES` batches with the fields `specs` at once. Each array has its own buffer, so it can be donated."""

    def __init__(self, specs: tuple[jax.ShapeDtypeStruct, ...], x64: bool) -> None:
        self._specs = specs
        self._x64 = x64
        self._indices = [spec.sharding.addressable_devices_indices_map(spec.shape) for spec in specs]
        self.nbytes = sum(map(_bytes_here, specs))
        """The size of a batch on this host's devices."""
        self.wanted = 0
        """How many batches this could have cut."""
        self.is_compiled = False
        self._whole: Any = None  # The call for whole arrays, if this host has all their devices.
        self._by_device: dict[Any, Any] = {}  # Otherwise, the call for each of this host's devices.

    def compile(self) -> None:
        """Compiles the calls. That takes about a second, and is for a thread on which no mesh has been set."""
        with self._settings(), jax.disable_jit(False):
            shardings = [spec.sharding for spec in self._specs]
            if shardings[0].is_fully_addressable and len(set(map(_devices_of, shardings))) == 1:
                self._whole = _compiled(self._specs)
            else:
                for device in set().union(*self._indices):
                    self._by_device[device] = _compiled(list(self._parts_on(device)))
        self.is_compiled = True

    def _parts_on(self, device: Any) -> Iterator[jax.ShapeDtypeStruct]:
        alone = jax.sharding.make_single_device_sharding(device)
        for spec, indices in zip(self._specs, self._indices, strict=True):
            if device in indices:
                yield jax.ShapeDtypeStruct(spec.sharding.shard_shape(spec.shape), spec.dtype, sharding=alone)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        """Lifts the user's settings that are meant for their own calls. A NaN in the data is not this call's fault."""
        with jax.enable_x64(self._x64), jax.transfer_guard("allow"), jax.debug_nans(False), jax.debug_infs(False):
            yield

    def cut(self, fields: Sequence[PlacedField], stacks: Sequence[Array]) -> list[tuple[jax.Array, ...]]:
        """Returns the arrays of each batch. Each of the `stacks` has this host's rows of a field, for every batch."""
        count = len(stacks[0])
        batches: list[tuple[jax.Array, ...]] = []
        with self._settings():
            for first in range(0, count, BATCHES):
                rows = [_padded(stack[first : first + BATCHES]) for stack in stacks]
                if self._whole is None:
                    batches += self._cut_by_device(fields, rows, min(count - first, BATCHES))
                else:
                    batches += zip(*self._whole(*map(PlacedField.whole, fields, rows)), strict=True)
        return batches[:count]

    def _cut_by_device(self, fields: Sequence[PlacedField], rows: list[Array], count: int) -> list[tuple[Any, ...]]:
        parts: list[list[Any]] = [[] for _ in fields]  # For each field and each of its devices, every batch's part.
        for device, call in self._by_device.items():
            held = [number for number, indices in enumerate(self._indices) if device in indices]
            given = [fields[number].part(rows[number], self._indices[number][device]) for number in held]
            for number, cut in zip(held, call(*given), strict=True):
                parts[number].append(cut)
        return [tuple(map(functools.partial(_joined, batch), self._specs, parts)) for batch in range(count)]


def is_in_device_memory(sharding: Any) -> bool:
    return all(sharding.memory_kind == device.default_memory().kind for device in sharding.addressable_devices)


def _bytes_here(spec: jax.ShapeDtypeStruct) -> int:
    part = math.prod(spec.sharding.shard_shape(spec.shape)) * spec.dtype.itemsize
    return part * len(spec.sharding.addressable_devices)


def _devices_of(sharding: Sharding) -> Any:
    """Returns a value that is equal for shardings that one call can mix."""
    return sharding.mesh if isinstance(sharding, NamedSharding) else sharding


def _compiled(specs: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., Any]:
    def jaxstream_cut(*stacks: jax.Array) -> list[tuple[jax.Array, ...]]:
        return [jnp.unstack(stack) for stack in stacks]

    stacks = [
        jax.ShapeDtypeStruct((BATCHES, *spec.shape), spec.dtype, sharding=with_first_axis(spec.sharding))
        for spec in specs
    ]
    with _compiling:
        return jax.jit(jaxstream_cut, out_shardings=[spec.sharding for spec in specs]).lower(*stacks).compile()


def _padded(stack: Array) -> Array:
    """Returns the stack with zeros after it, up to the one length for which the call is compiled."""
    if len(stack) == BATCHES:
        return stack
    padded = np.zeros((BATCHES, *stack.shape[1:]), stack.dtype)
    padded[: len(stack)] = stack
    return padded


def _joined(batch: int, spec: jax.ShapeDtypeStruct, parts: list[Any]) -> jax.Array:
    arrays = [part[batch] for part in parts]
    return jax.make_array_from_single_device_arrays(spec.shape, spec.sharding, arrays, dtype=spec.dtype)
