"""Tokenizers' files, chat templates and conversations."""

import functools
import json
import re
import tempfile
from pathlib import Path

import tokenizers

import jaxstream as js
from tests.fuzz import damage
from tests.fuzz.case import REFUSED, Finding, plainly
from tests.fuzz.tables import json_lines
from tests.fuzz.texts import from_json
from tests.fuzz.tokens import files_in

TEXTS = ["the cat sat", "a cat"]
QUIET = {"workers": 1, "progress": False}


@functools.cache
def tokenizer_json():
    tokens = ["<s>", "</s>", "<unk>", *"thecas", "at", "cat", "th", "the"]
    merges = [("a", "t"), ("c", "at"), ("t", "h"), ("th", "e")]
    model = tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, merges, unk_token="<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer.to_str().encode()


_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}({{ call.function.name }} {{ call.function.arguments | tojson }}){% endfor %}"
    ";{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
CONFIG = {
    "eos_token": {"content": "</s>"},
    "bos_token": "<s>",
    "added_tokens_decoder": {"1": {"content": "</s>", "special": True}},
    "chat_template": [{"name": "default", "template": "{% for m in messages %}{{ m.content }}</s>{% endfor %}"}],
}


def _ids_of_texts(case):
    """The ids between the marks that start and end each document."""
    records = [{"text": text} for text in TEXTS]
    corpus = js.prepare(
        records, case.folder / "out", tokenizer=case.folder / "model", add_bos=False, add_eos=False, **QUIET
    )
    return [document.tolist() for document in corpus]


def _plain_ids(data, **replaced):
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(json.loads(data) | replaced))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in TEXTS]


def _write_model(case, tokenizer, config):
    (case.folder / "model").mkdir()
    case.write({"model/tokenizer.json": tokenizer, "model/tokenizer_config.json": config})


def tokenizer_file(case):
    data = case.damaged(tokenizer_json(), *damage.JSON)
    _write_model(case, data, json.dumps(CONFIG).encode())
    ours = case.attempt(lambda: _ids_of_texts(case), ["tokenizer"])
    if ours is not REFUSED:
        mended = plainly(lambda: _plain_ids(data, added_tokens=[]))  # The config says what those may lack.
        case.expect(lambda: ours, [], plainly(_plain_ids, data), mended, _plain_ids(tokenizer_json()))


def tokenizer_config(case):
    def chat():
        records = [{"messages": [{"role": "user", "content": "the"}, {"role": "assistant", "content": "cat"}]}]
        js.prepare(records, case.folder / "chat", tokenizer=case.folder / "model", messages_field="messages", **QUIET)

    _write_model(case, tokenizer_json(), case.damaged(json.dumps(CONFIG).encode(), *damage.JSON))
    case.expect(lambda: _ids_of_texts(case), ["tokenizer"], _plain_ids(tokenizer_json()))
    case.attempt(chat, ["tokenizer", "template"])


@functools.cache
def _corpus(kind):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_bytes(tokenizer_json())
        words = js.Vocabulary(json.loads(tokenizer_json())["model"]["vocab"])
        tokenizer = words if kind == "tsv" else f"{folder}/tokenizer.json"
        js.prepare([{"text": "t t t t"}] * 9, f"{folder}/out", tokenizer=tokenizer, **QUIET)
        return files_in(f"{folder}/out")


def kept_tokenizer(case):
    """The copy in a corpus, which a mixture compares with another's, and by which `explain` shows tokens."""

    def mixed():
        sources = {kind: js.windows(js.open_tokens(case.folder / kind), 4) for kind in ("tsv", "json")}
        batches = js.mix(sources, dict.fromkeys(sources, 1)).batch(2)
        repr(batches.explain(0))
        return batches[0]["inputs"].tolist()

    for kind in ("tsv", "json"):
        (case.folder / kind).mkdir()
        case.write({f"{kind}/{name}": data for name, data in _corpus(kind).items()})
    right = mixed()
    kind = case.random.choice(["tsv", "json"])
    (path,) = case.folder.glob(f"{kind}/*.{kind}" if kind == "tsv" else "json/tokenizer-*")
    path.write_bytes(case.damaged(path.read_bytes(), *(damage.TEXT if kind == "tsv" else damage.JSON)))
    case.expect(mixed, ["the same tokenizer"], right)


_CALL = {"type": "function", "function": {"name": "f", "arguments": '{"city": "word3"}'}}
CONVERSATIONS = [
    {"messages": [{"role": "user", "content": "word1"}, {"role": "assistant", "content": "word2", "weight": 1}]},
    {"system": "word1", "messages": [{"from": "human", "value": "word2"}, {"from": "gpt", "value": "word3"}]},
    {
        "chat_template_kwargs": {"enable_thinking": False},
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "word1"}, {"type": "text", "text": "word2"}]},
            {"role": "assistant", "content": None, "tool_calls": [_CALL]},
            {"role": "tool", "content": "word4"},
            {"role": "assistant", "content": "word5"},
        ],
    },
]


def _chat(case, template):
    """Returns each conversation's text, and the part of that which is trained on."""
    options = {"messages_field": "messages", "chat_template": template, **QUIET}
    corpus = js.prepare(case.folder / "a.jsonl", case.folder / "out", **options)
    pairs = [(ids, ids[corpus.loss_mask(number)]) for number, ids in enumerate(corpus)]
    return [[bytes(ids[ids < 256].tolist()).decode() for ids in pair] for pair in pairs]


def _words_said(record):
    """Returns the marked words in the texts of a record's messages."""
    said = [message.get(key) for message in record["messages"] for key in ("content", "value")]
    parts = [part.get("text") for each in said if isinstance(each, list) for part in each if isinstance(part, dict)]
    return {word for text in said + parts if isinstance(text, str) for word in re.findall(r"word\d", text)}


def _check_nothing_is_lost(records, chats):
    for record, (text, _) in zip(records, chats, strict=True):
        lost = [word for word in _words_said(record) if word not in text]
        if lost:
            raise Finding(f"{text!a} has lost {lost} of {record!a:.600}")


def conversations(case):
    data = case.damaged(json_lines(CONVERSATIONS), damage.character, *[damage.json_line] * 9)
    case.write({"a.jsonl": data})
    chats = case.attempt(lambda: _chat(case, _TEMPLATE), ["a.jsonl"])
    if chats is not REFUSED:
        _check_nothing_is_lost(from_json(data), chats)


def chat_template(case):
    case.write({"a.jsonl": json_lines(CONVERSATIONS), "a.jinja": case.damaged(_TEMPLATE.encode(), *damage.TEXT)})
    chats = case.attempt(lambda: _chat(case, case.folder / "a.jinja"), ["a.jinja", "template"])
    if chats is not REFUSED:
        _check_nothing_is_lost(CONVERSATIONS, chats)


PARSERS = tokenizer_file, tokenizer_config, kept_tokenizer, conversations, chat_template
