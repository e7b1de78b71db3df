"""The reference is made from docstrings, so it must list every public name, and they must explain every argument."""

import dataclasses
import functools
import inspect
import pkgutil
import re

import click
import numpy as np
import pytest

import jaxstream as js
from jaxstream.cli import main
from tests.support import ROOT

LISTED = re.findall(r"^::: (jaxstream\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
EXPORTED = [f"jaxstream.{name}" for name in js.__all__]
MADE_BY_CALLS = {js.Corpus, js.Rows, js.Batches, js.Sampler, js.DataError}


def section(thing, title):
    """The names that a section of its docstring explains."""
    body = re.search(rf"^{title}:\n((?: .*\n?|\n)+)", inspect.getdoc(thing) or "", re.MULTILINE)
    return set(re.findall(r"^    \**(\w+): \S", body[1], re.MULTILINE)) if body else set()


def members(cls):
    for name in dir(cls):
        if name[0] != "_" and not hasattr(ValueError, name):
            member = inspect.getattr_static(cls, name)
            yield name, member if isinstance(member, property | functools.cached_property) else getattr(cls, name)


def attributes(value):
    """A dataclass keeps what is not for users out of its repr."""
    if dataclasses.is_dataclass(value):
        return {field.name for field in dataclasses.fields(value) if field.repr and field.name[0] != "_"}
    return {name for name in getattr(value, "_fields", None) or vars(value) if name[0] != "_"}


def faults(name, thing, with_arguments=True):
    if not inspect.getdoc(thing):
        yield f"{name} has no docstring"
    if ">>>" in (inspect.getdoc(thing) or "").partition("Examples:")[0]:
        yield f"{name} has an example outside Examples:"
    if with_arguments and callable(thing):
        taken, explained = set(inspect.signature(thing).parameters) - {"self"}, section(thing, "Args")
        yield from (f"{name} does not explain {argument}" for argument in sorted(taken - explained))
        yield from (f"{name} does not take {argument}" for argument in sorted(explained - taken))


def test_it_lists_exactly_the_exported_names():
    assert sorted(name for name in LISTED if name.count(".") == 1) == sorted(EXPORTED)


@pytest.mark.parametrize("name", EXPORTED)
def test_every_argument_is_explained(name):
    thing = pkgutil.resolve_name(name)
    found = list(faults(name, thing, thing not in MADE_BY_CALLS))
    for attribute, member in members(thing) if inspect.isclass(thing) else ():
        if inspect.isroutine(member) or isinstance(member, property | functools.cached_property):
            found += faults(f"{name}.{attribute}", member)
    assert found == []


def test_what_calls_return_is_listed_with_its_attributes(tmp_path):
    corpus, vocabulary = js.write_tokens(tmp_path, [[4, 5, 2]], eos_id=2), js.Vocabulary({"a|b": 4})
    batches = js.bucketed(corpus, batch_size=4)
    (row,), found = batches.explain(0), batches.find(0)
    with js.Loader(batches) as loader:
        returned = [
            *(corpus, vocabulary, vocabulary.morphemes("|"), js.FileList("/data", ("a",)), loader.stats),
            *(js.packed(corpus, 4), js.padded(corpus, 4), js.sequences(np.arange(3), 2), batches),
            *(batches.specs[0]["mask"], row, row.spans[0], found, found[0]),
        ]
    assert [type(each) for each in returned if type(each) not in map(pkgutil.resolve_name, LISTED)] == []
    unexplained = [
        (type(each).__name__, name)
        for each in returned
        for name in attributes(each) - section(type(each), "Attributes") - section(type(each), "Args")
    ]
    assert unexplained == []


@pytest.mark.parametrize("name", main.commands)
def test_every_flag_is_explained(name):
    options = [each for each in main.commands[name].params if isinstance(each, click.Option)]
    assert main.commands[name].help and [option.name for option in options if not option.help] == []
