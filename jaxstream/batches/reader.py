"""Reads steps in sequence faster than one by one, with the same results."""

import contextlib
from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from jaxstream.batches.part import Part, RowChoice
from jaxstream.checks import Array
from jaxstream.rows.node import Places

if TYPE_CHECKING:
    from jaxstream.batches.base import Batches

_ROWS_AHEAD = 256


class Reader:
    """While steps are asked for `stride` apart, plans more and more of them at once.

    Planning costs little more for thousands of rows than for one, and ranges that are planned together can be
    fetched together. With `ahead`, the next few steps' bytes are requested before they are needed. What is held
    here is only a memo: any step can be asked for at any time.
    """

    def __init__(self, choice: RowChoice, *, ahead: bool, stride: int = 1) -> None:
        self._choice, self._ahead, self._stride = choice, ahead, stride
        self._parts: deque[Part] = deque()
        self._next, self._span, self._fetched, self._depth = -1, 1, 0, 0

    def _extend(self, batches: "Batches", count: int) -> None:
        first = self._next + len(self._parts) * self._stride
        steps = np.arange(first, min(first + count * self._stride, batches._end), self._stride)
        if len(steps):
            self._parts.extend(batches._plan(Places.first_epoch(steps), self._choice))
            size = self._parts[-1].size
            rows = max(len(self._choice(size)), 1)
            # At least 64 steps, so that a block shuffle's requests merge, but never very many rows.
            self._span = min(count * 8, max(16384 // rows, 64), 256, max(2**19 // size, 1))
            self._depth = min(max(_ROWS_AHEAD // rows, 2), 7)

    def _part(self, batches: "Batches", step: int) -> Part:
        if step != self._next:
            self._parts.clear()
            self._next, self._span, self._fetched = step, 8 if self._ahead else 1, 0
        if not self._parts:
            if self._span > 1:
                with contextlib.suppress(Exception):  # A later step's error must wait for that step.
                    self._extend(batches, self._span)
            if not self._parts:
                self._extend(batches, 1)
        if self._ahead:
            with contextlib.suppress(Exception):
                self._fetch(batches)
        self._next, self._fetched = step + self._stride, max(self._fetched - 1, 0)
        return self._parts.popleft()

    def _fetch(self, batches: "Batches") -> None:
        if len(self._parts) <= self._depth:
            self._extend(batches, self._span)
        while self._fetched < min(self._depth + 1, len(self._parts)):
            self._fetched += 1
            self._parts[self._fetched - 1].fetch()

    def read(self, batches: "Batches", step: int) -> tuple[int, dict[str, Array]]:
        """The step's batch size and its chosen rows."""
        try:
            part = self._part(batches, step)
            return part.size, part.read(None)
        except BaseException as error:
            self._next = -1
            error.add_note(f"jaxstream was reading step {step}")
            raise
