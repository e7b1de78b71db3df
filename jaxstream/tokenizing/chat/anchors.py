"""Places an answer whose presence changes the text around it, as tool calls often do.

An anchor is a unique word that is added to a message, and changes nothing else in the text. The conversation is
rendered up to an answer, and then with it. Each rendering is compared with the whole text from its last anchor on, so
it does not matter that the template moves the list of tools or drops reasoning further back.
"""

import re

from jaxstream.tokenizing.chat.dialect import ANSWER, Renderer
from jaxstream.tokenizing.chat.messages import are_parts, is_text_part
from jaxstream.tokenizing.chat.templates import SALT, BadConversation, Message
from jaxstream.tokenizing.chat.turns import ASSISTANT, Turn, agreed

Span = tuple[int, int]

_ANCHOR = re.compile(f"{SALT}m([0-9]+)(start|end|call)")


def _anchor(number: int, kind: str) -> str:
    return f"{SALT}m{number}{kind}"


def _anchored(message: Message, number: int) -> Message:
    """Returns the message with an anchor after its text, and one in the name of its last call."""
    message = dict(message)
    content = message.get("content")
    if are_parts(content) and content and all(map(is_text_part, content)):
        *earlier, last = content
        message["content"] = [*earlier, {**last, "text": _with_end(last["text"], number)}]
    elif isinstance(content, str):
        message["content"] = _with_end(content, number)
        if "tool_calls" in message and content.strip():  # Such text may be written apart from the calls.
            spaces = len(content) - len(content.lstrip())
            message["content"] = content[:spaces] + _anchor(number, "start") + message["content"][spaces:]
    if "tool_calls" in message:
        *earlier, last = message["tool_calls"]
        function = {**last["function"], "name": _anchor(number, "call") + last["function"]["name"]}
        message["tool_calls"] = [*earlier, {**last, "function": function}]
    return message


def _with_end(text: str, number: int) -> str:
    """The anchor goes before any last spaces, which the template may trim."""
    trimmed = text.rstrip()
    return trimmed + _anchor(number, "end") + text[len(trimmed) :] if trimmed else text


class Anchors:
    """One conversation with anchors in it. Its rendering without them is `text`."""

    def __init__(
        self, render: Renderer, turn: Turn, markers: re.Pattern[str], messages: list[Message], text: str
    ) -> None:
        self._render = render
        self._turn = turn
        self._markers = markers
        self._messages = [_anchored(message, number) for number, message in enumerate(messages)]
        try:
            self._text = render(self._messages)
        except BadConversation:
            self._text = ""
        of_texts = [found[0] for found in _ANCHOR.finditer(self._text) if found[2] != "call"]
        self._is_certain = _ANCHOR.sub("", self._text) == text and len(set(of_texts)) == len(of_texts)

    def find(self, number: int) -> list[Span] | None:
        """Returns where an answer is in the text without anchors, or None if that is not certain."""
        if not self._is_certain:
            return None
        try:
            spans = self._spans(number)
        except BadConversation:
            return None
        if not spans or not self._hold_only(spans, number):
            return None
        return [(self._without_anchors(start), self._without_anchors(stop)) for start, stop in spans]

    def _spans(self, number: int) -> list[Span]:
        before = self._messages[:number]
        answer = self._messages[number]
        start = self._start(before)
        stop = self._stop([*before, answer])
        if stop is not None and self._hold_only([(start, stop)], number):
            return [(start, stop)]
        # The template may write a call, then its result, and only then the text that came with the call.
        text_start = self._text.find(_anchor(number, "start"))
        text_stop = self._text.find(_anchor(number, "end"))
        if min(text_start, text_stop) < 0:
            return []
        stop = self._stop([*before, {**answer, "content": ""}])
        if stop is None or stop > text_start:
            return []
        text_stop += len(_anchor(number, "end"))
        return [(start, stop), (text_start, self._turn.past_end(self._text, text_stop))]

    def _start(self, before: list[Message]) -> int:
        """An answer starts after the generation prompt, or else where it parts from that and from a plain answer."""
        after_prompt, unmatched = self._follow(self._render(before, prompt=True))
        if self._turn.has_prompt and not unmatched:
            return after_prompt
        plain, _ = self._follow(self._render([*before, ASSISTANT], prompt=False).partition(ANSWER)[0])
        return min(plain, after_prompt) if self._turn.has_prompt else plain

    def _stop(self, so_far: list[Message]) -> int | None:
        """Returns where the last of these messages ends. A last turn may end with another marker than others do."""
        stop, unmatched = self._follow(self._render(so_far, prompt=False).removesuffix(self._turn.after))
        if not unmatched and self._turn.is_closed:
            return stop
        past = self._turn.past_end(self._text, stop)
        if not unmatched or (past > stop and self._markers.fullmatch(unmatched.strip())):
            return past
        return None

    def _follow(self, part: str) -> tuple[int, str]:
        """Returns where the whole text parts from this rendering after their last shared anchor, and what is left."""
        anchors = dict.fromkeys(found[0] for found in _ANCHOR.finditer(part))  # A result may repeat its call's name.
        last = next((anchor for anchor in reversed(anchors) if anchor in self._text), "")
        rest = part[part.index(last) + len(last) :]
        at = self._text.index(last) + len(last)
        length = agreed(rest, self._text[at:], self._markers)
        return at + length, rest[length:]

    def _hold_only(self, spans: list[Span], number: int) -> bool:
        """Returns whether the spans hold what the text shows of this message, and nothing of any other."""
        seen = set()
        for found in _ANCHOR.finditer(self._text):
            is_inside = any(start <= found.start() < stop for start, stop in spans)
            if found[0] not in seen and is_inside != (int(found[1]) == number):
                return False
            seen.add(found[0])
        return all(start < stop for start, stop in spans)

    def _without_anchors(self, place: int) -> int:
        return len(_ANCHOR.sub("", self._text[:place]))
