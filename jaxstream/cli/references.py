"""Finds what an argument such as `train.py:batches` names."""

import importlib
import os
import runpy
import sys
from typing import Any

import click


def named_value(reference: str) -> Any:
    """Runs the user's module or file, and returns the value that has this name in it."""
    module, _, name = reference.rpartition(":")
    if not module:
        raise click.BadParameter("write it as module:name or file.py:name")
    is_file = module.endswith(".py")
    sys.path.insert(0, os.path.abspath(os.path.dirname(module) if is_file else ""))
    names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    if name not in names:
        raise click.BadParameter(f"{module} has no name {name!r}")
    return names[name]
