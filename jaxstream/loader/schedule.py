"""How each step is placed. That changes only where a schedule of microbatches does."""

import bisect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from jaxstream.loader.placement import Arrangement, Placement
from jaxstream.loader.shardings import Shardings
from jaxstream.order.ramp import Ramp
from jaxstream.pipeline.node import Node

_MOST_RUNS = 256  # Where the shape changes more often than this, `specs` takes it that a stack may have any length.


class Schedule:
    """Runs of steps, with a placement each. A host's rows differ between them, so each has its own feed.

    With a `stack`, so many steps are delivered at once. A stack is shorter where the shape changes or the steps end.
    """

    def __init__(
        self,
        batches: Node,
        sharding: Shardings,
        microbatches: int | Mapping[int, int] | None,
        time_major: bool,
        stack: int | None,
    ) -> None:
        counts: dict[int, int | None] = {0: None}  # The number of microbatches, by the first step that has it.
        if microbatches is not None:
            periods = Ramp(microbatches, "microbatch count").periods
            counts = {first: count for first, count in periods if first < max(batches.end, 1)}
        self._batches = batches
        specs = batches.specs()
        self._stack = stack
        self._has_one_shape = len(specs) < 2
        if (stack or 1) > 1 and batches.traits.bucketed and not self._has_one_shape:
            raise ValueError(
                f"steps={stack} stacks steps of one shape, but these buckets change among {len(specs)} shapes from "
                "step to step; leave out steps=, or pad or pack the rows to one shape"
            )
        placements = {
            count: Placement(specs, sharding, Arrangement(stack is not None, count, time_major))
            for count in dict.fromkeys(counts.values())
        }
        ends = [*list(counts)[1:], batches.end]
        self._periods = [
            (range(start, end), placements[counts[start]]) for start, end in zip(counts, ends, strict=True)
        ]
        first = placements[counts[0]]
        self.fixed = first if len(counts) == 1 and not first.refusals else None
        """The placement of every step, if one serves them all and can place each of their shapes."""

    @property
    def first_steps(self) -> list[int]:
        return [steps.start for steps, _ in self._periods]

    def at(self, step: int) -> tuple[range, Placement]:
        """Returns the steps from this one on that are placed alike, and their placement."""
        return next((range(step, steps.stop), placement) for steps, placement in self._periods if step < steps.stop)

    def steps_at_once(self, step: int, stop: int) -> int:
        """Returns how many steps are delivered together with this one, in a run that is placed alike until `stop`."""
        return self._end_of_shape(step, min(step + (self._stack or 1), stop)) - step

    def _end_of_shape(self, step: int, stop: int) -> int:
        """Returns the first later step that may have another shape, or `stop`. Every host finds the same one."""

        def is_mixed(end: int) -> bool:
            return len(self._batches.specs(range(step, end))) > 1

        if self._has_one_shape or not is_mixed(stop):
            return stop
        return step + 1 + bisect.bisect_left(range(step + 2, stop), True, key=is_mixed)

    def _runs(self, step: int) -> Iterator[tuple[range, Placement]]:
        """Yields the runs of steps that have one shape and one placement, from this step on."""
        while step < self._batches.end:
            steps, placement = self.at(step)
            step = self._end_of_shape(step, steps.stop)
            yield range(steps.start, step), placement

    def deliveries(self) -> int:
        """Returns how many times the loop gets something, in a pass from step 0."""
        if (self._stack or 1) == 1:
            return self._batches.end
        return sum(len(steps[:: self._stack]) for steps, _ in self._runs(0))

    def check(self, step: int) -> None:
        """Refuses if a batch from this step on cannot be placed."""
        for steps, placement in self._periods:
            if not placement.refusals:
                continue
            specs = self._batches.specs(range(max(step, steps.start), steps.stop) if steps else None)
            try:
                placement.check(specs)
            except ValueError as error:
                if len(self._periods) > 1:
                    error.add_note(f"the microbatches are those from step {steps.start}")
                raise

    def after_fork(self) -> None:
        for _, placement in self._periods:
            placement.after_fork()

    @property
    def hosts(self) -> set[int]:
        """The hosts whose devices get a part of some batch."""
        return {device.process_index for _, placement in self._periods for device in placement.devices}

    def specs(self, first_steps: set[int]) -> list[dict[str, Any]]:
        """Returns every shape that is delivered. Which stacks are short depends on the step at which a pass begins."""
        found: list[dict[str, Any]] = []
        for steps, placement in self._periods:
            specs = self._batches.specs() if len(self._periods) == 1 else self._batches.specs(steps)
            found += placement.delivered(specs, self._stack or 1)
        for step in sorted(first_steps):
            found += self._short_stacks(step)
        listed: list[dict[str, Any]] = []
        for spec in found:
            if spec not in listed:
                listed.append(spec)
        return listed

    def _short_stacks(self, step: int) -> Iterator[dict[str, Any]]:
        stack = self._stack or 1
        runs = list(itertools.islice(self._runs(step), _MOST_RUNS)) if stack > 1 else []
        if len(runs) == _MOST_RUNS:
            for (steps, placement), length in itertools.product(self._periods, range(1, stack)):
                yield from placement.delivered(self._batches.specs(steps), length)
            return
        for steps, placement in runs:
            is_endless = self._batches.size is None and steps.stop == self._batches.end
            if len(steps) % stack and not is_endless:
                yield from placement.delivered(self._batches.specs(steps), len(steps) % stack)
