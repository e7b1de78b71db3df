"""Which rows this host's devices hold, and how they get there without a word to any other host."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxstream.checks import Array
from jaxstream.loader import narrowing
from jaxstream.loader.shardings import (
    Shardings,
    default_sharding,
    sharding_of,
    splits,
    time_fields,
    with_first_axis,
    without_step_axis,
)
from jaxstream.sources.fields import Spec
from jaxstream.storage.buffers import new_array


class _Undivided(ValueError):
    """A shape does not divide over the devices, which matters only if a step to come has it."""


class Arrangement(NamedTuple):
    """What a loader's options do to the axes of every field."""

    stacked: bool
    """Whether several steps come at once, on a first axis that no device splits."""
    micro: int | None
    time_major: bool


class Placement:
    """How batches of every shape go to the devices, with one number of microbatches.

    Everything is resolved here, on the caller's thread, because JAX's mesh and x64 settings are thread-local.
    """

    def __init__(self, specs: list[dict[str, Spec]], sharding: Shardings, arrangement: Arrangement) -> None:
        if sharding is None:
            sharding = default_sharding()
        if isinstance(sharding, Mapping) and specs:
            unknown = sharding.keys() - set().union(*specs)
            if unknown:
                raise ValueError(f"there is a sharding for {sorted(unknown)}, but the fields are {list(specs[0])}")
        self.stacked = arrangement.stacked
        self.x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        self.refusals: dict[tuple[str, Spec], str] = {}
        """The fields that cannot be placed, and why."""
        self._fields: dict[tuple[str, tuple[int, ...]], PlacedField] = {}
        with_time = time_fields(specs)
        for name, spec in dict.fromkeys(entry for listed in specs for entry in listed.items()):
            try:
                self._fields[name, spec.shape] = PlacedField(name, spec, sharding, arrangement, name in with_time)
            except _Undivided as error:
                self.refusals[name, spec] = str(error)
        self.rows: dict[int, Array] = {}
        """For each batch size, the rows to read."""
        for size in {shape[0] for _, shape in self._fields}:
            fields = [field for (_, shape), field in self._fields.items() if shape[0] == size]
            held = [field.held_rows() for field in fields if field.sharding is not None]
            self.rows[size] = np.unique(np.concatenate(held)) if held else np.arange(size)
            for field in fields:
                field.locate(self.rows[size])

    def delivered(self, specs: list[dict[str, Spec]], steps: int) -> list[dict[str, Any]]:
        """Returns the shapes that the loop gets, for those of these batches that can be placed, `steps` at a time."""
        placed = [listed for listed in specs if self.refusals.keys().isdisjoint(listed.items())]
        return [
            {name: self._fields[name, spec.shape].spec(steps) for name, spec in listed.items()} for listed in placed
        ]

    def check(self, specs: list[dict[str, Spec]]) -> None:
        """Refuses if batches of one of these shapes cannot be placed."""
        for listed in specs:
            for field in listed.items():
                if field in self.refusals:
                    raise ValueError(self.refusals[field])

    @property
    def devices(self) -> set[Any]:
        """The devices of all hosts that get a part of some field."""
        shardings = {field.sharding for field in self._fields.values()}
        return {device for sharding in shardings if sharding is not None for device in sharding.device_set}

    def after_fork(self) -> None:
        """Makes do without JAX's threads, which a forked process lacks. A CPU can, and an accelerator cannot."""
        if any(device.platform != "cpu" for device in self.devices):
            raise RuntimeError(
                "this loader was made before os.fork, and JAX cannot reach an accelerator after one; start the "
                "process with the method 'spawn', or read NumPy arrays there with batches[step]"
            )
        for field in self._fields.values():
            field.make_array = _from_aligned_copies

    def fields(self, size: int, arrays: dict[str, Array], outer: int = 0) -> dict[str, "PlacedField"]:
        """Returns how each array is placed. They are as `put` takes them, with `outer` more axes in front."""
        row_axis = outer + self.stacked
        return {name: self._fields[name, (size, *rows.shape[row_axis + 1 :])] for name, rows in arrays.items()}

    def put(self, size: int, arrays: dict[str, Array]) -> dict[str, Any]:
        """Returns global arrays, made from this host's rows of a batch of `size`, or of a stack of such batches."""
        with jax.transfer_guard_host_to_device("allow"), jax.enable_x64(self.x64):
            return {name: field.put(arrays[name]) for name, field in self.fields(size, arrays).items()}


def _from_aligned_copies(shape: tuple[int, ...], sharding: Sharding, part: Callable[[Any], Array]) -> jax.Array:
    """Makes an array on this thread alone. JAX hands a large part that is not aligned to another thread to copy."""

    def aligned(index: Any) -> Array:
        rows = part(index)
        copy = new_array(rows.shape, rows.dtype)
        copy[...] = rows
        return copy

    return jax.make_array_from_callback(shape, sharding, aligned)


class PlacedField:
    """One field at one shape. A step of it is read as [batch, ...] and delivered as [(micro,) (time,) batch, ...].

    The rows that the methods take may have more axes in front, such as that of the steps. Those stay in front.
    """

    def __init__(self, name: str, spec: Spec, sharding: Shardings, arrangement: Arrangement, has_time: bool) -> None:
        stacked, micro, time_major = arrangement
        size, *row_shape = spec.shape
        if micro is not None and size % micro:
            raise _Undivided(f"batch size {size} does not divide into {micro} microbatches")
        self._name = name
        self._micro = micro
        self._stacked = stacked
        self._rank = len(spec.shape)
        self._dtype = spec.dtype
        self._known_distinct = False  # Whether a batch has shown that narrowing keeps the values apart.
        # Not device_put: with a sharding that spans hosts, that runs a hidden collective.
        self.make_array: Callable[..., jax.Array] = jax.make_array_from_callback
        self._row_numbers = np.arange(size).reshape((size,) if micro is None else (micro, size // micro))
        lead = self._row_numbers.ndim - 1
        self._axes = list(range(lead + len(spec.shape)))  # At most two are swapped, so this is its own inverse.
        if time_major and row_shape:
            self._axes[lead : lead + 2] = [lead + 1, lead]
        self._is_as_read = micro is None and self._axes == sorted(self._axes)
        unswapped = (*self._row_numbers.shape, *row_shape)
        self._shape = tuple(unswapped[axis] for axis in self._axes)
        self.sharding: Sharding | None = None
        """That of what is delivered, or None for a field that stays in NumPy."""
        self._indices: list[Any] = []  # The slices of a step that each of this host's devices holds.
        if (jnp.issubdtype(spec.dtype, jnp.number) and spec.dtype.kind != "m") or spec.dtype == bool:
            given = without_step_axis(name, sharding) if stacked else sharding
            of_step = sharding_of(name, given, self._axes, lead, has_time)
            self._check_divides(of_step, self._axes[lead])
            self.sharding = with_first_axis(of_step) if stacked else of_step
            self._dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
            self._indices = list(of_step.addressable_devices_indices_map(self._shape).values())

    def spec(self, steps: int) -> Any:
        """Returns the shape and dtype that are delivered, with so many `steps` if they are stacked."""
        shape = (steps, *self._shape) if self._stacked else self._shape
        if self.sharding is None:
            return Spec(shape, self._dtype)
        return jax.ShapeDtypeStruct(shape, self._dtype, sharding=self.sharding)

    def _check_divides(self, sharding: Sharding, batch_axis: int) -> None:
        for axis, (names, shards) in enumerate(splits(sharding)):
            size = self._shape[axis]
            if size % shards == 0:
                continue
            if axis != batch_axis:
                what = f"field {self._name!r}: length"
            else:
                what = "batch size" if self._micro is None else "microbatch size"
            near = " or ".join(str(n * shards) for n in (size // shards, size // shards + 1) if n)
            if axis == batch_axis and self._micro is not None:
                near += " rows in each, with fewer microbatches or a larger batch"
            raise _Undivided(
                f"{what} {size} does not divide over the {shards} shards of mesh axis "
                f"{' x '.join(map(repr, names))}; use {near}"
            )

    def _as_read(self, index: Any) -> tuple[Array, tuple[slice, ...]]:
        """Returns a device's rows, and its slices of the axes inside a row."""
        slices = tuple(index[axis] for axis in self._axes)
        batch_axes = self._row_numbers.ndim
        return self._row_numbers[slices[:batch_axes]], slices[batch_axes:]

    def _key(self, index: Any) -> tuple[Any, ...]:
        return tuple(part.indices(size) for part, size in zip(index, self._shape, strict=True))

    def held_rows(self) -> Array:
        held = [self._as_read(index)[0].ravel() for index in self._indices]
        return np.concatenate([np.empty(0, np.int64), *held])

    def locate(self, read: Array) -> None:
        """Works out where each device's part lies among the rows that this host reads."""
        self._read = read
        self._parts = {}
        for index in self._indices:
            rows, inner = self._as_read(index)
            places: Any = np.searchsorted(read, rows.ravel())
            if places[-1] - places[0] == len(places) - 1:
                places = slice(int(places[0]), int(places[-1]) + 1)
            self._parts[self._key(index)] = (places, *inner), rows.shape
        self._is_held_whole = list(self._parts) == [self._key([slice(None)] * len(self._shape))]

    def _delivered(self, rows: Array, lead: tuple[int, ...]) -> Array:
        outer = rows.ndim - self._rank
        shaped = rows.reshape(*rows.shape[:outer], *lead, *rows.shape[outer + 1 :])
        return shaped.transpose(*range(outer), *(outer + axis for axis in self._axes))

    def whole(self, rows: Array) -> Array:
        """Returns what is delivered, given all the rows of the batch."""
        return rows if self._is_as_read else self._delivered(rows, self._row_numbers.shape)

    def part(self, rows: Array, index: Any) -> Array:
        """Returns the part of what is delivered that a device of this host holds. `index` ends with its slices."""
        if self._is_held_whole:
            return self.whole(rows)
        places, lead = self._parts[self._key(index[-len(self._shape) :])]
        outer = (slice(None),) * (rows.ndim - self._rank)
        return self._delivered(rows[outer + places], lead)

    def put(self, rows: Array) -> Any:
        """Returns the array that is delivered, given this host's rows."""
        outer = rows.shape[: rows.ndim - self._rank]
        if self.sharding is None:
            dtype = rows.dtype if rows.dtype.kind in "Mm" else object
            shape = (*outer, self._row_numbers.size, *rows.shape[len(outer) + 1 :])
            whole = np.full(shape, None, dtype)  # Among dates, None is NaT.
            whole[(slice(None),) * len(outer) + (self._read,)] = rows
            return self.whole(whole)
        shape = (*outer, *self._shape)
        if not self._parts:
            return jax.make_array_from_single_device_arrays(shape, self.sharding, [], dtype=self._dtype)
        return self.make_array(shape, self.sharding, partial(self.part, self.narrowed(rows)))

    def narrowed(self, rows: Array) -> Array:
        """Returns the rows in the dtype that is delivered, or raises if they do not fit it."""
        if rows.dtype == self._dtype:
            return rows
        narrow = narrowing.narrowed(self._name, rows, self._dtype)
        if not self._known_distinct and narrow.itemsize < rows.itemsize:
            narrowing.check_distinct(self._name, rows[(0,) * (rows.ndim - self._rank)])
            self._known_distinct = True
        return narrow
