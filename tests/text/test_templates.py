"""A template gets each record in the shapes that it takes, and nothing of the record is lost in it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.support import command
from tests.text.chats import (
    CALL,
    CALLS,
    DROPS_REASONING,
    PLAIN,
    THOUGHT,
    TOOLS,
    answers,
    chats,
    each_turn,
    spelled,
    turns,
)
from tests.text.models import added, jsonl, model_folder, numbered

SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "content": "4"}
ARGUMENTS = '{"a": "é<"}'


def answer(content=None, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments, **more):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def with_calls(written, text="{{ m.content }}"):
    return each_turn("{{ m.role }}: " + text + "{% for c in m.tool_calls %}" + written + "{% endfor %}{{ eos_token }}")


OBJECTS = with_calls("{{ c.function.name }}{{ c.function.arguments | tojson }}")
ONLY_PARTS = each_turn(
    "{{ m.role }}: {% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' if p.type == 'image' }}"
    "{% endfor %}{{ eos_token }}"
)
LOSSES = {
    "a tool call": (PLAIN, [*turns("Add"), answer(tool_calls=[CALL])], "the tool call 'add' of message 1"),
    "a second call": (
        with_calls("{% if loop.first %}{{ c.function | tojson }}{% endif %}"),
        [*turns("Add"), answer(tool_calls=[CALL, CALL])],
        "the tool call 'add' of message 1",
    ),
    "arguments": (with_calls("{{ c.function.name }}"), [*turns("Add"), answer(tool_calls=[CALL])], "the arguments"),
    "text beside a call": (
        with_calls("{{ c.function | tojson }}", "{{ m.content if not m.tool_calls }}"),
        [*turns("Add"), answer("Wait", tool_calls=[CALL]), RESULT, answer("Wait no more")],
        "the text 'Wait' of message 1",
    ),
    "a result that an answer repeats": (
        with_calls("{{ c.function | tojson }}", "{{ m.content if m.role != 'tool' }}"),
        [*turns("Add"), answer(tool_calls=[CALL]), RESULT, answer("4")],
        r"the text '4' of message 2 \(tool\)",
    ),
    "reasoning": (PLAIN, [*turns("Q"), answer("A", reasoning="<eos>")], "the reasoning '<eos>' of message 1"),
    "reasoning in the text": (
        PLAIN.replace("m.content", "m.content.split('</think>')[-1]"),
        turns("hm", THOUGHT + "A"),
        "the reasoning '.*hm' of message 1",
    ),
    "the system turn": (
        PLAIN.replace("in messages", "in messages if m.role != 'system'"),
        [SYSTEM, *turns("Be brief.", "A")],
        r"the text 'Be brief.' of message 0 \(system\)",
    ),
    "earlier answers": (
        each_turn("{% if m.role == 'user' or loop.last %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endif %}"),
        turns("Q", "A", "R", "A"),
        "the text 'A' of message 1",
    ),
    "the end of a long text": (
        PLAIN.replace("m.content", "m.content[:40]"),
        turns("a long question " * 3 + "indeed", "A"),
        "the text 'a long question",
    ),
    "parts under another key": (ONLY_PARTS, turns([{"type": "text", "value": "Q"}], "A"), "the part .* key 'text'"),
    "parts that would be printed": (PLAIN, turns([{"type": "image"}, *parts("Q")], "A"), "the part {'type': 'image'}"),
    "a sound": (ONLY_PARTS, turns([{"type": "audio"}, *parts("Q")], "A"), "the part {'type': 'audio'}"),
}


@pytest.mark.parametrize("kind", LOSSES)
def test_a_loss_is_refused_and_named(tmp_path, kind):
    template, messages, lost = LOSSES[kind]
    with pytest.raises(ValueError, match=rf'a\.jsonl, line 2 would lose {lost}.*allow\("lost-content"\)'):
        chats(tmp_path, [turns("Hi", "Yes"), messages], chat_template=template)
    with js.allow("lost-content"):
        assert len(chats(tmp_path, [turns("Hi", "Yes"), messages], chat_template=template)) == 2


def test_a_templates_own_error_names_what_it_cannot_write(tmp_path):
    template = "{% if messages[-1].role == 'tool' %}{{ raise_exception('roles must alternate') }}{% endif %}" + PLAIN
    with pytest.raises(
        js.DataError, match="must alternate; it writes no tool calls, so it would lose the call of 'add'"
    ):
        chats(tmp_path, [[*turns("Add"), answer(tool_calls=[CALL]), RESULT]], chat_template=template)


def test_a_rule_is_lifted_in_the_workers_and_by_the_command(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl([{"m": LOSSES["reasoning"][1]}] * 2))
    flags = ["--messages-field", "m", "--chat-template", PLAIN, "--workers", 2, "--shard-bytes", 99]
    arguments = ["prepare", tmp_path / "a.jsonl", "-o", tmp_path / "out", *flags]
    assert "--allow lost-content" in command(*arguments, code=1).output
    command(*arguments, "--allow", "lost-content")
    assert answers(js.open_tokens(tmp_path / "out"), 1) == ["A<EOS>"]


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        (DROPS_REASONING, turns("Q", THOUGHT + "A", "R", THOUGHT + "B")),
        (PLAIN, [*turns("Q"), answer("A", reasoning="hm"), *turns("R", "B")]),
        (PLAIN.replace("m.content", "m.content | tojson(ensure_ascii=true)"), turns('"é"\n東京', "A")),
        (
            PLAIN.replace("m.content", "m.content.replace('/think', '').replace('\\n\\n', '\\n')"),
            turns("a\n\nb /think", "A"),
        ),
        (PLAIN, turns(" ", "")),
        (ONLY_PARTS, turns([{"type": "image"}, *parts("Q")], "A")),
    ],
    ids=["earlier reasoning", "earlier reasoning apart", "escapes", "switches", "no text", "an image"],
)
def test_what_a_template_changes_by_design_is_no_loss(tmp_path, caplog, template, messages):
    assert answers(chats(tmp_path, [messages], chat_template=template)) and not caplog.records


@given(
    st.lists(st.text('ab "\\\n<>/é', max_size=6), min_size=2, max_size=5), st.sampled_from(["", " | trim", " | tojson"])
)
def test_sound_conversations_are_never_refused(tmp_path, said, change):
    corpus = chats(tmp_path, [turns(*said)], chat_template=PLAIN.replace("m.content", f"m.content{change}"))
    assert len(answers(corpus)) == len(said) // 2


CALL_SHAPES = [
    {"tool_calls": [CALL]},
    {"tool_calls": [call(ARGUMENTS)], "content": ""},
    {"tool_calls": [CALL["function"]]},
    {"tool_calls": json.dumps([call(ARGUMENTS)])},
    {"function_call": {"name": "add", "arguments": ARGUMENTS}},
]
CALL_TEMPLATES = {
    "objects": OBJECTS,
    "text": with_calls("{{ c.function.name + c.function.arguments }}"),
    "printed": with_calls("{{ c.function.name }}{{ c.function.arguments }}"),
    "flat": with_calls("{{ c.name }}{{ c.arguments | tojson }}"),
    "content that must be text": OBJECTS.replace(
        "m.content", "m.content if m.content is string else m.content | tojson"
    ),
    "content that must be null": OBJECTS.replace(
        "m.content", "m.content + ' ' * (m.content == '') if m.content is not none"
    ),
}


@pytest.mark.parametrize("kind", CALL_TEMPLATES)
def test_every_shape_of_a_call_is_converted_to_the_templates(tmp_path, kind):
    records = [[*turns("Add"), answer(**shape)] for shape in CALL_SHAPES]
    corpus = chats(tmp_path, records, chat_template=CALL_TEMPLATES[kind])
    assert [answers(corpus, number) for number in range(len(records))] == [[f"add{ARGUMENTS}<EOS>"]] * len(records)


def test_arguments_as_text_stay_as_they_are_only_if_the_template_takes_them(tmp_path):
    either = with_calls("{{ c.function.name }}{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}")
    record = [*turns("Add"), answer(tool_calls=[call('{"a":1')])]
    assert answers(chats(tmp_path, [record], chat_template=either)) == ['add{"a":1<EOS>']
    with pytest.raises(js.DataError, match=r"line 1 has the arguments .* needs a JSON object"):
        chats(tmp_path, [record], chat_template=OBJECTS)
    forged = [*turns("Add"), answer(tool_calls=[call('{"a": "\\u003ceos>"}')])]
    assert answers(chats(tmp_path, [forged], chat_template=OBJECTS)) == ['add{"a": "<eos>"}<EOS>']


def test_a_template_that_insists_on_short_ids_gets_them(tmp_path):
    check = "{{ raise_exception('nine characters') if ID | length != 9 }}{{ ID }} "
    template = with_calls(
        check.replace("ID", "c.id") + "{{ c.function | tojson }}",
        "{% if m.role == 'tool' %}" + check.replace("ID", "m.tool_call_id") + "{% endif %}{{ m.content }}",
    )
    for more in ({}, {"id": "call_1"}, {"id": "abcdefghi"}):
        messages = [*turns("Add"), answer(tool_calls=[call({}, **more)]), {**RESULT, "tool_call_id": more.get("id")}]
        corpus = chats(tmp_path, [messages], chat_template=template)
        id = answers(corpus)[0][:9]
        assert f"tool: {id} 4" in spelled(corpus[0])
    assert id == "abcdefghi"


@pytest.mark.parametrize(
    "template", [PLAIN, ONLY_PARTS, PLAIN.replace("m.content", "m.content if m.content is string")]
)
def test_text_is_the_same_whole_or_in_parts(tmp_path, template):
    records = [
        turns("Hi", "Yes"),
        turns(parts("H", "i"), parts("Yes")),
        turns(["Hi"], [{"type": "output_text", "text": "Yes"}]),
    ]
    corpus = chats(tmp_path, records, chat_template=template)
    assert {spelled(document) for document in corpus} == {"user: Hi<EOS>assistant: Yes<EOS>"}
    assert [answers(corpus, number) for number in range(3)] == [["Yes<EOS>"]] * 3


def test_empty_keys_mean_nothing_and_a_result_may_be_an_object(tmp_path):
    template = "{{ 'tools' if tools is not none }}" + each_turn(
        "{{ m.role }}: {{ m.tool_calls | tojson if 'tool_calls' in m else m.content }}"
        "{{ '?' if 'thinking' in m }}{{ eos_token }}"
    )
    record = {"messages": [*turns("Hi"), answer("Yes", tool_calls=[], reasoning_content="")], "tools": []}
    assert spelled(chats(tmp_path, [record], chat_template=template)[0]) == "user: Hi<EOS>assistant: Yes<EOS>"
    messages = [*turns("Add"), answer(tool_calls=[CALL]), {"role": "tool", "content": {"sum": None}}, answer("No")]
    assert 'tool: {"sum": null}' in spelled(chats(tmp_path, [messages], chat_template=OBJECTS)[0])


def test_bare_functions_are_wrapped_for_a_template_that_needs_it(tmp_path):
    record = {"messages": turns("Hi", "Yes"), "tools": [TOOLS[0]["function"]]}
    wrapped = chats(
        tmp_path, [record], chat_template="{% for t in tools or [] %}{{ t.function.name }} {% endfor %}" + PLAIN
    )
    assert spelled(wrapped[0]).startswith("add user")
    assert '[{"name": "add"}]' in spelled(chats(tmp_path, [record], chat_template=CALLS)[0])


def test_a_records_own_switches_and_documents(tmp_path):
    template = "{% for d in documents or [] %}{{ d.text }} {% endfor %}" + each_turn(
        "{{ m.role }}: {{ '[brief]' if brief and m.role == 'assistant' }}{{ m.content }}{{ eos_token }}",
        "{% if add_generation_prompt %}assistant: {% endif %}",
    )
    records = [
        {"documents": "another column"},
        {"chat_template_kwargs": {"brief": False}, "documents": [{"text": "See <eos>"}]},
        {"chat_template_kwargs": '{"brief": false}'},
    ]
    records = [{"messages": turns("Q", "A"), **record} for record in records]
    corpus = chats(tmp_path, records, chat_template=template, template_variables={"brief": True})
    assert [answers(corpus, number) for number in range(3)] == [["[brief]A<EOS>"], ["A<EOS>"], ["A<EOS>"]]
    assert spelled(corpus[1]).startswith("See <eos> user")


def test_a_system_field_is_a_system_turn(tmp_path):
    record = {"system": "Be brief.", "prompt": "Q", "messages": '{"answer": 1}'}
    corpus = chats(tmp_path, [record], chat_template=PLAIN, prompt_field="prompt")
    assert spelled(corpus[0]) == 'system: Be brief.<EOS>user: Q<EOS>assistant: {"answer": 1}<EOS>'
    both = {"system": "Be brief.", "messages": [SYSTEM, *turns("Q", "A")]}
    assert spelled(chats(tmp_path, [both], chat_template=PLAIN)[0]).count("Be brief.") == 1
    with pytest.raises(ValueError, match="line 1 would lose its field 'system'"):
        chats(tmp_path, [{**both, "system": "Be kind."}], chat_template=PLAIN)


@pytest.mark.parametrize(
    "flag", [{"weight": 0.0}, {"loss_mask": 0}, {"loss": False}, {"train": False}, {"masked": True}]
)
def test_an_answer_that_the_record_leaves_out(tmp_path, flag):
    opposite = {key: not value for key, value in flag.items()}
    messages = [
        *turns("Q"),
        answer("A", **flag),
        {"role": "human", "content": "R"},
        {**answer("B", **opposite), "role": "gpt"},
    ]
    assert answers(chats(tmp_path, [messages], chat_template=PLAIN)) == ["B<EOS>"]


@pytest.mark.parametrize("flag", [{"weight": 0.5}, {"loss": "false"}, {"train_detail": [{"train": False}]}])
def test_a_weight_that_no_loss_mask_can_hold_is_refused(tmp_path, flag):
    with pytest.raises(js.DataError, match=rf"line 1 has .*{next(iter(flag))}.* in message 1"):
        chats(tmp_path, [[*turns("Q"), answer("A", **flag)]], chat_template=PLAIN)


MARKERS = ["<user>", "<assistant>", "<tool>", "<end>", "<call>", "<say>", "<said>", "<think>"]
LETTERS = [*map(chr, range(32, 127)), "\n"]
NAME = "{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}"
PROMPT = "{% if add_generation_prompt %}<assistant>{% endif %}"
EXCHANGE = [
    *turns("Q"),
    answer(tool_calls=[call({}, id="x")]),
    {**RESULT, "tool_call_id": "x"},
    answer("A"),
    *turns("R", "B"),
]
WITH_TEXT = [EXCHANGE[0], {**EXCHANGE[1], "content": "Wait"}, *EXCHANGE[2:4]]
NEXT_ROLE = each_turn("<{{ m.role }}>\n{{ m.content }}{% if m.tool_calls %}" + NAME + "{% endif %}", PROMPT)
TEXT_IS_REASONING = each_turn(
    "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}<{{ m.role }}>"
    "{% if m.tool_calls %}{{ '<think>' + m.content if m.content and loop.last }} to " + NAME + "<call>"
    "{% else %}<say>{{ m.content }}<end>{% endif %}",
    PROMPT,
)
PLACES = {
    "stops on the next role": (NEXT_ROLE, EXCHANGE, ["\nadd{}<tool>", "\nA<user>", "\nB<user>"]),
    "stops on the next role after a last call": (NEXT_ROLE, EXCHANGE[:2], ["\nadd{}<tool>"]),
    "writes a call's text after its result": (
        each_turn(
            "{% if m.role == 'user' %}<user>{{ m.content }}<end>{% elif m.role == 'assistant' %}"
            "{{ '<assistant>' if loop.previtem.role == 'user' }}{% if m.tool_calls %}" + NAME + "<call>"
            "{{ loop.nextitem.content + '<tool>' if loop.nextitem }}{% endif %}"
            "{{ m.content + '<end>\n' if m.content }}{% endif %}",
            "{{ '<assistant>' if add_generation_prompt and messages[-1].role == 'user' }}",
        ),
        WITH_TEXT,
        ["add{}<call>", "Wait<end>", "A<end>"],
    ),
    "takes a call's text for reasoning": (TEXT_IS_REASONING, WITH_TEXT, [" to add{}<call>", "<say>A<end>"]),
    "takes a last call's text for reasoning": (TEXT_IS_REASONING, WITH_TEXT[:2], ["<think>Wait to add{}<call>"]),
    "moves the tools to the last question": (
        "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
        + each_turn(
            "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
            "{{ tools | tojson if m == last }}{% if m.tool_calls %}<call>" + NAME + "<end>"
            "{% elif m.role == 'assistant' %}{{ m.content }}<end>"
            "{% else %}<{{ m.role }}>{{ m.content }}<said>{% endif %}"
        ),
        EXCHANGE,
        ["<call>add{}<end>", "A<end>", "B<end>"],
    ),
    "always prompts, and ends with two markers": (
        each_turn(
            "<{{ m.role }}>{% if m.tool_calls %}<call>" + NAME + "{% elif m.role == 'assistant' %}<say>{{ m.content }}"
            "<said>{% else %}{{ loop.previtem.tool_calls | length if m.role == 'tool' }}"
            "{{ m.content }}{% endif %}<end>",
            "<assistant><think>",
        ),
        EXCHANGE,
        ["<call>add{}<end>", "<say>A<said><end>", "<say>B<said><end>"],
    ),
}


@pytest.mark.parametrize("kind", PLACES)
def test_each_answer_and_call_is_trained_on_with_the_token_that_stops_it(tmp_path, library, caplog, kind):
    template, messages, wanted = PLACES[kind]
    tokens = [*MARKERS, *LETTERS]
    model = {"type": "BPE", "vocab": numbered(*tokens), "merges": []}
    special = [added(id, marker) for id, marker in enumerate(MARKERS)]
    folder = model_folder(tmp_path / "m", model, special, {"eos_token": "<end>"}, pre_tokenizer=None)
    corpus = chats(
        tmp_path, [{"messages": messages, "tools": TOOLS}], tokenizer=folder, chat_template=template, **library
    )
    assert answers(corpus, decode=lambda ids: "".join(tokens[id] for id in ids)) == wanted and not caplog.records
