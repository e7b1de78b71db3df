"""State that belongs to one process, such as a lock, a thread, a connection, an open file or a large memo.

Such state is not pickled, and a forked child does not use its parent's. Each process makes its own on first use.
"""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_process = object()


def _forked() -> None:
    global _process
    _process = object()


os.register_at_fork(after_in_child=_forked)


def this_process() -> object:
    """Returns an object that stands for this process. Unlike a process id, it is never used again."""
    return _process


class PerProcess(Generic[T]):
    """Holds one value for each process. It pickles as empty, and threads may share it.

    A forked child keeps its parent's value without using it, because freeing a connection would close it for both.

    Examples:
        >>> import pickle
        >>> holder = PerProcess()
        >>> holder.get(list).append(1)
        >>> holder.value, pickle.loads(pickle.dumps(holder)).value
        ([1], None)
    """

    def __init__(self) -> None:
        self._values: dict[object, T] = {}

    def get(self, make: Callable[[], T]) -> T:
        """Returns this process's value, which `make` gives at first. Threads that race all get the same one."""
        if _process not in self._values:
            self._values.setdefault(_process, make())
        return self._values[_process]

    @property
    def value(self) -> T | None:
        """This process's value, or None if it has none yet. It can be set."""
        return self._values.get(_process)

    @value.setter
    def value(self, value: T) -> None:
        self._values[_process] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, ()


class per_process(Generic[T]):
    """Makes a method into an attribute, as `functools.cached_property` does, and keeps its value in a `PerProcess`."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make
        self._key = f"{make.__name__} per process"
        self.__doc__ = make.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        holder = instance.__dict__.get(self._key) or instance.__dict__.setdefault(self._key, PerProcess())
        return holder.get(lambda: self._make(instance))


class NotPickled:
    """A base for state that a forked child can go on using, such as a memory map. It unpickles as None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _nothing, ()


def _nothing() -> None:
    return None
