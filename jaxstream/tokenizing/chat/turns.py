"""Finds out how a template opens and ends an answer's turn, by rendering a few made-up conversations."""

import re
from dataclasses import dataclass

from jaxstream.tokenizing.chat.dialect import ANSWER, QUESTION, Renderer
from jaxstream.tokenizing.chat.templates import BadConversation, Message
from jaxstream.tokenizing.encoding import common_prefix

USER: Message = {"role": "user", "content": QUESTION}
ASSISTANT: Message = {"role": "assistant", "content": ANSWER}

_CALL: Message = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}]}
_RESULT: Message = {"role": "tool", "content": QUESTION}


@dataclass(frozen=True)
class Turn:
    """How a template writes an answer's turn."""

    header: str
    """This is what the generation prompt adds."""
    has_prompt: bool
    """The template has a generation prompt, though it may write it whether or not it is asked to."""
    opening: str
    """This comes after the generation prompt and before the content, so the model has to write it."""
    end: re.Pattern[str]
    """This matches what ends the turn, or nothing."""
    after: str
    """This follows the end in a conversation's last turn."""
    is_closed: bool
    """The turn is ended by more than spaces."""
    stop: str
    """If the turn is not closed, the model stops on this marker, which opens the next turn."""
    stop_after_call: str
    """The model stops on this one after a tool call."""

    def past_end(self, text: str, at: int) -> int:
        found = self.end.match(text, at)
        return found.end() if found else at


def agreed(one: str, other: str, markers: re.Pattern[str]) -> int:
    """Returns the length of the texts' common start, less any part of a marker."""
    length = common_prefix(one, other)
    for text in (one, other):
        for marker in markers.finditer(text):
            if marker.end() > length:
                length = min(length, marker.start())
                break
    return length


def turn_of(render: Renderer, markers: re.Pattern[str], before: list[Message]) -> Turn:
    """Describes the turn of an answer that follows the messages `before`. `markers` matches the special tokens."""
    bare = render(before, prompt=False)
    prompt = render(before, prompt=True)
    lead, _, closing = render([*before, ASSISTANT], prompt=False).partition(ANSWER)
    until_next = _attempt(render, [*before, ASSISTANT, USER]).partition(ANSWER)[2].partition(QUESTION)[0]

    header = prompt[agreed(bare, prompt, markers) :]
    shared = agreed(prompt, lead, markers)
    # A template that always writes its generation prompt writes it after the last answer too.
    trailing = closing[agreed(closing, until_next, markers) :]
    always = bool(trailing.strip()) and prompt.endswith(trailing) and shared > len(prompt) - len(trailing)
    has_prompt = bool(header.strip()) or always
    is_opening = has_prompt and (shared == len(prompt) or markers.fullmatch(lead[shared:]))

    is_closed = bool(closing.strip())
    stop = _first_marker(until_next, markers)
    stop_after_call = stop
    if not is_closed:
        called = _attempt(render, [*before, _CALL])
        answered = _attempt(render, [*before, _CALL, _RESULT])
        if called and answered.startswith(called):
            stop_after_call = _first_marker(answered[len(called) :], markers) or stop
    end = _end(closing, markers.findall(bare.partition(QUESTION)[2]), [stop, stop_after_call], markers)
    ended = end.match(closing)
    return Turn(
        header=header,
        has_prompt=has_prompt,
        opening=lead[shared:] if is_opening else "",
        end=end,
        after=closing[ended.end() if ended else 0 :],
        is_closed=is_closed,
        stop=stop,
        stop_after_call=stop_after_call,
    )


def _attempt(render: Renderer, messages: list[Message]) -> str:
    try:
        return render(messages, prompt=False)
    except BadConversation:
        return ""


def _first_marker(text: str, markers: re.Pattern[str]) -> str:
    found = markers.match(text.lstrip())
    return found[0] if found else ""


def _end(closing: str, after_question: list[str], stops: list[str], markers: re.Pattern[str]) -> re.Pattern[str]:
    """Returns a pattern for the end of a turn. `closing` follows the last answer, and the rest are markers."""
    choices = []
    if after_question and after_question[0] in closing:  # It ends every role's turn, and others may come before it.
        choices.append(re.escape("".join(closing.partition(after_question[0])[:2])))
    known = {*markers.findall(closing), *after_question, *filter(None, stops)}
    choices += [rf"\s*{re.escape(marker)}" for marker in sorted(known)]
    plain, *marked = markers.split(closing)
    if marked:
        choices.append(re.escape(plain + marked[0]))
    choices.append(re.escape(plain.rstrip() or plain))
    return re.compile("|".join([*choices, ""]))
