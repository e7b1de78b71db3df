"""Finds the answers in a rendered conversation, whatever the template did to them.

The conversation is rendered again with a placeholder for each answer. What stands around the placeholders is the
template's, so in the real text, what lies between those same surroundings is the answers. Nothing is assumed of the
answers themselves, which may have been trimmed, have lost their reasoning, or be tool calls. Where an answer changes
its surroundings, `anchors` places it.
"""

import re

from jaxstream.tokenizing.chat.anchors import Anchors, Span
from jaxstream.tokenizing.chat.dialect import ANSWER, QUESTION, Renderer
from jaxstream.tokenizing.chat.messages import SAID, is_answer
from jaxstream.tokenizing.chat.templates import CLOSE, OPEN, BadConversation, Message
from jaxstream.tokenizing.chat.turns import Turn


class Answers:
    """The answers of one conversation, whose rendering is `text`. `markers` matches the special tokens."""

    def __init__(
        self, render: Renderer, turn: Turn, markers: re.Pattern[str], messages: list[Message], text: str
    ) -> None:
        self._render = render
        self._turn = turn
        self._markers = markers
        self._messages = messages
        self._text = text

    def find(self, wanted: list[int]) -> list[Span]:
        """Returns where the messages `wanted` are, each with the token that ends its turn."""
        spans = self._tagged(wanted) or self._between_surroundings(wanted)
        if spans:
            return spans
        anchors = Anchors(self._render, self._turn, self._markers, self._messages, self._text)
        spans = []
        for number in wanted:
            found = anchors.find(number) or self._between_surroundings([number])
            if found is None or (not found and number == wanted[-1]):
                raise BadConversation(
                    f"has an answer, message {number}, that cannot be placed with certainty in the chat template's "
                    "text; put {% generation %} tags around the answers in the template"
                )
            spans += found
        return spans

    def _tagged(self, wanted: list[int]) -> list[Span]:
        """Returns the template's own {% generation %} blocks for these answers, if it has such tags."""
        if not self._render.dialect.template.has_generation_tags:
            return []
        parts = re.split(f"({OPEN}|{CLOSE})", self._render(self._messages, marked=True))
        if "".join(parts[::2]) != self._text or parts[1::2] != [OPEN, CLOSE] * (len(parts) // 4):
            return []
        spans = []
        at = 0
        for before, block in zip(parts[::4], parts[2::4], strict=False):
            spans.append(self._span_of_block(at + len(before), block))
            at += len(before) + len(block)
        answers = [number for number, message in enumerate(self._messages) if is_answer(message)]
        if wanted == answers:
            return spans
        if len(spans) == len(answers):
            return [spans[answers.index(number)] for number in wanted]
        return [span for number in wanted for span in spans[self._blocks(number) : self._blocks(number + 1)]]

    def _span_of_block(self, start: int, block: str) -> Span:
        """A block loses its header, and gains the end of the turn if it stops short."""
        stop = start + len(block)
        last_markers = self._markers.findall(block)[-1:]
        if not any(self._turn.end.fullmatch(marker) for marker in last_markers):
            stop = self._turn.past_end(self._text, stop)
        if block.startswith(self._turn.header):
            start += len(self._turn.header)
        return start, stop

    def _blocks(self, count: int) -> int:
        """Returns how many blocks the first `count` messages have."""
        return self._render(self._messages[:count], prompt=False, marked=True).count(OPEN) if count else 0

    def _between_surroundings(self, wanted: list[int]) -> list[Span] | None:
        """Returns None if the places are not certain, and no spans if the template leaves these answers out."""
        around = self._surroundings(wanted)
        if len(around) != len(wanted) + 1:
            return [] if around == [self._text] else None
        without_spaces = [*(text.rstrip(" ") for text in around[:-1]), around[-1]]
        gaps = _gaps(self._text, around) or _gaps(self._text, without_spaces)
        return gaps and [(start, self._turn.past_end(self._text, stop)) for start, stop in gaps]

    def _surroundings(self, wanted: list[int]) -> list[str]:
        replaced = list(self._messages)
        for number in wanted:
            replaced[number] = {key: value for key, value in replaced[number].items() if key not in SAID}
            replaced[number]["content"] = ANSWER
        try:
            *earlier, last = self._render(replaced).split(ANSWER)
            # Some write a tool's result as part of its call, and it would pass for part of the answer.
            has_results = any(message["role"] == "tool" for message in replaced)
            if has_results and self._results_shown(replaced) != self._results_shown(self._messages):
                return []
        except BadConversation:  # Some refuse a tool's result that follows no call.
            return []
        return [*(text.removesuffix(self._turn.opening) for text in earlier), last]

    def _results_shown(self, messages: list[Message]) -> int:
        replaced = [{**message, "content": QUESTION} if message["role"] == "tool" else message for message in messages]
        return self._render(replaced).count(QUESTION)


def _gaps(text: str, around: list[str]) -> list[Span] | None:
    """Returns what lies between the pieces `around`, if they fit the text in exactly one way."""
    start = len(around[0])
    stop = len(text) - len(around[-1])
    if not (start <= stop and text.startswith(around[0]) and text.endswith(around[-1])):
        return None
    gaps = []
    for piece in around[1:-1]:
        at = text.find(piece, start, stop)
        if at < 0:
            return None
        gaps.append((start, at))
        start = at + len(piece)
    gaps.append((start, stop))
    for piece, (_, earliest) in zip(around[-2:0:-1], gaps[-2::-1], strict=True):
        stop = text.rfind(piece, 0, stop)
        if stop != earliest:
            return None
    return gaps
