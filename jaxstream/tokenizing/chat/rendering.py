"""Takes a conversation to the text of its template, split at the special tokens, and to the places of its answers."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jaxstream import rules
from jaxstream.perprocess import per_process
from jaxstream.tokenizing.chat.answers import Answers
from jaxstream.tokenizing.chat.dialect import ChatDialect, Renderer
from jaxstream.tokenizing.chat.losses import check_whole, likely_cause
from jaxstream.tokenizing.chat.messages import Conversation, is_answer, is_left_out
from jaxstream.tokenizing.chat.templates import ESCAPED, SALT, BadConversation, Message, Template, escape_of, unescaped
from jaxstream.tokenizing.chat.turns import USER, Turn, turn_of
from jaxstream.tokenizing.encoding import pattern_of
from jaxstream.tokenizing.lossmasks import Rendered

TRAIN_ON = ("assistant", "last", "all")

_MOST_SETTINGS = 256


@dataclass
class _Setting:
    """What is known of one template under one set of switches. `turn` is None if it refuses a bare question."""

    turn: Turn | None
    whole_roles: set[tuple[Any, ...]] = field(default_factory=set)


@dataclass(frozen=True)
class Chat:
    """How conversations are rendered. `markers` are the texts of the tokenizer's special tokens.

    A marker that is written in a record stays ordinary text, unless it is among `read_as_ids`.
    """

    templates: dict[str, Template]
    markers: tuple[str, ...]
    train_on: str
    read_as_ids: tuple[str, ...]

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return pattern_of(self.markers)

    @cached_property
    def _marker_as_text(self) -> re.Pattern[str]:
        return pattern_of(set(self.markers).difference(self.read_as_ids))

    @per_process
    def _dialects(self) -> dict[str, ChatDialect]:
        return {name: ChatDialect(template) for name, template in self.templates.items()}

    @per_process
    def _settings(self) -> dict[tuple[str, str], _Setting]:
        return {}

    def _setting(self, name: str, variables: dict[str, Any]) -> _Setting:
        switches = {key: value for key, value in variables.items() if key not in ("tools", "documents")}
        key = (name, repr((switches, list(variables))) if variables else "")
        setting = self._settings.get(key)
        if setting is None:
            try:
                setting = _Setting(turn_of(Renderer(self._dialects[name], switches), self._marker, [USER]))
            except BadConversation:  # It insists on tools, or on a system turn.
                setting = _Setting(None)
            if len(self._settings) > _MOST_SETTINGS:
                self._settings.clear()
            self._settings[key] = setting
        return setting

    def makes_prompt(self, conversation: Conversation) -> bool:
        """Returns whether the text will end with the header of an answer, for a model to go on from."""
        usual = self.templates["default"].variables.get("add_generation_prompt")
        return bool(conversation.variables.get("add_generation_prompt", usual))

    def trained(self, conversation: Conversation) -> list[int]:
        """Returns the numbers of the answers to train on."""
        messages = conversation.messages
        answers = [n for n in range(conversation.prompt_length, len(messages)) if is_answer(messages[n])]
        if self.train_on == "last":
            answers = answers[-1:]
        return [number for number in answers if not is_left_out(messages[number], number)]

    def render(self, conversation: Conversation, trained: list[int]) -> Rendered:
        """Returns the conversation's text, with the places of the answers `trained`."""
        name = "tool_use" if "tools" in conversation.variables and "tool_use" in self.templates else "default"
        dialect = self._dialects[name]
        # JSON text can spell a marker with escapes, so the arguments are parsed before markers are looked for.
        messages = [dialect.with_arguments(message) for message in conversation.messages]
        render = Renderer(dialect, dialect.with_tools(conversation.variables))
        try:
            text = render(messages)
        except BadConversation as error:
            raise BadConversation(f"{error}{likely_cause(dialect, messages)}") from None
        escaped = ""
        if self._holds_marker(messages) or self._holds_marker(render.variables):
            render, messages, escaped = self._escaped(render, messages, text)
            text = render(messages)
        setting = self._setting(name, conversation.variables)
        if rules.applies("lost-content"):
            check_whole(render, messages, text, setting.whole_roles)
        spans = []
        if trained:
            turn = setting.turn or turn_of(render, self._marker, messages[: trained[0]])
            if self.train_on != "all":
                spans = Answers(render, turn, self._marker, messages, text).find(trained)
            if not turn.is_closed and not self.makes_prompt(conversation):
                text += _stop(turn, messages[-1])
                if spans and trained[-1] == len(messages) - 1 and turn.stop:
                    spans[-1] = (spans[-1][0], len(text))
        parts = self._marker.split(text)
        if SALT in text:
            spans = [(len(unescaped(text[:start])), len(unescaped(text[:stop]))) for start, stop in spans]
            parts = list(map(unescaped, parts))
        return Rendered(parts, spans, escaped)

    def _holds_marker(self, value: Any) -> bool:
        if isinstance(value, str):
            return self._marker_as_text.search(value) is not None
        if isinstance(value, dict):
            return self._holds_marker(" ".join(map(str, value))) or any(map(self._holds_marker, value.values()))
        return isinstance(value, list | tuple) and any(map(self._holds_marker, value))

    def _escaped(self, render: Renderer, messages: list[Message], wanted: str) -> tuple[Renderer, list[Message], str]:
        """Escapes the markers that were written in the record, so that any in the rendered text is the template's.

        One that the template itself looks for in an answer, as it may `</think>`, is left for it to find. The text must
        still be the one `wanted`. The last result is one of the markers that stay text, if any does.
        """
        found: set[str] = set()

        def escape(value: Any, kept: Collection[str]) -> Any:
            def replacement(marker: re.Match[str]) -> str:
                found.add(marker[0])
                return marker[0] if marker[0] in kept else escape_of(marker[0])

            return _each_text(value, lambda text: self._marker_as_text.sub(replacement, text))

        def attempt(kept: Collection[str]) -> tuple[Renderer, list[Message], str] | None:
            changed = [escape(message, kept if is_answer(message) else ()) for message in messages]
            renderer = replace(render, variables=escape(render.variables, ()))
            text = renderer(changed)
            first = ESCAPED.search(text)
            return (renderer, changed, unescaped(first[0]) if first else "") if unescaped(text) == wanted else None

        result = attempt(()) or attempt([marker for marker in sorted(found) if not attempt(found - {marker})])
        if result is None:
            raise BadConversation(
                f"holds {', '.join(sorted(found))} in a message, which the chat template does not keep as text"
            )
        return result


def _stop(turn: Turn, last: Message) -> str:
    """Returns what to add to a conversation whose template ends an answer only by starting the next turn."""
    if not turn.stop:
        rules.refuse(
            "endless-answers",
            "the chat template ends an answer with no token, so a model cannot learn to stop; "
            "write {{ eos_token }} after each",
        )
    if not is_answer(last):
        return ""
    return turn.stop_after_call if "tool_calls" in last else turn.stop


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(inner, change) for inner in value]
    return change(value) if isinstance(value, str) else value
