"""Another name for the field that marks filler rows, so that rows can have a `mask` of their own."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from jaxstream.gather.pieces import Pieces
from jaxstream.pipeline.node import Node, Places
from jaxstream.sources.fields import Spec


def marked(rows: Node, batch: Callable[[Node], Node], name: str) -> Node:
    """`batch(rows)`, with `name` marking the real rows."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"mask_field must be a field's name, not {name!r}")
    if name in rows.specs[0]:
        raise ValueError(
            f"the rows have a field {name!r}, the name that marks filler rows; rename it, or give that mark another "
            f"name, as in batch(size, mask_field={'real' if name != 'real' else 'valid'!r})"
        )
    if name == "mask":
        return batch(rows)
    return Marked(batch(_Swapped(rows, name) if "mask" in rows.specs[0] else rows), name)


def mask_field_of(batches: Node) -> str:
    return next((node.name for node in batches.walk() if isinstance(node, Marked)), "mask")


def _swapped(spec: Mapping[str, Spec], name: str) -> dict[str, Spec]:
    return {{"mask": name, name: "mask"}.get(key, key): each for key, each in spec.items()}


class _Swapped(Node):
    """Says that its `mask` is called `name`, while it is being batched. `Marked` swaps the two back."""

    def __init__(self, parent: Node, name: str) -> None:
        self.parents, self.size, self.name = [parent], parent.size, name

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [_swapped(spec, self.name) for spec in self.parent.specs]

    def plan(self, places: Places) -> Pieces:
        return self.parent.plan(places)

    def __repr__(self) -> str:
        return repr(self.parent)


class Marked(Node):
    def __init__(self, parent: Node, name: str) -> None:
        self.parents, self.size, self.name = [parent], parent.size, name

    @property
    def specs(self) -> list[dict[str, Spec]]:
        return [self.spec_from(spec) for spec in self.parent.specs]

    def spec_from(self, spec: dict[str, Spec]) -> dict[str, Spec]:
        return _swapped(spec, self.name)

    def plan(self, places: Places) -> Pieces:
        pieces = self.parent.plan(places)
        return pieces.reframed(lambda frame: replace(frame, spec=self.spec_from(frame.spec), mask=self.name))

    def __repr__(self) -> str:
        return f"{repr(self.parent).removesuffix(')')}, mask_field={self.name!r})"
