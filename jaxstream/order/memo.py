"""A small memo for orders that are computed an epoch, or another large part, at a time."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Memo:
    """A memo of the last few results. It pickles as empty, and threads may share it.

    It holds no lock, so a forked child goes on using its parent's results.
    """

    def __init__(self, size: int = 2) -> None:
        self._size = size
        self._recent: tuple[tuple[Hashable, Any], ...] = ()

    def get(self, key: Any, compute: Callable[[Any], T]) -> T:
        for known, value in self._recent:
            if known == key:
                return value
        value = compute(key)
        self._recent = ((key, value), *self._recent[: self._size - 1])
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._size,)
