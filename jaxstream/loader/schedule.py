"""How each step is placed. That changes only where a schedule of microbatches does."""

from collections.abc import Mapping
from typing import Any

from jaxstream.loader.placement import Placement, Shardings
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.shapes import specs_between


class Schedule:
    """Runs of steps, with a placement each. A host's rows differ between them, so each has its own feed."""

    def __init__(
        self, batches: Node, sharding: Shardings, microbatches: int | Mapping[int, int] | None, time_major: bool
    ) -> None:
        counts: list[tuple[int, Any]] = [(0, None)]
        if microbatches is not None:
            counts = [
                stage for stage in Ramp(microbatches, "microbatch count").stages if stage[0] < max(batches.end, 1)
            ]
        self._batches, specs = batches, batches.specs
        self.placements = {count: Placement(specs, sharding, count, time_major) for count in dict(counts).values()}
        ends = [first for first, _ in counts[1:]] + [batches.end]
        self._stages = [(range(first, end), self.placements[n]) for (first, n), end in zip(counts, ends, strict=True)]

    def at(self, step: int) -> tuple[range, Placement]:
        """The steps from this one on that are placed alike, and their placement."""
        return next((range(step, steps.stop), placement) for steps, placement in self._stages if step < steps.stop)

    def check(self, step: int) -> None:
        """Refuses if a batch from this step on cannot be placed."""
        for steps, placement in (stage for stage in self._stages if stage[1].refusals):
            specs = specs_between(self._batches, max(step, steps.start), steps.stop) if steps else self._batches.specs
            try:
                placement.check(specs)
            except ValueError as error:
                if len(self._stages) > 1:
                    error.add_note(f"the microbatches are those from step {steps.start}")
                raise

    @property
    def specs(self) -> list[dict[str, Any]]:
        """Every shape that is delivered."""
        listed: list[dict[str, Any]] = []
        for steps, placement in self._stages:
            specs = (
                self._batches.specs if len(self._stages) == 1 else specs_between(self._batches, steps.start, steps.stop)
            )
            listed += [spec for spec in placement.delivered(specs) if spec not in listed]
        return listed
