"""Reads steps in sequence faster than one by one, with the same results."""

import contextlib
from collections import deque

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.gather import Gather
from jaxstream.pipeline.node import Node, Places, RowChoice

_ROWS_AHEAD = 256  # About how many rows are requested before they are needed.


class Reader:
    """While steps are asked for `stride` apart, plans more and more of them at once.

    Planning costs little more for thousands of rows than for one, and ranges that are planned together can be
    fetched together. With `ahead`, the next few steps' bytes are requested before they are needed. What is held
    here is only a memo: any step can be asked for at any time.
    """

    def __init__(self, batches: Node, choice: RowChoice, *, ahead: bool, stride: int = 1) -> None:
        self._batches = batches
        self._choice = choice
        self._ahead = ahead
        self._stride = stride
        self._planned: deque[tuple[Gather, int]] = deque()
        self._next = -1  # The step that is expected.
        self._span = 1  # How many steps to plan at once.
        self._fetched = 0  # How many of the planned steps have been requested.
        self._depth = 0  # How many should be, beyond the one that is being read.

    def _extend(self, count: int) -> None:
        """Plans up to `count` more steps, and decides how many to plan next."""
        first = self._next + len(self._planned) * self._stride
        steps = np.arange(first, min(first + count * self._stride, self._batches.end), self._stride)
        if len(steps):
            gather = Gather(self._batches.plan(Places.first_epoch(steps, self._choice)), len(steps))
            self._planned.extend((gather, place) for place in range(len(steps)))
            form = gather.pieces.forms[-1]
            rows = max(form.count, 1)
            wanted = max(16384, 64 * len(gather.pieces.uses))  # Each source costs as much to plan as many rows do.
            # At least 64 steps, so that a block shuffle's requests merge, but never very many rows.
            self._span = min(count * 8, max(wanted // rows, 64), 256, max(2**19 // form.size, 1))
            self._depth = min(max(_ROWS_AHEAD // rows, 2), 7)

    def _take(self, step: int) -> tuple[Gather, int]:
        """Returns the gather that has this step, and the step's place in it."""
        if step != self._next:
            self._planned.clear()
            self._next = step
            self._span = 8 if self._ahead else 1
            self._fetched = 0
        if not self._planned:
            if self._span > 1:
                with contextlib.suppress(Exception):  # A later step's error must wait for that step.
                    self._extend(self._span)
            if not self._planned:
                self._extend(1)
        if self._ahead:
            with contextlib.suppress(Exception):
                self._fetch()
        self._next = step + self._stride
        self._fetched = max(self._fetched - 1, 0)
        return self._planned.popleft()

    def _fetch(self) -> None:
        if len(self._planned) <= self._depth:
            self._extend(self._span)
        while self._fetched < min(self._depth + 1, len(self._planned)):
            gather, place = self._planned[self._fetched]
            self._fetched += 1
            gather.fetch(place, place + 1)

    def read(self, step: int) -> tuple[int, dict[str, Array]]:
        """Returns the step's batch size and its chosen rows."""
        try:
            gather, place = self._take(step)
            return gather.pieces.forms[place].size, gather.batch(place)
        except BaseException as error:
            self._next = -1
            error.add_note(f"jaxstream was reading step {step}")
            raise
