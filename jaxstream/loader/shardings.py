"""The sharding of each field, from the one that the user gives."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxstream.sources.fields import Spec

Shardings = Sharding | Mapping[str, Sharding] | None

_TOKEN_FIELDS = ("inputs", "tokens", "input_ids")  # The endings of names that say that a field is a row of tokens.


def default_sharding() -> Sharding:
    """Returns a sharding of the batch over all devices, in the order that the user's own mesh most likely has."""
    mesh = jax.sharding.get_mesh()
    if mesh.empty:
        mesh = Mesh(np.array(jax.devices()), ("batch",))
        with contextlib.suppress(ValueError, AssertionError, NotImplementedError):  # It has no order for many slices.
            mesh = jax.make_mesh((jax.device_count(),), ("batch",), (AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec(mesh.axis_names))


def time_fields(specs: list[dict[str, Spec]]) -> set[str]:
    """Returns the fields whose second axis is time: those as long as the row, and those whose length varies.

    A row is as long as its tokens or its `weights`, which on the two sides of a pair may differ. A row that has
    neither is as long as its longest field.
    """
    lengths = defaultdict(set)
    others = set()
    for batch in specs:
        own = {name: spec.shape[1] for name, spec in batch.items() if len(spec.shape) > 1}
        of_tokens = {length for name, length in own.items() if name.endswith(_TOKEN_FIELDS) or name == "weights"}
        of_row = of_tokens or {max(own.values(), default=0)}
        for name, length in own.items():
            lengths[name].add(length)
            if length not in of_row:
                others.add(name)
    return {name for name in lengths if name not in others or len(lengths[name]) > 1}


def sharding_of(name: str, given: Shardings, axes: list[int], lead: int, has_time: bool) -> Sharding:
    """Returns a field's sharding. One from a dict is taken as it is, and a lone one is fitted to the field.

    A lone one describes [batch, time, ...]. The field has `lead` axes before those, and is then transposed by `axes`.
    """
    if isinstance(given, Mapping) and name not in given:
        raise ValueError(f"the dict of shardings has none for the field {name!r}")
    sharding = given[name] if isinstance(given, Mapping) else given
    if not isinstance(sharding, Sharding):
        raise TypeError(f"sharding must be a NamedSharding, or a dict of them by field, not {sharding!r}")
    if not isinstance(sharding, NamedSharding):
        return sharding
    entries = _entries(sharding)
    if isinstance(given, Mapping):
        if len(entries) > len(axes):
            raise ValueError(f"field {name!r} has {len(axes)} axes, too few axes for {sharding.spec}")
        return sharding
    padded = [None] * lead + entries + [None] * (len(axes) + 1)
    if not has_time:
        padded[lead + 1] = None
    fitted = [padded[axis] for axis in axes]
    while len(fitted) > len(entries) and fitted[-1] is None:
        fitted.pop()
    return sharding.update(spec=sharding.spec.update(partitions=fitted))


def without_step_axis(name: str, given: Shardings) -> Shardings:
    """Returns the shardings for one step of a field. Those in a dict describe the steps' axis too."""
    sharding = given.get(name) if isinstance(given, Mapping) else None
    if not isinstance(sharding, NamedSharding):
        return given
    entries = _entries(sharding)
    if entries and entries[0] is not None:
        raise ValueError(
            f"with steps=, the first axis of field {name!r} is that of the steps, and {sharding.spec} would split it; "
            "put None before the other entries"
        )
    return {name: sharding.update(spec=sharding.spec.update(partitions=entries[1:]))}


def with_first_axis(sharding: Sharding) -> Sharding:
    """Returns the sharding of a stack of arrays that each have this one. Every device holds a part of each."""
    if not isinstance(sharding, NamedSharding) or not _entries(sharding):
        return sharding
    return sharding.update(spec=sharding.spec.update(partitions=[None, *_entries(sharding)]))


def splits(sharding: Sharding) -> list[tuple[tuple[str, ...], int]]:
    """Returns, for each of an array's first axes, the mesh axes that split it and how many parts they make."""
    if not isinstance(sharding, NamedSharding):
        return []
    names = [entry if isinstance(entry, tuple) else (entry,) * (entry is not None) for entry in _entries(sharding)]
    return [(each, math.prod(sharding.mesh.shape[name] for name in each)) for each in names]


def _entries(sharding: NamedSharding) -> list:
    """Returns the entries of a sharding's spec, if it says where every value lies."""
    spec = sharding.spec
    if spec.unreduced:
        raise ValueError(f"{spec} describes partial sums, and a batch is none; leave out `unreduced`")
    entries = list(spec.update(reduced=frozenset()))  # JAX will not list the entries of a spec that has `reduced`.
    if any(entry is PartitionSpec.UNCONSTRAINED for entry in entries):
        raise ValueError(
            f"{spec} leaves an axis unconstrained, which only jit can do; the loader must know where each row goes, "
            "so name a mesh axis there, or give None"
        )
    return entries
