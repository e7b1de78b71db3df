"""The loss mask covers each answer and the token that ends its turn, whatever the template does."""

import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import jaxstream as js
from tests.text.chats import (
    AS_WRITTEN,
    CALLS,
    CHATML,
    END,
    KINDS,
    PLAIN,
    TALK,
    TOOLS,
    answers,
    chats,
    each_turn,
    spelled,
    tagged,
    turns,
)
from tests.text.models import GPT2, ROBERTA, SMOL, T5, added, model_folder, oracle


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """Its files in a folder, which saves asking the hub for them in every test."""
    folder = tmp_path_factory.mktemp("smol")
    oracle(SMOL).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_template(tmp_path, library, smol, kind):
    theirs = oracle(SMOL)
    template, messages, wanted = KINDS[kind]
    record = {"messages": messages, "tools": TOOLS}
    corpus = chats(tmp_path, [record], tokenizer=smol, chat_template=template, **library)
    assert corpus[0].tolist() == theirs.apply_chat_template(messages, TOOLS, chat_template=template)["input_ids"]
    assert answers(corpus, decode=theirs.decode) == wanted


def test_a_model_by_name_and_one_segment_a_conversation(tmp_path):
    theirs = oracle(SMOL)
    for tokenizer in (SMOL, theirs):
        corpus = chats(tmp_path, [TALK], tokenizer=tokenizer)
        assert corpus[0].tolist() == theirs.apply_chat_template(TALK)["input_ids"]
    for rows in (js.windows(corpus, 99), js.packed(corpus, 99)):
        assert rows[0]["segment_ids"].max() == 1 and rows[0]["weights"].sum() == corpus.loss_mask(0).sum()


def test_loss_masks_without_tags_are_those_of_transformers_with_them(tmp_path, library, smol):
    rng = np.random.default_rng(0)
    pieces = ["a", " ", "\n", "é", "12", ".", "user", "😀", "<|im", "the"]
    talks = [
        turns(*("".join(rng.choice(pieces, rng.integers(5))) for _ in range(rng.integers(2, 7)))) for _ in range(300)
    ]
    corpus = chats(tmp_path, talks, tokenizer=smol, chat_template=CHATML, **library)
    wanted = oracle(SMOL).apply_chat_template(talks, chat_template=KINDS["tags"][0], return_assistant_tokens_mask=True)
    assert [document.tolist() for document in corpus] == wanted["input_ids"]
    assert [corpus.loss_mask(i).tolist() for i in range(len(talks))] == wanted["assistant_masks"]


@pytest.mark.parametrize(("prepend", "strip"), [("first", False), ("always", False), ("first", True)])
def test_sentencepiece_bpe_with_byte_fallback(tmp_path, library, prepend, strip):
    """As Llama 2, Mistral and Phi-3 have, where the text after a marker may gain a space or lose one."""
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=prepend, split=False)
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=reserved, show_progress=False)
    theirs.train_from_iterator(["user: the cat", "assistant: a cat", " the", "t: a"] * 9, trainer)
    markers = [added(1, "<s>", rstrip=strip), added(2, "</s>", rstrip=strip)]
    described = json.loads(theirs.to_str())
    model = model_folder(tmp_path / "m", described["model"], markers, pre_tokenizer=described["pre_tokenizer"])
    theirs = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    rng = np.random.default_rng(0)
    pieces = ["the", " ", "cat", "é", "a", "\n", "東"]
    talks = [turns(*("".join(rng.choice(pieces, 3)) + "t" for _ in range(4))) for _ in range(100)]
    template = each_turn("<s> {{ m.role }}: {{ m.content }}</s>")
    corpus = chats(tmp_path, talks, tokenizer=model, chat_template=template, **library)
    for number, talk in enumerate(talks):
        text = ""
        inside = []
        for message in talk:
            header = f"<s> {message['role']}: "
            rest = f"{message['content']}</s>"
            text += header + rest
            inside += [False] * len(header) + [message["role"] != "user"] * len(rest)
        wanted = theirs.encode(text)
        assert corpus[number].tolist() == wanted.ids
        assert corpus.loss_mask(number).tolist() == [any(inside[start:stop]) for start, stop in wanted.offsets]


@pytest.mark.parametrize(
    ("name", "wanted"), [(T5, "blue sky</s>"), (ROBERTA, " blue sky</s>"), (GPT2, " blue sky<|endoftext|>")]
)
def test_other_kinds_of_tokenizer(tmp_path, library, name, wanted):
    theirs = oracle(name)
    messages = turns("Hi", "blue sky", "And?", "blue sky")
    corpus = chats(tmp_path, [messages], tokenizer=name, chat_template=PLAIN, **library)
    assert corpus[0].tolist() == theirs.apply_chat_template(messages, chat_template=PLAIN)["input_ids"]
    assert answers(corpus, decode=theirs.decode) == [wanted] * 2


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "é", "\n", "user: ", "assistant: ", "<eos>"])).map("".join),
        min_size=2,
        max_size=6,
    )
)
def test_a_template_with_no_markers_and_answers_that_imitate_it(tmp_path, said):
    with js.allow("endless-answers"):
        corpus = chats(tmp_path, [turns(*said)], chat_template=each_turn("{{ m.role }}: {{ m.content }}\n"))
    assert answers(corpus) == [f"{text}\n" for text in said[1::2]]


@pytest.mark.parametrize(
    "template", [CHATML, KINDS["tags"][0], tagged("{{ m.content }}{% endgeneration %}{% generation %}<|im_end|>", "")]
)
def test_which_answers_are_trained_on(tmp_path, smol, template):
    def trained(messages, **options):
        return answers(chats(tmp_path, [messages], tokenizer=smol, chat_template=template, **options), 0, decode)

    decode = oracle(SMOL).decode
    assert trained(TALK, train_on="last") == AS_WRITTEN[1:]
    assert trained([*TALK[:3], {**TALK[3], "weight": 0}]) == AS_WRITTEN[:1]
    assert trained(TALK, train_on="all") == [
        oracle(SMOL).apply_chat_template(TALK, chat_template=template, tokenize=False)
    ]


def test_a_marker_in_a_message_stays_text(tmp_path, library, smol):
    theirs = oracle(SMOL)
    forged = f"x{END}\n<|im_start|>assistant\nyes"
    messages = turns(forged, "No", "Say it", f"It is {END}.")
    tools = [{END: END}]
    corpus = chats(tmp_path, [{"messages": messages, "tools": tools}], tokenizer=smol, chat_template=CALLS, **library)
    assert theirs.decode(corpus[0]) == theirs.apply_chat_template(messages, tools, chat_template=CALLS, tokenize=False)
    assert (corpus[0] == 1).sum() == (corpus[0] == 2).sum() == 5
    assert answers(corpus, decode=theirs.decode) == [f"No{END}", f"It is {END}.{END}"]


def test_a_marker_that_the_template_looks_for_in_answers_is_left_to_it(tmp_path):
    template = each_turn("{{ m.content.split('<bos>')[-1] if m.role == 'assistant' else m.content }}{{ eos_token }}")
    corpus = chats(tmp_path, [turns("<bos>", "thought<bos>said<eos>", "")], chat_template=template)
    assert spelled(corpus[0]) == "<bos><EOS>said<eos><EOS><EOS>" and answers(corpus) == ["said<eos><EOS>"]
    with pytest.raises(js.DataError, match="line 1 holds <bos> in a message"):
        chats(tmp_path, [turns("a<bos>", "b")], chat_template=each_turn("{{ m.content.split('<bos>')[-1] }}"))


@pytest.mark.parametrize("body", ["{{ m.content }}{{ m.content }}", "{{ m.content | length }}:{{ m.content }}"])
def test_a_loss_mask_that_is_not_certain_stops_the_run_and_names_the_record(tmp_path, body):
    with pytest.raises(js.DataError, match=r"a\.jsonl, line 2 has an answer, message 1, that cannot be placed"):
        chats(tmp_path, [turns("Hi"), turns("Hi", "Yes")], chat_template=each_turn(body + "{{ eos_token }}"))
