"""Where the blocks of each stream begin. A bookmark saves counting the rows before it again, and changes no batch."""

import bisect
import contextlib
import json
import math
import os
import threading
import time
from collections.abc import Iterable
from typing import NamedTuple

from jaxstream.perprocess import per_process
from jaxstream.saved import bookmarks as stored
from jaxstream.saved.bookmarks import SavedBookmarks
from jaxstream.storage import job
from jaxstream.storage.addresses import is_remote
from jaxstream.storage.client import Store
from jaxstream.storage.folder import Folder
from jaxstream.storage.indexcache import cache_folders
from jaxstream.storage.pool import each

_BETWEEN_WRITES = 5.0  # In seconds, for one stream's file.
_WORTH_KEEPING = 3  # The blocks before this one are small, and so quickly counted.


class Bookmark(NamedTuple):
    """A stream's block of this number begins at this record, after so many rows."""

    stream: int
    rows: int
    block: int
    place: int
    offset: int


class Bookmarks:
    """Those that this process knows, of one layout of one stream. Threads may share it, and a pickled copy has them.

    The index cache has a file for each stream, under `key`. Other runs trust it, so the key has all that could change a
    count, the files' versions and the functions' code included. Without a key there is no file.

    Attributes:
        learnt: All of them, in the order in which they came.
    """

    def __init__(self, key: str | None, store: Store) -> None:
        self.key = key
        self.learnt: list[Bookmark] = []
        self._store = store
        self._known: dict[int, list[Bookmark]] = {}
        self._looked_up: set[int] = set()
        self._unwritten: set[int] = set()
        self._written_at: dict[int, float] = {}

    def _of(self, stream: int) -> list[Bookmark]:
        return self._known.setdefault(stream, [Bookmark(stream, 0, 0, stream, 0)])

    def between(self, stream: int, first: int, last: int) -> list[Bookmark]:
        """Returns the last that is known at or before the row `first`, and on to the first at or after `last`."""
        marks = self._of(stream)
        start = bisect.bisect_left(marks, (stream, first + 1)) - 1
        return marks[max(start, 0) : max(bisect.bisect_left(marks, (stream, last)), start) + 1]

    def before(self, stream: int, row: int) -> Bookmark:
        """Returns the last at or before this row. The first call for a stream's later rows looks in the cache."""
        if row:
            self._look_up(stream)
        return self.between(stream, row, row)[0]

    def add(self, marks: Iterable[Bookmark]) -> None:
        """Learns these, and writes them to the cache unless it has just been written to."""
        new = {mark.stream for mark in marks if self._insert(mark) and mark.block >= _WORTH_KEEPING}
        if not job.current.get().in_worker:  # A worker's go to its parent.
            self._unwritten |= new
            due = time.monotonic() - _BETWEEN_WRITES
            self._write([stream for stream in new if self._written_at.get(stream, -math.inf) < due])

    def restore(self, saved: SavedBookmarks) -> None:
        """Learns those of a checkpoint.

        If their key differs, only samples and a probe vouch for them. That is too little for the cache, so it is not
        used any more. They include the ends of the blocks that were being read, so making those again checks them.
        """
        marks = [Bookmark(*mark) for mark in saved.marks]
        for mark in marks:
            self._is_new(mark)
        if marks and saved.key != self.key:
            self.key = None
        for mark in marks:
            self._insert(mark)

    def flush(self) -> None:
        """Writes to the cache whatever it lacks."""
        self._write(list(self._unwritten))

    def _is_new(self, mark: Bookmark) -> bool:
        """Raises if those that are known contradict it."""
        marks = self._of(mark.stream)
        place = bisect.bisect_left(marks, mark)
        if marks[place : place + 1] == [mark]:
            return False
        blocks = [each.block for each in (*marks[max(place - 1, 0) : place], mark, *marks[place : place + 1])]
        if blocks != sorted(set(blocks)):
            raise ValueError(
                f"the blocks of stream {mark.stream} no longer end where its bookmarks say, so the files, the filter, "
                "a function or the tokenizer have changed; change them back, or to go on all the same, give the loader "
                "start_step in place of the saved state"
            )
        return True

    def _insert(self, mark: Bookmark) -> bool:
        """Returns whether it is new."""
        with self._lock:
            is_new = self._is_new(mark)
            if is_new:
                bisect.insort(self._of(mark.stream), mark)
                self.learnt.append(mark)
        return is_new

    @per_process
    def _lock(self) -> threading.Lock:
        return threading.Lock()

    def _folders(self) -> list[Folder]:
        return [Folder(str(folder), self._store) for folder in cache_folders(self._store) if folder and self.key]

    def _name(self, stream: int) -> str:
        return f"{self.key}-{stream}.bookmarks"

    def _look_up(self, stream: int) -> None:
        if stream in self._looked_up:
            return
        for folder in self._folders():
            saved = None
            with contextlib.suppress(OSError, ValueError):  # As when another host is replacing the file.
                saved = stored.read(folder.read(self._name(stream))).get(self._name(stream))
            for mark in saved.marks if saved else ():
                self._insert(Bookmark(*mark))
        self._looked_up.add(stream)

    def _write(self, streams: list[int]) -> None:
        if self.key is not None and streams:
            each(self._write_one, streams, concurrent=any(is_remote(folder.url) for folder in self._folders()))

    def _write_one(self, stream: int) -> None:
        self._look_up(stream)  # The file may know more.
        self._unwritten.discard(stream)
        self._written_at[stream] = time.monotonic()
        name = self._name(stream)
        text = json.dumps(stored.written({name: SavedBookmarks(self.key, list(self._of(stream)))}))
        for folder in self._folders():
            with contextlib.suppress(OSError):  # A restore that finds none says so, and how to keep them.
                if not is_remote(folder.url):
                    os.makedirs(folder.url, exist_ok=True)
                folder.write(name, text.encode())
