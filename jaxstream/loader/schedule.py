"""How each step is placed. That changes only where a schedule of microbatches does."""

from collections.abc import Mapping
from typing import Any

from jaxstream.loader.placement import Placement
from jaxstream.loader.shardings import Shardings
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.node import Node


class Schedule:
    """Runs of steps, with a placement each. A host's rows differ between them, so each has its own feed."""

    def __init__(
        self, batches: Node, sharding: Shardings, microbatches: int | Mapping[int, int] | None, time_major: bool
    ) -> None:
        counts: dict[int, int | None] = {0: None}  # The number of microbatches, by the first step that has it.
        if microbatches is not None:
            stages = Ramp(microbatches, "microbatch count").stages
            counts = {first: count for first, count in stages if first < max(batches.end, 1)}
        self._batches = batches
        specs = batches.specs()
        placements = {count: Placement(specs, sharding, count, time_major) for count in dict.fromkeys(counts.values())}
        ends = [*list(counts)[1:], batches.end]
        self._stages = [(range(start, end), placements[counts[start]]) for start, end in zip(counts, ends, strict=True)]
        first = placements[counts[0]]
        self.fixed = first if len(counts) == 1 and not first.refusals else None
        """The placement of every step, if one serves them all and can place each of their shapes."""

    @property
    def first_steps(self) -> list[int]:
        return [steps.start for steps, _ in self._stages]

    def at(self, step: int) -> tuple[range, Placement]:
        """Returns the steps from this one on that are placed alike, and their placement."""
        return next((range(step, steps.stop), placement) for steps, placement in self._stages if step < steps.stop)

    def check(self, step: int) -> None:
        """Refuses if a batch from this step on cannot be placed."""
        for steps, placement in self._stages:
            if not placement.refusals:
                continue
            specs = self._batches.specs(range(max(step, steps.start), steps.stop) if steps else None)
            try:
                placement.check(specs)
            except ValueError as error:
                if len(self._stages) > 1:
                    error.add_note(f"the microbatches are those from step {steps.start}")
                raise

    def after_fork(self) -> None:
        for _, placement in self._stages:
            placement.after_fork()

    @property
    def hosts(self) -> set[int]:
        """The hosts whose devices get a part of some batch."""
        return {device.process_index for _, placement in self._stages for device in placement.devices}

    @property
    def specs(self) -> list[dict[str, Any]]:
        """Every shape that is delivered."""
        listed: list[dict[str, Any]] = []
        for steps, placement in self._stages:
            specs = self._batches.specs() if len(self._stages) == 1 else self._batches.specs(steps)
            listed += [spec for spec in placement.delivered(specs) if spec not in listed]
        return listed
