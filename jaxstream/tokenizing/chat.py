"""From a record's messages to the text of its template, split at the special tokens, and its answers' places."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxstream.tokenizing.answers import Answers, is_answer
from jaxstream.tokenizing.masks import Rendered
from jaxstream.tokenizing.templates import SALT, Message, Refusal, Template

TRAIN_ON = ("assistant", "last", "all")

_ESCAPED = re.compile(f"{SALT}x([0-9a-f]+)x")


def _unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: bytes.fromhex(found[1]).decode(), text) if SALT in text else text


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Chat:
    """`markers` are the texts of the tokenizer's special tokens."""

    templates: dict[str, Template]
    markers: tuple[str, ...]
    train_on: str

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self.templates, self.markers, self.train_on)

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return re.compile(f"({'|'.join(map(re.escape, sorted(self.markers, key=len, reverse=True))) or '(?!)'})")

    @cached_property
    def _answers(self) -> dict[str, Answers]:
        return {name: Answers(template, self._marker) for name, template in self.templates.items()}

    @property
    def makes_prompts(self) -> bool:
        return bool(self.templates["default"].variables.get("add_generation_prompt"))

    @property
    def ends_answers(self) -> bool:
        return self._answers["default"].are_closed

    def trained(self, messages: list[Message], first: int) -> list[int]:
        """The answers to train on, from message `first`. A weight of 0 is how OpenAI's files leave one out."""
        answers = [number for number in range(first, len(messages)) if is_answer(messages[number])]
        return [n for n in answers[-1 if self.train_on == "last" else 0 :] if messages[n].get("weight") != 0]

    def render(self, messages: list[Message], tools: Any, trained: list[int]) -> Rendered:
        name = "tool_use" if tools is not None and "tool_use" in self.templates else "default"
        if self._holds_marker(messages) or self._holds_marker(tools):
            messages, tools = self._hidden(self.templates[name], messages, tools)
        text = self.templates[name].render(messages, tools)
        wanted = trained and self.train_on != "all"
        spans = self._answers[name].find(messages, tools, trained, text) if wanted else []
        parts = self._marker.split(text)
        if SALT in text:
            spans = [(len(_unescaped(text[:start])), len(_unescaped(text[:stop]))) for start, stop in spans]
            parts = list(map(_unescaped, parts))
        return Rendered(parts, spans)

    def _holds_marker(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._marker.search(value) is not None
        if isinstance(value, dict):
            return self._holds_marker(" ".join(value)) or any(map(self._holds_marker, value.values()))
        return isinstance(value, list | tuple) and any(map(self._holds_marker, value))

    def _hidden(self, template: Template, messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
        """Escapes the markers that were written in the record, so that any in the rendered text is the template's.

        One that the template itself looks for in an answer, as it may `</think>`, is left for it to find.
        """
        found: set[str] = set()

        def escape(value: Any, kept: Collection[str] = ()) -> Any:
            def sign(marker: re.Match[str]) -> str:
                found.add(marker[0])
                return marker[0] if marker[0] in kept else f"{SALT}x{marker[0].encode().hex()}x"

            return _each_text(value, lambda text: self._marker.sub(sign, text))

        def attempt(kept: Collection[str]) -> tuple[list[Message], Any] | None:
            changed = [escape(m, kept if is_answer(m) else ()) for m in messages], escape(tools)
            return changed if _unescaped(template.render(*changed)) == wanted else None

        wanted = template.render(messages, tools)
        if changed := attempt(()) or attempt([marker for marker in sorted(found) if not attempt(found - {marker})]):
            return changed
        raise Refusal(f"holds {', '.join(sorted(found))} in a message, which the chat template does not keep as text")
