"""The tokens that a tokenizer puts around a text, and special tokens that the text itself spells."""

import pytest

import jaxstream as js
from tests.support import command
from tests.text.chats import PLAIN, chats, spelled, turns
from tests.text.models import GPT2, ROBERTA, SMOL, T5, WHISPER, added, jsonl, model_folder, numbered, oracle
from tests.text.test_prepare import prepared


def ids(folder, texts, **options):
    corpus = prepared(folder, "a.jsonl", jsonl({"text": text} for text in texts), **options)
    return [document.tolist() for document in corpus]


@pytest.mark.parametrize("name", [ROBERTA, WHISPER])
def test_plain_text_gets_the_tokenizers_own_frame(tmp_path, library, caplog, name):
    theirs = oracle(name)
    texts = ["Hello there", "", "a " * 600]
    assert ids(tmp_path, texts, tokenizer=name, **library) == theirs(texts)["input_ids"]
    assert js.open_tokens(tmp_path / "out").bos_id == theirs("")["input_ids"][0]
    bare = [[*each, theirs.eos_token_id] for each in theirs(texts, add_special_tokens=False)["input_ids"]]
    assert ids(tmp_path, texts, tokenizer=name, add_bos=False, **library) == bare
    assert not caplog.records


TOKENS = numbered("?", "<s>", "</s>", "<en>", "a")


def framing(folder, *single):
    pieces = [{"Sequence" if token == "A" else "SpecialToken": {"id": token, "type_id": 0}} for token in single]
    special = {token: {"id": token, "ids": [TOKENS[token]], "tokens": [token]} for token in single if token != "A"}
    pair = [{"Sequence": {"id": side, "type_id": 0}} for side in "AB"]
    processor = {"type": "TemplateProcessing", "single": pieces, "pair": pair, "special_tokens": special}
    model = {"type": "WordLevel", "unk_token": "?", "vocab": TOKENS}
    tokens = [added(1, "<s>"), added(2, "</s>"), added(3, "<en>")]
    return model_folder(folder / "m", model, tokens, {"eos_token": "</s>"}, post_processor=processor)


@pytest.mark.parametrize(
    ("single", "options", "wanted"),
    [
        (["A", "</s>", "<en>"], {}, [4, 2, 3]),
        (["A", "<en>"], {}, [4, 3, 2]),
        (["A", "</s>", "<en>"], {"add_bos": False}, [4, 2]),
        (["A", "</s>"], {"add_bos": True}, [1, 4, 2]),
        (["<s>", "<en>", "A", "</s>"], {"add_eos": False}, [1, 3, 4]),
        (["<s>", "A", "</s>"], {"bos_id": 7, "eos_id": 8}, [7, 4, 8]),
    ],
)
def test_a_frame_has_one_eos_and_follows_the_options(tmp_path, single, options, wanted):
    assert ids(tmp_path, ["a"], tokenizer=framing(tmp_path, *single), **options) == [wanted]


def test_only_the_end_of_a_frame_is_trained_on_with_a_completion(tmp_path):
    model = framing(tmp_path, "<s>", "<en>", "A", "</s>", "<en>")
    corpus = prepared(tmp_path, "a.jsonl", b'{"q": "a ", "text": "a"}', tokenizer=model, prompt_field="q")
    assert (corpus[0].tolist(), corpus.loss_mask(0).tolist()) == ([1, 3, 4, 4, 2, 3], [0, 0, 0, 1, 1, 1])


@pytest.mark.parametrize("count", [3, 30_000])
def test_text_that_mostly_spells_special_tokens_is_refused_and_a_rare_one_stays_text(tmp_path, count):
    with pytest.raises(js.DataError, match=r"most of the documents hold .* <eos>.*special_tokens='ids'"):
        ids(tmp_path, ["a", "b<eos>", "c" * 5000 * (count < 9) + "<eos>"] * (count // 3))
    assert ids(tmp_path, ["<eos><bos>", "b", "c"] * (count // 3))[0] == [*b"<eos><bos>", 256]
    assert ids(tmp_path, ["<eos>"] * 2, special_tokens="text") == [[*b"<eos>", 256]] * 2


@pytest.mark.parametrize("name", [SMOL, GPT2, T5, ROBERTA])
def test_special_tokens_as_ids_are_the_librarys_own_with_no_second_frame(tmp_path, library, name):
    theirs = oracle(name)
    eos = theirs.eos_token_id
    start = theirs.bos_token if name == ROBERTA else ""
    inner = f"Hi {theirs.all_special_tokens[-1]} there{theirs.eos_token}\nyou"
    wanted = [*theirs(start + inner, add_special_tokens=False)["input_ids"], eos]
    texts = [inner, start + inner + theirs.eos_token]
    assert ids(tmp_path, texts, tokenizer=name, special_tokens="ids", **library) == [wanted] * 2


def test_a_list_of_special_tokens(tmp_path):
    assert ids(tmp_path, ["a<bos><eos>"], special_tokens=["<bos>"]) == [[97, 257, *b"<eos>", 256]]
    model = framing(tmp_path, "A")
    assert ids(tmp_path, ["a <en> </s>"], tokenizer=model, special_tokens=["a", "<en>"]) == [[4, 3, 0, 2]]
    vocabulary = js.Vocabulary(TOKENS, special={"unk": "?"})
    assert ids(tmp_path, ["<s> a </s>"], tokenizer=vocabulary, special_tokens="ids") == [[1, 4, 2]]
    with pytest.raises(js.DataError, match="special_tokens"):
        ids(tmp_path, ["<s> a </s>"], tokenizer=vocabulary)
    for given in (["<image>"], "<eos>"):
        with pytest.raises(ValueError, match=r"special_tokens (has|is) '<"):
            ids(tmp_path, ["a"], special_tokens=given)


def test_special_tokens_in_prompts_and_in_conversations(tmp_path):
    data = b'{"q": "a<bos>", "text": "<bos>b"}'
    corpus = prepared(tmp_path, "a.jsonl", data, prompt_field="q", special_tokens="ids")
    assert (corpus[0].tolist(), corpus.loss_mask(0).tolist()) == ([97, 257, 257, 98, 256], [0, 0, 1, 1, 1])
    talks = [turns("<bos>What is it?", "Not <eos>")] * 2
    with pytest.raises(js.DataError, match="special_tokens"):
        chats(tmp_path, talks, chat_template=PLAIN)
    corpus = chats(tmp_path, talks, chat_template=PLAIN, special_tokens=["<bos>"])
    assert spelled(corpus[0]) == "user: <BOS>What is it?<EOS>assistant: Not <eos><EOS>"


def test_the_flag_and_what_is_up_to_date(tmp_path):
    (tmp_path / "a.txt").write_text("a<bos><eos>\n")
    arguments = ["prepare", tmp_path / "a.txt", "-o", tmp_path / "out", "--special-tokens"]
    command(*arguments, "<bos>", "--special-tokens", "<eos>")
    assert js.open_tokens(tmp_path / "out")[0].tolist() == [97, 257, 256]
    command(*arguments, "ids")
    assert "other options" in command(*arguments, "text", code=1).output
