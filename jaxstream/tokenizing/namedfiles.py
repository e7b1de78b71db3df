"""Finds the local files that a user's function names, such as a blocklist, without running it.

Of an object or a dict, only the entries that the code mentions count. So a function that reads `args.min_score` does
not name `args.log_file`, which changes in every run.
"""

import os
import types
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

from jaxstream.tokenizing.functionparts import MAPPINGS, PLAIN, parts_of

_FEW = 256  # A collection of more values is data, and is not searched.


def named_files(function: Any) -> list[str]:
    """Returns, in order, the files whose paths a function holds, either whole or as a folder and a name in it.

    Python's source files are left out, since only the code that it uses should count. It must have an identity.
    """
    strings = _StringFinder(function).strings
    folders = {string for string in strings if os.path.isdir(string)}
    folders |= {os.path.dirname(string) for string in strings if string.endswith(".py")}  # That is `__file__`.
    joined = {os.path.join(folder, string.lstrip("/")) for folder in folders for string in strings}
    paths = {os.path.normpath(path) for path in strings | joined if os.path.isfile(path)}
    return sorted(path for path in paths if not path.endswith(".py"))


class _StringFinder:
    """Collects the `strings` and paths that a function's code can reach."""

    def __init__(self, function: Any) -> None:
        self.strings: set[str] = set()
        self._mentioned = {"__call__"}
        self._mappings: list[Mapping[Any, Any]] = []
        self._seen: dict[int, Any] = {}  # Each object is kept, so that no other gets its id.
        reached = [function]
        while reached:  # An entry may be more code, which mentions more entries.
            for value in reached:
                self._visit(value)
            entries = (entry for mapping in self._mappings for entry in self._used(mapping))
            reached = [entry for entry in entries if id(entry) not in self._seen]
        for mapping in self._mappings:
            is_of_paths = all(isinstance(entry, str | PurePath) for entry in mapping.values())
            if is_of_paths and not self._used(mapping):  # Its keys come from the records, as in `files[language]`.
                self.strings.update(map(str, mapping.values()))

    def _used(self, mapping: Mapping[Any, Any]) -> list[Any]:
        return [entry for key, entry in mapping.items() if key in self._mentioned]

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, str | PurePath):
            self.strings.add(str(value))
        elif isinstance(value, types.CodeType):
            self._mentioned.update(value.co_names, value.co_varnames, value.co_cellvars)
            self._mentioned.update(constant for constant in value.co_consts if isinstance(constant, str))
            self._visit(value.co_consts)
        elif _is_data(value):
            return
        elif type(value) in MAPPINGS:
            self._mappings.append(value)
        else:
            for part in parts_of(value):
                self._visit(part)


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict, set, frozenset):
        return len(value) > _FEW
    return type(value) in (*PLAIN, np.ndarray)
