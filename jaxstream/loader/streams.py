"""What a loader does for streams of raw data: it keeps their bookmarks, and divides them among its workers."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxstream.checks import Array
from jaxstream.pipeline.node import Node
from jaxstream.pipeline.visits import visits
from jaxstream.saved import bookmarks as stored
from jaxstream.saved.bookmarks import SavedBookmarks
from jaxstream.streams.bookmarks import Bookmark

_LAG = 32  # In a mixture, a stream may be this many rows behind the average.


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
