"""Chat templates, run in Jinja's immutable sandbox with the settings and helpers that transformers gives them."""

import datetime
import json
import os
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from jaxstream import checks
from jaxstream.sources.text.lines import numbered_lines
from jaxstream.tokenizing.encoding import Tokenizer

SALT = uuid.uuid4().hex[:20]
"""Starts every sign that is put in a text for a while, so that no message can hold one. No output depends on it."""

OPEN, CLOSE = f"{SALT}open", f"{SALT}close"

Message = dict[str, Any]


class Refusal(Exception):
    """A conversation cannot be used. The text follows the name of its record."""


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _compiled(source: str, marked: bool) -> Any:
    """With `marked`, OPEN and CLOSE come out around each {% generation %} block."""
    ext, nodes, sandbox = (checks.extra(f"jinja2.{name}", "chat") for name in ("ext", "nodes", "sandbox"))

    class Generation(ext.Extension):  # type: ignore[name-defined]
        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            before, after = ([nodes.Output([nodes.TemplateData(sign)])] * marked for sign in (OPEN, CLOSE))
            return nodes.Scope(before + body + after).set_lineno(line)

    verdicts: dict[tuple[type, str], bool] = {}

    class Sandbox(sandbox.ImmutableSandboxedEnvironment):  # type: ignore[name-defined]
        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            """Jinja's verdict goes by the type and the name alone, and finding it takes half of a rendering's time."""
            if (key := (type(obj), attr)) not in verdicts:
                verdicts[key] = super().is_safe_attribute(obj, attr, value)
            return verdicts[key]

    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols])
    environment.filters["tojson"], environment.globals["raise_exception"] = _to_json, _raise
    del environment.filters["random"], environment.globals["lipsum"]  # The same input must give the same corpus.
    try:
        program = environment.from_string(source)
    except (checks.extra("jinja2", "chat").TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise ValueError(f"the chat template is not valid, at line {getattr(error, 'lineno', 1)}: {error}") from None
    program.globals = dict(program.globals)  # Each rendering copies them, which is slow from a chain of mappings.
    return program


@dataclass(frozen=True)
class Template:
    """`variables` are what it sees beside the messages and tools, and `date` is its today."""

    source: str
    variables: dict[str, Any]
    date: datetime.date | None

    @cached_property
    def has_generation_tags(self) -> bool:
        return re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source) is not None

    @cached_property
    def _programs(self) -> list[Any]:
        return [_compiled(self.source, marked) for marked in (False, True)[: 1 + self.has_generation_tags]]

    @cached_property
    def _context(self) -> dict[str, Any]:
        # Templates that show a date ask whether `strftime_now` is defined, and have a fixed day if it is not.
        today = {} if self.date is None else {"strftime_now": self.date.strftime}
        return {"documents": None, "add_generation_prompt": False, **today, **self.variables}

    def __reduce__(self) -> tuple[Any, ...]:
        return Template, (self.source, self.variables, self.date)

    def render(self, messages: list[Message], tools: Any, *, prompt: bool | None = None, marked: bool = False) -> str:
        """`prompt` overrides the variable `add_generation_prompt`."""
        context = {**self._context, "messages": messages}
        context["tools"] = context.get("tools") if tools is None else tools
        if prompt is not None:
            context["add_generation_prompt"] = prompt
        try:
            return self._programs[marked].render(context)
        except Exception as error:  # A template is a program, and can raise anything.
            remedy = "; it needs a day, so give date=" if "'strftime_now' is undefined" in str(error) else ""
            raise Refusal(f"is refused by the chat template: {error!s:.300}{remedy}") from None


def templates_of(
    tokenizer: Tokenizer, given: str | os.PathLike[str] | None, variables: Mapping[str, Any] | None, date: Any
) -> dict[str, Template]:
    """The template named "default", and "tool_use" if the tokenizer has one for records with tools."""
    own = {} if isinstance(given, os.PathLike) or "{" in (given or "") else tokenizer.chat_templates()
    if given is None:
        if "default" not in own:
            raise ValueError(
                f"the tokenizer {tokenizer.name} has no chat template; give chat_template, as text or a file"
            )
        sources = {name: own[name] for name in ("default", "tool_use") if name in own}
    elif given in own:
        sources = {"default": own[str(given)]}
    elif isinstance(given, str) and re.search(r"\{[{%]", given):
        sources = {"default": given}
    else:
        sources = {"default": "".join(f"{line}\n" for _, line in numbered_lines(given))}
    try:  # A copy made of plain values, as the sandbox cannot know what another object's methods do.
        plain = json.loads(json.dumps(dict(variables or {})))
        day = date if isinstance(date, datetime.date | None) else datetime.date.fromisoformat(date)
    except (TypeError, ValueError) as error:
        raise ValueError(f"template_variables must be JSON values, and date a day like 2025-01-31: {error}") from None
    for source in sources.values():
        _compiled(source, marked=False)
    return {name: Template(source, tokenizer.named_tokens | plain, day) for name, source in sources.items()}
