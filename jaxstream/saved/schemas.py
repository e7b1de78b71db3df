"""Reads the JSON that jaxstream stores, and checks it against a type. An error says which value is wrong."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import inspect

from jaxstream.checks import LIMIT

Count = Annotated[int, msgspec.Meta(ge=0, le=LIMIT)]

_MISSING = object()
_WORDS = {
    inspect.TypedDictType: "an object",
    inspect.DictType: "an object",
    inspect.ListType: "a list",
    inspect.StrType: "a string",
    inspect.IntType: "an integer",
    inspect.FloatType: "a number",
    inspect.BoolType: "a boolean",
    inspect.NoneType: "null",
}


def matching(pattern: re.Pattern[str]) -> msgspec.Meta:
    """Returns the constraint that a whole string matches the pattern."""
    return msgspec.Meta(pattern=rf"\A(?:{pattern.pattern})\Z")


def damaged(what: str, cause: object) -> str:
    return f"{what} is damaged: {cause}; copy or write it again"


def parse(what: str, text: str | bytes) -> Any:
    """Returns the value of a JSON text. Every way in which it can be damaged is a ValueError that names `what`.

    The standard library reads it, because msgspec refuses what that writes for a file name that is not UTF-8.
    """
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


def check(what: str, value: Any, schema: Any, error: type[Exception] = ValueError) -> None:
    """Raises `error` unless a JSON value has the type `schema`. An object may have more keys than its `TypedDict`.

    >>> from typing import TypedDict
    >>> check("the file", {"names": ["a", 2]}, TypedDict("Names", {"names": list[str]}))
    Traceback (most recent call last):
    ValueError: the file is damaged: names[1] is 2, and must be a string; copy or write it again
    """
    try:
        msgspec.convert(value, schema)
    except msgspec.ValidationError as misfit:
        raise error(damaged(what, _explained(str(misfit), value, inspect.type_info(schema)))) from None
    except UnicodeEncodeError as misfit:
        raise error(damaged(what, f"{misfit.object!a:.60} is not text")) from None


def _explained(message: str, value: Any, schema: Any) -> str:
    """Returns msgspec's message in other words. It gives only the place of the fault, so the value is looked up."""
    place = re.search(r"`\$([^`]*)`$", message)
    absent = re.match(r"Object missing required field `(\w+)`", message)
    path = place[1].partition("[...]")[0] if place else ""  # msgspec does not say which of a dict's values it is.
    if absent and not (place and "[...]" in place[1]):
        path += f".{absent[1]}"
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", path):
        choices = getattr(schema, "types", [schema])
        if key:
            value = value.get(key, _MISSING)
            schema = next(field.type for each in choices for field in getattr(each, "fields", ()) if field.name == key)
        else:
            value = value[int(index)]
            schema = next(each.item_type for each in choices if isinstance(each, inspect.ListType))
    found = "missing" if value is _MISSING else reprlib.repr(value)
    return f"{path.removeprefix('.') or 'it'} is {found}, and must be {_in_words(schema)}"


def _in_words(schema: inspect.Type) -> str:
    match schema:
        case inspect.UnionType(types=choices):
            return " or ".join(map(_in_words, choices))
        case inspect.LiteralType(values=values):
            return " or ".join(sorted(map(json.dumps, values), key=len))
        case inspect.IntType(ge=int(low), le=int(high)):
            return f"an integer from {low} to {high}"
        case inspect.StrType(pattern=str(pattern)):
            return f"a string that matches {pattern}"
        case inspect.DictType(value_type=inspect.TypedDictType(fields=fields)):
            members = " and ".join(f"{field.name} ({_in_words(field.type)})" for field in fields)
            return f"an object in which each value has {members}"
        case inspect.DictType(value_type=inspect.IntType() | inspect.StrType() as each):
            return f"an object in which each value is {_in_words(each)}"
    return _WORDS[type(schema)]
