"""Checks that each message's text and calls, and the last answer's reasoning, reach the template's text.

A short text such as "4" may stand in the rendering by chance. So the conversation is also rendered with a placeholder
for each piece, and every placeholder must come out. Templates drop the reasoning of earlier answers by design.
"""

import functools
import json
import re
from typing import Any

from jaxstream.tokenizing.chat.dialect import ChatDialect, Renderer
from jaxstream.tokenizing.chat.messages import REASONING, LostContent, are_parts, is_answer, is_text_part
from jaxstream.tokenizing.chat.templates import SALT, BadConversation, Message, unescaped

_TAG = re.compile(r"</?[\w|:]+>|\[/?[A-Z_]+\]")
_WORD = re.compile(r"\w+")
_REMEDY = "use a template that writes it, or change the record with map="


def check_whole(render: Renderer, messages: list[Message], text: str, passed: set[tuple[Any, ...]]) -> None:
    """Raises LostContent if `text` lacks some of the messages.

    `passed` remembers the sequences of roles that this template writes in full, so plain text costs no rendering.
    """
    roles = _plain_roles(messages, text)
    if roles is not None and roles in passed:
        return
    _Placeholders(render, messages, text).check()
    if roles is not None:
        passed.add(roles)


def likely_cause(dialect: ChatDialect, messages: list[Message]) -> str:
    """Returns words to add to a template's own error, if the messages hold what it has no way to write."""
    for number, message in enumerate(messages):
        if "tool_calls" in message and not dialect.writes_calls:
            name = message["tool_calls"][0]["function"]["name"]
            return f"; it writes no tool calls, so it would lose the call of {name!r} in message {number}"
        others = _other_parts(message)
        if others:
            return f"; it may have no way to write {_described(message['content'][others[0]])} of message {number}"
    return ""


def _other_parts(message: Message) -> list[int]:
    """Returns the places of the parts that are not plain text, such as images."""
    parts = message.get("content")
    if not isinstance(parts, list) or message["role"] == "tool":
        return []
    return [place for place, part in enumerate(parts) if not is_text_part(part)]


def _described(part: dict[str, Any]) -> str:
    return f"the part {part!r:.60}" + (" (whose text is not under the key 'text')" if part["type"] == "text" else "")


def _plain_roles(messages: list[Message], text: str) -> tuple[Any, ...] | None:
    """Returns the roles, if each message is just a text that stands in the rendering, in order."""
    at = 0
    for message in messages:
        content = message.get("content")
        if not isinstance(content, str) or "tool_calls" in message or "thinking" in message:
            return None
        content = content.strip()
        at = text.find(content, at)
        if at < 0 or not content:
            return None
        at += len(content)
    return tuple(message["role"] for message in messages)


@functools.lru_cache(maxsize=8)
def _tags_in(source: str) -> re.Pattern[str]:
    """Returns a pattern for the tags that a template may look for in a message, such as </think>."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(set(_TAG.findall(source))))) or '(?!)'})")


class _Placeholders:
    """One conversation with a placeholder for each piece that has to be in its text."""

    def __init__(self, render: Renderer, messages: list[Message], text: str) -> None:
        self._render = render
        self._source = render.dialect.template.source
        self._messages = messages
        self._text = text
        self._pieces: dict[str, tuple[int, str, str]] = {}  # Each placeholder has a message, a kind and a real text.
        spoken = [number for number, message in enumerate(messages) if message["role"] != "tool"]
        self._last = spoken[-1] if spoken else None
        self._replaced = [self._with_placeholders(message, number) for number, message in enumerate(messages)]

    def check(self) -> None:
        for number, message in enumerate(self._messages):
            self._check_other_parts(message, number)
        shown = self._attempt(self._replaced)  # None if the template insists on the real text.
        for placeholder, (number, kind, real) in self._pieces.items():
            if (shown is None or placeholder in shown) and self._stands_in_text(real):
                continue
            if not self._is_earlier_reasoning(placeholder, number, kind):
                raise self._lost(number, f"the {kind} {unescaped(real).strip()[:40]!r}")

    def _lost(self, number: int, what: str) -> LostContent:
        role = self._messages[number]["role"]
        return LostContent(f"would lose {what} of message {number} ({role}) in the chat template; {_REMEDY}")

    def _attempt(self, messages: list[Message]) -> str | None:
        try:
            return self._render(messages)
        except BadConversation:
            return None

    def _placeholder(self, number: int, kind: str, real: str) -> str:
        placeholder = f"{SALT}p{len(self._pieces)}p"
        self._pieces[placeholder] = (number, kind, real)
        return placeholder

    def _with_placeholders(self, message: Message, number: int) -> Message:
        replaced = dict(message)
        content = message.get("content")
        if isinstance(content, str):
            replaced["content"] = self._replaced_text(content, number)
        elif are_parts(content) and (message["role"] != "tool" or any(map(is_text_part, message["content"]))):
            replaced["content"] = [
                {**part, "text": self._replaced_text(part["text"], number)} if is_text_part(part) else part
                for part in message["content"]
            ]
        elif content is not None:
            replaced["content"] = {"a": self._placeholder(number, "result", "")}
        if "tool_calls" in message:
            replaced["tool_calls"] = [self._replaced_call(call, number) for call in message["tool_calls"]]
        if number == self._last and isinstance(message.get("thinking"), str) and message["thinking"].strip():
            placeholder = self._placeholder(number, "reasoning", message["thinking"])
            replaced.update({key: placeholder for key in REASONING if key in message})
        return replaced

    def _replaced_text(self, content: str, number: int) -> str:
        """Where the template takes a text apart, its tags stay, and each stretch between them is a piece."""
        stretches = [content] if content.strip() in self._text else _tags_in(self._source).split(content)
        is_earlier_answer = is_answer(self._messages[number]) and number != self._last
        for place in range(len(stretches) - 1 if is_earlier_answer else 0, len(stretches), 2):
            if stretches[place].strip():
                kind = "reasoning" if "".join(stretches[place + 1 : place + 2]) == "</think>" else "text"
                stretches[place] = self._placeholder(number, kind, stretches[place])
        return "".join(stretches)

    def _replaced_call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        function = dict(call["function"])
        name = function["name"]
        function["name"] = self._placeholder(number, "tool call", name)
        if function["arguments"] not in ({}, "{}", ""):
            function["arguments"] = {"a": self._placeholder(number, "arguments of the tool call", name)}
        return {**call, "function": function}

    def _stands_in_text(self, real: str) -> bool:
        """The template may have escaped the text or changed its spaces, and may take out its own words, as /think."""
        real = real.strip()
        if real in self._text or json.dumps(real, ensure_ascii=False)[1:-1] in self._text:
            return True
        text = self._text.casefold()
        at = 0
        for word in _WORD.findall(real):
            found = text.find(word.casefold(), at)
            if found < 0:
                found = text.find(json.dumps(word)[1:-1].casefold(), at)
            if found < 0 and word not in self._source:
                return False
            at = max(at, found)
        return True

    def _is_earlier_reasoning(self, placeholder: str, number: int, kind: str) -> bool:
        """Some templates take the text beside a call for reasoning, which they write only until the next answer."""
        if kind != "text" or number == self._last or "tool_calls" not in self._messages[number]:
            return False
        return placeholder in (self._attempt(self._replaced[: number + 1]) or "")

    def _check_other_parts(self, message: Message, number: int) -> None:
        """A part that is not plain text must make a difference to the text."""
        for place in _other_parts(message):
            parts = list(message["content"])
            parts[place] = {"type": "text", "text": ""}
            messages = list(self._messages)
            messages[number] = {**message, "content": parts}
            if not self._render.dialect.takes_parts(message["role"]) or self._attempt(messages) == self._text:
                raise self._lost(number, _described(message["content"][place]))
