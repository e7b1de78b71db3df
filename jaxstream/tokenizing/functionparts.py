"""Takes a user's function apart, into its code and everything that it uses.

That is its captured values, its globals, and the user's own helper functions, classes and modules. Installed packages
are not followed past the function that is named. A file's name, line numbers and comments are no parts.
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
from typing import Any

import numpy as np

PLAIN = (type(None), bool, int, float, complex, str, bytes, type(Ellipsis))
"""A value of one of these types has no parts."""

MAPPINGS = (dict, types.MappingProxyType)
"""An object's attributes, a class's members and a function's globals are each one part, of one of these types."""

_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
# Python or its libraries put these in a class, and some differ from run to run.
_OF_EVERY_CLASS = {
    *("__annotations_cache__", "__dict__", "__doc__", "__firstlineno__", "__module__", "__slotnames__"),
    *("__static_attributes__", "__weakref__", "_abc_impl"),
}


def parts_of(value: Any) -> Iterator[Any]:
    """Yields what a value is made of, unless it is one of `PLAIN`. It raises for what cannot be pickled."""
    if type(value) in (list, tuple) or isinstance(value, set | frozenset):
        yield from value
    elif type(value) in MAPPINGS:
        yield from value.keys()
        yield from value.values()
    elif type(value) is np.ndarray and not value.dtype.hasobject:
        yield from (str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest())
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names, value.co_exceptiontable)
    elif isinstance(value, types.FunctionType):
        yield from _function_parts(value)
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
        yield from _object_parts(value)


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


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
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


def _object_parts(value: Any) -> Iterator[Any]:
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
