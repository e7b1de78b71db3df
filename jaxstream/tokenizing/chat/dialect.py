"""Finds out which shapes of a message a template takes, by trying each once, and converts standard messages to them.

A shape that the template takes is left as it is, so the text is the one that transformers would give.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jaxstream.tokenizing.chat.messages import are_parts, is_text_part
from jaxstream.tokenizing.chat.templates import SALT, BadConversation, Message, Template

QUESTION = f"{SALT}question"
ANSWER = f"{SALT}answer"

_NAME = f"{SALT}name"
_KEY = f"{SALT}key"
_VALUE = f"{SALT}value"
_OBJECT = {_KEY: _VALUE}
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")  # Mistral's templates take no other id of a call.
_FUNCTION = {"name": _NAME, "description": "d", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]


def _as_parts(*texts: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


def _shows_object(text: str) -> bool:
    """Returns whether a rendering has _OBJECT, in any form but that in which Python prints it."""
    return _VALUE in text and repr(_OBJECT) not in text


@dataclass(frozen=True)
class _CallShape:
    """One way to write a tool call. `content` is what a message that has only calls gets for its text."""

    content: dict[str, str | None]
    is_flat: bool
    as_text: bool
    short_ids: bool

    def message(self, arguments: Any) -> Message:
        function = {"name": _NAME, "arguments": arguments}
        call = {"type": "function", **(function if self.is_flat else {"function": function})}
        if self.short_ids:
            call["id"] = "a" * 9
        return {"role": "assistant", **self.content, "tool_calls": [call]}

    @property
    def example(self) -> Message:
        return self.message(json.dumps(_OBJECT) if self.as_text else _OBJECT)


class ChatDialect:
    """The shapes that one template takes. Each is found when a conversation first needs it."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._roles_with_parts: dict[str, bool] = {}
        self._find_setting()

    def _find_setting(self) -> None:
        """Some templates insist on a system turn or on tools, and some show only text that comes in parts."""
        for needs_parts, with_tools, with_system in itertools.product((False, True), repeat=3):
            self._use_setting(needs_parts, with_tools, with_system)
            if ANSWER in self._try(self._said("assistant", ANSWER)):
                return
        self._use_setting(needs_parts=False, with_tools=False, with_system=False)

    def _use_setting(self, needs_parts: bool, with_tools: bool, with_system: bool) -> None:
        self._needs_parts = needs_parts
        self._variables = {"tools": _TOOLS} if with_tools else {}
        self._first_turns = [self._said("system", "s")] if with_system else []

    def _said(self, role: str, text: str) -> Message:
        return {"role": role, "content": _as_parts(text) if self._needs_parts else text}

    def _try(self, *after_question: Message, **variables: Any) -> str:
        return self._rendered([*self._first_turns, self._said("user", QUESTION), *after_question], variables)

    def _rendered(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Returns the text, which is empty if the template refuses."""
        try:
            return self.template.render(messages, {**self._variables, **variables}, prompt=False)
        except BadConversation:
            return ""

    def _try_content(self, role: str, content: Any) -> str:
        message = {"role": role, "content": content}
        if role == "tool":
            return self._try(self._calls.example, {**message, "tool_call_id": "a" * 9})
        if role in ("system", "developer"):
            return self._rendered([message, self._said("user", QUESTION)], {})
        return self._rendered([*self._first_turns, message], {}) if role == "user" else self._try(message)

    def takes_parts(self, role: str) -> bool:
        """Returns whether the template writes the text of each part of this role's messages, and not the list."""
        if role not in self._roles_with_parts:
            text = self._try_content(role, _as_parts(_KEY, _VALUE))
            is_printed = re.search(f"""text['"]: ?['"]{_KEY}""", text) is not None
            self._roles_with_parts[role] = _KEY in text and _VALUE in text and not is_printed
        return self._roles_with_parts[role]

    @cached_property
    def _takes_object_results(self) -> bool:
        text = self._try_content("tool", {"a": ANSWER})
        return ANSWER in text and repr(ANSWER) not in text

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return _NAME in self._try(tools=[_FUNCTION]) or _NAME not in self._try(tools=_TOOLS)

    @cached_property
    def _calls(self) -> _CallShape:
        """The first shape whose call the template shows. The wrong empty content adds "None" or a turn to the text."""
        contents: list[dict[str, str | None]] = [{}, {"content": ""}, {"content": None}]
        for is_flat, as_text, short_ids in itertools.product((False, True), repeat=3):
            shapes = [_CallShape(content, is_flat, as_text, short_ids) for content in contents]
            texts = [self._try(shape.example) for shape in shapes]
            shown = [number for number, text in enumerate(texts) if _NAME in text and _shows_object(text)]
            if shown:
                return shapes[min(shown, key=lambda number: len(texts[number]))]
        return _CallShape({"content": ""}, is_flat=False, as_text=False, short_ids=False)

    @property
    def writes_calls(self) -> bool:
        return _NAME in self._try(self._calls.example)

    @cached_property
    def _takes_text_arguments(self) -> bool:
        calls = self._calls
        return calls.as_text or self._try(calls.message(json.dumps(_OBJECT))) == self._try(calls.example)

    def with_arguments(self, message: Message) -> Message:
        """Returns the message with each call's arguments as an object or as JSON text, as the template takes them."""
        if "tool_calls" not in message:
            return message
        calls = []
        for call in message["tool_calls"]:
            function = {**call["function"], "arguments": self._arguments(call["function"]["arguments"])}
            calls.append({**call, "function": function})
        return {**message, "tool_calls": calls}

    def _arguments(self, given: Any) -> Any:
        if not isinstance(given, str):
            return json.dumps(given, ensure_ascii=False) if self._calls.as_text else given
        if self._takes_text_arguments:
            return given
        try:
            parsed = json.loads(given.strip() or "{}")
            json.dumps(parsed, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            parsed = None
        if not isinstance(parsed, dict):
            raise BadConversation(f"has the arguments {given!r:.60} in a tool call; the template needs a JSON object")
        return parsed

    def converted(self, messages: list[Message]) -> list[Message]:
        """Returns standard messages in the shapes that the template takes."""
        converted = []
        ids = _ShortIds()
        for message in messages:
            if len(message) > 2 or self._needs_parts or not isinstance(message.get("content"), str):
                message = self._with_content(self._with_calls(message))
            if ("tool_calls" in message or message["role"] == "tool") and self._calls.short_ids:
                message = ids.given_to(message)
            converted.append(message)
        return converted

    def _with_calls(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        message = self.with_arguments(message)
        if self._calls.is_flat:
            message["tool_calls"] = [{**call, **call["function"]} for call in message["tool_calls"]]
        if not message.get("content"):
            message.pop("content", None)
            message.update(self._calls.content)
        return message

    def _with_content(self, message: Message) -> Message:
        content = message.get("content", None if "tool_calls" in message else "")
        if content is None:
            return message
        if are_parts(content) and all(map(is_text_part, content)) and (content or message["role"] != "tool"):
            if not (content and self.takes_parts(message["role"])):
                content = "".join(part["text"] for part in content)
        elif message["role"] == "tool" and not isinstance(content, str) and not self._takes_object_results:
            content = json.dumps(content, ensure_ascii=False)
        if self._needs_parts and isinstance(content, str):
            content = _as_parts(content)
        return {**message, "content": content}

    def with_tools(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Returns a record's variables, with each bare function among its tools wrapped if the template needs that."""
        tools = variables.get("tools")
        if not isinstance(tools, list) or not any(map(_is_bare, tools)) or self._takes_bare_tools:
            return variables
        wrapped = [{"type": "function", "function": tool} if _is_bare(tool) else tool for tool in tools]
        return {**variables, "tools": wrapped}


def _is_bare(tool: Any) -> bool:
    return isinstance(tool, dict) and "name" in tool and "function" not in tool


class _ShortIds:
    """Gives the calls of one conversation ids of nine characters, and each result the id of its call."""

    def __init__(self) -> None:
        self._unanswered: list[str] = []
        self._count = 0

    def given_to(self, message: Message) -> Message:
        if "tool_calls" in message:
            calls = [{**call, "id": self._short(call.get("id"))} for call in message["tool_calls"]]
            self._unanswered = [call["id"] for call in calls]
            return {**message, "tool_calls": calls}
        in_order = self._unanswered.pop(0) if self._unanswered else None
        return {**message, "tool_call_id": self._short(message.get("tool_call_id") or in_order)}

    def _short(self, id: Any) -> str:
        if id is None:
            self._count += 1
        text = str(self._count if id is None else id)
        return text if _SHORT_ID.fullmatch(text) else hashlib.sha256(text.encode()).hexdigest()[:9]


@dataclass(frozen=True)
class Renderer:
    """Renders any standard messages with one template and one record's variables."""

    dialect: ChatDialect
    variables: Mapping[str, Any]

    def __call__(self, messages: list[Message], prompt: bool | None = None, marked: bool = False) -> str:
        return self.dialect.template.render(self.dialect.converted(messages), self.variables, prompt, marked)
