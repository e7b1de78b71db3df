"""Checks that the sources of a mixture, the parts of a `concat` or the stages of a run have the same fields."""

from collections.abc import Mapping

from jaxstream.pipeline.node import Node
from jaxstream.sources.fields import Spec


def check_rows_agree(parts: Mapping[str, Node], what: str) -> None:
    """Records may differ in shape until they are batched, as a `map` may yet pad them. Rows of tokens may not."""
    used = {name: part for name, part in parts.items() if part.end}
    shapes = all(part.traits.all_tokens for part in used.values())
    check_agree({name: part.specs()[0] for name, part in used.items()}, shapes, what)


def mismatch_of(parts: Mapping[str, Node], what: str) -> str:
    """Returns the error that batching these rows together gives, or nothing if they have one shape."""
    found = _difference({name: part.specs()[0] for name, part in parts.items() if part.end}, True, what)
    return found and f"{found}; pad or crop them with map, before batch"


def check_agree(specs: Mapping[str, Mapping[str, Spec]], shapes: bool, what: str) -> None:
    """Raises for specs that differ in fields, dtypes or ranks, and if `shapes`, in shapes."""
    found = _difference(specs, shapes, what)
    if found:
        raise ValueError(found)


def _difference(specs: Mapping[str, Mapping[str, Spec]], shapes: bool, what: str) -> str:
    first, model = next(iter(specs.items()), ("", dict[str, Spec]()))
    for name, spec in specs.items():
        for key in sorted((model.keys() | spec.keys()) - {"source_id"}):
            if key not in spec:
                return f"{what} {first!r} has the field {key!r}, and {what} {name!r} does not"
            if key not in model:
                return f"{what} {name!r} has the field {key!r}, and {what} {first!r} does not"
            ours = spec[key]
            theirs = model[key]
            if ours.dtype != theirs.dtype or len(ours.shape) != len(theirs.shape) or (shapes and ours != theirs):
                return (
                    f"field {key!r} is {ours.dtype}{list(ours.shape)} in {what} {name!r}, "
                    f"but {theirs.dtype}{list(theirs.shape)} in {what} {first!r}"
                )
    return ""
