"""Formats of record files, one in each module. Each is found by what it defines, so adding one changes no other file.

A format defines
- `NAMES`, a pattern that its files' names match, and `SUFFIX`, their usual ending;
- `open_records(files, options)`, which gives a `Source`;
- `LISTED`, if a bare list of its files opens them. A newer format leaves it out, since such a list is records itself.
"""

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def modules_defining(package: str, name: str) -> list[ModuleType]:
    """Imports the modules of a package, and returns those that define `name`."""
    listed = pkgutil.iter_modules(importlib.import_module(package).__path__)
    modules = (importlib.import_module(f"{package}.{module.name}") for module in listed)
    return [module for module in modules if hasattr(module, name)]


def record_formats() -> list[ModuleType]:
    return modules_defining(__name__, "open_records")
