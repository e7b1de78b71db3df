"""The usual shapes of a conversation, as the `role` and `content` messages that templates take."""

import json
from typing import Any

from jaxstream.sources.text.records import Missing
from jaxstream.tokenizing.answers import REASONING, SAID
from jaxstream.tokenizing.templates import Message, Refusal

_SHAREGPT = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bot", "bing", "bard", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}


class NoText(Refusal):
    """A refusal that `skip_missing` passes over."""


def listed(value: Any) -> Any:
    """Tables often keep a list of objects as JSON text. Any other value comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            parsed = json.loads(value)
            json.dumps(parsed, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            return value
        if all(isinstance(item, dict) for item in parsed):
            return parsed
    return value


def tools_of(value: Any) -> list[Any] | None:
    if value is None or value == "" or isinstance(value, Missing):
        return None
    if not isinstance(tools := listed(value), list):
        raise Refusal(f"has the tools {value!r:.60}; they must be a list of objects")
    return tools


def messages_of(value: Any, field: str, role: str | None) -> list[Message]:
    """A field's messages. A bare string is one message of `role`, if there is one."""
    value = listed(value)
    if isinstance(value, str) and role is not None:
        return [{"role": role, "content": value}]
    value = [value] if isinstance(value, dict) and role is not None else value
    if not isinstance(value, list):
        found = value if isinstance(value, Missing) else f"{json.dumps(value, default=repr):.40} there"
        raise NoText(f"has no list of messages in {field!r}; it has {found}")
    return [_message(message, number) for number, message in enumerate(value)]


def is_sharegpt(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and "from" in value[0]


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role") or given.get("from"), str):
        raise Refusal(f"has {given!r:.80} as message {number}; it needs 'role' and 'content', or 'from' and 'value'")
    if len(given) == 2 and "role" in given and isinstance(given.get("content"), str):
        return given
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        message = _from_sharegpt(message, number)
    if reasoning := [message[key] for key in REASONING if key in message]:  # Templates differ on its name.
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    if not isinstance(message.get("content", []), str | list) or message.keys().isdisjoint(SAID):
        raise NoText(f"has no text in message {number}, which is {given!r:.80}")
    return message


def _from_sharegpt(message: Message, number: int) -> Message:
    speaker = message.pop("from").lower()
    if speaker not in _SHAREGPT:
        raise Refusal(f"has message {number} from {speaker!r}; the known speakers are {', '.join(_SHAREGPT)}")
    if "value" in message:
        message["content"] = message.pop("value")
    if speaker == "function_call":
        text = str(message.get("content"))
        if not isinstance(calls := listed(text if text.lstrip().startswith("[") else f"[{text}]"), list):
            raise Refusal(f"has the function call {text!r:.60} as message {number}, which is not a JSON object")
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    return {"role": _SHAREGPT[speaker], **message}
