"""Conversations in every shape and format, the options that go with them, and what the user is shown."""

import csv
import datetime
import io
import json
import os
import pty
import sys

import pytest

import jaxstream as js
from tests.support import command, finish, start_python
from tests.text.chats import (
    CALL,
    CALLED,
    CALLS,
    CHATML,
    END,
    PLAIN,
    TALK,
    TOOLS,
    USES_A_TOOL,
    answers,
    chats,
    each_turn,
    spelled,
    turns,
)
from tests.text.models import SMOL, T5, added, jsonl, model_folder, numbered, oracle
from tests.text.test_inputs import WRITERS
from tests.text.test_prepare import SAVED_AS, contents, prepared


@pytest.mark.parametrize("name", [*WRITERS, "a.csv"])
def test_both_shapes_from_every_format(tmp_path, name):
    def write(records):
        cells = [[value if isinstance(value, str) else json.dumps(value) for value in records[0].values()]]
        table = io.StringIO()
        csv.writer(table).writerows([list(records[0]), *cells])
        return WRITERS[name](records) if name in WRITERS else table.getvalue().encode()

    spoken = [("human", "Add"), ("function_call", json.dumps(CALL["function"])), ("observation", "4"), ("gpt", "Four")]
    sharegpt = {"talk": [{"from": a, "value": b} for a, b in spoken], "system": "Be brief.", "tools": json.dumps(TOOLS)}
    wanted = oracle(SMOL).apply_chat_template(USES_A_TOOL, TOOLS, chat_template=CALLS, tokenize=False)
    for record in ({"talk": USES_A_TOOL, "tools": TOOLS}, sharegpt):
        corpus = prepared(tmp_path, name, write([record]), messages_field="talk", chat_template=CALLS)
        assert spelled(corpus[0]) == wanted and answers(corpus) == [CALLED, f"Four{END}"]


def test_the_sides_of_a_preference_pair(tmp_path):
    prompt = turns("a", "b", "c")
    answer = {"role": "assistant", "content": "d"}
    sides = [[answer], answer, "d", [*prompt, answer]]
    records = [*({"prompt": prompt, "messages": side} for side in sides), {"prompt": "c", "messages": "d"}]
    corpus = chats(tmp_path, records, prompt_field="prompt", chat_template=PLAIN)
    last = "user: c<EOS>assistant: d<EOS>"
    assert [spelled(document) for document in corpus] == [f"user: a<EOS>assistant: b<EOS>{last}"] * 4 + [last]
    assert [answers(corpus, i) for i in range(5)] == [["d<EOS>"]] * 5
    record = {"prompt": "c", "messages": [{"role": "system", "content": "s"}, *turns("c", "d")]}
    assert spelled(chats(tmp_path, [record], prompt_field="prompt", chat_template=PLAIN)[0]) == f"system: s<EOS>{last}"


def test_a_vocabulary_or_a_function_as_the_tokenizer(tmp_path):
    vocabulary = js.Vocabulary(numbered("user:", "assistant:", "a", "b", "<eos>", "<unk>"))
    talk = turns("a <eos>", "b a")
    for options in ({"tokenizer": vocabulary}, {"tokenizer": vocabulary.encode, "eos_id": 4}):
        corpus = chats(tmp_path, [talk], chat_template=PLAIN, **options)
        assert corpus[0].tolist() == [0, 2, 5, 4, 1, 3, 2, 4] and answers(corpus, decode=list) == [[3, 2, 4]]


def test_a_conversation_with_no_answer_is_counted_and_reported(tmp_path, caplog):
    corpus = chats(tmp_path, [turns("Hi"), turns("Hi", "Yes")], chat_template=PLAIN)
    assert len(corpus) == 2 and not answers(corpus) and "1 conversations have no assistant turn" in caplog.text
    assert json.loads(command("info", tmp_path / "out", "--json").output)["no_answer"] == 1
    assert len(chats(tmp_path, [turns("Hi"), turns("Hi", "Yes")], chat_template=PLAIN, skip_empty=True)) == 1


def test_conversations_that_all_lack_an_answer_are_refused(tmp_path):
    talk = [{"role": "customer", "content": "Hi"}, {"role": "agent", "content": "Yes"}]
    with pytest.raises(ValueError, match=r'no conversation has an assistant turn.*allow\("empty"\)'):
        chats(tmp_path, [talk], chat_template=PLAIN)
    assert chats(tmp_path, [talk], chat_template=PLAIN, train_on="all").loss_mask(0).all()


def test_a_template_that_never_ends_an_answer_is_refused(tmp_path):
    template = each_turn("{{ m.role }}: {{ m.content }}\n")
    with pytest.raises(ValueError, match=r'cannot learn to stop.*allow\("endless-answers"\)'):
        chats(tmp_path, [turns("a", "b")], chat_template=template)
    with js.allow("endless-answers"):
        assert answers(chats(tmp_path, [turns("a", "b")], chat_template=template)) == ["b\n"]


def test_prompts_to_generate_from(tmp_path, caplog):
    corpus = chats(tmp_path, [turns("Hi")], chat_template=CHATML, template_variables={"add_generation_prompt": True})
    assert spelled(corpus[0]) == f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\n" and not caplog.records


@pytest.mark.parametrize(
    ("record", "message", "skippable"),
    [
        ({"Messages": []}, r"has no list of messages in 'messages'; it has the fields \['Messages'\]", True),
        ({"messages": "Hi"}, 'it has "Hi" there', True),
        ({"messages": []}, "has no messages", True),
        ({"messages": turns("Hi", None)}, "has no text in message 1", True),
        ({"messages": turns("Hi", 4)}, "has no text in message 1", True),
        ({"messages": ["Hi"]}, "has 'Hi' as message 0; it needs 'role' and 'content'", False),
        ({"messages": [{"from": "narrator", "value": "a"}]}, "from 'narrator'", False),
        ({"messages": turns("a", "b"), "tools": "add"}, "has the tools 'add'", False),
    ],
)
def test_bad_records_are_named(tmp_path, record, message, skippable):
    with pytest.raises(js.DataError, match=rf"a\.jsonl, line 2 .*{message}" + ".*skip_missing" * skippable):
        chats(tmp_path, [TALK, record], chat_template=PLAIN, skip_missing=not skippable)
    if skippable:
        assert len(chats(tmp_path, [TALK, record], chat_template=PLAIN, skip_missing=True)) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "bytes has no chat template"),
        ({"chat_template": "a\n{% for %}"}, "not valid, at line 2"),
        ({"chat_template": "{{ messages | random }}"}, "not valid"),
        ({"chat_template": "{{ messages.pop() }}"}, "line 1 is refused by the chat template: .*unsafe"),
        ({"chat_template": "{{ messages.__class__.__name__ }}"}, "unsafe"),
        ({"chat_template": "{% include 'a.jsonl' %}"}, "no loader"),
        ({"chat_template": "{{ raise_exception('roles must alternate') }}"}, "line 1 .*roles must alternate"),
        ({"chat_template": "{{ strftime_now('%Y') }}"}, "give date="),
        ({"chat_template": PLAIN, "date": "today"}, "date a day like"),
        ({"chat_template": PLAIN, "template_variables": {"a": print}}, "must be JSON values"),
        ({"chat_template": PLAIN, "train_on": "user"}, "use one of"),
        ({"chat_template": PLAIN, "field": "text"}, "not both"),
    ],
)
def test_bad_templates_and_options(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        chats(tmp_path, [TALK], **options)


def test_a_missing_extra_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2.ext", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[chat\]"'):
        chats(tmp_path, [TALK], chat_template=PLAIN)


def test_a_template_sees_no_date_but_the_one_given(tmp_path):
    template = "{{ strftime_now('%d %b %Y') if strftime_now is defined else 'one day' }} " + PLAIN
    assert spelled(chats(tmp_path, [TALK], chat_template=template)[0]).startswith("one day user")
    for date in ("2025-01-31", datetime.date(2025, 1, 31)):
        assert spelled(chats(tmp_path, [TALK], chat_template=template, date=date)[0]).startswith("31 Jan 2025 user")


LAID_OUT = """{% for m in messages %}
    {% if loop.index > 3 %}{% break %}{% endif %}
{{ m.role }}{{ greeting }}
{{ m.content }}{{ eos_token }}
{% endfor %}
"""


@pytest.mark.parametrize("saved", SAVED_AS)
def test_a_template_in_a_file_and_the_flags(tmp_path, saved):
    (tmp_path / "t.jinja").write_bytes(saved(LAID_OUT.encode()))
    (tmp_path / "a.jsonl").write_bytes(jsonl([{"m": turns("a", "b", "c")}]))
    flags = ["--messages-field", "m", "--chat-template", tmp_path / "t.jinja", "--train-on", "last", "--add-bos"]
    command(
        "prepare", tmp_path / "a.jsonl", "-o", tmp_path / "out", *flags, "--template-variables", '{"greeting": "!"}'
    )
    corpus = js.open_tokens(tmp_path / "out")
    assert spelled(corpus[0]) == "<BOS>user!\na<EOS>\nassistant!\nb<EOS>\nuser!\nc<EOS>\n" and answers(corpus) == [
        "b<EOS>"
    ]


WORDS = {"type": "WordLevel", "unk_token": "?", "vocab": numbered("?", "<s>", "</s>", "a", "b", "one", "two", "three")}
ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
}
BARE = each_turn(" {{ m.content }}{{ eos_token }}")


def small_model(folder, config=None):
    return model_folder(folder / "m", WORDS, [added(1, "<s>"), added(2, "</s>")], config, post_processor=ADDS_BOS)


def test_where_a_tokenizer_keeps_its_templates(tmp_path):
    named = [{"name": "default", "template": "one" + BARE}, {"name": "tool_use", "template": "two" + BARE}]
    model = small_model(tmp_path, {"chat_template": named})
    records = [turns(*"ab"), {"messages": turns(*"ab"), "tools": TOOLS}]
    assert [document[0] for document in chats(tmp_path, records, tokenizer=model)] == [5, 6]
    assert [document[0] for document in chats(tmp_path, records, tokenizer=model, chat_template="tool_use")] == [6, 6]
    (model / "chat_template.jinja").write_text("three" + BARE)
    assert [document[0] for document in chats(tmp_path, records, tokenizer=model)] == [7, 7]


def test_one_bos_whether_or_not_the_template_writes_it(tmp_path, caplog):
    model = small_model(tmp_path)
    for template, add_bos in [("{{ bos_token }}" + BARE, True), ("{{ bos_token }}" + BARE, None), (BARE, True)]:
        corpus = chats(tmp_path, [turns(*"ab")], tokenizer=model, chat_template=template, add_bos=add_bos)
        assert (corpus[0].tolist(), corpus.loss_mask(0).tolist()) == ([1, 3, 2, 4, 2], [0, 0, 0, 1, 1])
    assert chats(tmp_path, [turns(*"ab")], tokenizer=model, chat_template=BARE, add_bos=False)[0][0] == 3
    assert chats(tmp_path, [turns(*"ab")], tokenizer=model, chat_template=BARE)[0][0] == 3
    assert not caplog.records


def test_bos_and_eos_for_plain_text(tmp_path, caplog):
    def ids(data=b"a b\n\n", name="a.txt", **options):
        return [document.tolist() for document in prepared(tmp_path, name, data, **options)]

    model = small_model(tmp_path)
    assert ids(tokenizer=model) == ids(tokenizer=model, add_bos=True) == [[1, 3, 4, 2], [1, 2]]
    assert ids(tokenizer=model, add_bos=False, add_eos=False) == [[3, 4], []]
    assert ids(b"a" * 2000 + b"\n\n", add_bos=True) == [[257, *b"a" * 2000, 256], [257, 256]]
    assert ids(b"a", tokenizer=lambda text: [5], add_bos=True, bos_id=70_000) == [[70_000, 5]]
    assert ids(b'{"q": "a", "text": "b"}', "a.jsonl", prompt_field="q", add_bos=True, add_eos=False) == [[257, 97, 98]]
    assert js.open_tokens(tmp_path / "out").loss_mask(0).tolist() == [False, False, True]
    assert not caplog.records
    with pytest.raises(ValueError, match="give bos_id"):
        ids(tokenizer=lambda text: [5], add_bos=True)


def test_the_output_is_the_same_for_any_workers_and_is_reused(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl({"m": turns(f"{i}<eos>", "a" * i)} for i in range(50)))
    options = {"messages_field": "m", "chat_template": PLAIN, "shard_bytes": 999, "special_tokens": "text"}
    for workers in (1, 2, 2):
        js.prepare(tmp_path / "a.jsonl", tmp_path / str(workers), workers=workers, **options)
    assert contents(tmp_path / "1") == contents(tmp_path / "2")
    with pytest.raises(FileExistsError, match="other options"):
        js.prepare(tmp_path / "a.jsonl", tmp_path / "1", **{**options, "chat_template": BARE})


def test_prepare_reports_the_trained_share_and_the_lengths(tmp_path, capsys):
    data = jsonl({"q": "q" * n, "text": "a" * (n - 1)} for n in range(1, 201))
    prepared(tmp_path, "a.jsonl", data, prompt_field="q", shard_bytes=5000, progress=True)
    lengths = "50% within 200, 90% within 360, 99% within 396, 100% within 400"
    assert f"trained: 50.0% of the tokens; lengths: {lengths}" in capsys.readouterr().err
    shown = command(
        "prepare", tmp_path / "a.jsonl", "-o", tmp_path / "x", "--prompt-field", "q", "--no-progress"
    ).stdout
    assert "50.0% of the tokens" in shown and lengths in shown


def test_show_marks_the_trained_tokens(tmp_path):
    chats(tmp_path, [turns("a", "b"), turns("\x1b[2J\u27e6", "é\n!")], chat_template=PLAIN)
    assert command("show", tmp_path / "out").stdout.splitlines() == [
        "document 0: 21 tokens, of which 2 are trained on, between \u27e6 and \u27e7",
        "user: a<eos>assistant: \u27e6b<eos>\u27e7",
    ]
    assert command("show", tmp_path / "out", 1).stdout.endswith(
        "\\x1b[2J\\u27e6<eos>assistant: \u27e6é\\n\n!<eos>\u27e7\n"
    )
    assert "document 2 is out of range" in command("show", tmp_path / "out", 2, code=1).output
    js.write_tokens(tmp_path / "ids", [[5, 6, 7]], loss_masks=[[0, 1, 1]])
    assert command("show", tmp_path / "ids").stdout.endswith("5\u27e6 6 7\u27e7\n")
    screen, terminal = pty.openpty()
    finish(start_python("-m", "jaxstream", "show", tmp_path / "out", stdout=terminal, env={"NO_COLOR": ""}))
    assert b"assistant: \x1b[32m\x1b[4mb<eos>\x1b[0m" in os.read(screen, 9999)
    os.close(screen)
    os.close(terminal)


def test_show_keeps_the_space_before_a_marked_word(tmp_path):
    oracle(T5)
    chats(tmp_path, [turns("Hi", "blue")], tokenizer=T5, chat_template=PLAIN)
    assert "assistant:\u27e6 blue</s>\u27e7" in command("show", tmp_path / "out").stdout
