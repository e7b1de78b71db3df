"""Finds the answers in a rendered conversation, whatever the template did to them.

The conversation is rendered again with a sign in place of each answer. What stands around the signs is the
template's, so in the real text, what lies between those same frames is the answers. Nothing is assumed of the answers
themselves, which may have been trimmed, have lost their reasoning, or be tool calls.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jaxstream.tokenizing.encoding import common_prefix
from jaxstream.tokenizing.templates import CLOSE, OPEN, SALT, Message, Refusal, Template

Span = tuple[int, int]

REASONING = ("reasoning_content", "thinking", "reasoning")

_ANSWER, _QUESTION = f"{SALT}answer", f"{SALT}question"
SAID = ("content", "tool_calls", "function_call", *REASONING)


def is_answer(message: Message) -> bool:
    """The template sees the role as it was written, and Gemma's take "model"."""
    return message["role"].strip().lower() in ("assistant", "model")


@dataclass(frozen=True)
class _Turn:
    """How a template writes an answer's turn.

    `header` is the generation prompt. `opening` comes after it and before the content, so the model has to write it.
    `no_reasoning` stands before the content unless there is reasoning, as an empty <think> block does. `end` matches
    what ends the turn, and `after` is what follows that in a conversation's last turn. `closed` is false if only
    spaces end it.
    """

    header: str
    opening: str
    no_reasoning: str
    end: re.Pattern[str]
    after: str
    closed: bool


class Answers:
    """`markers` matches the tokenizer's special tokens."""

    def __init__(self, template: Template, markers: re.Pattern[str]) -> None:
        self._template, self._markers = template, markers

    def find(self, messages: list[Message], tools: Any, wanted: list[int], text: str) -> list[Span]:
        """Where the messages `wanted` are in `text`, each with the token that ends its turn."""
        turn = self._usual_turn or self._turn(messages[: wanted[0]], tools)
        if self._template.has_generation_tags and (spans := self._tagged(turn, messages, tools, wanted, text)):
            return spans
        if found := self._between_frames(turn, messages, tools, wanted, text):
            return found
        spans = []
        for number in wanted:
            found = next(
                (found for found in self._attempts(turn, messages, tools, number, text) if found is not None), None
            )
            if found is None or (not found and number == wanted[-1]):
                raise Refusal(
                    f"has an answer, message {number}, that cannot be placed with certainty in the chat template's "
                    "text; put {% generation %} tags around the answers in the template"
                )
            spans += found
        return spans

    def _attempts(
        self, turn: _Turn, messages: list[Message], tools: Any, number: int, text: str
    ) -> Iterator[list[Span] | None]:
        """Ways to place one answer. Each is certain when it succeeds."""
        yield self._between_frames(turn, messages, tools, [number], text)
        yield self._between_frames(replace(turn, opening=turn.no_reasoning), messages, tools, [number], text)
        so_far = messages[: number + 1]
        yield self._as_last_turn(turn, so_far, tools, text)
        yield self._as_last_turn(turn, [_without(message, REASONING) for message in so_far], tools, text)

    @property
    def are_closed(self) -> bool:
        return self._usual_turn is None or self._usual_turn.closed

    @cached_property
    def _usual_turn(self) -> _Turn | None:
        try:
            return self._turn([{"role": "user", "content": _QUESTION}], None)
        except Refusal:  # It insists on tools, or on a system turn.
            return None

    def _turn(self, before: list[Message], tools: Any) -> _Turn:
        bare, prompt = (self._template.render(before, tools, prompt=prompt) for prompt in (False, True))
        whole = self._template.render([*before, {"role": "assistant", "content": _ANSWER}], tools, prompt=False)
        lead, _, closing = whole.partition(_ANSWER)
        header = prompt[common_prefix(bare, prompt) :]
        opening = lead[len(prompt) :] if header.strip() and lead.startswith(prompt) else ""
        thinking = {"role": "assistant", **dict.fromkeys(("content", "thinking", "reasoning_content"), _ANSWER)}
        same = common_prefix(lead, self._template.render([*before, thinking], tools, prompt=False))
        no_reasoning = lead[same:] if same >= common_prefix(lead, bare) else ""
        # A marker after an answer may be the next turn's header, unless it is known to close a turn.
        known = self._markers.findall(closing) + self._markers.findall(bare.partition(_QUESTION)[2])
        plain, *marked = self._markers.split(closing)
        ends = [rf"\s*{re.escape(marker)}" for marker in sorted(set(known))]
        ends += map(re.escape, [plain + "".join(marked[:1])] * bool(marked) + [plain.rstrip() or plain])
        end = re.compile("|".join([*ends, ""]))
        return _Turn(header, opening, no_reasoning, end, closing[_past(end, closing, 0) :], bool(closing.strip()))

    def _tagged(self, turn: _Turn, messages: list[Message], tools: Any, wanted: list[int], text: str) -> list[Span]:
        """The template's own {% generation %} blocks, less a header, and with the turn's end if they stop short."""
        parts = re.split(f"({OPEN}|{CLOSE})", self._template.render(messages, tools, marked=True))
        if "".join(parts[::2]) != text or parts[1::2] != [OPEN, CLOSE] * (len(parts) // 4):
            return []
        spans, at = [], 0
        for before, block in zip(parts[::4], parts[2::4], strict=False):
            start, at = at + len(before), at + len(before) + len(block)
            ended = any(turn.end.fullmatch(marker) for marker in self._markers.findall(block)[-1:])
            spans.append(
                (start + len(turn.header) * block.startswith(turn.header), at if ended else _past(turn.end, text, at))
            )
        answers = [number for number, message in enumerate(messages) if is_answer(message)]
        if wanted == answers:
            return spans
        if len(spans) == len(answers):
            return [spans[answers.index(number)] for number in wanted]

        def blocks(count: int) -> int:
            return count and self._template.render(messages[:count], tools, prompt=False, marked=True).count(OPEN)

        return [span for number in wanted for span in spans[blocks(number) : blocks(number + 1)]]

    def _frames(self, turn: _Turn, messages: list[Message], tools: Any, wanted: list[int], **how: Any) -> list[str]:
        signed = list(messages)
        for number in wanted:
            parts = isinstance(messages[number].get("content"), list)
            signed[number] = _without(messages[number], SAID)
            signed[number]["content"] = [{"type": "text", "text": _ANSWER}] if parts else _ANSWER
        try:
            *frames, last = self._template.render(signed, tools, **how).split(_ANSWER)
            # Some write a tool's result as part of its call, and it would pass for part of the answer.
            results = any(message["role"] == "tool" for message in messages)
            if results and self._results_shown(signed, tools) != self._results_shown(messages, tools):
                return []
        except Refusal:  # Some refuse a tool's result that follows no call.
            return []
        return [*(frame.removesuffix(turn.opening) for frame in frames), last]

    def _results_shown(self, messages: list[Message], tools: Any) -> int:
        signed = [{**message, "content": _QUESTION} if message["role"] == "tool" else message for message in messages]
        return self._template.render(signed, tools).count(_QUESTION)

    def _between_frames(
        self, turn: _Turn, messages: list[Message], tools: Any, wanted: list[int], text: str
    ) -> list[Span] | None:
        """None if that is not certain, and nothing if the template leaves these answers out."""
        frames = self._frames(turn, messages, tools, wanted)
        if len(frames) != len(wanted) + 1:
            return [] if frames == [text] else None
        gaps = _gaps(text, frames) or _gaps(text, [*(frame.rstrip(" ") for frame in frames[:-1]), frames[-1]])
        return gaps and [(start, _past(turn.end, text, stop)) for start, stop in gaps]

    def _as_last_turn(self, turn: _Turn, messages: list[Message], tools: Any, text: str) -> list[Span] | None:
        """For an answer that changes the frame after it, as a tool call with an end marker of its own does."""
        frames = self._frames(turn, messages, tools, [len(messages) - 1], prompt=False)
        if len(frames) != 2:
            return None
        so_far = self._template.render(messages, tools, prompt=False).removesuffix(turn.after)
        heads = [head for head in (frames[0], frames[0].rstrip(" ")) if so_far.startswith(head)]
        return [(len(heads[0]), len(so_far))] if heads and text.startswith(so_far) else None


def _without(message: Message, keys: tuple[str, ...]) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _past(end: re.Pattern[str], text: str, at: int) -> int:
    found = end.match(text, at)
    return found.end() if found else at


def _gaps(text: str, frames: list[str]) -> list[Span] | None:
    """What lies between the frames, if they fit the text in exactly one way."""
    start, stop = len(frames[0]), len(text) - len(frames[-1])
    if not (start <= stop and text.startswith(frames[0]) and text.endswith(frames[-1])):
        return None
    gaps = []
    for frame in frames[1:-1]:
        if (at := text.find(frame, start, stop)) < 0:
            return None
        gaps.append((start, at))
        start = at + len(frame)
    gaps.append((start, stop))
    for frame, (_, earliest) in zip(frames[-2:0:-1], gaps[-2::-1], strict=True):
        if (stop := text.rfind(frame, 0, stop)) != earliest:
            return None
    return gaps
