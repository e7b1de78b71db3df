"""File formats, one in each module. A module is found by what it defines, so adding one changes no other file.

A format of tokens defines
- `open_shard(file, head, hints)`, which gives a `Shard`, or None if the file is of another format;
- `RANK`: 0 if it knows its files by their names, 1 if by their headers, and 2 if it takes whatever is left;
- `SUFFIXES` and `COMPANIONS`, the endings of its token files and of the files that lie beside them;
- `INDEX`, if one of those companions always goes with a token file. Users may name such a pair by either file or by
  their stem, and an index that lies alone is an error.

A format of records defines
- `NAMES`, a pattern that its files' names match, and `SUFFIX`, their usual ending;
- `open_records(files, options)`, which gives a `Source`;
- `LISTED`, if a bare list of its files opens them. A newer format leaves it out, since such a list is records itself.
"""

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def _defining(name: str) -> list[ModuleType]:
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [module for module in modules if hasattr(module, name)]


def token_formats() -> list[ModuleType]:
    return sorted(_defining("open_shard"), key=lambda module: module.RANK)


def record_formats() -> list[ModuleType]:
    return _defining("open_records")
