"""Which rows this host's devices hold, and how they get there without a word to any other host."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxstream.checks import Array
from jaxstream.sources.fields import Spec
from jaxstream.storage.buffers import new_array

Shardings = Sharding | Mapping[str, Sharding] | None


def default_sharding() -> Sharding:
    """The batch, split over all devices. jit refuses to mix arrays whose meshes list them in different orders."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        mesh = Mesh(np.array(jax.devices()), ("batch",))
        with contextlib.suppress(ValueError, AssertionError, NotImplementedError):  # It has no order for many slices.
            mesh = jax.make_mesh((jax.device_count(),), ("batch",), (AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


class _Undivided(ValueError):
    """A shape does not divide over the devices, which matters only if a step to come has it."""


class Placement:
    """Everything is resolved here, on the caller's thread, because JAX's mesh and x64 settings are thread-local."""

    def __init__(self, specs: list[dict[str, Spec]], sharding: Shardings, micro: int | None, time_major: bool) -> None:
        sharding = default_sharding() if sharding is None else sharding
        if isinstance(sharding, Mapping) and specs and (unknown := sharding.keys() - set().union(*specs)):
            raise ValueError(f"there is a sharding for {sorted(unknown)}, but the fields are {list(specs[0])}")
        self._x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64
        self.refusals: dict[tuple[str, Spec], str] = {}
        """The fields that cannot be placed, and why."""
        self._fields: dict[tuple[str, tuple[int, ...]], _Field] = {}
        for name, spec in dict.fromkeys(entry for listed in specs for entry in listed.items()):
            try:
                self._fields[name, spec.shape] = _Field(name, spec, sharding, micro, time_major)
            except _Undivided as error:
                self.refusals[name, spec] = str(error)
        self.rows: dict[int, Array] = {}
        """For each batch size, the rows to read."""
        for size in {shape[0] for _, shape in self._fields}:
            alike = [field for (_, shape), field in self._fields.items() if shape[0] == size]
            held = [field.held_rows() for field in alike if field.sharding is not None]
            self.rows[size] = np.unique(np.concatenate(held)) if held else np.arange(size)
            for field in alike:
                field.locate(self.rows[size])

    def delivered(self, specs: list[dict[str, Spec]]) -> list[dict[str, Any]]:
        """What becomes of those of these shapes that can be placed."""
        placed = [listed for listed in specs if self.refusals.keys().isdisjoint(listed.items())]
        return [{name: self._fields[name, spec.shape].spec for name, spec in listed.items()} for listed in placed]

    def check(self, specs: list[dict[str, Spec]]) -> None:
        """Refuses if batches of one of these shapes cannot be placed."""
        if refused := [field for listed in specs for field in listed.items() if field in self.refusals]:
            raise ValueError(self.refusals[refused[0]])

    def after_fork(self) -> None:
        """JAX's threads are not in a forked process. A CPU can do without them, and an accelerator cannot."""
        for field in self._fields.values():
            devices: Any = () if field.sharding is None else field.sharding.device_set
            if any(device.platform != "cpu" for device in devices):
                raise RuntimeError(
                    "this loader was made before os.fork, and JAX cannot reach an accelerator after one; start the "
                    "process with the method 'spawn', or read NumPy arrays there with batches[step]"
                )
            field.make_array = _from_aligned_copies

    @property
    def on_devices(self) -> bool:
        return any(field.sharding is not None for field in self._fields.values())

    @property
    def spans_hosts(self) -> bool:
        return any(f.sharding is not None and not f.sharding.is_fully_addressable for f in self._fields.values())

    def put(self, size: int, arrays: dict[str, Array]) -> dict[str, Any]:
        """Global arrays from this host's rows of a batch of `size`."""
        with jax.transfer_guard_host_to_device("allow"), jax.enable_x64(self._x64):
            return {name: self._fields[name, (size, *rows.shape[1:])].put(rows) for name, rows in arrays.items()}


def _from_aligned_copies(shape: tuple[int, ...], sharding: Sharding, piece: Callable[[Any], Array]) -> jax.Array:
    """JAX hands a large array that is not aligned to another thread to copy. It takes an aligned one as it is."""

    def aligned(index: Any) -> Array:
        rows = piece(index)
        copy = new_array(rows.shape, rows.dtype)
        copy[...] = rows
        return copy

    return jax.make_array_from_callback(shape, sharding, aligned)


class _Field:
    """One field at one shape. It is read as [batch, ...] and delivered as [(micro,) (time,) batch, ...]."""

    def __init__(self, name: str, spec: Spec, sharding: Shardings, micro: int | None, time_major: bool) -> None:
        size, *rest = spec.shape
        if micro is not None and size % micro:
            raise _Undivided(f"batch size {size} does not divide into {micro} microbatches")
        self._name, self._micro = name, micro
        # Not device_put: with a sharding that spans hosts, that runs a hidden collective.
        self.make_array: Callable[..., jax.Array] = jax.make_array_from_callback
        self._grid = np.arange(size).reshape((size,) if micro is None else (micro, size // micro))
        lead = self._grid.ndim - 1
        self._axes = list(range(self._grid.ndim + len(rest)))  # A swap, so it is its own inverse.
        if time_major and rest:
            self._axes[lead : lead + 2] = lead + 1, lead
        self._shape = tuple((*self._grid.shape, *rest)[axis] for axis in self._axes)
        self.sharding: Sharding | None = None
        self.spec: Any = Spec(self._shape, spec.dtype)
        if (jnp.issubdtype(spec.dtype, jnp.number) and spec.dtype.kind != "m") or spec.dtype == bool:
            self.sharding = self._own(sharding, lead)
            self._check_divides(self._axes[lead])
            self._dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
            self.spec = jax.ShapeDtypeStruct(self._shape, self._dtype, sharding=self.sharding)
            self._indices = self.sharding.addressable_devices_indices_map(self._shape)

    def _own(self, given: Any, lead: int) -> Sharding:
        """A dict's sharding is taken as it is. A lone one describes [batch, time, ...], and is fitted to this."""
        literal = isinstance(given, Mapping)
        if literal and self._name not in given:
            raise ValueError(f"the dict of shardings has none for the field {self._name!r}")
        sharding = given[self._name] if literal else given
        if not isinstance(sharding, Sharding):
            raise TypeError(f"sharding must be a NamedSharding, or a dict of them by field, not {sharding!r}")
        if not isinstance(sharding, NamedSharding):
            return sharding
        entries = [*[None] * lead, *sharding.spec, *[None] * len(self._axes)]
        if literal:
            if len(sharding.spec) > len(self._shape):
                raise ValueError(f"field {self._name!r} has shape {self._shape}, too few axes for {sharding.spec}")
            return sharding
        fitted = [entries[axis] for axis in self._axes]
        while len(fitted) > len(sharding.spec) and fitted[-1] is None:
            fitted.pop()
        return NamedSharding(sharding.mesh, PartitionSpec(*fitted), memory_kind=sharding.memory_kind)

    def _check_divides(self, batch_axis: int) -> None:
        if not isinstance(self.sharding, NamedSharding):
            return
        for axis, entry in enumerate(self.sharding.spec):
            names = () if entry is None else entry if isinstance(entry, tuple) else (entry,)
            shards, size = math.prod(self.sharding.mesh.shape[name] for name in names), self._shape[axis]
            if size % shards:
                what = "batch size" if self._micro is None else "microbatch size"
                what = what if axis == batch_axis else f"field {self._name!r}: length"
                near = " or ".join(str(n * shards) for n in (size // shards, size // shards + 1) if n)
                raise _Undivided(
                    f"{what} {size} does not divide over the {shards} shards of mesh axis "
                    f"{' x '.join(map(repr, names))}; use {near}"
                )

    def _as_read(self, index: Any) -> tuple[Array, tuple[slice, ...]]:
        """A device's rows, and its slices of the axes inside a row."""
        slices = tuple(index[axis] for axis in self._axes)
        return self._grid[slices[: self._grid.ndim]], slices[self._grid.ndim :]

    def _key(self, index: Any) -> tuple[Any, ...]:
        return tuple(part.indices(size) for part, size in zip(index, self._shape, strict=True))

    def held_rows(self) -> Array:
        held = (self._as_read(index)[0].ravel() for index in self._indices.values())
        return np.concatenate([np.empty(0, np.int64), *held])

    def locate(self, read: Array) -> None:
        """Works out where each device's piece lies among the rows that this host reads."""
        self._read, self._pieces = read, {}
        for index in self._indices.values() if self.sharding is not None else ():
            rows, inner = self._as_read(index)
            places: Any = np.searchsorted(read, rows.ravel())
            if places[-1] - places[0] == len(places) - 1:
                places = slice(int(places[0]), int(places[-1]) + 1)
            self._pieces[self._key(index)] = (places, *inner), rows.shape

    def _delivered(self, rows: Array, lead: tuple[int, ...]) -> Array:
        return rows.reshape(*lead, *rows.shape[1:]).transpose(self._axes)

    def put(self, rows: Array) -> Any:
        if self.sharding is None:
            # Other hosts' rows hold None, which is NaT among dates.
            whole = np.full((self._grid.size, *rows.shape[1:]), None, rows.dtype if rows.dtype.kind in "Mm" else object)
            whole[self._read] = rows
            return self._delivered(whole, self._grid.shape)
        if not self._pieces:
            return jax.make_array_from_single_device_arrays(self._shape, self.sharding, [], dtype=self._dtype)
        rows = rows if rows.dtype == self._dtype else self._narrowed(rows)

        def piece(index: Any) -> Array:
            places, lead = self._pieces[self._key(index)]
            return self._delivered(rows[places], lead)

        return self.make_array(self._shape, self.sharding, piece)

    def _narrowed(self, rows: Array) -> Array:
        with np.errstate(over="ignore"):
            narrow = rows.astype(self._dtype)
        wrong = narrow != rows if rows.dtype.kind in "iu" else np.isinf(narrow) & ~np.isinf(rows)
        if wrong.any():
            raise OverflowError(
                f"field {self._name!r} holds {rows[wrong][0]}, which does not fit {self._dtype}; "
                "turn on jax_enable_x64, or leave the field out with select()"
            )
        return narrow
