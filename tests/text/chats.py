"""Small chat templates of each kind, and conversations to try them on."""

import itertools

from tests.text.models import jsonl
from tests.text.test_prepare import prepared

END = "<|im_end|>"


def turns(*contents):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), contents)]


def chats(folder, conversations, **options):
    records = [each if isinstance(each, dict) else {"messages": each} for each in conversations]
    return prepared(folder, "a.jsonl", jsonl(records), messages_field="messages", **options)


def spelled(ids):
    return b"".join({256: b"<EOS>", 257: b"<BOS>"}.get(i) or bytes([i]) for i in ids).decode()


def answers(corpus, number=0, decode=spelled):
    """The text of each run of trained tokens."""
    runs = itertools.groupby(zip(corpus[number].tolist(), corpus.loss_mask(number), strict=True), lambda pair: pair[1])
    return [decode([id for id, _ in run]) for trained, run in runs if trained]


def each_turn(body, after=""):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


HEADER = "<|im_start|>{{ m.role }}\n"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
CHATML = each_turn(HEADER + "{{ m.content }}<|im_end|>\n", PROMPT)
PLAIN = each_turn("{{ m.role }}: {{ m.content }}{{ eos_token }}")
THOUGHT = "<think>\nhm\n</think>\n\n"
TALK = turns("Hi", " Hello there. ", "And 2+2?", THOUGHT + "It is 4")
AS_WRITTEN = [f" Hello there. {END}", f"{THOUGHT}It is 4{END}"]


def tagged(block, after):
    answer = "{% generation %}" + block + "{% endgeneration %}" + after
    return each_turn(
        HEADER + "{% if m.role == 'assistant' %}" + answer + "{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
    )


DROPS_REASONING = each_turn(
    HEADER + "{{ m.content if loop.last else m.content.split('</think>')[-1].lstrip() }}<|im_end|>\n", PROMPT
)
WRITES_REASONING = each_turn(
    HEADER + "{% if m.role == 'assistant' and loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n",
    PROMPT,
)
CALLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    + each_turn(
        HEADER
        + "{{ m.content }}{% for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}<|im_end|>\n"
    )
    + PROMPT
)
OWN_END_FOR_CALLS = each_turn(
    "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
    + HEADER
    + "{% if m.tool_calls %}<call>{{ m.tool_calls[0].function | tojson }}<|endoftext|>\n"
    "{% else %}{{ m.content }}<|im_end|>\n{% endif %}",
    PROMPT,
)
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "é<"}}}
TOOLS = [{"type": "function", "function": {"name": "add"}}]
USES_A_TOOL = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Add"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "4"},
    {"role": "assistant", "content": "Four"},
]
CALLED = f'<call>{{"name": "add", "arguments": {{"a": "é<"}}}}{END}'
CALLED_TO_END = CALLED.replace(END, "<|endoftext|>")

KINDS = {
    "its own, with a default system turn": (None, TALK, AS_WRITTEN),
    "no generation prompt": (each_turn(HEADER + "{{ m.content }}<|im_end|>\n"), TALK, AS_WRITTEN),
    "always a generation prompt": (CHATML.replace("add_generation_prompt", "true"), TALK, AS_WRITTEN),
    "trims": (CHATML.replace("m.content", "m.content | trim"), TALK, [f"Hello there.{END}", AS_WRITTEN[1]]),
    "drops earlier reasoning": (DROPS_REASONING, turns(*["Q", THOUGHT + "A"] * 2), [f"A{END}", f"{THOUGHT}A{END}"]),
    "writes reasoning": (
        WRITES_REASONING,
        [*turns("Q", "A", "R"), {"role": "assistant", "content": "B", "reasoning": "hm"}],
        [f"A{END}", f"{THOUGHT}B{END}"],
    ),
    "writes an empty block for no reasoning": (
        WRITES_REASONING.replace(" and loop.last", "").replace(
            "assistant\n{% endif", "assistant\n<think>\n\n</think>\n\n{% endif"
        ),
        [*turns("Q", "A", "R"), {"role": "assistant", "content": "B", "reasoning_content": "hm"}],
        [f"A{END}", f"hm\n</think>\n\nB{END}"],
    ),
    "writes a result inside its call": (
        each_turn(
            "{% if m.role != 'tool' %}" + HEADER + "{{ m.content }}{% if m.tool_calls %}"
            "<call>{{ m.tool_calls[0].function | tojson }}<|endoftext|>"
            "{{ loop.nextitem.content + '<|im_end|>' if loop.nextitem }}{% else %}<|im_end|>{% endif %}{% endif %}"
        ),
        USES_A_TOOL,
        [CALLED_TO_END, f"Four{END}"],
    ),
    "tags around the header too": (
        tagged("{{ m.content }}<|im_end|>", "")
        .replace(HEADER, "")
        .replace("{{ m.content }}", HEADER + "{{ m.content }}")
        + PROMPT,
        TALK,
        AS_WRITTEN,
    ),
    "tags": (tagged("{{ m.content }}<|im_end|>", "{{ '\n' }}"), TALK, AS_WRITTEN),
    "tags that stop short": (tagged("{{ m.content }}", "<|im_end|>\n"), TALK, AS_WRITTEN),
    "a token straddles the start": (
        each_turn("{{ m.role }}: {{ m.content }} {{ eos_token }}"),
        turns("Hi", "blue", "Hi", "red"),
        [f" blue {END}", f" red {END}"],
    ),
    "a token straddles the end": (each_turn("{{ m.role }}\n{{ m.content }}.\n"), turns("a", "b.", "c"), ["b.."]),
    "a header of two line breaks": (
        each_turn("<|im_start|>{{ m.role }}\n\n{{ m.content }}<|im_end|>"),
        turns("Hi", "Yes"),
        [f"Yes{END}"],
    ),
    "an EOS after the last turn": (CHATML + "<|endoftext|>", TALK, AS_WRITTEN),
    "headers and no ends": (
        each_turn("<|im_start|>{{ m.role }}\n{{ m.content }}"),
        turns(*"abcd", "e"),
        ["b<|im_start|>", "d<|im_start|>"],
    ),
    "answers that repeat the question": (CHATML, turns(*["assistant\nuser"] * 4), [f"assistant\nuser{END}"] * 2),
    "other names for the role": (
        CHATML,
        [*turns("Hi"), {"role": "Assistant", "content": "A"}, *turns("Hi"), {"role": "model", "content": "B"}],
        [f"A{END}", f"B{END}"],
    ),
    "an empty answer": (CHATML, turns("Hi", "", "Hi", "Yes"), [END, f"Yes{END}"]),
    "tool calls": (CALLS, USES_A_TOOL, [CALLED, f"Four{END}"]),
    "tool calls with their own end": (OWN_END_FOR_CALLS, USES_A_TOOL, [CALLED_TO_END, f"Four{END}"]),
    "insists on a system turn": (
        "{% if messages[0].role != 'system' %}{{ raise_exception('no') }}{% endif %}" + CALLS,
        USES_A_TOOL,
        [CALLED, f"Four{END}"],
    ),
    "content in parts": (
        CHATML.replace("m.content", "m.content if m.content is string else m.content | map(attribute='text') | join"),
        turns("Hi", [{"type": "text", "text": "Ye"}, {"type": "text", "text": "s"}]),
        [f"Yes{END}"],
    ),
}
