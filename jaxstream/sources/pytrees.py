"""What is inside a record that is not a dict: a tuple, a dataclass, or any node that JAX has been told of."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

_LEAVES = np.ndarray, np.generic, int, float, str, bytes, type(None)


def attributes_of(value: Any) -> dict[str, Any] | None:
    """Returns the children of a dataclass or a registered node, less static fields and None, as in JAX."""
    if isinstance(value, (*_LEAVES, tuple, list)):
        return None
    trees = getattr(sys.modules.get("jax"), "tree_util", None)  # With JAX not imported, nothing is registered.
    if trees is not None and trees.is_tree_node(type(value)):
        children, _ = trees.tree_flatten_with_path(value, lambda node: node is not value)
        named = {trees.keystr(path, simple=True): child for path, child in children}
    elif dataclasses.is_dataclass(type(value)) and not type(value).__module__.startswith("zarr."):  # Its array is one.
        named = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return None
    return {name: child for name, child in named.items() if child is not None}


def elements_of(sequence: tuple | list) -> dict[str, Any]:
    """Returns a sequence's entries, by a namedtuple's names or else by their numbers."""
    return dict(zip(getattr(sequence, "_fields", map(str, range(len(sequence)))), sequence, strict=True))


def is_one_array(sequence: tuple | list) -> bool:
    """Returns whether this is one field, as (height, width) is, and not several, as (image, label) is.

    A list of lists or of dicts is data, however uneven, and the number of its entries is no part of its structure.
    """
    if isinstance(sequence, list) and all(isinstance(part, list | Mapping) for part in sequence):
        return True
    if hasattr(sequence, "_fields") and any(part is None for part in sequence):
        return False
    if any(isinstance(part, Mapping) or attributes_of(part) is not None for part in sequence):
        return False
    try:
        np.asarray(sequence)
    except (ValueError, TypeError, RuntimeError):
        return False
    return True
