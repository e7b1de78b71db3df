"""Checks that the sources of a mixture, the parts of a `concat` or the stages of a run have the same fields."""

from collections.abc import Mapping

from jaxstream.pipeline.node import Node
from jaxstream.sources.fields import Spec


def check_rows_agree(parts: Mapping[str, Node], what: str, batching: bool = False) -> None:
    """Records may differ in shape until they are batched, as a `map` may yet pad them. Rows of tokens may not."""
    specs = {name: part.specs[0] for name, part in parts.items() if part.end}
    if specs:
        shapes = batching or all(leaf.corpora for name in specs for leaf in parts[name].leaves())
        check_agree(specs, shapes, what, "; pad or crop them with map, before batch" if batching else "")


def check_agree(specs: Mapping[str, Mapping[str, Spec]], shapes: bool, what: str = "source", remedy: str = "") -> None:
    """Refuses specs that differ in fields, dtypes or ranks, and if `shapes`, in shapes."""
    (first, model), *others = specs.items()
    for name, spec in others:
        for key in sorted((model.keys() | spec.keys()) - {"source_id"}):
            if key not in spec or key not in model:
                has, lacks = (first, name) if key in model else (name, first)
                raise ValueError(f"{what} {has!r} has the field {key!r}, and {what} {lacks!r} does not")
            ours, theirs = spec[key], model[key]
            if ours.dtype != theirs.dtype or len(ours.shape) != len(theirs.shape) or (shapes and ours != theirs):
                raise ValueError(
                    f"field {key!r} is {ours.dtype}{list(ours.shape)} in {what} {name!r}, "
                    f"but {theirs.dtype}{list(theirs.shape)} in {what} {first!r}{remedy}"
                )
