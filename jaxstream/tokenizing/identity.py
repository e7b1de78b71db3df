"""Hashes a user's function with everything that it uses, so that `prepare` can tell when it has changed.

The hash follows captured values, globals, and the user's own helper functions, classes and modules. It does not follow
installed packages past the function that is named. A file's name, line numbers and comments do not count.
"""

import copyreg
import dis
import hashlib
import importlib
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(Ellipsis))
_FEW = 256  # A collection of more values is data, and is not searched for the names of files.
# Python or its libraries put these in a class, and some differ from run to run.
_OF_EVERY_CLASS = {
    *("__annotations_cache__", "__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__"),
    *("__static_attributes__", "__weakref__", "_abc_impl"),
}


def function_identity(function: Any, *, with_files: bool = False) -> str | None:
    """Returns a hash that is the same in every process, or None if the function uses what cannot be pickled.

    `with_files` adds the size and time of each local file that the function names, such as a blocklist. That is for
    the key of a cache, where a file that the function only writes to costs no more than a miss.
    """
    hasher = _Hasher()
    try:
        identity = hasher.hash_of(function)
    except Exception:  # An object may refuse to be pickled with any error.
        return None
    files = sorted(filter(os.path.isfile, hasher.names)) if with_files else []
    versions = [(file, os.path.getsize(file), os.path.getmtime(file)) for file in files]
    return hasher.hash_of((identity, versions)) if versions else identity


def _is_installed(file: str | None) -> bool:
    if file is None or file in ("built-in", "frozen"):
        return True
    return file.startswith(_LIBRARIES) or not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def _is_users(module_name: str | None) -> bool:
    """A script, a notebook and a file that was run by its path have no module that can be imported."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return True
    return not _is_installed(getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _steps(function: types.FunctionType) -> list[dis.Instruction]:
    steps = (step for code in _codes(function.__code__) for step in dis.get_instructions(code))
    return [step for step in steps if step.opname != "EXTENDED_ARG"]


def _imported(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """Gives the user's own modules that the function imports when it runs."""
    steps = _steps(function)
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):  # Two arguments precede an import.
        if step.opname == "IMPORT_NAME" and (level.argval or _is_users_package(step.argval.partition(".")[0])):
            yield importlib.__import__(step.argval, function.__globals__, None, members.argval or (), level.argval)


def _is_users_package(name: str) -> bool:
    """It imports nothing, as a library may be slow to import."""
    spec = importlib.util.find_spec(name)
    return spec is not None and not _is_installed(
        spec.origin or next(iter(spec.submodule_search_locations or ()), None)
    )


class _Hasher:
    def __init__(self) -> None:
        self._hashes: dict[int, tuple[Any, str]] = {}  # Each object is kept, so that no other gets its id.
        self.names: set[str] = set()  # The strings and paths that might name files.

    def hash_of(self, value: Any) -> str:
        if type(value) in _PLAIN:
            return repr(value)
        if id(value) not in self._hashes:
            self._hashes[id(value)] = (value, "itself")
            state = hashlib.sha256(type(value).__name__.encode())
            is_data = type(value) in (list, tuple, dict, set, frozenset) and len(value) > _FEW
            for part in self._parts(value):
                if isinstance(part, str | PurePath) and not is_data:
                    self.names.add(str(part))
                state.update(self.hash_of(part).encode("utf-8", "surrogatepass") + b",")
            self._hashes[id(value)] = (value, state.hexdigest())
        return self._hashes[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        if type(value) in (list, tuple):
            yield from value
        elif type(value) in (dict, types.MappingProxyType):
            yield from value.keys()
            yield from value.values()
        elif isinstance(value, set | frozenset):  # Their order differs from process to process.
            yield from sorted(map(self.hash_of, value))
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            yield from (str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest())
        elif isinstance(value, types.CodeType):
            yield from (value.co_code, value.co_consts, value.co_names, value.co_exceptiontable)
        elif isinstance(value, types.FunctionType):
            yield from self._function_parts(value)
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, types.ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield value.__qualname__
            if _is_users(value.__module__):
                yield value.__bases__
                yield {name: member for name, member in vars(value).items() if name not in _OF_EVERY_CLASS}
        else:
            yield from self._object_parts(value)

    def _function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        yield from (function.__code__, function.__defaults__ if _is_users(function.__module__) else None)
        captured = []
        for cell in function.__closure__ or ():
            try:
                captured.append(cell.cell_contents)
            except ValueError:  # The variable has no value yet.
                captured.append(None)
        yield captured
        if not _is_users(function.__globals__.get("__name__")):
            yield function.__qualname__
            return
        names = sorted({step.argval for step in _steps(function) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        used = {name: function.__globals__[name] for name in names if name in function.__globals__}
        yield from (function.__kwdefaults__, used)
        attributes = sorted({name for code in _codes(function.__code__) for name in code.co_names})
        modules = [value for value in (*captured, *used.values()) if isinstance(value, types.ModuleType)]
        modules += _imported(function)
        for module in modules:  # It grows by the modules that are reached through others.
            if _is_users(module.__name__):
                members = {name: vars(module)[name] for name in attributes if name in vars(module)}
                modules += [m for m in members.values() if isinstance(m, types.ModuleType) and m not in modules]
                yield members

    def _object_parts(self, value: Any) -> Iterator[Any]:
        """Any other object is known by what pickle would save of it, or by the function that it wraps."""
        if isinstance(value, property):
            yield value.fget
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif type(value).__name__ == "cached_property":
            yield value.func
        elif isinstance(value, types.MemberDescriptorType | types.GetSetDescriptorType):
            yield value.__name__
        else:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
            if isinstance(reduced, str):  # Pickle would save just its name.
                yield from (reduced, getattr(value, "__wrapped__", None))
            else:
                yield from (list(part) if isinstance(part, Iterator) else part for part in reduced)
