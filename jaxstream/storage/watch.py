"""Notices when a mapped file is changed in place, which a map would pass on as wrong data."""

import time

import numpy as np

from jaxstream.checks import Array
from jaxstream.storage.files import File


class ChangeWatch:
    """Checks the files of the runs that are about to be read. Most checks only look at the clock.

    `files` is `stride` token files, and then their loss masks if they have any. Run i reads token file numbers[i].
    """

    def __init__(self, files: list[File], stride: int, numbers: Array) -> None:
        self._files, self._stride, self._numbers = files, stride, numbers
        self._due = np.array([file.trusted_until for file in files]).reshape(-1, stride or 1).min(0, initial=np.inf)
        self._soonest = self._due.min()

    def check(self, first: int, stop: int) -> None:
        """Raises `DataError` if one of these runs' files was changed more than a second ago."""
        if (now := time.monotonic()) < self._soonest:
            return
        numbers = self._numbers[first:stop]
        if due := numbers[self._due[numbers] <= now].tolist():
            for number in set(due):
                self._due[number] = min(file.check_map(now) for file in self._files[number :: self._stride])
            self._soonest = self._due.min()
