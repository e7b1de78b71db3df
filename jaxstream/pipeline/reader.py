"""Reads steps in sequence faster than one by one, with the same results."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxstream.checks import Array
from jaxstream.gather.gather import Gather
from jaxstream.gather.helpers import Helpers
from jaxstream.pipeline.node import Node, Places, RowChoice

_ROWS_AHEAD = 256  # About how many rows are requested before they are needed.
_LONG_LOOP = 128  # After this many steps, a loop over tiny batches reads several in each call.
_TINY = 16 << 10  # The bytes of a batch that costs less to copy than to read alone.
_MOST_THREADS = 8  # Each holds a batch, and by this many the reading thread is what limits the rate.
_STREAMED_SPAN = 8  # To plan a stream's rows is to read them, so its steps are not planned far ahead.


class Steps(NamedTuple):
    """Some consecutive steps of one batch size. Each array is [length, the chosen rows, ...]."""

    size: int
    length: int
    arrays: dict[str, Array]


class Reader:
    """While steps are asked for `stride` apart, plans more and more of them at once.

    Planning costs little more for thousands of rows than for one, and ranges that are planned together can be
    fetched together. With `ahead`, the next few steps' bytes are requested before they are needed, and with several
    `threads` too, their rows of tokens are built meanwhile. What is held here is only a memo: any step can be asked
    for at any time.
    """

    def __init__(self, batches: Node, choice: RowChoice, *, ahead: bool, stride: int = 1, threads: int = 0) -> None:
        self._batches = batches
        self._choice = choice
        self._ahead = ahead
        self._stride = stride
        self._reads_to_plan = bool(batches.traits.raw)
        self._planned: deque[tuple[Gather, int]] = deque()
        self._next = -1  # The step that is expected.
        self._span = 1  # How many steps to plan at once.
        self._fetched = 0  # How many of the planned steps have been requested.
        self._depth = 0  # How many should be, beyond the one that is being read.
        self._helpers = Helpers(min(threads, _MOST_THREADS) - 1) if ahead and threads > 1 else None
        self._begun = 0  # How many of the planned steps the helpers have been given.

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
            thin = max(2 * (len(gather.pieces.uses) - 1) // rows, 1)  # Over 1 if the sources are many for the rows.
            # At least 64 steps, so that a block shuffle's requests merge, but never very many rows.
            most = min(256 * thin, max(2**19 * min(thin, 2) // form.size, 1))
            self._span = min(count * 8, max(wanted // rows, 64), most)
            self._depth = min(max(_ROWS_AHEAD // rows, 2), 7)
            if self._reads_to_plan:
                self._span = min(count * 2, self._span, _STREAMED_SPAN)
                self._depth = min(self._depth, count - 1)

    def _find(self, step: int) -> tuple[Gather, int]:
        """Returns the gather that has this step, and the step's place in it. The step stays first in the plan."""
        if step != self._next:
            self._planned.clear()
            self._next = step
            self._span = 8 if self._ahead and not self._reads_to_plan else 1
            self._fetched = 0
            self._begun = 0
        if not self._planned:
            if self._span > 1:
                with contextlib.suppress(Exception):  # A later step's error must wait for that step.
                    self._extend(self._span)
            if not self._planned:
                self._extend(1)
        if self._ahead:
            with contextlib.suppress(Exception):
                self._fetch()
        return self._planned[0]

    def _pass(self, count: int) -> None:
        """Moves on by `count` of the planned steps."""
        for _ in range(count):
            self._planned.popleft()
        self._next += count * self._stride
        self._fetched = max(self._fetched - count, 0)
        self._begun = max(self._begun - count, 0)

    def _fetch(self) -> None:
        if len(self._planned) <= self._depth:
            self._extend(self._span)
        while self._fetched < min(self._depth + 1, len(self._planned)):
            gather, place = self._planned[self._fetched]
            self._fetched += 1
            gather.fetch(place, place + 1)

    def _begin(self, helpers: Helpers) -> None:
        """Gives the helpers this step, and one more for each thread."""
        for gather, place in itertools.islice(self._planned, self._begun, helpers.count + 2):
            self._begun += 1
            with contextlib.suppress(Exception):  # It comes again when its own step is read.
                gather.begin(place, helpers)

    def read(self, step: int) -> tuple[int, dict[str, Array]]:
        """Returns the step's batch size and its chosen rows."""
        try:
            gather, place = self._find(step)
            if self._helpers is not None:
                self._begin(self._helpers)
            self._pass(1)
            return gather.pieces.forms[place].size, gather.batch(place)
        except BaseException as error:
            self._next = -1
            error.add_note(f"jaxstream was reading step {step}")
            raise

    def read_several(self, step: int, most: int, most_bytes: int) -> Steps:
        """Returns this step, and those after it that cost little more to read with it, within the two limits."""
        with contextlib.suppress(Exception):  # Read alone, each step raises only its own error.
            gather, place = self._find(step)
            form = gather.pieces.forms[place]
            has_objects = any(dtype.hasobject for _, dtype in form.spec.values())  # Their size is not known.
            affordable = 1 if has_objects else most_bytes // max(form.nbytes, 1)
            count = gather.readable_together(place, max(min(most, affordable), 1))
            if count > 1:
                gather.fetch(place + min(self._fetched, count), place + count)
                arrays = gather.batch(place, count)
                self._pass(count)
                return Steps(
                    form.size, count, {n: a.reshape(count, form.count, *a.shape[1:]) for n, a in arrays.items()}
                )
        return one_step(*self.read(step))

    def every_step(self) -> Iterator[dict[str, Array]]:
        """Yields new arrays of each step's chosen rows, from step 0 on."""
        step = 0
        while step < self._batches.end:
            arrays = self.read(step)[1]
            step += 1
            is_tiny = step % _LONG_LOOP == 0 and sum(rows.nbytes for rows in arrays.values()) <= _TINY
            yield arrays
            while is_tiny and step < self._batches.end:
                _, length, stacks = self.read_several(step, 32, 32 * _TINY)
                step += length
                is_tiny = sum(stack.nbytes for stack in stacks.values()) <= length * _TINY and length > 1
                for number in range(length):
                    yield {name: stack[number].copy() for name, stack in stacks.items()}


def one_step(size: int, arrays: dict[str, Array]) -> Steps:
    return Steps(size, 1, {name: rows[None] for name, rows in arrays.items()})
