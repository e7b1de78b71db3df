"""State that belongs to one process, such as a lock, a thread, a connection, an open file or a large memo.

Such state is not pickled, and a forked child does not use its parent's. Each process makes its own on first use.
"""

import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

current = object()
"""An object that stands for this process. Unlike a process id, it is never used again."""
is_forked = False
"""Whether this process is a fork of one that had imported jaxstream, and so may lack threads that others rely on."""


class PerProcess(Generic[T]):
    """Holds a `value` for this process, which is None until it is set or made. Threads may share the holder.

    Examples:
        >>> import pickle
        >>> holder = PerProcess()
        >>> holder.get(list).append(1)
        >>> holder.value, pickle.loads(pickle.dumps(holder)).value
        ([1], None)
    """

    value: T | None = None

    def __init__(self) -> None:
        _holders.add(self)

    def get(self, make: Callable[[], T]) -> T:
        """Returns the value, which `make` gives at first. Threads that race all get the same one."""
        state = vars(self)
        return state["value"] if "value" in state else state.setdefault("value", make())

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, ()


_holders: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()
_inherited: list[Any] = []  # A child keeps its parent's values, since freeing a connection would close it for both.


def _after_fork() -> None:
    global current, is_forked
    current = object()
    is_forked = True
    _inherited.extend([vars(holder).pop("value", None) for holder in list(_holders)])


os.register_at_fork(after_in_child=_after_fork)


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
