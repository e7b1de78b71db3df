"""Reads the JSON that we store: manifests, states, samplers and file lists. An error says which value is wrong."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxstream.checks import LIMIT

ABSENT: Any = object()
"""Among the shapes that a key's value may have, it says that the key may be left out."""

COUNT = range(LIMIT + 1)

_WORDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", float: "a number", bool: "a boolean"}


class _Misfit(NamedTuple):
    path: str
    value: Any
    wanted: str


def damaged(what: str, cause: object) -> str:
    return f"{what} is damaged: {cause}; copy or write it again"


def parse(what: str, text: str | bytes) -> Any:
    """The value of a JSON text. Every way in which it can be damaged is a ValueError that names `what`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise json.JSONDecodeError(f"{what} is damaged, or is not JSON: {error.msg}", error.doc, error.pos) from None
    except UnicodeDecodeError as error:
        cause = f"byte {error.start + 1} is not UTF-8"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError:
        cause = "it has a number of thousands of digits"
    raise ValueError(damaged(what, cause))


def check_format(what: str, saved: Any, name: str, version: int) -> None:
    """Checks the `format` and `version` keys with which every stored object starts."""
    if not isinstance(saved, Mapping) or saved.get("format") != name:
        raise ValueError(f"{what} is not in the {name} format")
    if saved.get("version") not in range(1, version + 1):
        raise ValueError(
            f"{what} has {name} version {reprlib.repr(saved.get('version'))}, and this release reads up to {version}; "
            "upgrade jaxstream"
        )


def check_shape(what: str, value: Any, shape: Any) -> None:
    """Raises ValueError unless a JSON value has this shape.

    A shape is a type, a `range` of integers, a pattern for a string, a string or None for itself, `[shape]` for a list,
    `{key: shape}` for an object with at least those keys, `{str: shape}` for one with any keys, or a tuple of choices.

    >>> check_shape("the file", {"sizes": [1, -2]}, {"sizes": [range(9)], "name": (str, ABSENT)})
    Traceback (most recent call last):
    ValueError: the file is damaged: sizes[1] is -2, and must be an integer from 0 to 8; copy or write it again
    """
    if misfit := _misfit(value, shape):
        found = "missing" if misfit.value is ABSENT else reprlib.repr(misfit.value)
        path = misfit.path.removeprefix(".") or "it"
        raise ValueError(damaged(what, f"{path} is {found}, and must be {misfit.wanted}"))


def _misfit(value: Any, shape: Any) -> _Misfit | None:
    choices = shape if isinstance(shape, tuple) else (shape,)
    for choice in choices:
        if _fits(value, choice):
            return _misfit_within(value, choice) if isinstance(choice, dict | list) else None
    return _Misfit("", value, " or ".join(_in_words(choice) for choice in choices if choice is not ABSENT))


def _misfit_within(value: Any, shape: dict[Any, Any] | list[Any]) -> _Misfit | None:
    if isinstance(shape, list):
        for place, member in enumerate(value):
            if misfit := _misfit(member, shape[0]):
                return misfit._replace(path=f"[{place}]{misfit.path}")
        return None
    for key, inner in (dict.fromkeys(value, shape[str]) if str in shape else shape).items():
        if misfit := _misfit(value.get(key, ABSENT), inner):
            return misfit._replace(path=f".{key}{misfit.path}")
    return None


def _fits(value: Any, shape: Any) -> bool:
    """What lies within a list or an object is not looked at."""
    if isinstance(shape, type):
        return type(value) is shape
    if isinstance(shape, range):
        return type(value) is int and value in shape
    if isinstance(shape, re.Pattern):
        return type(value) is str and bool(shape.fullmatch(value))
    return type(value) is type(shape) and (isinstance(shape, dict | list) or value == shape)


def _in_words(shape: Any) -> str:
    if isinstance(shape, range):
        return f"an integer from {shape.start} to {shape.stop - 1}"
    if isinstance(shape, re.Pattern):
        return f"a string that matches {shape.pattern}"
    if shape is None or isinstance(shape, str):
        return json.dumps(shape)
    return _WORDS[shape if isinstance(shape, type) else type(shape)]
