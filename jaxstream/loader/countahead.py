"""Counts in the background the streams of raw data that will come to this host."""

import contextvars
import weakref
from functools import partial
from typing import Any

import numpy as np

from jaxstream.loader.schedule import Schedule
from jaxstream.pipeline.node import Node, Places
from jaxstream.storage import job
from jaxstream.storage.pool import Pending
from jaxstream.streams.background import in_background
from jaxstream.streams.rows import StreamRows, noting

_STEPS_SEEN = 64  # So many steps after a jump show which streams a host will read.
_JUMPS_SEEN = 16
_NEAR = 256  # In steps. A host's own streams are counted past a skip only from here, since that reads them twice.


class CountAhead:
    """Counts in the background the rows that a ramp, a skip or new microbatches will take this host past."""

    def __init__(self, batches: Node, schedule: Schedule) -> None:
        self._batches = batches
        self._schedule = schedule
        self._jumps = np.union1d(np.array(batches.traits.jumps, np.int64), np.array(schedule.first_steps[1:], np.int64))
        self._begun: dict[tuple[int, bool], Pending[Any]] = {}
        self._job = job.Job()
        self.close = weakref.finalize(self, self._job.cancelled.set)

    def reached(self, step: int) -> None:
        """Starts on whatever is due now that the loader has given this step."""
        coming = self._jumps[self._jumps.searchsorted(step, "right") :][:_JUMPS_SEEN].tolist()
        due = [(jump, jump - step <= _NEAR) for jump in coming if jump < self._batches.end]
        self._begun = {key: pending for key, pending in self._begun.items() if key in due or not pending.wait(0)}
        # One count of each kind runs at a time, so that each goes on from the bookmarks of the one before.
        busy = {is_near for (_, is_near), pending in self._begun.items() if not pending.wait(0)}
        for jump, is_near in due:
            if (jump, is_near) not in self._begun and is_near not in busy:
                busy.add(is_near)
                count = partial(_count, self._batches, self._schedule, jump, None if is_near else step)
                self._begun[jump, is_near] = contextvars.copy_context().run(self._start, count)

    def _start(self, count: partial[None]) -> Pending[Any]:
        job.current.set(self._job)
        return in_background(count, "a stream to be counted")


def _count(batches: Node, schedule: Schedule, jump: int, own_at: int | None) -> None:
    """Counts up to the rows that this host reads after the jump, but not in the streams that it reads at `own_at`."""
    own = {} if own_at is None else _first_rows(batches, schedule, range(own_at, jump))
    for (rows, stream), row in _first_rows(batches, schedule, range(jump, batches.end)).items():
        if (rows, stream) not in own:
            rows.count_to(stream, row)


def _first_rows(batches: Node, schedule: Schedule, steps: range) -> dict[tuple[StreamRows, int], int]:
    """Returns the first row that this host reads of each stream, in the first few of these steps."""
    period, placement = schedule.at(steps.start)
    seen = np.arange(steps.start, min(steps.stop, period.stop, steps.start + _STEPS_SEEN))
    with noting() as noted:
        batches.plan(Places.first_epoch(seen, placement.rows.__getitem__))
    firsts: dict[tuple[StreamRows, int], int] = {}
    for rows, positions in noted:
        for position in np.sort(positions).tolist():
            row, stream = divmod(position, rows.data.streams)
            firsts.setdefault((rows, stream), row)
    return firsts
