"""What a loader does for streams of raw data: it keeps their bookmarks, and counts those that will come to its host."""

import contextvars
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.loader.schedule import Schedule
from jaxstream.pipeline.node import Node, Places
from jaxstream.pipeline.visits import visits
from jaxstream.saved import bookmarks as stored
from jaxstream.saved.bookmarks import SavedBookmarks
from jaxstream.storage import job
from jaxstream.storage.pool import Pending
from jaxstream.streams.background import in_background
from jaxstream.streams.bookmarks import Bookmark
from jaxstream.streams.rows import StreamRows, noting

_LAG = 32  # In a mixture, a stream may be this many rows behind the average.
_STEPS_SEEN = 64  # So many steps after a jump show which streams a host will read.
_JUMPS_SEEN = 16
_NEAR = 256  # In steps. A host's own streams are counted past a skip only from here, since that reads them twice.


def bookmarks_at(batches: Node, step: int) -> dict[str, Any]:
    """Returns, for JSON, those that this process knows of the blocks from which that step and the next ones read."""
    reached: dict[tuple[str, Node], int] = {}
    for visit in visits(batches, 0, min(step + 1, batches.end)):
        if not visit.node.parents and visit.node.traits.raw:
            reached[visit.source, visit.node] = max(visit.stop, reached.get((visit.source, visit.node), 0))
    for visit in visits(batches, step, min(step + 1, batches.end)):
        if (visit.source, visit.node) in reached:
            reached[visit.source, visit.node] = visit.start
    layouts: dict[str, SavedBookmarks] = {}
    for (_, leaf), position in reached.items():
        (rows,) = leaf.traits.raw
        saved = layouts.setdefault(rows.key, SavedBookmarks(rows.bookmarks.key, []))
        for stream in range(rows.data.streams):
            row = -((stream - position) // rows.data.streams)
            saved.marks += [mark for mark in rows.bookmarks.between(stream, row - _LAG, row) if mark.block]
    return stored.written(layouts)


def restore_bookmarks(batches: Node, saved: Any) -> None:
    """Learns what `bookmarks_at` gave, or that as the bytes of JSON."""
    layouts = stored.read(saved)
    for rows in batches.traits.raw if layouts else ():
        if rows.key in layouts:
            rows.bookmarks.restore(layouts[rows.key])


def flush_bookmarks(batches: Node) -> None:
    for rows in batches.traits.raw:
        rows.bookmarks.flush()


class BookmarkExchange:
    """Keeps one other process, which has a copy of the batches, told of the bookmarks that this one learns."""

    def __init__(self, batches: Node) -> None:
        self._all = [rows.bookmarks for rows in batches.traits.raw]
        self._told = [len(bookmarks.learnt) for bookmarks in self._all]

    def news(self) -> list[list[Bookmark]]:
        news = [bookmarks.learnt[told:] for bookmarks, told in zip(self._all, self._told, strict=True)]
        self._told = [told + len(marks) for told, marks in zip(self._told, news, strict=True)]
        return news

    def learn(self, news: list[list[Bookmark]]) -> None:
        for bookmarks, marks in zip(self._all, news, strict=True):
            bookmarks.add(marks)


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
    stage, placement = schedule.at(steps.start)
    seen = np.arange(steps.start, min(steps.stop, stage.stop, steps.start + _STEPS_SEEN))
    with noting() as noted:
        batches.plan(Places.first_epoch(seen, placement.rows.__getitem__))
    firsts: dict[tuple[StreamRows, int], int] = {}
    for rows, positions in noted:
        for position in np.sort(positions).tolist():
            row, stream = divmod(position, rows.data.streams)
            firsts.setdefault((rows, stream), row)
    return firsts


def divided(batches: Node, rows: dict[int, Array], workers: int) -> list[dict[int, Array]]:
    """Divides a host's rows of each batch size among at most so many workers, so that no two read one stream.

    It returns each worker's places among the host's rows.
    """
    streams = max(each.data.streams for each in batches.traits.raw)
    classes = {size: np.unique(chosen % streams, return_inverse=True)[1] for size, chosen in rows.items()}
    count = max(min(workers, max(_count_of(numbers) for numbers in classes.values())), 1)
    owners = {size: numbers * count // max(_count_of(numbers), 1) for size, numbers in classes.items()}
    return [{size: np.flatnonzero(owners[size] == worker) for size in rows} for worker in range(count)]


def _count_of(numbers: Iterable[int]) -> int:
    return int(max(numbers, default=-1)) + 1
