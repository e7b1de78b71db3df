"""The texts whose hashes say what a corpus was prepared from. No name of a class or a field may change them."""

import datetime
from collections.abc import Mapping
from typing import Any

OPTIONS_PREFIX = "1"
"""The hash of the options starts with this."""

REVISION = "2"
"""This goes up whenever a release gives other tokens for some request. A manifest that has none is of revision 1."""

LEFT_OUT_BASE = 0x9E3779B97F4A7C15
"""A manifest's `pairing.left_out` is the sum of this to the power of each left-out record's number, modulo 2**64."""

_OPTIONS = (
    "(Recipe(field={field!r}, prompt_field={prompt_field!r}, chat={chat}, masked={masked!r}, bos_id={bos_id!r}, "
    "eos_id={eos_id!r}, add_bos={add_bos!r}, add_eos={add_eos!r}, skip_empty={skip_empty!r}, "
    "skip_missing={skip_missing!r}, keep={keep!r}), {pad_id!r}, {max_lines!r}, {shard_bytes!r})"
)


def options_text(options: Mapping[str, Any], later: Mapping[str, Any]) -> str:
    """Describes `prepare`'s options. `options["chat"]` comes from `chat_text`, or is None.

    `later` has the options that revision 1 lacked. One that is None adds nothing, so an older corpus stays up to date.
    """
    given = (f" {name}={value!r}" for name, value in sorted(later.items()) if value is not None)
    return _OPTIONS.format_map(options) + "".join(given)


def chat_text(templates: Mapping[str, str], markers: tuple[str, ...], train_on: str) -> str:
    """Describes how conversations are rendered. Each of the `templates` comes from `template_text`."""
    listed = ", ".join(f"{name!r}: {text}" for name, text in templates.items())
    return f"Chat(templates={{{listed}}}, markers={markers!r}, train_on={train_on!r})"


def template_text(source: str, variables: dict[str, Any], date: datetime.date | None) -> str:
    return f"Template(source={source!r}, variables={variables!r}, date={date!r})"
