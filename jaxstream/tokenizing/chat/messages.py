"""Reads the usual shapes of a conversation into one standard shape.

A standard message has a `role`, and no key that is null. Its `content` is text or a list of parts, and a tool's result
may be any JSON value. Each of its `tool_calls` has the `name` and the `arguments` under `function`. Its reasoning is
under both `reasoning_content` and `thinking`, as templates differ on the name.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxstream import rules
from jaxstream.sources.tables.paths import Missing
from jaxstream.tokenizing.chat.templates import BadConversation, Message

RECORD_FIELDS = ("tools", "system", "documents", "chat_template_kwargs")
"""These fields of a record are read beside its messages, as TRL, Axolotl and transformers name them."""

REASONING = ("reasoning_content", "thinking", "reasoning")
SAID = ("content", "tool_calls", *REASONING)

_USUAL_ROLES = ("user", "assistant", "system", "tool")
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "bing", "bard"), "assistant"),
    **dict.fromkeys(("function", "function_response"), "tool"),
}
_SPEAKERS = {
    **{role: role for role in _USUAL_ROLES},
    **_ROLES,
    **dict.fromkeys(("model", "function_call"), "assistant"),
    "observation": "tool",
}
# Other trainers leave an answer out of the loss by one of these keys. Each is given with the value that does so.
_LEFT_OUT = {"weight": 0, "loss_mask": 0, "step_loss_mask": 0, "loss": 0, "train": 0, "training": 0, "masked": 1}


class NoText(BadConversation):
    """A record lacks its text, so `skip_missing` passes over it."""


class LostContent(BadConversation):
    """A part of the record would not reach the tokens. It is raised only while the rule `lost-content` applies."""


@dataclass(frozen=True)
class Conversation:
    """A record's standard messages, of which the first `prompt_length` are never trained on.

    `variables` are the record's own for the template: its tools, its documents and its `chat_template_kwargs`.
    """

    messages: list[Message]
    prompt_length: int
    variables: dict[str, Any]


def is_answer(message: Message) -> bool:
    """The template sees the role as it was written, and Gemma's take "model"."""
    return message["role"].strip().lower() in ("assistant", "model")


def is_text_part(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "text" and isinstance(part.get("text"), str)


def are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def is_left_out(answer: Message, number: int) -> bool:
    """Returns whether the record itself takes this answer out of the loss."""
    if len(answer) == 2:
        return False
    if answer.get("train_detail"):
        raise BadConversation(f"has 'train_detail' in message {number}; an answer is trained on whole or not at all")
    flags = {key: answer[key] for key in _LEFT_OUT if key in answer}
    for key, value in flags.items():
        if value not in (0, 1):
            raise BadConversation(
                f"has the {key} {value!r:.40} in message {number}, but a loss mask holds only 0 and 1; "
                "give one of those, in the file or with map="
            )
    return any(value == _LEFT_OUT[key] for key, value in flags.items())


def conversation_of(record: Mapping[Any, Any], field: Any, prompt_field: Any) -> Conversation:
    """Reads a record that has a value, or `Missing`, for these two fields and for each of RECORD_FIELDS."""
    messages = _messages(record[field], field, None if prompt_field is None else "assistant")
    prompt_length = 0
    if prompt_field is not None:
        prompt = _messages(record[prompt_field], prompt_field, "user")
        messages, prompt_length = _after_prompt(prompt, messages)
    if not messages:
        raise NoText(f"has no messages in {field!r}")
    system = record["system"]
    if isinstance(system, str) and system.strip():
        if messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": system}, *messages]
            prompt_length += 1
        elif system.strip() not in "".join(_texts(messages[0])) and rules.applies("lost-content"):
            raise LostContent("would lose its field 'system', as its messages start with another system turn")
    return Conversation(messages, prompt_length, _variables(record))


def _texts(message: Message) -> list[str]:
    content = message.get("content", "")
    return [content] if isinstance(content, str) else [part["text"] for part in content if is_text_part(part)]


def _after_prompt(prompt: list[Message], own: list[Message]) -> tuple[list[Message], int]:
    """Returns all the messages, and how many are the prompt's.

    Many sets of pairs have the prompt both apart and in each side, where a system turn may come first.
    """
    has_system = bool(own) and own[0]["role"] == "system"
    for start in (0, 1) if has_system else (0,):
        if own[start : start + len(prompt)] == prompt:
            return own, start + len(prompt)
    return prompt + own, len(prompt)


def _variables(record: Mapping[Any, Any]) -> dict[str, Any]:
    variables = {}
    tools = _value(record["tools"])
    if tools is not None:
        if not isinstance(tools, list | dict):
            raise BadConversation(f"has the tools {tools!r:.60}; they must be a list of objects")
        variables["tools"] = list(map(_parsed, tools)) if isinstance(tools, list) else [tools]
    documents = _value(record["documents"])
    if isinstance(documents, list):  # Anything else is some other column of that name.
        variables["documents"] = documents
    switches = _value(record["chat_template_kwargs"])
    if switches is not None:
        if not isinstance(switches, dict):
            raise BadConversation(f"has the chat_template_kwargs {switches!r:.60}; they must be an object")
        variables.update((name, value) for name, value in switches.items() if value is not None)
    return variables


def _value(given: Any) -> Any:
    """Returns a list or an object, though a table may keep it as JSON text, and None for anything that is empty."""
    if given is None or isinstance(given, Missing):
        return None
    value = _parsed(given)
    is_nan = isinstance(value, float) and value != value
    return None if is_nan or value in ("", "null", [], {}) else value


def _parsed(value: Any) -> Any:
    """Returns the object or the list of objects that a JSON text stands for, and any other text as it is."""
    if isinstance(value, tuple | np.ndarray):
        return list(value)
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        parsed = json.loads(value)
        json.dumps(parsed, ensure_ascii=False).encode()  # No tokenizer takes half of a surrogate pair.
    except (ValueError, RecursionError):
        return value
    return parsed if isinstance(parsed, dict) or all(isinstance(item, dict) for item in parsed) else value


def _messages(given: Any, field: Any, role: str | None) -> list[Message]:
    """Returns a field's messages. If there is a `role`, a bare text is one message of it."""
    value = _parsed(given)
    if role is not None and isinstance(given, str) and not _are_messages(value, role):
        return [{"role": role, "content": given}]
    if role is not None and isinstance(value, dict):
        value = [value]
    if not isinstance(value, list):
        found = value if isinstance(value, Missing) else f"{json.dumps(value, default=repr):.40} there"
        raise NoText(f"has no list of messages in {field!r}; it has {found}")
    return [_message(message, number) for number, message in enumerate(value)]


def _are_messages(value: Any, role: str) -> bool:
    """A text may itself be JSON, and an answer may even be an empty list."""
    if not isinstance(value, list) or (not value and role == "assistant"):
        return False
    return all("role" in item or item.keys() >= {"from", "value"} for item in value)


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role") or given.get("from"), str):
        raise BadConversation(
            f"has {given!r:.80} as message {number}; it needs 'role' and 'content', or 'from' and 'value'"
        )
    if len(given) == 2 and isinstance(given.get("content"), str) and given.get("role") in _USUAL_ROLES:
        return given
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        message = _from_sharegpt(message, number)
    message["role"] = _ROLES.get(message["role"].lower(), message["role"])
    calls = _value(message.pop("tool_calls", None))
    older_call = _value(message.pop("function_call", None))
    if calls or older_call:
        listed = calls if isinstance(calls, list) else [calls or older_call]
        message["tool_calls"] = [_call(call, number) for call in listed]
    message = {key: value for key, value in message.items() if key not in REASONING or value}
    thoughts = [message[key] for key in REASONING if key in message]
    if thoughts:
        message.update(dict.fromkeys(("thinking", "reasoning_content"), thoughts[0]))
    if isinstance(message.get("content"), list | tuple | np.ndarray):
        message["content"] = _content(list(message["content"]), is_result=message["role"] == "tool")
    is_text = isinstance(message.get("content", ""), str | list) or message["role"] == "tool"
    if not is_text or message.keys().isdisjoint(SAID):
        raise NoText(f"has no text in message {number}, which is {given!r:.80}")
    return message


def _content(items: list[Any], is_result: bool) -> list[Any]:
    """Returns a list of standard parts, unless the list is a tool's result that is just data."""
    if is_result and not (
        items and all(isinstance(item, dict) and "text" in item and "type" in item for item in items)
    ):
        return items
    parts = []
    for item in items:
        part = item if isinstance(item, dict) else {"type": "text", "text": item}
        part = {key: value for key, value in part.items() if value is not None}
        if part.get("type", "text") in ("text", "input_text", "output_text"):
            part["type"] = "text"
        parts.append(part)
    return parts


def _call(given: Any, number: int) -> dict[str, Any]:
    call = _parsed(given)
    if isinstance(call, dict) and "function" not in call:
        outer = {key: call[key] for key in ("id",) if key in call}
        call = {**outer, "function": {key: value for key, value in call.items() if key not in ("id", "type")}}
    function = call["function"] if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadConversation(f"has the tool call {given!r:.80} in message {number}; it needs a name and arguments")
    if function.get("arguments") is None:
        function = dict(function)
        function["arguments"] = function.pop("parameters", None) or {}
    return {**call, "type": call.get("type") or "function", "function": function}


def _from_sharegpt(message: Message, number: int) -> Message:
    speaker = message.pop("from").lower()
    if speaker not in _SPEAKERS:
        raise BadConversation(f"has message {number} from {speaker!r}; the known speakers are {', '.join(_SPEAKERS)}")
    if "value" in message:
        message["content"] = message.pop("value")
    if speaker == "function_call":
        text = message.pop("content", "")
        calls = _parsed(text if str(text).lstrip().startswith("[") else f"[{text}]")  # Commas may part several.
        if not isinstance(calls, list):
            raise BadConversation(f"has the function call {text!r:.60} as message {number}, which is not a JSON object")
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return {"role": _SPEAKERS[speaker], **message}
