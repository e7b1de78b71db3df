"""Batches with only some of their fields."""

from dataclasses import dataclass, replace
from functools import cached_property

from jaxstream import checks
from jaxstream.gather.pieces import Pieces
from jaxstream.pipeline.node import Node, Places, Specs, distinct
from jaxstream.pipeline.traits import Traits
from jaxstream.sources.fields import Spec


@dataclass(frozen=True, eq=False, repr=False)
class KeptFields(Node):
    fields: tuple[str, ...]

    def __post_init__(self) -> None:
        known = list(dict.fromkeys(name for spec in self.parent.specs() for name in spec))
        if not self.fields:
            raise ValueError(f"select was given no fields; keep at least one of {known}")
        for name in self.fields:
            checks.choice("field", name, known)

    def _narrowed(self, spec: dict[str, Spec]) -> dict[str, Spec]:
        return {name: spec[name] for name in spec if name in self.fields}

    def specs(self, within: range | None = None) -> Specs:
        return distinct(map(self._narrowed, self.parent.specs(within)))

    def plan(self, places: Places) -> Pieces:
        return self.parent.plan(places).with_forms(lambda form: replace(form, spec=self._narrowed(form.spec)))

    @cached_property
    def traits(self) -> Traits:
        below = self.parent.traits
        source_ids = below.source_ids if "source_id" in self.fields else frozenset()
        return replace(below, marks=below.marks.intersection(self.fields), source_ids=source_ids)

    def __repr__(self) -> str:
        return f"{self.parent!r}.select({', '.join(map(repr, self.fields))})"
