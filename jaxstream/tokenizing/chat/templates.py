"""Chat templates, run in Jinja's immutable sandbox with the settings and helpers that transformers gives them."""

import datetime
import functools
import json
import os
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from jaxstream import checks
from jaxstream.sources.text.lines import numbered_lines
from jaxstream.tokenizing.encoding import Tokenizer

SALT = uuid.uuid4().hex[:20]
"""This starts every placeholder that is put in a text, so that no message can hold one. No output depends on it."""

OPEN = f"{SALT}open"
CLOSE = f"{SALT}close"
ESCAPED = re.compile(f"{SALT}x([0-9a-f]+)x")

Message = dict[str, Any]


class BadConversation(Exception):
    """A conversation cannot be used. The text of the error follows the name of its record."""


def escape_of(marker: str) -> str:
    """Returns a word that stands for a special token's name while a template runs, and that ESCAPED matches."""
    return f"{SALT}x{marker.encode().hex()}x"


def unescaped(text: str) -> str:
    return ESCAPED.sub(lambda found: bytes.fromhex(found[1]).decode(), text) if SALT in text else text


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.lru_cache(maxsize=8)
def _compiled(source: str, marked: bool) -> Any:
    """Returns the template's program. With `marked`, it writes OPEN and CLOSE around each {% generation %} block."""
    ext = checks.extra("jinja2.ext", "chat")
    nodes = checks.extra("jinja2.nodes", "chat")
    sandbox = checks.extra("jinja2.sandbox", "chat")

    class Generation(ext.Extension):  # type: ignore[name-defined]
        tags = frozenset({"generation"})

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            if marked:
                body = [nodes.Output([nodes.TemplateData(OPEN)]), *body, nodes.Output([nodes.TemplateData(CLOSE)])]
            return nodes.Scope(body).set_lineno(line)

    verdicts: dict[tuple[type, str], bool] = {}

    class Sandbox(sandbox.ImmutableSandboxedEnvironment):  # type: ignore[name-defined]
        def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
            """Jinja's verdict goes by the type and the name alone, and finding it takes half of a rendering's time."""
            key = (type(obj), attr)
            if key not in verdicts:
                verdicts[key] = super().is_safe_attribute(obj, attr, value)
            return verdicts[key]

    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    del environment.filters["random"], environment.globals["lipsum"]  # The same input must give the same corpus.
    try:
        program = environment.from_string(source)
    except (checks.extra("jinja2", "chat").TemplateSyntaxError, SyntaxError, RecursionError) as error:
        raise ValueError(f"the chat template is not valid, at line {getattr(error, 'lineno', 1)}: {error}") from None
    program.globals = dict(program.globals)  # Each rendering copies them, which is slow from a chain of mappings.
    return program


@dataclass(frozen=True)
class Template:
    """A chat template. It sees `variables` in every conversation, and takes `date` for today."""

    source: str
    variables: dict[str, Any]
    date: datetime.date | None

    @functools.cached_property
    def has_generation_tags(self) -> bool:
        return re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source) is not None

    @functools.cached_property
    def _context(self) -> dict[str, Any]:
        # Templates that show a date ask whether `strftime_now` is defined, and have a fixed day if it is not.
        today = {} if self.date is None else {"strftime_now": self.date.strftime}
        return {"tools": None, "documents": None, "add_generation_prompt": False, **today, **self.variables}

    def render(
        self, messages: list[Message], variables: Mapping[str, Any], prompt: bool | None = None, marked: bool = False
    ) -> str:
        """Returns the text. `variables` are one record's own, and `prompt` overrides `add_generation_prompt`."""
        context = {**self._context, **variables, "messages": messages}
        if prompt is not None:
            context["add_generation_prompt"] = prompt
        program = _compiled(self.source, marked)
        try:
            return program.render(context)
        except Exception as error:  # A template is a program, and can raise anything.
            remedy = "; it needs a day, so give date=" if "'strftime_now' is undefined" in str(error) else ""
            raise BadConversation(f"is refused by the chat template: {error!s:.300}{remedy}") from None


def templates_of(
    tokenizer: Tokenizer, given: str | os.PathLike[str] | None, variables: Mapping[str, Any] | None, date: Any
) -> dict[str, Template]:
    """Returns the template named "default", and "tool_use" if the tokenizer has one for records with tools."""
    sources = _sources(tokenizer, given)
    try:  # The variables are copied as plain values, as the sandbox cannot know what another object's methods do.
        plain = json.loads(json.dumps(dict(variables or {})))
        day = date if isinstance(date, datetime.date | None) else datetime.date.fromisoformat(date)
    except (TypeError, ValueError) as error:
        raise ValueError(f"template_variables must be JSON values, and date a day like 2025-01-31: {error}") from None
    checks.extra("jinja2.ext", "chat")
    for source in sources.values():
        _compiled(source, False)
        if "eos_token" in source and "eos_token" not in plain:
            tokenizer.check_eos()
    return {name: Template(source, tokenizer.named_tokens | plain, day) for name, source in sources.items()}


def _sources(tokenizer: Tokenizer, given: str | os.PathLike[str] | None) -> dict[str, str]:
    if isinstance(given, str) and re.search(r"\{[{%]", given):
        return {"default": given}
    own = {} if isinstance(given, os.PathLike) else tokenizer.chat_templates()
    if given is None:
        if "default" not in own:
            raise ValueError(
                f"the tokenizer {tokenizer.name} has no chat template; give chat_template, as text or a file"
            )
        return {name: own[name] for name in ("default", "tool_use") if name in own}
    if given in own:
        return {"default": own[str(given)]}
    return {"default": "".join(f"{line}\n" for _, line in numbered_lines(given))}
